"""QM9's original files: one molecule each, in an xyz layout of its own that ASE misreads."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.formats.base import Format, reading, whole_text
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

COLUMNS = ("A", "B", "C", "mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "U0", "U", "H", "G", "Cv")
MAX_LENGTH = 2**20  # characters
_START = re.compile(rb"\W*\d+\s+gdb\s+\d+\s", re.IGNORECASE)


def is_original(path: Path) -> bool:
    if path.suffix.lower() != ".xyz":
        return False
    with reading(path), path.open("rb") as file:
        return _START.match(file.read(256)) is not None


def parse_original(content: bytes, keys: LabelKeys) -> Frame:
    """Return the molecule with the label in the file's unit, and its QM9 index as `sid`."""
    text = content.decode("utf-8-sig").replace("*^", "e")  # Mathematica's exponents
    (count,), (_, index, *values), *rows = filter(None, map(str.split, text.splitlines()))
    atoms = rows[: int(count)]
    if len(values) != len(COLUMNS) or len(atoms) < int(count) or any(len(row) != 5 for row in atoms):
        raise UserError(f"expected {len(COLUMNS)} properties, and {count} atoms with a charge. Copy the file again.")
    if any(len(row) == 5 and row[0].capitalize() in atomic_numbers for row in rows[int(count) :]):
        raise UserError(f"it has more rows of atoms than the {count} of its first line. Give one molecule per file.")
    if unknown := [row[0] for row in atoms if row[0].capitalize() not in atomic_numbers]:
        raise UserError(f"'{unknown[0]}' is no chemical symbol. Check that the file has its {count} rows of atoms.")
    properties = dict(zip(COLUMNS, map(float, values), strict=True)) | {"sid": int(index)}
    numbers = [atomic_numbers[row[0].capitalize()] for row in atoms]
    return make_frame(numbers, [row[1:4] for row in atoms], np.zeros(9), False, properties, keys)


def read_original(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    with reading(path):
        frame = parse_original(whole_text(path, MAX_LENGTH).encode(), keys)
    yield frame


FORMAT = Format("QM9 xyz", is_original, read_original)
