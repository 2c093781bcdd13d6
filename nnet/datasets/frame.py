"""One structure as every reader returns it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ase
import numpy as np

from nnet.errors import UserError

MOST_ELEMENTS = 118
RELAXED_ENERGY, RELAXED_POSITIONS = "y_relaxed", "pos_relaxed"  # as OC20 names them
_OTHER_SPELLINGS = {
    "forces": ("force",),
    RELAXED_ENERGY: ("energy_relaxed", "relaxed_energy"),
    RELAXED_POSITIONS: ("positions_relaxed", "relaxed_positions"),
}


@dataclass(frozen=True)
class LabelKeys:
    """The names under which a file keeps its labels."""

    energy: str = "energy"
    forces: str = "forces"


@dataclass
class Frame:
    """Lengths in Å, energies in eV."""

    numbers: np.ndarray  # [atoms]
    positions: np.ndarray  # [atoms, 3]
    cell: np.ndarray  # [3, 3], rows are lattice vectors
    pbc: np.ndarray  # [3]
    energy: float | None = None
    forces: np.ndarray | None = None  # [atoms, 3], as calculated: not zeroed on fixed atoms
    stress: np.ndarray | None = None  # [6], in ASE's order and sign
    fixed: np.ndarray | None = None  # [atoms]
    tags: np.ndarray | None = None  # [atoms]
    relaxed_positions: np.ndarray | None = None  # [atoms, 3]; `energy` is then the relaxed one
    reference_energy: float | None = None  # OC20: the total energy minus the adsorption energy
    sid: int | None = None  # OC20: the system
    fid: int | None = None  # OC20: the frame of that system
    other_keys: str = ""  # where a label is missing, what the file has instead
    energy_name: str = ""  # what to call a missing `energy` that is not the frame's own

    def __post_init__(self) -> None:
        atoms = len(self.numbers)
        if not atoms:
            raise UserError("no atoms. Remove the frame.")
        if self.numbers.min() < 0 or self.numbers.max() > MOST_ELEMENTS:
            raise UserError(f"an atomic number is outside 0 to {MOST_ELEMENTS}. Correct or remove the frame.")
        shapes: dict[str, tuple[int, ...]] = {"fixed": (atoms,), "tags": (atoms,)}
        shapes |= dict.fromkeys(("positions", "forces", "relaxed_positions"), (atoms, 3))
        for name, shape in shapes.items():
            if (value := getattr(self, name)) is not None and value.shape != shape:
                raise UserError(f"{name} have shape {value.shape}, not {shape}. Correct or remove the frame.")


def find_label(values: Mapping[str, Any], key: str) -> Any:
    """Look a label up by its key, in any letter case. Return None if it is absent."""
    if values.get(key) is not None:
        return values[key]
    spellings = (key.lower(), *_OTHER_SPELLINGS.get(key, ()))
    found = [name for name, value in values.items() if name.lower() in spellings and value is not None]
    if len(found) > 1:
        raise UserError(
            f"both '{found[0]}' and '{found[1]}' could be the {key}. Choose with energy_key= or forces_key=."
        )
    return values[found[0]] if found else None


def labels_from(values: Mapping[str, Any], keys: LabelKeys) -> dict[str, Any]:
    """Pick a `Frame`'s labels out of everything that a file holds for one structure."""
    energy, forces = find_label(values, keys.energy), find_label(values, keys.forces)
    relaxed = find_label(values, RELAXED_POSITIONS)
    if relaxed is not None and keys.energy in ("energy", RELAXED_ENERGY):
        energy = find_label(values, RELAXED_ENERGY)
        energy = find_label(values, "energy") if energy is None else energy
    try:
        return {
            "relaxed_positions": None if relaxed is None else np.asarray(relaxed, dtype=np.float64),
            **{name: _identifier(values.get(name)) for name in ("sid", "fid")},
            "energy": None if energy is None else float(np.asarray(energy).item()),
            "forces": None if forces is None else np.asarray(forces, dtype=np.float64),
            "other_keys": ", ".join(values) if energy is None or forces is None else "",
        }
    except (TypeError, ValueError):
        raise UserError(
            f"'{keys.energy}' must be one number and '{keys.forces}' three per atom. "
            "Correct the frame, or name the labels with energy_key= and forces_key=."
        ) from None


def _identifier(value: Any) -> int | None:
    values = np.asarray(value)
    return int(values.item()) if values.size == 1 and values.dtype.kind in "iuf" else None


def voigt(stress: Any) -> np.ndarray | None:
    """Return ASE's six components of a stress given as six or as nine."""
    if stress is None:
        return None
    stress = np.asarray(stress, dtype=np.float64).ravel()
    return stress if len(stress) == 6 else stress[[0, 4, 8, 5, 2, 1]]


def fixed_atoms(atoms: ase.Atoms) -> np.ndarray | None:
    """Return which atoms are held along all three axes, or None if nothing says so."""
    fixed = np.zeros(len(atoms), dtype=bool)
    for constraint in atoms.constraints:
        kind = type(constraint).__name__
        if kind == "FixAtoms" or (kind in ("FixCartesian", "FixScaled") and constraint.mask.all()):
            fixed[constraint.index] = True
    if "fixed" in atoms.arrays:
        return fixed | atoms.arrays["fixed"].astype(bool)
    return fixed if atoms.constraints else None


def frame_from_atoms(atoms: ase.Atoms, keys: LabelKeys) -> Frame:
    # The calculator's getters would zero the forces on fixed atoms.
    results = dict(atoms.calc.results) if atoms.calc is not None else {}
    arrays = {name: value for name, value in atoms.arrays.items() if name not in ("numbers", "positions")}
    row = {**atoms.info.get("data", {}), **atoms.info.get("key_value_pairs", {})}  # of an ASE database
    return Frame(
        atoms.numbers,
        atoms.positions,
        atoms.cell.array,
        atoms.pbc,
        stress=voigt(results.get("stress")),
        fixed=fixed_atoms(atoms),
        tags=arrays.get("tags"),
        **labels_from(row | atoms.info | arrays | results, keys),
    )
