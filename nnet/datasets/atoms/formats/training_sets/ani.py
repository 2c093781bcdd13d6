"""ANI's HDF5 files: a group per molecule or size, with its conformers as arrays, in Hartree and Å."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.formats.base import Format, ending, reading, unpacked
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import HARTREE
from nnet.errors import UserError


def is_hdf5(path: Path) -> bool:
    return ending(path) in (".h5", ".hdf5")


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    with reading(path, failure="h5py cannot read it"), unpacked(path) as plain, h5py.File(plain, "r") as file:
        yield file


def has_conformers(path: Path) -> bool:
    """Tell ANI's layout from the other HDF5 files that calculations leave."""
    with open_hdf5(path) as file:
        return bool(file.visit(lambda name: name.lower().rpartition("/")[2] == "coordinates" or None))


def read_hdf5(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    import h5py

    with open_hdf5(path) as file:
        groups = [file]
        file.visititems(lambda _, item: groups.append(item) if isinstance(item, h5py.Group) else None)
        groups = [group for group in groups if "coordinates" in map(str.lower, group)]
        if not groups:
            raise UserError("no group has ANI's 'coordinates' or SPICE's 'conformations'. Convert it to extxyz.")
        for group in groups:
            arrays = {name.lower(): item[()] for name, item in group.items() if isinstance(item, h5py.Dataset)}
            with reading(Path(group.name)):
                yield from _conformers(arrays, keys)


def _conformers(arrays: dict[str, Any], keys: LabelKeys) -> Iterator[Frame]:
    positions = arrays.pop("coordinates")
    species = arrays.pop("species", arrays.pop("atomic_numbers", None))
    if species is None:
        raise UserError("it has neither 'species' nor 'atomic_numbers'. Add one.")
    if species.dtype.kind in "SOU":
        species = np.vectorize(lambda symbol: atomic_numbers[symbol.capitalize()])(species.astype(str))
    cells = arrays.pop("cell", np.zeros((3, 3)))
    pbc = arrays.pop("pbc", None)
    cells = np.broadcast_to(cells.reshape(-1, 3, 3), (len(positions), 3, 3))
    pbc = np.broadcast_to(cells.any(axis=2) if pbc is None else pbc, (len(positions), 3))
    per_conformer = {
        name.replace("energies", "energy"): array
        for name, array in arrays.items()
        if np.shape(array)[:1] == (len(positions),)
    }
    for row, numbers in enumerate(np.broadcast_to(species, positions.shape[:2])):
        # ANI-1x has NaN where a method was not run on a conformer.
        values = {
            name: array[row]
            for name, array in per_conformer.items()
            if array.dtype.kind == "f" and not np.isnan(array[row]).all()
        }
        yield make_frame(numbers, positions[row], cells[row], pbc[row], values, keys, keys.units_for(usual=HARTREE))


def _is_data(path: Path) -> bool:
    return not path.name.startswith("vasp") and has_conformers(path)


FORMAT = Format("ANI HDF5", is_hdf5, read_hdf5, taken_from_folder=_is_data, version=0)
