"""Lines, numbers and tables as Fortran programs print them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.formats.base import Note, head, lines_of, open_text, reading
from nnet.datasets.atoms.frame import Frame
from nnet.errors import UserError

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[EeDd][-+]?\d+)?|\*+|[-+]?(?i:nan|inf(?:inity)?)")

NOT_CONVERGED = Note("a step whose SCF did not converge is left out")


class CutShort(Exception):
    """The file ends inside a block."""


def numbers(text: str, decimals: int | None = None) -> list[float]:
    """Return the numbers of a text that holds nothing else. A field that overflowed into stars is NaN.

    Numbers that ran together are parted at a sign or at stars and, if `decimals` is given, after so many decimals.
    """
    with suppress(ValueError):
        return [float(word) for word in text.split()]
    spaced = re.sub(r"(?<=[\d.])(?=-)|(?<=\*)(?!\*)|(?<!\*)(?=\*)", " ", text)
    if decimals is not None:
        spaced = re.sub(rf"(\.\d{{{decimals}}})(?=\d+\.)", r"\1 ", spaced)
    words = spaced.split()
    if not all(map(_NUMBER.fullmatch, words)):
        raise UserError(f"expected numbers, but found '{text.strip()[:80]}'. Correct the line, or copy the file again.")
    return [math.nan if "*" in word else float(word.lower().replace("d", "e")) for word in words]


def row(text: str, columns: int, decimals: int | None = None) -> list[float]:
    """Return exactly `columns` numbers. The stars of neighbouring fields join, so such a row is all NaN."""
    values = numbers(text, decimals)
    if len(values) < columns and "*" in text:
        return [math.nan] * columns
    if len(values) != columns:
        raise UserError(
            f"expected {columns} number{'s' * (columns != 1)}, but found '{text.strip()[:80]}'. "
            "Correct the line, or copy the file again."
        )
    return values


def table(rows: Sequence[str], columns: int, decimals: int | None = None) -> np.ndarray:
    """Return rows of numbers as an array of shape [rows, columns]."""
    with suppress(ValueError):
        return np.array([text.split() for text in rows], dtype=np.float64).reshape(len(rows), columns)
    return np.array([row(text, columns, decimals) for text in rows]).reshape(len(rows), columns)


class Lines:
    """The whole lines of an output, counted. A last line without its line break may be cut, and is kept in `rest`."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.number = 0  # of the line read last
        self.rest = ""
        self._lines = self._whole(lines)

    def _whole(self, lines: Iterator[str]) -> Iterator[str]:
        with suppress(EOFError):  # a compressed file may be cut too
            for self.number, line in enumerate(lines, 1):
                if line[-1] == "\n":
                    yield line
                else:
                    self.rest = line

    def __iter__(self) -> Iterator[str]:
        return self._lines

    def take(self, count: int) -> list[str]:
        """Return the next lines, or raise `CutShort`."""
        taken = list(islice(self._lines, count))
        if len(taken) < count:
            raise CutShort
        return taken

    def next(self) -> str:
        """Return the next line, or raise `CutShort`."""
        return self.take(1)[0]

    def table(self, rows: int, columns: int, decimals: int | None = None) -> np.ndarray:
        """Return the next lines as an array of shape [rows, columns], or raise `CutShort`."""
        return table(self.take(rows), columns, decimals)


@contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    """Yield a file's lines. An error in the block names the file and the line, and `CutShort` just ends the block.

    Raise `Unfinished` after the block, not in it.
    """
    with reading(path), open_text(path) as file, suppress(CutShort):
        lines = Lines(lines_of(file))
        try:
            yield lines
        except UserError as error:
            raise UserError(f"at or before line {lines.number}: {error}") from None


class Section(NamedTuple):
    """A line that a reader looks for, and the table under it."""

    name: str
    line: str
    rows: list[tuple[str, ...]]  # the groups of each row's pattern


def sections(
    lines: Iterable[str], headings: Mapping[str, str], rows: Mapping[str, re.Pattern[str]]
) -> Iterator[Section]:
    """Yield each line that starts, after its indent, with one of the patterns in `headings`.

    If `rows` has a pattern of the same name, the section holds the first run of lines that match it before the next
    heading. The caller counts them: a cut, or another program's message, leaves too few.
    """
    heading = re.compile("|".join(f"(?:{pattern})(?P<{name}>)" for name, pattern in headings.items()))
    section = None
    for line in lines:
        if section and (found := rows[section.name].match(line)):
            section.rows.append(found.groups())
            continue
        found = heading.match(line.lstrip())
        if section and (found or section.rows):
            yield section
            section = None
        if found and found.lastgroup:
            if found.lastgroup in rows:
                section = Section(found.lastgroup, line, [])
            else:
                yield Section(found.lastgroup, line, [])
    if section:
        yield section


@lru_cache(maxsize=1024)
def element_of(label: str) -> int:
    """Return the atomic number for a label that is a chemical symbol, or one with a mark: Fe, Fe2 or Fe_up."""
    symbol = re.split(r"[^A-Za-z]", label)[0].capitalize()
    if not atomic_numbers.get(symbol) or re.search("empty|ghost", label, re.IGNORECASE):
        raise UserError(f"the label '{label}' names no element. Use labels such as Fe or Fe2, and no ghost atoms.")
    return atomic_numbers[symbol]


def is_finite(*values: float | np.ndarray | None) -> bool:
    """Whether no value that is there overflowed, or stands for a broken table."""
    return all(value is None or np.isfinite(value).all() for value in values)


def finite(frame: Frame) -> Frame | Note:
    """Return the frame, or a note in its place if one of its numbers overflowed."""
    if is_finite(frame.positions, frame.cell, frame.energy, frame.forces, frame.stress):
        return frame
    return Note("left out steps in which a number is NaN or overflowed into stars")


def is_bare_geometry(path: Path) -> bool:
    """Whether a file that a calculation read or wrote exists, and is not an extxyz file with labels of its own."""
    return path.is_file() and not re.search(r"(?i)(energy|forces?)\w*\s*[=:]", head(path))
