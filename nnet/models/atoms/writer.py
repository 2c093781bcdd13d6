"""Predictions for structures as files: extxyz in input order, and the OC20 leaderboard's npz."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ase
import ase.io
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.oc20.submission import Submission
from nnet.datasets.atoms.structures import Structures
from nnet.inference.prediction import PredictionWriter
from nnet.inference.runner import InferenceResults, InferenceRunner, NumberedSamples
from nnet.models.atoms.base import AtomModel
from nnet.models.atoms.batch import array_of, free_atoms, origin_of, periodicity, required, to_structure
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.relaxed_energy import RelaxedEnergy
from nnet.models.atoms.relaxed_positions import RelaxedPositions
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.data.sources import is_generated
from nnet.training.protocol import Dataset

_OF_ASE = ("energy", "forces", "stress")


def output_patterns(name: str) -> list[str]:
    return [f"{name}.extxyz", f"*_{name}.npz"]


class AtomWriter(PredictionWriter[AtomModel]):
    outputs = output_patterns("predictions")
    autocasts = True

    def __init__(self, model: AtomModel, runner: InferenceRunner) -> None:
        super().__init__(model, runner)
        self.budget = MicroBatchBudget(runner.settings.micro_batch_budget, model.cost_unit)
        self.tasks = submitted_tasks(runner.datasets, _leaderboard_tasks(model))

    @staticmethod
    def open_inputs(model: AtomModel, path: str | Path) -> Mapping[str, Dataset]:
        return Structures(path).inputs_at(path)

    def checked(self, samples: NumberedSamples) -> NumberedSamples:
        return self.model.checking_tags(samples)

    def records(self, numbers: Sequence[int], samples: list[Any]) -> list[dict[str, Any]]:
        structures = [to_structure(sample, self.model.network) for sample in samples]
        rows = self.model.predict_structures(structures, self.budget)
        return [
            record_of(sample, row, self.tasks, self.model.target) for sample, row in zip(samples, rows, strict=True)
        ]

    def write(self, results: InferenceResults) -> None:
        write_structures(results, self.runner.datasets, self.tasks, "predictions")


def _leaderboard_tasks(model: AtomModel) -> tuple[str, ...]:
    if isinstance(model, ForceField) and model.forces:
        return ("s2ef",)
    if isinstance(model, RelaxedEnergy):
        return ("is2re", "is2rs") if model.network.has_force_head else ("is2re",)
    return ("is2rs",) if isinstance(model, RelaxedPositions) else ()


def to_atoms(sample: Any, row: Mapping[str, Any]) -> ase.Atoms:
    """Return a sample with a model's outputs. `positions` among those replace the sample's."""
    cell, pbc = periodicity(sample)
    positions = row.get("positions", required(sample, "pos"))
    atoms = ase.Atoms(required(sample, "atomic_numbers"), positions, cell=cell, pbc=pbc, tags=array_of(sample, "tags"))
    if not (free := free_atoms(sample)).all():
        atoms.set_constraint(FixAtoms(mask=~free))
    atoms.info = {
        name: getattr(sample, name) for name in ("sid", "fid", "config_type", "name") if hasattr(sample, name)
    }
    atoms.info |= {name: value for name, value in row.items() if name not in _OF_ASE and not np.ndim(value)}
    if "displacement" in row:
        atoms.new_array(RELAXED_POSITIONS, atoms.positions + row["displacement"])
    if results := {name: row[name] for name in _OF_ASE if name in row}:
        atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def as_text(*structures: ase.Atoms) -> str:
    text = io.StringIO()
    ase.io.write(text, structures, format="extxyz")
    return text.getvalue()


def record_of(sample: Any, row: Mapping[str, Any], tasks: Sequence[str], target: str = "energy") -> dict[str, Any]:
    """Return what `write_structures` needs of one structure."""
    atoms = to_atoms(sample, row)
    for name in ("energy", "stress"):
        if (label := array_of(sample, name)) is not None:
            atoms.info[f"REF_{target if name == 'energy' else name}"] = (
                label.item() if label.size == 1 else label.ravel()
            )
    for name in ("forces", RELAXED_POSITIONS):
        if (label := array_of(sample, name)) is not None:
            atoms.new_array(f"REF_{name}", label.astype(np.float64))
    record: dict[str, Any] = {"text": as_text(atoms)}
    if tasks:
        record |= {"origin": origin_of(sample), "sid": atoms.info.get("sid"), "fid": atoms.info.get("fid")}
        record["energy"] = float(row.get("energy", 0.0))
    if "s2ef" in tasks:
        record["forces"] = row["forces"][free_atoms(sample)].tolist()
    if "is2rs" in tasks:
        record["pos"] = atoms.arrays.get(RELAXED_POSITIONS, atoms.positions).tolist()
    return record


def _oc20_part(dataset: Dataset) -> str | None:
    return getattr(dataset, "part", None)


def submitted_tasks(datasets: Mapping[str, Dataset], tasks: Sequence[str]) -> Sequence[str]:
    """Return the leaderboard's tasks to write a file for: none unless each set is another of OC20's four parts."""
    parts = {_oc20_part(dataset) for dataset in datasets.values()}
    return tasks if None not in parts and len(parts) == len(datasets) else ()


def write_structures(
    results: InferenceResults, datasets: Mapping[str, Dataset], tasks: Sequence[str], name: str
) -> None:
    submissions = [Submission(task) for task in tasks]
    with (results.folder / f"{name}.extxyz").open("w") as file:
        for set_name, dataset in datasets.items():
            part = _oc20_part(dataset) or ""
            mark = "generated=T " if is_generated(dataset) else ""
            for record in results.records(set_name):
                count, rest = record["text"].split("\n", 1)
                file.write(f"{count}\n{mark}{rest}")
                for submission in submissions:
                    submission.add(part, record)
    for submission in submissions:
        submission.write(results.folder / f"{submission.task}_{name}.npz")
