"""`nnet.Calculator`: trained potentials as an ASE calculator."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import ase
import numpy as np
import torch
from ase.calculators import calculator
from ase.symbols import Symbols

from nnet.console import show_logs
from nnet.datasets.atoms.fields import HEAD
from nnet.datasets.atoms.sample import as_sample
from nnet.models.atoms.checks import warn_of_no_tags
from nnet.models.atoms.fields.values import differ_in, head_of
from nnet.models.atoms.output_atoms import SPREAD, is_ase_output
from nnet.simulation.committee import PER_ATOM, Committee, Source

_NEEDS = {
    "stress": "a structure that is periodic along all three axes, and a model with gradient forces or a stress head",
    "energies": "a model whose energy is a sum over atoms. A network of your own must return AtomOutputs(energies=)",
    "stresses": "a structure that is periodic along all three axes, a model with gradient forces, and a network that "
    "returns per-atom energies and takes its geometry from graph.vectors",
}


class _Results(dict[str, Any]):
    """A calculator's results. Those that ASE does not know are found by name, but are not among the keys.

    ASE refuses keys that it does not know, in `get_properties` and in `SinglePointCalculator(atoms, **results)`.
    """

    def __init__(self, known: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        super().__init__(known)
        self.others = dict(others)

    def __missing__(self, name: str) -> Any:
        return self.others[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.others

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self.others.get(name, default))

    def copy(self) -> "_Results":
        return _Results(self, self.others)


@lru_cache(maxsize=1)
def _origin(numbers: bytes) -> str:
    return f"the structure {Symbols(np.frombuffer(numbers, dtype=np.int64)).get_chemical_formula()}"


def _geometry_of(atoms: ase.Atoms) -> SimpleNamespace:
    """Return the least that will do as a sample. A whole one takes a good part of a molecule's step."""
    numbers = atoms.numbers.astype(np.int64)
    fields = {"pos": atoms.positions, "cell": atoms.cell.array, "pbc": atoms.pbc}
    return SimpleNamespace(origin=_origin(numbers.tobytes()), atomic_numbers=numbers, **fields)


class Calculator(calculator.Calculator):
    """A trained potential as an ASE calculator of `energy`, `forces`, `stress`, `energies` and `stresses`.

    It also gives a model's extra targets: `charges`, `magmoms` and `dipole` through ASE's own methods, and any other
    through `get_property(name, atoms)`. It reads extra inputs from `atoms.info` and `atoms.arrays`.

    Args:
        path: A checkpoint, a run folder for its best checkpoint, or a model. A list of them, or a sweep's folder, is a
            committee: it gives their mean, and their standard deviation as `energy_std`, `forces_std` and so on.
        device: Where the model runs. The default is a GPU if there is one.
        dtype: "float32" or "float64". The default is that of the weights.
        config: The config that defines the model or its network, if either is a class of your own, as for
            `nnet.load`. A committee takes one for all its checkpoints, or a list with a config or None for each.
        head: The head to use, of a model with several. The default is `atoms.info["head"]`.
        compile: "auto" uses compiled code from the cache at once, and otherwise compiles when the calls so far have
            taken 90 s. "on" and "off" never switch, so a run repeats bit for bit.
        memory_budget: The GB that a GauntNet's pass may take, 1 by default. A larger system is worked in pieces.

    Example:
        ```python
        atoms.calc = nnet.Calculator("callbacks/custom/potential")
        print(atoms.get_potential_energy(), atoms.get_forces())
        ```
    """

    def __init__(
        self,
        path: Source | Sequence[Source],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        config: str | Path | Sequence[str | Path | None] | None = None,
        head: str | None = None,
        compile: Literal["auto", "on", "off"] = "auto",
        memory_budget: float | None = None,
    ) -> None:
        super().__init__()
        show_logs()
        self._committee = Committee.open(path, config, device, dtype, compile, memory_budget, "a calculator")
        self._models = self._committee.models
        self._per_atom = False  # once asked for, they come with each call, if that takes no second pass
        self._to_check_tags = [model for model in self._models if model.normaliser.tagged]
        self._head = self._committee.checked_head(head)
        self._inputs = list(dict.fromkeys(name for model in self._models for name in model.extra_inputs))
        self._reads_head = self._head is None and any(model.head_names for model in self._models)
        self._is_staged = all(each.is_staged for each in self._committee.members)
        self._needs_only_geometry = self._is_staged and not (self._inputs or self._reads_head)
        targets = self._committee.targets
        self._unknown_to_ase = {name for name, layout in targets.items() if not is_ase_output(name, layout)}
        outputs = ["energy", "forces", "stress", *PER_ATOM, *targets]
        spreads = [name + SPREAD for name in outputs] if len(self._models) > 1 else []
        self._unknown_to_ase.update(spreads)
        self.implemented_properties = [*outputs, "free_energy", *spreads]

    def check_state(self, atoms: ase.Atoms, tol: float = 1e-15) -> list[str]:
        if self.atoms is not None and len(self.atoms) == len(atoms) > 0:
            moves = np.abs(self.atoms.positions - atoms.positions)
            if moves.max() > 2 * tol * (1 + np.abs(atoms.positions).max()):  # ASE's comparison is slow for a molecule
                return ["positions"]
        changes: list[str] = super().check_state(atoms, tol)
        if not changes and not np.array_equal(self.atoms.get_tags(), atoms.get_tags()):
            return ["tags"]
        if not changes and (self._inputs or self._reads_head):
            before, now = as_sample(self.atoms), as_sample(atoms)
            changes = [name for name in self._inputs if differ_in(name, before, now)]
            if self._reads_head and head_of(before) != head_of(now):
                changes.append(HEAD)
        return changes

    def calculate(
        self, atoms: ase.Atoms | None = None, properties: Sequence[str] = ("energy",), *_: Any, **__: Any
    ) -> None:
        super().calculate(atoms)
        sample = _geometry_of(self.atoms) if self._needs_only_geometry and len(self.atoms) else as_sample(self.atoms)
        if self._head is not None:
            setattr(sample, HEAD, self._head)
        if self._to_check_tags and not self.atoms.get_tags().any():
            warn_of_no_tags(self._to_check_tags[0].normaliser, sample.origin)
            self._to_check_tags = []
        asked = {name.removesuffix(SPREAD) for name in properties}
        self._per_atom = (self._per_atom and self._is_staged) or not asked.isdisjoint(PER_ATOM)
        (row,) = self._committee.predict([sample], self._per_atom)
        others = {name: row.pop(name) for name in self._unknown_to_ase if name in row}
        self.results = _Results(row | {"free_energy": row["energy"]}, others)
        for name, needs in _NEEDS.items():
            if name in asked and name not in row:
                raise calculator.PropertyNotImplementedError(f"{name} needs {needs}.")
