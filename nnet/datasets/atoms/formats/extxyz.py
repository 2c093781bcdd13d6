"""Extended and plain xyz. ASE's parser passes over too much in silence, so only its conventions are kept."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import ase
import numpy as np
from ase.constraints import FixAtoms
from ase.data import atomic_numbers
from ase.io.extxyz import set_calc_and_arrays

from nnet.datasets.atoms.formats.base import Format, ending, head, lines_of, open_text, reading
from nnet.datasets.atoms.formats.extxyz_comment import parse_comment, periodic_axes, truth_of, with_plain_exponents
from nnet.datasets.atoms.frame import MAX_ELEMENTS, PARTLY_HELD, Frame, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

MAX_VALUES = 20_000_000  # in one frame: its atoms times its columns
PLAIN = "species:S:1:pos:R:3"

# ASE's names for columns, by their names in lower case. Its calculators would take "stress" for the whole cell's.
_NAMES = {"species": "symbols", "pos": "positions", "move_mask": "move_mask", "tags": "tags", "stress": "Stress"}
_EXACT_NAMES = {"Z": "numbers", "charge": "charges"}
_TYPES: dict[str, tuple[Callable[[str], Any], Any, str]] = {
    "R": (float, np.float64, "a number"),
    "I": (int, np.int32, "a whole number"),
    "L": (truth_of, bool, "T or F"),
    "S": (str, object, "text"),
}
_GEOMETRY_KEYS = re.compile(rf"\b(lattice *=|pbc *=|properties *= *{PLAIN}(?!\S))", re.IGNORECASE)
_TRUNCATED = "the file ends inside this frame. It is truncated: copy it again, or remove the frame."
_FURTHER_COLUMNS = "the columns after the positions are ignored. To read them, name them in Properties="
_NUMERIC_SPECIES = "its species are numbers, and are read as atomic numbers. If they number types, write the symbols"
_NO_LATTICE = "it has no Lattice, so it is read without a cell. If '{}' is the cell, write that as Lattice="


class Column(NamedTuple):
    name: str
    type: str  # a key of `_TYPES`
    start: int
    width: int


def is_xyz(path: Path) -> bool:
    return ending(path) in (".xyz", ".extxyz")


def has_no_keys(path: Path) -> bool:
    """Whether the first frame is a bare geometry, with nothing that could be a label under any name."""
    lines = head(path).lstrip().splitlines()  # none if it cannot be read, which must be reported
    return len(lines) > 2 and "=" not in _GEOMETRY_KEYS.sub("", lines[1])


def read_extxyz(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    with reading(path):
        file = open_text(path)
    with file:
        lines = lines_of(file)
        for number in count():
            with reading(path, number):
                first = next(filter(None, map(str.strip, lines)), None)
                if first is None:
                    return
                frame = _frame(first, lines, keys)
            yield frame


def _frame(first: str, lines: Iterator[str], keys: LabelKeys) -> Frame:
    if not first.isdecimal() or len(first) > 60:
        raise UserError(f"expected a number of atoms, found {first[:60]!r}. Correct or remove that line.")
    if not int(first):
        raise UserError("no atoms. Remove the frame.")
    comment = next(lines, "")
    if not comment.endswith("\n"):
        raise UserError(_TRUNCATED)
    info = parse_comment(comment, keys)
    columns = _columns(info.pop("Properties", PLAIN))
    warnings: list[str] = []
    by_column = _words(lines, int(first), columns, warnings)
    arrays = {column.name: _array(column, by_column) for column in columns}
    numbers = _numbers(arrays, warnings)
    cell, pbc = _lattice(info, warnings)
    atoms = ase.Atoms(numbers, arrays.pop("positions"), cell=cell, pbc=pbc, info=info)
    if "initial_charges" in arrays:
        atoms.set_initial_charges(arrays.pop("initial_charges"))
    if "move_mask" in arrays:
        moves = arrays.pop("move_mask").astype(bool).reshape(len(atoms), -1)
        atoms.set_constraint(FixAtoms(mask=~moves.any(axis=1)))
        if (moves.any(axis=1) != moves.all(axis=1)).any():
            warnings.append(PARTLY_HELD)
            arrays["input_move_mask"] = moves  # predictions have their own
    set_calc_and_arrays(atoms, arrays)
    frame = frame_from_atoms(atoms, keys)
    frame.warnings += tuple(warnings)
    return frame


@lru_cache(maxsize=64)
def _columns(properties: str) -> tuple[Column, ...]:
    """Read the value of `Properties`."""
    fields = properties.strip().rstrip(":").split(":")
    columns: dict[str, Column] = {}
    start = 0
    for name, type, width in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        if type.upper() in _TYPES and re.fullmatch(r"0*[1-9]\d{0,17}", width):
            name = _EXACT_NAMES.get(name) or _NAMES.get(name.lower(), name)
            columns[name] = Column(name, type.upper(), start, int(width))
            start += int(width)
    if 3 * len(columns) != len(fields):
        raise UserError(f"Properties is '{properties[:80]}'. Give each name once, with a type and a width: {PLAIN}.")
    species = columns.get("numbers") or columns.get("symbols")
    if not (species and species.width == 1 and "positions" in columns and columns["positions"].width == 3):
        raise UserError(f"Properties is '{properties[:80]}'. It must have the species and positions: {PLAIN}.")
    return tuple(columns.values())


def _words(lines: Iterator[str], atoms: int, columns: Sequence[Column], warnings: list[str]) -> list[list[str]]:
    """Read a row for each atom, and return the words of each column. Stop at a row with other columns."""
    width = columns[-1].start + columns[-1].width
    if atoms * width > MAX_VALUES:
        raise UserError(
            f"it declares {atoms:,} atoms with {width:,} columns, and at most {MAX_VALUES:,} values are read in a "
            "frame. Check its first line and Properties."
        )
    words: list[str] = []
    line = ""
    for line in islice(lines, atoms):
        row = line.split()
        if len(row) != width:
            row = re.split(r"\s[#!]", line, maxsplit=1)[0].split()
            if len(row) < width and not line.endswith("\n"):
                raise UserError(_TRUNCATED)
            if len(row) < width or (len(row) > width and len(columns) > 2):
                raise UserError(
                    f"row {len(words) // width + 1} of its {atoms} atoms has {len(row)} columns, and Properties "
                    f"names {width}: {' '.join(row[:12])[:100]!r}. Correct one, or the number of atoms."
                )
            if len(row) > width and _FURTHER_COLUMNS not in warnings:
                warnings.append(_FURTHER_COLUMNS)
            row = row[:width]
        words += row
    if len(words) < atoms * width or (not line.endswith("\n") and _ends_inside_a_number(words[width - 1 :: width])):
        raise UserError(_TRUNCATED)
    return [words[place::width] for place in range(width)]


def _ends_inside_a_number(last_column: list[str]) -> bool:
    """Tell a cut from a missing final newline: programs write every row of a frame with the same decimals."""
    *earlier, last = (len(word.partition(".")[2]) for word in last_column)
    return len(set(earlier)) == 1 and earlier[0] >= 6 and last < earlier[0]


def _array(column: Column, by_column: Sequence[Sequence[str]]) -> np.ndarray:
    """Return a column's values, [atoms] or [atoms, width]."""
    convert, dtype, _ = _TYPES[column.type]
    words = by_column[column.start : column.start + column.width]
    try:
        values = [list(map(convert, each)) for each in words]
    except ValueError:
        values = [[_unusual(word, column, row) for row, word in enumerate(each)] for each in words]
    try:
        array = np.array(values, dtype)
    except OverflowError:
        array = np.array(values)
    return array[0] if column.width == 1 else np.ascontiguousarray(array.T)


