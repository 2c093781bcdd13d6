"""Predictions for structures as files: extxyz in input order, and the OC20 leaderboard's npz."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import ase
import ase.io
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.oc20.submission import Submission
from nnet.inference.runner import InferenceResults
from nnet.models.atoms.batch import array_of, free_atoms, origin_of, periodicity, required
from nnet.training.data.sources import is_generated
from nnet.training.protocol import Dataset

_OF_ASE = ("energy", "forces", "stress")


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
    """Return what `write` needs of one structure."""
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


def submitted_tasks(datasets: Mapping[str, Dataset], tasks: Sequence[str]) -> Sequence[str]:
    """Return the leaderboard's tasks to write a file for: none unless each set is another of OC20's four parts."""
    parts = {getattr(dataset, "part", None) for dataset in datasets.values()}
    return tasks if None not in parts and len(parts) == len(datasets) else ()


def outputs(name: str) -> list[str]:
    return [f"{name}.extxyz", f"*_{name}.npz"]


def write(finished: InferenceResults, datasets: Mapping[str, Dataset], tasks: Sequence[str], name: str) -> None:
    submissions = [Submission(task) for task in tasks]
    with (finished.folder / f"{name}.extxyz").open("w") as file:
        for set_name, dataset in datasets.items():
            part = dataset.part if submissions else ""
            for record in finished.records(set_name):
                count, rest = record["text"].split("\n", 1)
                file.write(f"{count}\n{'generated=T ' * is_generated(dataset)}{rest}")
                for submission in submissions:
                    submission.add(part, record)
    for submission in submissions:
        submission.write(finished.folder / f"{submission.task}_{name}.npz")
