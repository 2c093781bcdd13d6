"""One structure as every reader returns it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ase
import numpy as np
from numpy.typing import ArrayLike

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.labels import LabelKeys, find_value, labels_from
from nnet.datasets.atoms.metadata import total_in, weights_in
from nnet.datasets.atoms.stated_units import Statement, stated_units
from nnet.datasets.atoms.units import Units
from nnet.errors import UserError

MAX_ELEMENTS = 118
UNWEIGHTED = (1.0, 1.0, 1.0)
PARTLY_HELD = (
    "only constraints that hold a whole atom are used. Other atoms count as free, in the loss and in relaxation"
)


@dataclass
class Frame:
    """A structure with its labels. Lengths are in Å, and energies in eV."""

    numbers: np.ndarray  # [atoms]
    positions: np.ndarray  # [atoms, 3]
    cell: np.ndarray  # [3, 3], rows are lattice vectors
    pbc: np.ndarray  # [3]
    energy: float | None = None  # or, with `LabelKeys.is_property`, the property: see `scalar_label`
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
    name: str = ""  # id_prop.csv: the name in the structure's row
    target: float | None = None  # id_prop.csv: that row's column `target`, or else its first number
    weights: tuple[float, float, float] = UNWEIGHTED  # of the energy, forces and stress in the loss
    charge: float | None = None  # the total, if the file states it
    spin: float | None = None  # the multiplicity or the total moment, as the file states it
    extras: Extras | None = None
    spellings: tuple[str, ...] = ()  # which labels were found under other names, or in other units
    warnings: tuple[str, ...] = ()  # about the file; they are shown as its `Note`s are
    other_keys: str = ""  # where a label is missing, what the file has instead
    energy_name: str = ""  # what a message calls a missing `energy`, such as "relaxed energy" or "U0"

    @property
    def scalar_label(self) -> float | None:
        """The energy, or the property that is learnt in its place. Samples carry either under the name `energy`."""
        return self.energy

    @property
    def is_finite(self) -> bool:
        """Whether the positions and the cell are finite."""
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
    numbers: ArrayLike,
    positions: ArrayLike,
    cell: ArrayLike,
    pbc: ArrayLike,
    values: Mapping[str, Any],
    keys: LabelKeys,
    stated: Units | None = None,
    fixed: np.ndarray | None = None,
    tags: np.ndarray | None = None,
) -> Frame:
    """Build a frame from numbers in a file's own units.

    `values` holds all else that the file has for the structure, with the labels among it. `stated` gives the units,
    if the format does. Otherwise keys such as `energy_unit` among the values do.
    """
    values = {name: value for name, value in values.items() if value is not None}
    statement = Statement(stated) if stated else stated_units(values, keys)
    units = statement.units
    cell = np.asarray(cell, dtype=np.float64).reshape(3, 3) * units.length
    config_type = find_value(values, "config_type")
    volume = abs(np.linalg.det(np.where(np.isfinite(cell), cell, 0))) if cell.any() else 0.0
    labels = labels_from(values, keys, units, volume)
    labels["spellings"] += statement.conversions
    return Frame(
        np.asarray(numbers).astype(np.int64),
        np.asarray(positions, dtype=np.float64) * units.length,
        cell,
        np.full(3, np.ravel(pbc), dtype=bool),
        **labels,
        warnings=statement.warnings,
        weights=weights_in(values, keys),
        charge=total_in(values, "charge"),
        spin=total_in(values, "spin"),
        sid=_identifier(values.get("sid")),
        fid=_identifier(values.get("fid")),
        config_type="" if config_type is None else str(config_type),
        fixed=fixed,
        tags=tags,
    )


def _identifier(value: object) -> int | None:
    values = np.asarray(value)
    return int(values.item()) if values.size == 1 and values.dtype.kind in "iuf" else None


def _holds_whole_atoms(constraint: Any) -> bool:
    kind = type(constraint).__name__
    return kind == "FixAtoms" or (kind in ("FixCartesian", "FixScaled") and constraint.mask.all())


def fixed_atoms(atoms: ase.Atoms) -> np.ndarray | None:
    """Return which atoms are held along all three axes, or None if nothing says so."""
    fixed = np.zeros(len(atoms), dtype=bool)
    for constraint in filter(_holds_whole_atoms, atoms.constraints):
        fixed[constraint.index] = True
    if "fixed" in atoms.arrays:
        return fixed | atoms.arrays["fixed"].astype(bool)
    return fixed if atoms.constraints else None


def frame_from_atoms(atoms: ase.Atoms, keys: LabelKeys, stated: Units | None = None) -> Frame:
    # The calculator's getters would zero the forces on fixed atoms.
    results = dict(atoms.calc.results) if atoms.calc is not None else {}
    arrays = {name: value for name, value in atoms.arrays.items() if name not in ("numbers", "positions")}
    row = {**atoms.info.get("data", {}), **atoms.info.get("key_value_pairs", {})}  # of an ASE database
    values = row | atoms.info | arrays | results
    frame = make_frame(
        atoms.numbers,
        atoms.positions,
        atoms.cell.array,
        atoms.pbc,
        values,
        keys,
        stated,
        fixed=fixed_atoms(atoms),
        tags=arrays.get("tags"),
    )
    labels = {"energy": frame.energy, "forces": frame.forces, "stress": frame.stress}
    frame.extras = Extras.of(atoms, labels)
    if not all(map(_holds_whole_atoms, atoms.constraints)):
        frame.warnings += (PARTLY_HELD,)
    return frame
