"""Following an output that holds one or more runs, each a series of steps, of which the last may be cut short."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from nnet.datasets.atoms.formats.base import Note, Unfinished
from nnet.datasets.atoms.formats.dft.text import Lines, Section, open_lines, sections, table
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys

BROKEN = Note("a step with a missing line, or a number that overflowed, is left out")
NO_ENERGY = Note("the calculation gave no total energy, so it is left out")
EARLIER_RUN = Note("a run before the file's last did not finish; its complete frames are read")


@dataclass
class Run(ABC):
    """Follows the sections of one run of a program."""

    keys: LabelKeys
    numbers: list[int] = field(default_factory=list)  # empty until the structure is printed
    stopped: bool = False  # it ends in good order, but before its time

    @abstractmethod
    def follow(self, section: Section) -> Iterator[Frame | Note]:
        """Take in a section, and yield the step that it ends, if any."""

    @abstractmethod
    def end_step(self) -> Iterator[Frame | Note]:
        """Yield the step's frame, or why it has none, and begin the next."""

    @abstractmethod
    def is_step_whole(self) -> bool:
        """Whether the present step counts if the run is cut here."""


def read_runs(
    path: Path,
    headings: Mapping[str, str],
    rows: Mapping[str, re.Pattern[str]],
    new_run: Callable[[str], Run | None],
) -> Iterator[Frame | Note]:
    """Yield the frames of each run, and raise `Unfinished` after them if the last run did not finish.

    Args:
        path: The output.
        headings: As for `sections`. The one named "start" begins a run, and the one named "done" ends it.
        rows: As for `sections`.
        new_run: Takes the line that starts a run, or "" if there is none. It returns None for another program's run.
    """
    item: Frame | Note | None = NO_ENERGY
    with open_lines(path) as lines:
        for item in _follow(sections(chain(lines, _last_line(lines, headings["done"])), headings, rows), new_run):
            if item is not None:
                yield item
    if item is None:
        raise Unfinished
    if item is NO_ENERGY:
        yield item


def _last_line(lines: Lines, done: str) -> Iterator[str]:
    """Yield a last line that lacks its line break, if it ends the run."""
    if re.match(done, lines.rest.lstrip()):
        yield lines.rest


def _follow(found: Iterator[Section], new_run: Callable[[str], Run | None]) -> Iterator[Frame | Note | None]:
    """Yield the frames and notes, and then None if the last run did not finish."""
    run = new_run("")
    finished = False
    for section in found:
        if section.name == "start":
            if run and run.numbers:
                yield from run.end_step() if run.is_step_whole() else ()
                yield EARLIER_RUN
            run = new_run(section.line)
            finished &= run is None
        elif run and section.name == "done":
            yield from run.end_step()
            finished = not run.stopped
            run = new_run("")
        elif run:
            yield from run.follow(section)
            finished &= not run.numbers
    if not finished:
        yield from run.end_step() if run and run.is_step_whole() else ()
        yield None


def vectors(section: Section, count: int, column: int = 0, decimals: int | None = None) -> np.ndarray:
    """Return the vectors in one column of a section's rows, or NaN unless there are `count` of them."""
    if len(section.rows) != count or not count:
        return np.full((3, 3), math.nan)
    return table([groups[column] for groups in section.rows], 3, decimals)
