"""One structure as every reader returns it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ase
import numpy as np

from nnet.datasets.atoms.labels import LabelKeys, find_value, labels_from
from nnet.datasets.atoms.units import Units
from nnet.errors import UserError

MAX_ELEMENTS = 118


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
    unconverged: bool = False  # the electronic steps reached their limit
    config_type: str = ""
    name: str = ""  # of the file that a table's row is about
    target: float | None = None  # that row's number
    spellings: tuple[str, ...] = ()  # which labels were found under other names
    other_keys: str = ""  # where a label is missing, what the file has instead
    energy_name: str = ""  # what to call a missing `energy` that is not the frame's own

    @property
    def is_finite(self) -> bool:
        """Whether the geometry is."""
        return bool(np.isfinite(self.positions).all() and np.isfinite(self.cell).all())

    def __post_init__(self) -> None:
        atoms = len(self.numbers)
        if not atoms:
            raise UserError("no atoms. Remove the frame.")
        if self.numbers.min() < 0 or self.numbers.max() > MAX_ELEMENTS:
            raise UserError(f"an atomic number is outside 0 to {MAX_ELEMENTS}. Correct or remove the frame.")
        shapes: dict[str, tuple[int, ...]] = {"fixed": (atoms,), "tags": (atoms,)}
        shapes |= dict.fromkeys(("positions", "forces", "relaxed_positions"), (atoms, 3))
        for name, shape in shapes.items():
            if (value := getattr(self, name)) is not None and value.shape != shape:
                raise UserError(f"{name} have shape {value.shape}, not {shape}. Correct or remove the frame.")


def make_frame(
    numbers: Any,
    positions: Any,
    cell: Any,
    pbc: Any,
    values: Mapping[str, Any],
    keys: LabelKeys,
    stated: Units | None = None,
    **per_atom: Any,
) -> Frame:
    """Build a frame from a file's own numbers. `values` is all else that it has, and `stated` its units, if it says."""
    units = keys.units_for(stated)
    cell = np.asarray(cell, dtype=np.float64).reshape(3, 3) * units.length
    config_type = find_value(values, "config_type")
    return Frame(
        np.asarray(numbers).astype(np.int64),
        np.asarray(positions, dtype=np.float64) * units.length,
        cell,
        np.broadcast_to(np.ravel(pbc), 3).astype(bool),
        **labels_from(values, keys, units, abs(np.linalg.det(np.nan_to_num(cell)))),
        sid=_identifier(values.get("sid")),
        fid=_identifier(values.get("fid")),
        config_type="" if config_type is None else str(config_type),
        **per_atom,
    )


def _identifier(value: Any) -> int | None:
    values = np.asarray(value)
    return int(values.item()) if values.size == 1 and values.dtype.kind in "iuf" else None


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


def frame_from_atoms(atoms: ase.Atoms, keys: LabelKeys, stated: Units | None = None) -> Frame:
    # The calculator's getters would zero the forces on fixed atoms.
    results = dict(atoms.calc.results) if atoms.calc is not None else {}
    arrays = {name: value for name, value in atoms.arrays.items() if name not in ("numbers", "positions")}
    row = {**atoms.info.get("data", {}), **atoms.info.get("key_value_pairs", {})}  # of an ASE database
    geometry = atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc
    values = row | atoms.info | arrays | results
    return make_frame(*geometry, values, keys, stated, fixed=fixed_atoms(atoms), tags=arrays.get("tags"))
