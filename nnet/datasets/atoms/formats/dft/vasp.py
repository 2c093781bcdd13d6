"""What VASP's OUTCAR and vasprun.xml share: which ionic steps are labels, and what is said of the others."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.formats.base import COMPRESSED, Note, Unfinished, head
from nnet.datasets.atoms.formats.dft.text import table
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

# Why steps are left out. Each follows "left out 3 steps".
PREDICTED = "that VASP's machine-learned force field predicted"
NO_ENERGY = "for which it has forces but no energy"
OVERFLOWED = "with a number that overflowed into stars"


def is_named(path: Path, name: str) -> bool:
    """Whether a file is called `name`, as "OUTCAR.gz" and "relax.OUTCAR" are, or is an empty "OUTCAR.relax1".

    The name decides before the content, since a crash may leave none.
    """
    own = (path.stem if path.suffix in COMPRESSED else path.name).lower()
    return own.endswith(name) or (own.startswith(name) and path.is_file() and not head(path))


def is_beside_output(path: Path) -> bool:
    """Whether a file lies in the folder of a VASP run. A training set there repeats the run's own steps."""
    names = (name + suffix for name in ("OUTCAR", "vasprun.xml") for suffix in ("", *COMPRESSED))
    return any(path.with_name(name).exists() for name in names)


def element_of(potential: str) -> int:
    """Return the atomic number in the title of a potential, such as "PAW_PBE Fe_pv 02Aug2007" or "H 1/r potential"."""
    found = re.match(r"\s*([A-Z][a-z]?)" if "1/r potential" in potential else r"\s*\S+\s+([A-Z][a-z]?)", potential)
    if not found or found[1] not in atomic_numbers:
        raise UserError(f"the potential '{potential.strip()[:60]}' names no element. Write its symbol there.")
    return atomic_numbers[found[1]]


def block(name: str, rows: Sequence[str], shape: tuple[int, int], decimals: int) -> np.ndarray:
    """Return a table that must have a given shape."""
    if len(rows) != shape[0]:
        raise UserError(
            f"a step has {len(rows)} rows of {name}, not {shape[0]}. "
            "Lines were lost, or another program wrote between them: repair the step, or leave the file out."
        )
    return table(rows, shape[1], decimals)


@dataclass
class Settings:
    """What a run's header says of its labels, under VASP's names."""

    nelm: float = math.inf
    icharg: float = 0
    isif: float = 2
    nupdown: float = -1
    pstress: float = 0
    nelect: float | None = None
    valence: float | None = None  # the electrons of the neutral system

    def totals(self) -> dict[str, float]:
        """Return the charge, and the multiplicity if the run fixes it."""
        totals = {"spin": self.nupdown + 1} if self.nupdown >= 0 else {}
        if self.nelect is not None and self.valence is not None:
            totals["charge"] = round(self.valence - self.nelect, 2) + 0.0
        return totals


class Step(NamedTuple):
    """An ionic step that DFT calculated, in eV and Å."""

    numbers: np.ndarray
    positions: np.ndarray
    cell: np.ndarray
    values: dict[str, float | np.ndarray]
    electronic_steps: int
    fixed: np.ndarray | None


class Tally:
    """Turns the steps of one file into frames, and counts what it has to leave out."""

    def __init__(self, keys: LabelKeys) -> None:
        self.left_out: Counter[str] = Counter()
        self.finished = False  # whether the latest run came to its end
        self._keys = keys
        self._frames = 0
        self._with_stress = 0
        self._notes: dict[str, None] = {}

    def note(self, text: str) -> None:
        self._notes[text] = None

    def restart(self) -> None:
        """Record that another run was appended to the file."""
        if not self.finished:
            self.note("a run did not finish before the next was appended; its complete frames were read")
        self.finished = False

    def stress(self, stress: np.ndarray | None, settings: Settings) -> dict[str, float | np.ndarray]:
        """Return the stress as a value of a step, if it is a label."""
        if stress is None:
            return {}
        if settings.isif == 1:
            self.note("the stress was left out, since with ISIF=1 only its trace is right")
            return {}
        if np.isnan(stress).any():
            self.note("a stress that overflowed into stars, or is NaN, was left out of its frame")
            return {}
        return {"stress": stress}

    def frames(self, step: Step, settings: Settings) -> Iterator[Frame]:
        """Yield the step's frame, if it is a label."""
        if settings.icharg >= 10:
            self.note("a run with ICHARG of 10 or more, as for bands, is not self-consistent and gives no labels")
            return
        values = step.values | settings.totals()
        frame = make_frame(step.numbers, step.positions, step.cell, True, values, self._keys, EV, fixed=step.fixed)
        frame.unconverged = step.electronic_steps >= settings.nelm
        self._frames += 1
        self._with_stress += "stress" in values
        yield frame

    def ending(self) -> Iterator[Note]:
        """Yield the notes, and raise `Unfinished` if the last run did not finish."""
        for reason, count in (+self.left_out).items():
            self.note(f"left out {count} step{'s' * (count != 1)} {reason}")
        if 0 < self._with_stress < self._frames:
            self.note("only some of its steps have a stress")
        if self.finished and not (self._frames or self._notes):
            self.note("the run has no ionic step with an energy, as after GW or BSE, and gives no labels")
        yield from map(Note, self._notes)
        if not self.finished:
            raise Unfinished
