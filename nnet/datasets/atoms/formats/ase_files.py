"""Whatever else ASE reads: trajectories, CIFs, POSCARs, and formats that we have not checked."""

import io
import warnings
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path

import ase
import ase.io
from ase.io.formats import UnknownFileTypeError, filetype

from nnet.datasets.atoms.formats.base import Format, Note, reading, unpacked, whole_text
from nnet.datasets.atoms.formats.extxyz import read_extxyz
from nnet.datasets.atoms.frame import Frame, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError
from nnet.files import version_of

CHECKED = ("traj", "db", "json", "cif", "vasp")  # by ASE's names. docs/reference/atomistic-data.md lists them
MAX_CIF_LENGTH = 2**28  # characters


def ase_format(path: Path) -> str | None:
    """Return ASE's name for the format of a file, or None if it has no reader for it."""
    return _ase_format(path, version_of(path))


@lru_cache(maxsize=2**17)  # ASE tries a hundred formats, and a folder's search asks twice
def _ase_format(path: Path, version: object) -> str | None:
    try:
        name = filetype(str(path.absolute()))
    except (UnknownFileTypeError, OSError, EOFError):
        return None
    if name == "espresso-out":  # ASE takes any .out for that, a scheduler's too
        return None
    return name if name in ase.io.formats.ioformats and ase.io.formats.ioformats[name].can_read else None


def read_cif(path: Path) -> list[ase.Atoms]:
    text = whole_text(path, MAX_CIF_LENGTH)
    with warnings.catch_warnings(action="ignore"):  # of settings that most files leave out
        structures = ase.io.read(io.BytesIO(text.encode()), ":", "cif")
    if not structures:
        raise UserError("it holds no structure. Copy it again, or leave it out.")
    for atoms in structures:
        if any(min(site.values()) < 0.99 for site in atoms.info.get("occupancy", {}).values()):
            raise UserError("a site is partly occupied. Give an ordered structure, or leave it out.")
    return structures


def read_frames(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    with reading(path):
        path.open("rb").close()  # ASE takes an unreadable file for one of unknown format
        format = ase_format(path)
        if format is None:
            raise UserError("not a format that ASE knows. Give the file its usual ending, such as .extxyz or .traj.")
    return read_extxyz(path, keys) if format in ("xyz", "extxyz") else _frames(path, format, keys)


def _frames(path: Path, format: str, keys: LabelKeys) -> Iterator[Frame | Note]:
    structures = _structures(path, format)
    for number in count():
        with reading(path, number, f"ASE cannot read it as {format}"):
            atoms = next(structures, None)
            if atoms is None:
                return
            frame = frame_from_atoms(atoms, keys)
        yield frame
        if number == 0 and format not in CHECKED:
            yield Note(
                f"ASE reads it as {format}, a format that is unchecked in nnet. "
                "Compare a frame's positions and labels with the file"
            )


def _structures(path: Path, format: str) -> Iterator[ase.Atoms]:
    if format == "cif":
        yield from read_cif(path)
    else:
        with unpacked(path) as plain:
            yield from ase.io.iread(plain, ":", format, do_not_split_by_at_sign=True)


ANY_FORMAT = Format("a format of ASE", ase_format, read_frames, version=3)
