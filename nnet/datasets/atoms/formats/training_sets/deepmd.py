"""DeePMD-kit's systems: `type.raw`, with folders `set.*` of NumPy arrays or with text files of a frame per line."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats.base import Format, Note, open_text, reading
from nnet.datasets.atoms.formats.dft.text import numbers
from nnet.datasets.atoms.formats.training_sets.records import TYPE_MAP, elements_of, words_of
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_GEOMETRY = ("coord", "box", "real_atom_types")
# DeePMD-kit gives these to its model, or weighs its loss by them.
_PER_ATOM = ("aparam", "spin", "efield", "charges", "magmoms", "force_mag")  # and whatever starts with "atom"
_UNUSED = ("fparam", "aparam", "spin", "efield", "atom_pref", "numb_copy")


def is_system(path: Path) -> bool:
    return os.path.isfile(path / "type.raw")


def files_of(system: Path) -> list[Path]:
    return sorted([*system.glob("*.raw"), *system.glob("nopbc"), *system.glob("set.*/*.npy")])


def read_system(system: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    types = _text_array(system / "type.raw")
    with reading(system):
        if not len(types) or not (np.isfinite(types).all() and (types == types.round()).all()):
            raise UserError("type.raw must have a whole number for each atom. Write it again.")
        if not (system / TYPE_MAP).is_file():
            raise UserError(f"it has no {TYPE_MAP}. Write one, with the element of each type on a line.")
        names = words_of(system / TYPE_MAP)
        periodic = not (system / "nopbc").exists()
    for name in names:
        if len(name) == 2 and name.isupper() and name.capitalize() in atomic_numbers:  # HO may mean a hydrogen
            yield Note(f"'{name}' in {TYPE_MAP} is taken for the chemical symbol {name.capitalize()}")
    for folder in sorted(filter(Path.is_dir, system.glob("set.*"))) or [system]:
        arrays = _arrays(folder)
        with reading(folder):
            by_frame = _by_frame(arrays, len(types))
            for name in sorted(arrays):
                if name not in by_frame:
                    yield Note(f"'{name}' has no row for each frame, and is not read")
                elif name in _UNUSED and name != keys.energy:
                    yield Note(f"DeePMD-kit trains with '{name}', but nnet does not use it unless a model names it")
            elements = None
            for rows in zip(*by_frame.values(), strict=True):
                values = dict(zip(by_frame, rows, strict=True))
                positions, box, own_types = (values.pop(name, None) for name in _GEOMETRY)
                if periodic and (box is None or not box.any()):
                    raise UserError("it has no box. Add one, or an empty file named nopbc beside type.raw.")
                if own_types is not None or elements is None:
                    kinds = (types if own_types is None else own_types).astype(int)
                    real = kinds >= 0  # systems of mixed types are padded with type -1
                    elements = elements_of(kinds[real], names)
                if "force" in values:
                    values["force"] = values["force"].reshape(-1, 3)[real]
                cell = box if periodic else np.zeros(9)
                frame = make_frame(elements, positions.reshape(-1, 3)[real], cell, periodic, values, keys, EV)
                frame.extras = _extras(values, real)
                yield frame


def _extras(values: dict[str, np.ndarray], real: np.ndarray) -> Extras | None:
    """Sort a frame's other arrays into keys and columns. The files are flat, so only a name tells which is which."""
    info = {}
    columns = {}
    for name, array in values.items():
        if (name in _PER_ATOM or name.startswith("atom")) and not array.size % len(real):
            rows = array.reshape(len(real), -1)[real]
            columns[name] = rows[:, 0] if rows.shape[1] == 1 else rows
        elif name not in ("energy", "force", "virial"):
            info[name] = np.array(array).squeeze()[()]
    return Extras.pack(info, columns)


def _text_array(path: Path) -> np.ndarray:
    with reading(path), open_text(path) as file:
        text = file.read()
        _refuse_cut_number(text)
        if "*" in text:
            raise UserError("a number overflowed into stars. Write the file again.")
        with suppress(ValueError):
            return np.array(text.split(), dtype=float)
        return np.array([number for line in text.splitlines() for number in numbers(line)])


def _refuse_cut_number(text: str) -> None:
    """Tell a cut from a missing final line break: a program that writes numbers in one form writes the last so too."""
    if text[-1:].isspace():
        return
    *earlier, last = [re.sub(r"^[-+]?\d*|(?<=[eE])[-+]", "", word) for word in text.rsplit(None, 9)[-9:]] or [""]
    lengths = set(map(len, earlier))
    if len(lengths) == 1 and len(last) < min(lengths) > 5:
        raise UserError("the file ends inside a number. Copy it again.")


def _arrays(folder: Path) -> dict[str, np.ndarray]:
    arrays = {}
    for path in folder.glob("*.npy"):
        with reading(path):
            arrays[path.stem.lower()] = np.load(path, mmap_mode="r")
    texts = (path for path in folder.glob("*.raw") if not path.stem.startswith("type"))
    return arrays or {path.stem.lower(): _text_array(path) for path in texts}


def _by_frame(arrays: dict[str, np.ndarray], atoms: int) -> dict[str, np.ndarray]:
    """Return each array that has a row for each frame, in that shape. The geometry and the labels must have one."""
    if "coord" not in arrays:
        raise UserError("it has no coord.npy or coord.raw. Copy the system again.")
    frames = arrays["coord"].size // (3 * atoms)
    widths = {"coord": 3 * atoms, "force": 3 * atoms, "energy": 1, "box": 9, "virial": 9, "real_atom_types": atoms}
    for name, width in widths.items():
        if name in arrays and (not frames or arrays[name].size != frames * width):
            raise UserError(
                f"{name} has {arrays[name].size} numbers, for {frames} frames of {atoms} atoms. Write it again."
            )
    return {name: array.reshape(frames, -1) for name, array in arrays.items() if not array.size % frames}


FORMAT = Format("DeePMD system", is_system, read_system, files_of)
