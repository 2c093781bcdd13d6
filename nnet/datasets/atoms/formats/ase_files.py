"""Whatever ASE reads: extxyz, trajectories, databases, the output of DFT codes."""

import io
import re
import warnings
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import ase
import ase.io
from ase.io.extxyz import read_extxyz
from ase.io.formats import UnknownFileTypeError, filetype

from nnet.datasets.atoms.formats.base import Format, ending, open_text, reading, unpacked
from nnet.datasets.atoms.frame import Frame, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

# In another letter case ASE would take these for the user's own keys, and lose the cell or the columns in silence.
_KEYS_OF_ASE = {key.lower(): key for key in ("Lattice", "Properties", "pbc", "species", "pos", "move_mask", "tags")}
# ASE refuses a stress or virial of six numbers, so these two are hidden from it under a capital letter.
_KEYS_OF_ASE |= {"stress": "Stress", "virial": "Virial"}
_KEY_OF_ASE = re.compile(rf"\b({'|'.join(_KEYS_OF_ASE)})(?=\s*[=:])", re.IGNORECASE)


def ase_format(path: Path) -> str | None:
    """Return ASE's name for the format of a file, or None if it has no reader for it."""
    try:
        name = filetype(str(path.absolute()))
    except (UnknownFileTypeError, OSError, EOFError):
        return None
    if name == "espresso-out":  # ASE takes any .out for that, a scheduler's too
        return None
    return name if name in ase.io.formats.ioformats and ase.io.formats.ioformats[name].can_read else None


def is_xyz(path: Path) -> bool:
    return ending(path) in (".xyz", ".extxyz")


def read_cif(path: Path) -> list[ase.Atoms]:
    with open_text(path) as file, warnings.catch_warnings(action="ignore"):  # of settings that most files leave out
        structures = ase.io.read(io.BytesIO(file.read().encode()), ":", "cif")
    if not structures:
        raise UserError("it holds no structure. Copy it again, or leave it out.")
    for atoms in structures:
        if any(min(site.values()) < 0.99 for site in atoms.info.get("occupancy", {}).values()):
            raise UserError("a site is partly occupied. Give an ordered structure, or leave it out.")
    return structures


def read_frames(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    structures = _read_xyz(path) if is_xyz(path) else _read_other(path)
    for number in count():
        with reading(path, number):
            atoms = next(structures, None)
            if atoms is None:
                return
            frame = frame_from_atoms(atoms, keys)
        yield frame


def _read_other(path: Path) -> Iterator[ase.Atoms]:
    format = ase_format(path)
    if format is None:
        raise UserError("not a format that ASE knows. Give the file its usual ending, such as .extxyz or .traj.")
    if format == "cif":
        yield from read_cif(path)
    else:
        with unpacked(path) as plain:
            yield from ase.io.iread(plain, ":", format, do_not_split_by_at_sign=True)


def _read_xyz(path: Path) -> Iterator[ase.Atoms]:
    """Hand ASE one frame at a time: on its own it stops in silence at a blank line, and decompresses twice."""
    with open_text(path) as file:
        for line in file:
            if not line.strip():
                continue
            if not line.strip().isdecimal():
                raise UserError(
                    f"expected a number of atoms, found {line.strip()[:60]!r}. Correct or remove that line."
                )
            lines = list(islice(file, int(line) + 1))
            if len(lines) <= int(line) or _ends_inside_a_number(lines):
                raise UserError("the file ends inside this frame. It is truncated: copy it again, or remove the frame.")
            lines[0] = _KEY_OF_ASE.sub(lambda match: _KEYS_OF_ASE[match[0].lower()], lines[0])
            atoms = next(read_extxyz(io.StringIO(line + "".join(lines)), 0))
            atoms.info = {key.lower() if key in ("Stress", "Virial") else key: x for key, x in atoms.info.items()}
            yield atoms


def _ends_inside_a_number(lines: list[str]) -> bool:
    """Tell a cut from a missing final newline: programs write every row of a frame with the same decimals."""
    if lines[-1].endswith("\n") or len(lines) < 3:
        return False
    *earlier, last = (len(line.split()[-1].partition(".")[2]) if line.strip() else 0 for line in lines[1:])
    return len(set(earlier)) == 1 and earlier[0] >= 6 and last < earlier[0]


XYZ = Format("extxyz", is_xyz, read_frames)
ANY_FORMAT = Format("a format of ASE", ase_format, read_frames)
