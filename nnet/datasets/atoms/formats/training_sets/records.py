"""What the training sets in text share: records that follow each other, and types that stand for elements."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from string import digits
from typing import TypeVar

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.formats.base import Note, lines_of, open_text, reading
from nnet.datasets.atoms.formats.dft.text import table
from nnet.datasets.atoms.frame import Frame
from nnet.errors import UserError

Record = TypeVar("Record")

TYPE_MAP = "type_map.raw"


def read_records(
    path: Path, split: Callable[[Iterable[str]], Iterator[Record]], parse: Callable[[Record], Iterable[Frame | Note]]
) -> Iterator[Frame | Note]:
    """Split a file's lines into a record for each frame, and parse each. An error names the file and the frame."""
    with reading(path):
        file = open_text(path)
    with file:
        records = split(lines_of(file))
        for number in count():
            with reading(path, number):
                if (record := next(records, None)) is None:
                    return
                results = list(parse(record))
            yield from results


def between(first: str, last: str, lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield the lines from each that starts with the word `first` up to the next `last`, without empty ones."""
    record: list[str] = []
    for line in lines:
        word = (line.split(None, 1) or ["#"])[0]
        if word.startswith("#"):
            continue
        if bool(record) == (word == first):
            raise UserError(
                f"expected '{last if record else first}', but found '{line.strip()[:60]}'. Correct the file there."
            )
        if word == last:
            yield record
            record = []
        else:
            record.append(line)
    if record:
        raise UserError(f"the file ends before this frame's '{last}'. Copy it again, or remove the frame.")


def stated_table(rows: Sequence[str], columns: int) -> np.ndarray:
    """Return rows of numbers, of which none may have overflowed."""
    if "*" in "".join(rows):
        raise UserError("a number overflowed into stars. Correct or remove the frame.")
    return table(rows, columns)


def elements_of(types: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the atomic number of each type, given the lines of a type_map.raw."""
    if types.max(initial=-1) >= len(names):
        raise UserError(f"type {types.max()} is beyond the {len(names)} of {TYPE_MAP}. Add its line.")
    # Fe1 and Fe2 are two types of iron.
    elements = np.array([atomic_numbers.get(name.rstrip(digits).capitalize(), -1) for name in names], dtype=int)[types]
    if (elements < 0).any():
        raise UserError(f"{TYPE_MAP} has '{names[types[elements.argmin()]]}'. Give a chemical symbol for each type.")
    return elements


def words_of(path: Path) -> list[str]:
    with open_text(path) as file:
        return file.read().split()
