"""Predictions for structures as files: extxyz in input order, and the npz files of OC20's leaderboards."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ase
import ase.io
import numpy as np

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.oc20.submission import submissions_for
from nnet.datasets.atoms.sample import origin_of
from nnet.datasets.atoms.structures import Structures
from nnet.inference.prediction import PredictionWriter
from nnet.inference.runner import InferenceResults, InferenceRunner, NumberedSamples
from nnet.models.atoms.base import AtomModel
from nnet.models.atoms.batch import Structure, free_atoms
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.output_atoms import add_labels, as_text, to_atoms
from nnet.models.atoms.relaxed_energy import RelaxedEnergy
from nnet.models.atoms.relaxed_positions import RelaxedPositions
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.data.sources import is_generated
from nnet.training.protocol import Dataset


def output_patterns(name: str) -> list[str]:
    return [f"{name}.extxyz", f"*_{name}.npz"]


class AtomWriter(PredictionWriter[AtomModel]):
    outputs = output_patterns("predictions")

    def __init__(self, model: AtomModel, runner: InferenceRunner) -> None:
        super().__init__(model, runner)
        self.budget = MicroBatchBudget(runner.settings.micro_batch_budget, model.cost_unit)
        self.tasks = submitted_tasks(runner.datasets, _leaderboard_tasks(model))

    @staticmethod
    def open_inputs(model: AtomModel, path: str | Path) -> Mapping[str, Dataset]:
        return Structures(path).inputs_at(path)

    def prepare(self, number: int, sample: Any) -> Structure:
        return self.model._numbered_structure(number, sample)

    def checked(self, samples: NumberedSamples) -> NumberedSamples:
        return self.model.checking_tags(samples)

    def rows(self, samples: list[Structure]) -> list[dict[str, Any]]:
        return self.model.predict_structures(samples, self.budget)

    def records(self, numbers: Sequence[int], samples: list[Structure]) -> list[dict[str, Any]]:
        rows = self.rows(samples)
        return [record_of(each.sample, row, self.tasks, self.model) for each, row in zip(samples, rows, strict=True)]

    def write(self, results: InferenceResults) -> None:
        write_structures(results, self.runner.datasets, self.tasks, "predictions")


def _leaderboard_tasks(model: AtomModel) -> tuple[str, ...]:
    if isinstance(model, ForceField) and model.forces:
        return ("s2ef",)
    if isinstance(model, RelaxedEnergy):
        return ("is2re", "is2rs") if model.network.has_force_head else ("is2re",)
    return ("is2rs",) if isinstance(model, RelaxedPositions) else ()


def record_of(sample: Any, row: Mapping[str, Any], tasks: Sequence[str], model: AtomModel) -> dict[str, Any]:
    """Return what `write_structures` needs of one structure."""
    atoms = to_atoms(sample, row, model)
    add_labels(atoms, sample, model.target)
    record: dict[str, Any] = {"text": as_text(atoms)}
    if tasks:
        record |= {"origin": origin_of(sample), "sid": _identifier(atoms, "sid"), "fid": _identifier(atoms, "fid")}
        record["energy"] = float(row.get("energy", 0.0))
    if "s2ef" in tasks:
        record |= {"forces": row["forces"].tolist(), "free": free_atoms(sample).tolist()}
    if "is2rs" in tasks:
        record["pos"] = atoms.arrays.get(RELAXED_POSITIONS, atoms.positions).tolist()
    return record


def _identifier(atoms: ase.Atoms, name: str) -> int | str | None:
    value = atoms.info.get(name)
    if isinstance(value, str | None):
        return value
    return int(np.ravel(value)[0])


def _oc20_part(dataset: Dataset) -> str | None:
    return getattr(dataset, "part", None)


def submitted_tasks(datasets: Mapping[str, Dataset], tasks: Sequence[str]) -> Sequence[str]:
    """Return the leaderboard's tasks to write a file for: none unless each set is another of OC20's four parts."""
    parts = {_oc20_part(dataset) for dataset in datasets.values()}
    return tasks if None not in parts and len(parts) == len(datasets) else ()


def write_structures(
    results: InferenceResults, datasets: Mapping[str, Dataset], tasks: Sequence[str], name: str
) -> None:
    submissions = submissions_for(tasks)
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
        submission.write(results.folder / f"{submission.prefix}_{name}.npz")
