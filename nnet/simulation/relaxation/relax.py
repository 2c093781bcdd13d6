"""Relaxing many structures at once. Each has its own history, and one that is done gives its place to the next."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from numbers import Real
from typing import Any

import ase
import numpy as np

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.errors import UserError, whole_number
from nnet.models.atoms.batch import (
    Structure,
    displacement_to_relaxed,
    is_wanted,
    label_of,
    neighbours_of,
    required,
)
from nnet.models.atoms.force_field import ForceField, require_force_field
from nnet.models.atoms.metrics import (
    energy_metrics,
    position_metrics,
)
from nnet.models.atoms.output_atoms import to_atoms
from nnet.models.model import Model
from nnet.simulation.relaxation.lbfgs import LBFGS
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.evaluation import BASELINE, evaluating

_SCORED = ("energy", RELAXED_POSITIONS)


@dataclass(frozen=True, kw_only=True)
class RelaxationSettings:
    fmax: float = 0.05  # eV/Å: done once no free atom has a larger force
    steps: int = 200
    max_move: float = 0.04  # Å, of any atom in one step
    trajectories: bool = False

    def __post_init__(self) -> None:
        whole_number("the number of relaxation steps", self.steps, 0)
        if not all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in (self.fmax, self.max_move)):
            raise UserError(f"fmax is {self.fmax!r} and max_move {self.max_move!r}. Give numbers of at least 0.")
        if not self.max_move:
            raise UserError("with a max_move of 0 no atom could move. Give a length in Å, such as 0.04.")


@dataclass
class Relaxation:
    """The state of one structure that is being relaxed."""

    number: int
    structure: Structure  # with the edges of its latest positions
    optimiser: LBFGS
    moved: np.ndarray  # [atoms, 3], from the input
    row: dict[str, Any] = field(default_factory=dict)  # the latest positions, their predictions, and how far it is
    trajectory: list[dict[str, Any]] = field(default_factory=list)

    def advance(self, predicted: dict[str, Any], model: ForceField, settings: RelaxationSettings) -> bool:
        """Take the predictions at the latest positions, and move on. Return False if this is the end."""
        sample = self.structure.sample
        steps = self.row.get("steps", -1) + 1
        forces = predicted["forces"] * self.structure.free[:, None]
        fmax = float(np.linalg.norm(forces, axis=1).max())
        self.row = predicted | {"positions": required(sample, "pos") + self.moved, "steps": steps, "fmax": fmax}
        self.row["converged"] = fmax < settings.fmax or fmax == 0
        if settings.trajectories:
            self.trajectory.append(self.row)
        if self.row["converged"] or steps == settings.steps or not math.isfinite(fmax):
            return False
        moved = self.moved + self.optimiser.move(forces)
        try:
            self.structure = self.structure._replace(
                neighbours=neighbours_of(sample, model.network, moved), pos=required(sample, "pos") + moved
            )
        except UserError:  # the model has drawn two atoms into one point
            return False
        self.moved = moved
        return True

    def sums(self) -> dict[str, np.ndarray]:
        """Return a (sum, count) per metric. Only a structure with relaxed positions has a relaxed energy."""
        sample = self.structure.sample
        free = self.structure.free
        sums: dict[str, Any] = {"converged": (self.row["converged"], 1), "steps": (self.row["steps"], 1)}
        if hasattr(sample, RELAXED_POSITIONS) and is_wanted(sample, RELAXED_POSITIONS, _SCORED):
            to_relaxed = displacement_to_relaxed(sample)[free]
            cell = self.structure.cell[0]
            sums |= position_metrics(self.moved[free] - to_relaxed, cell)
            sums |= {BASELINE + name: each for name, each in position_metrics(-to_relaxed, cell).items()}
            has_energy = hasattr(sample, "energy") and is_wanted(sample, "energy", _SCORED)
            if has_energy and math.isfinite(self.row["energy"]):
                sums |= energy_metrics(self.row["energy"] - label_of(sample, "energy").ravel(), np.array([True]))
        return {name: np.array(pair, dtype=float) for name, pair in sums.items()}


def relaxed(
    model: ForceField,
    structures: Iterator[tuple[int, Structure]],
    settings: RelaxationSettings,
    batch_size: int,
    budget: MicroBatchBudget,
    should_stop: Callable[[], object] = bool,
) -> Iterator[Relaxation]:
    """Yield each numbered structure as it finishes. `should_stop` is asked before each step."""
    structures = model.checking_tags(structures)
    batch = list[Relaxation]()
    while not should_stop():
        for number, structure in islice(structures, batch_size - len(batch)):
            atoms = len(structure.numbers)
            batch.append(Relaxation(number, structure, LBFGS(atoms, settings.max_move), np.zeros((atoms, 3))))
        if not batch:
            return
        predictions = model.predict_structures([each.structure for each in batch], budget)
        going = [each.advance(predicted, model, settings) for each, predicted in zip(batch, predictions, strict=True)]
        yield from (each for each, goes_on in zip(batch, going, strict=True) if not goes_on)
        batch = [each for each, goes_on in zip(batch, going, strict=True) if goes_on]


def relax(
    model: Model,
    structures: Iterable[Any],
    *,
    fmax: float = RelaxationSettings.fmax,
    steps: int = RelaxationSettings.steps,
    max_move: float = RelaxationSettings.max_move,
    batch_size: int = 32,
) -> list[ase.Atoms]:
    """Relax the positions of many structures at once with L-BFGS. Cells and fixed atoms stay as they are.

    Args:
        model: A `ForceField` with forces, such as `nnet.load` returns.
        structures: `ase.Atoms`, or samples of a dataset.
        fmax: A structure has converged once the force on every free atom is below this, in eV/Å.
        steps: The most steps of L-BFGS for one structure.
        max_move: The furthest that an atom moves in one step, in Å; ASE's `maxstep`.
        batch_size: The number of structures that are relaxed together.

    Returns:
        Relaxed copies in input order, with their energy and forces, and `converged`, `steps` and `fmax` in `info`.
    """
    field = require_force_field(model, "relaxing")
    settings = RelaxationSettings(fmax=fmax, steps=steps, max_move=max_move)
    samples = enumerate([structures] if isinstance(structures, ase.Atoms) else structures)
    prepared = ((number, field._numbered_structure(number, sample)) for number, sample in samples)
    with evaluating(field):
        done = relaxed(
            field, prepared, settings, whole_number("batch_size", batch_size, 1), MicroBatchBudget(None, "edges")
        )
        results = {each.number: to_atoms(each.structure.sample, each.row, field) for each in done}
    return [results[number] for number in range(len(results))]
