"""DeePMD-kit's systems: `type.raw`, with folders `set.*` of NumPy arrays or with text files of a frame per line."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.formats.base import Format, reading
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_GEOMETRY = ("coord", "box", "real_atom_types")


def is_system(path: Path) -> bool:
    return os.path.isfile(path / "type.raw")


def files_of(system: Path) -> list[Path]:
    return sorted([*system.glob("*.raw"), *system.glob("nopbc"), *system.glob("set.*/*.npy")])


def read_system(system: Path, keys: LabelKeys) -> Iterator[Frame]:
    with reading(system):
        types = np.array(_words(system / "type.raw"), dtype=int)
        if not (system / "type_map.raw").is_file():
            raise UserError("it has no type_map.raw. Write one, with the element of each type on a line.")
        names = [name.capitalize() for name in _words(system / "type_map.raw")]
        if unknown := [name for name in names if name not in atomic_numbers]:
            raise UserError(f"type_map.raw has '{unknown[0]}'. Give a chemical symbol for each type.")
        elements = np.array([atomic_numbers[name] for name in names])
        periodic = not (system / "nopbc").exists()
    for folder in sorted(system.glob("set.*")) or [system]:
        with reading(folder):
            arrays = _arrays(folder, len(types))
            for rows in zip(*arrays.values(), strict=True):
                values = dict(zip(arrays, rows, strict=True))
                positions, box, own_types = (values.pop(name, None) for name in _GEOMETRY)
                kinds = types if own_types is None else own_types.astype(int)
                if periodic and box is None:
                    raise UserError("it has no box. Add one, or an empty file named nopbc beside type.raw.")
                if kinds.max() >= len(elements):
                    raise UserError(f"type {kinds.max()} is beyond the {len(elements)} of type_map.raw. Add its line.")
                real = kinds >= 0  # systems of mixed types are padded with type -1
                if "force" in values:
                    values["force"] = values["force"].reshape(-1, 3)[real]
                cell = box if periodic else np.zeros(9)
                yield make_frame(
                    elements[kinds[real]], positions.reshape(-1, 3)[real], cell, periodic, values, keys, EV
                )


def _words(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig").split()


def _arrays(folder: Path, atoms: int) -> dict[str, np.ndarray]:
    """Return each array with a row per frame."""
    arrays = {path.stem.lower(): np.load(path, mmap_mode="r") for path in folder.glob("*.npy")}
    texts = (path for path in folder.glob("*.raw") if not path.stem.startswith("type"))
    arrays = arrays or {path.stem.lower(): np.array(_words(path), dtype=float) for path in texts}
    if "coord" not in arrays:
        raise UserError("it has no coord.npy or coord.raw. Copy the system again.")
    frames = arrays["coord"].size // (3 * atoms)
    widths = {"coord": 3 * atoms, "force": 3 * atoms, "energy": 1, "box": 9, "virial": 9}
    for name, array in arrays.items():
        if not frames or array.size != frames * widths.get(name, array.size // frames):
            raise UserError(f"{name} has {array.size} numbers, for {frames} frames of {atoms} atoms. Write it again.")
    return {name: array.reshape(frames, -1) for name, array in arrays.items()}


FORMAT = Format("DeePMD system", is_system, read_system, files_of, version=0)
