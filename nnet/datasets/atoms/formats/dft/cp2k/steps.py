"""The files that CP2K adds to at each step: positions, forces, cells and stresses."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet.datasets.atoms.formats.base import head
from nnet.datasets.atoms.formats.dft.cp2k.folder import TITLE
from nnet.datasets.atoms.formats.dft.cp2k.inputs import size_of
from nnet.datasets.atoms.formats.dft.text import Lines, element_of, open_lines, row, table
from nnet.errors import UserError

_SAME_ENERGY = 1e-5  # Hartree: a restart repeats its first step at least this closely


class Title(NamedTuple):
    """The second line of a frame."""

    step: int
    hartrees: float
    is_md: bool


class Block(NamedTuple):
    """A frame of an xyz file, not yet parsed."""

    title: Title
    lattice: tuple[str, str] | None  # the cell and pbc of FORMAT EXTXYZ
    rows: list[str]


def _blocks(lines: Lines) -> Iterator[Block]:
    atoms = None
    for line in lines:
        if line.isspace():
            continue
        atoms = atoms or line.strip()
        found = TITLE.match(lines.next()) if line.strip() == atoms and atoms.isdecimal() else None
        if not found:
            raise UserError(
                "expected a frame's number of atoms, the same in all, and then 'i = ..., E = ...'. "
                "A crash may have left half a frame here: remove it."
            )
        energy = row(found["energy"] or found["extended_energy"], 1)[0]
        is_md = bool(found["time"]) or found["extended_time"] not in (None, "0.000")
        title = Title(int(found["step"] or found["extended_step"]), energy, is_md)
        yield Block(title, (found["cell"], found["pbc"]) if found["cell"] else None, lines.take(int(atoms)))


def titles_of(path: Path | None) -> tuple[list[Title], bool]:
    """Return the titles of the whole frames, and whether the file ends after the last."""
    titles: list[Title] = []
    is_whole = path is None
    if path:
        with open_lines(path) as lines:
            for block in _blocks(lines):
                titles.append(block.title)
            is_whole = not lines.rest.strip()
    return titles, is_whole


def parsed(block: Block) -> tuple[list[int], np.ndarray]:
    """Return the atomic numbers, and the three numbers of each atom."""
    rows = [[*text.split(None, 1), "", ""] for text in block.rows]
    values = table([words[1] for words in rows], 3, decimals=10)
    return [element_of(words[0]) for words in rows], values


def not_replaced(titles: list[Title]) -> set[int]:
    """Return the frames that no restart has replaced. A run that starts anew, from elsewhere, replaces nothing."""
    kept: set[int] = set()
    latest: dict[int, int] = {}  # by step
    first = titles[0] if titles else None
    for index, title in enumerate(titles):
        if first and title.step <= first.step and abs(title.hartrees - first.hartrees) > _SAME_ENERGY:
            kept.update(latest.values())
            latest, first = {}, title
        latest[title.step] = index
    return kept | set(latest.values())


class Table:
    """A .cell or .stress file: nine numbers for each step."""

    def __init__(self, path: Path | None, columns: int, unit: str, titles: list[Title]) -> None:
        self._rows: dict[int, list[np.ndarray]] = defaultdict(list)
        self._frames = Counter(title.step for title in titles)
        if path is None:
            return
        with open_lines(path) as lines:
            size = size_of(stated[1] if (stated := re.search(r"(?:Ax|xx) \[(\w+)\]", head(path))) else unit)
            for line in lines:
                if line.strip() and not line.lstrip().startswith("#"):
                    step, _, *values = row(line, columns, decimals=10)
                    self._rows[int(step)].append(np.reshape(values[:9], (3, 3)) * size)

    def at(self, step: int, repeat: int) -> np.ndarray | None:
        """Return the row for the trajectory's `repeat`-th frame of this step, unless it is unclear which that is."""
        rows = self._rows.get(step, [])
        if len(rows) == self._frames[step]:
            return rows[repeat]
        return rows[0] if len(rows) > self._frames[step] and np.ptp(rows, axis=0).max() == 0 else None

    def constant(self, min_steps: int) -> np.ndarray | None:
        """Return the row that all steps have."""
        rows = [each for rows in self._rows.values() for each in rows]
        return rows[0] if len(self._rows) >= min_steps and np.ptp(rows, axis=0).max() == 0 else None


def read_blocks(path: Path, count: int) -> Iterator[Block]:
    """Yield the first frames. A run that is still going may have added more since they were counted."""
    with open_lines(path) as lines:
        yield from islice(_blocks(lines), count)


def read_forces(path: Path | None, wanted: list[Title]) -> Iterator[np.ndarray]:
    """Yield the forces under each of these titles, which are in the file in this order."""
    if path is None:
        return
    with open_lines(path) as lines:
        blocks = _blocks(lines)
        for title in wanted:
            block = next((block for block in blocks if block.title == title), None)
            if block is None:
                raise UserError("its steps are in another order than the positions. Keep one run in each file.")
            yield parsed(block)[1]