def _unusual(word: str, column: Column, row: int) -> Any:
    convert, _, expected = _TYPES[column.type]
    try:
        return convert(with_plain_exponents(word))
    except ValueError:
        raise UserError(
            f"row {row + 1} of its atoms has '{word[:40]}' among the {column.name}, which is not {expected}. "
            "Correct or remove the frame."
        ) from None


def _numbers(arrays: dict[str, np.ndarray], warnings: list[str]) -> np.ndarray:
    """Take the atomic numbers out of the columns. A column `Z` counts before the species."""
    symbols = arrays.pop("symbols", np.array([]))
    if "numbers" in arrays:
        return arrays.pop("numbers")
    species = list(map(str, symbols.tolist()))
    if any(map(str.isdecimal, species)):
        warnings.append(_NUMERIC_SPECIES)
    return np.array(list(map(_atomic_number, species)))


@lru_cache(maxsize=1024)
def _atomic_number(species: str) -> int:
    """Read a symbol in any letter case, an atomic number, an isotope of hydrogen, or a site's name such as Cu1."""
    if re.fullmatch(r"\d{1,3}", species) and 0 < int(species) <= MAX_ELEMENTS:
        return int(species)
    # Only a symbol in its usual case may have a suffix: CA1 is more often carbon than calcium.
    site = re.fullmatch(r"([A-Z][a-z]?)[-+_\d]\S*", species)
    symbol = site[1] if site else species.capitalize()
    if symbol in ("D", "T"):
        return 1
    if symbol not in atomic_numbers:
        raise UserError(f"the species '{species[:40]}' is no chemical symbol. Write the element, such as Cu.")
    return int(atomic_numbers[symbol])


def _lattice(info: dict[str, Any], warnings: list[str]) -> tuple[np.ndarray, list[bool]]:
    """Take the cell and its periodic axes out of the keys."""
    pbc = periodic_axes(info.pop("pbc")) if "pbc" in info else ["Lattice" in info] * 3
    if "Lattice" not in info:
        cells = [key for key in info if key.lower() in ("cell", "box") and isinstance(info[key], np.ndarray)]
        warnings += map(_NO_LATTICE.format, cells)
        return np.zeros((3, 3)), pbc
    lattice = np.asarray(info.pop("Lattice"))
    if lattice.dtype.kind not in "if" or lattice.size != 9:
        raise UserError(f"Lattice is '{str(lattice)[:200]}'. Give nine numbers in quotes, a vector after another.")
    return lattice.reshape(3, 3), pbc


FORMAT = Format("extxyz", is_xyz, read_extxyz, version=3)
