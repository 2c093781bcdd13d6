"""One molecule's trajectory as NumPy arrays: sGDML's layout, which MD17 uses, and rMD17's."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nnet.datasets.atoms.formats.base import Format, Note, ending, reading, unpacked
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import KCAL_PER_MOL, Units, contradiction, parse_units
from nnet.errors import UserError

LAYOUTS = (("z", "r", "e", "f"), ("nuclear_charges", "coords", "energies", "forces"))
_FAILURE = "NumPy cannot read it as npz"


class Trajectory(NamedTuple):
    numbers: np.ndarray  # [atoms]
    positions: np.ndarray  # [frames, atoms, 3]
    energies: np.ndarray  # [frames]
    forces: np.ndarray  # [frames, atoms, 3]
    lattice: np.ndarray | None  # [3, 3], rows are vectors
    stated: Units | None


def _names(arrays: Mapping[str, Any]) -> list[str] | None:
    """Return the file's own spelling of the arrays of a layout."""
    spelt = {name.lower(): name for name in arrays}
    return next(([spelt[key] for key in keys] for keys in LAYOUTS if spelt.keys() >= set(keys)), None)


def is_trajectory(path: Path) -> bool:
    """Whether an npz has one of the layouts. A damaged one is refused by name, and not skipped."""
    with reading(path, failure=_FAILURE), unpacked(path) as plain, suppress(ValueError), np.load(plain) as arrays:
        return _names(arrays) is not None
    return False


def load_trajectory(file: Path | IO[bytes]) -> Trajectory:
    with np.load(file, allow_pickle=False) as arrays:
        names = _names(arrays)
        if names is None:
            wanted = "z, R, E, F or nuclear_charges, coords, energies, forces"
            raise UserError(f"it has the arrays {', '.join(arrays)}. Give a file with {wanted}.")
        found = [arrays[name] for name in names]
        numbers, positions, energies, forces = found
        lattice = arrays["lattice"].T if "lattice" in arrays else None  # sGDML's vectors are columns
        energy, length = (str(arrays[key].astype(str).item()) if key in arrays else "" for key in ("e_unit", "r_unit"))
    if not positions.shape == forces.shape == (energies.size, numbers.size, 3):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in zip(names, found, strict=True))
        raise UserError(f"the shapes of its arrays disagree: {shapes}. Write it again.")
    try:
        stated = parse_units(f"{energy} {length}", KCAL_PER_MOL.energy) if energy or length else None
    except UserError as error:
        raise UserError(f"its e_unit is '{energy}' and its r_unit '{length}', and {error}") from None
    return Trajectory(numbers.ravel(), positions, energies.ravel(), forces, lattice, stated)


def read_npz(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    with reading(path, failure=_FAILURE), unpacked(path) as plain:
        numbers, positions, energies, forces, lattice, stated = load_trajectory(plain)
        cell = np.zeros(9) if lattice is None else lattice
        units = keys.units_for(stated, KCAL_PER_MOL)
        if stated and (warning := contradiction({"energy": stated.energy, "length": stated.length}, keys.units)):
            yield Note(warning)
        for row, energy in enumerate(energies):
            values = {"energy": energy, "forces": forces[row], "fid": row}
            yield make_frame(numbers, positions[row], cell, lattice is not None, values, LabelKeys(), units)


FORMAT = Format("sGDML npz", lambda path: ending(path) == ".npz", read_npz, taken_from_folder=is_trajectory, version=0)
