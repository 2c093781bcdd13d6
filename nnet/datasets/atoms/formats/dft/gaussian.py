"""The log of Gaussian.

Gaussian computes in a standard orientation, but prints forces in that of the input. For over 50 atoms it prints the
positions in the standard orientation alone, and only the first step, whose input it echoes, can be read with forces.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.units import Bohr, Hartree

from nnet.datasets.atoms.formats.base import Format, Note, Unfinished, head
from nnet.datasets.atoms.formats.dft.runs import BROKEN, Run, read_runs, vectors
from nnet.datasets.atoms.formats.dft.text import NOT_CONVERGED, Section, is_finite, row, table
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

# The energy follows the pattern. Of those printed for a structure, the last is that of the method asked for.
_ENERGIES = {
    "scf": r"SCF Done: +E\(.*\) *=",
    "semiempirical": r"Energy=(?=.*NIter)",
    "external": "Recovered energy=",
    "casscf": "ITN=.* E=",
    "mp2": r"E2 *=.*EUMP2 *=|E\(2\) *=.*E\(MP2\) *=",
    "double_hybrid": r"E2\(.*\) *=.*=",
    "mp3": "E3 *=.*=",
    "mp4": r"E4\(.*=.*=",
    "mp5": "DEMP5 *=.*=",
    "amplitudes": r"DE\(Corr\) *=.*E\(C(?:ORR|orr)\) *=|Wavefunction amplitudes converged\. E\(C(?:orr|I)\) *=",
    "ci": r"DE\(CI\) *=.*E\(CI\) *=",
    "triples": r"(?:CCSD|QCISD|BD)\(T\) *= ",
    "excited": r"Total Energy, E\(.*\) *=",
    "oniom": "ONIOM: extrapolated energy *=",
    "counterpoise": "Counterpoise:? corrected energy *=",
}
_HEADINGS = _ENERGIES | {
    "start": "Entering (?:Gaussian System|Link 1 =)|Link1: +Proceeding to internal job",
    "echo": r"Charge *= *-?\d+ +Multiplicity *= *\d",
    "basis": "Standard basis:|General basis read",
    "atoms": r"NAtoms= *\d+ ",
    "input": "(?:Input|Z-Matrix) orientation:",
    "standard": "Standard orientation:",
    "not_met": ">+ Convergence criterion not met",
    "failed": "Convergence failure",
    "unstable": "The wavefunction has an? .*instability",
    "announced": "alpha-beta +T2 =|This state for optimization",
    "restored": r"\*+ Axes restored to original set",
    "forces": "Center +Atomic +Forces",
    "archive": r"1\\1\\GINC",
    "done": "Normal termination of Gaussian",
}
_ORIENTATION = re.compile(r" *(\d+) +(-?\d+) +(?:(\d+) +)?((?: *(?:-?\d*\.\d{6}|\*+)){3})\s*$")
_ROWS = {
    "echo": re.compile(r" *[A-Za-z\d][^\s,]*[ ,]+(?:-?\d+[ ,]+)?((?:-?\d*\.\d*(?:[ ,]+|$)){3})"),
    "input": _ORIENTATION,
    "standard": _ORIENTATION,
    "forces": re.compile(r" *\d+ +\d+ ((?: *(?:-?\d*\.\d{9}|\*+|NaN)){3})\s*$"),
}
_BANNER = re.compile(r"^ *(?:Entering (?:Gaussian System|Link 1 =)|This is part of the Gaussian\(R\))", re.MULTILINE)
_DUMMY, _TRANSLATION = -1, -2  # in place of an atomic number
_GHOST = "1000"  # an atomic type

_CURE = "Run Gaussian with Geom=PrintInputOrient or NoSymm"
NO_ORIENTATION = Note(f"a step with forces in the input orientation, but no positions in it, is left out. {_CURE}")
DISPLACED = Note("an SCF whose structure Gaussian did not print, as in numerical derivatives, is left out")
ONLY_FORCES = Note("forces that are printed without an energy are left out")
GROUND_STATE = Note("no forces are printed, so the energy is that of the ground state, not of an excited one")
OTHER_METHOD = Note("a job with another method or basis than the file's first is left out")


class _Structure(NamedTuple):
    numbers: list[int]
    positions: np.ndarray
    cell: np.ndarray  # one row for each periodic axis


@dataclass
class _Step:
    """A structure, and what has been printed for it so far, in eV and Å."""

    input: _Structure | None = None
    standard: _Structure | None = None
    energy: float | None = None
    excited_energy: float | None = None
    method: tuple[str, str] = ("", "")  # the functional, and the last of `_ENERGIES`
    cycles: int = 0  # SCF cycles that could each be the structure's own
    forces: np.ndarray | None = None
    unrestored_forces: np.ndarray | None = None  # printed without word of their orientation
    restored: bool = False  # the next forces are in the input's orientation
    has_derivatives: bool = False  # any further SCF is for a displacement
    announced: bool = False  # a further energy is due
    not_met: bool = False
    unconverged: bool = False


@dataclass
class _Log:
    """What the jobs of one file share."""

    level: tuple[str, ...] | None = None  # the method and basis of the first frame
    archived: bool = False


@dataclass
class _Job(Run):
    """Follows the sections of one job."""

    log: _Log = field(default_factory=_Log)
    step: _Step = field(default_factory=_Step)
    echo: np.ndarray | None = None  # the input's positions, until its step ends
    atoms: int | None = None
    basis: str = ""
    charge: int | None = None
    spin: int | None = None

    def follow(self, section: Section) -> Iterator[Frame | Note]:
        step = self.step
        match section.name:
            case "echo":
                if self.charge is None:  # further lines are of fragments or layers
                    self.charge, self.spin = map(int, re.findall(r"-?\d+", section.line)[:2])
                if section.rows and not self.numbers:
                    self.echo = table([vector.replace(",", " ") for (vector,) in section.rows], 3)
            case "basis":
                self.basis = self.basis or section.line.partition(" (")[0].strip()
            case "atoms" if self.atoms is None:
                self.atoms = int(section.line.partition("=")[2].split()[0])
            case "input" | "standard":
                if step.energy is not None or step.has_derivatives or step.standard is not None:
                    yield from self.end_step()
                structure = _structure(section)
                self.numbers = structure.numbers
                if section.name == "input":
                    self.step.input = structure
                else:
                    self.step.standard = structure
            case "not_met":
                step.not_met = True
            case "failed":
                step.unconverged = True
            case "unstable":
                step.cycles = 0
            case "announced" if not step.has_derivatives:
                step.announced = True
            case "restored":
                step.restored = True
            case "forces":
                self._forces(section)
            case "archive":
                self.log.archived = True
            case name if name in _ENERGIES:
                if step.has_derivatives:
                    yield DISPLACED
                else:
                    self._energy(section)

    def _energy(self, section: Section) -> None:
        step = self.step
        found = re.match(_ENERGIES[section.name], section.line.lstrip())
        assert found is not None
        energy = row("".join(found.string[found.end() :].split()[:1]), 1)[0] * Hartree
        step.announced = False
        step.restored = False
        if section.name == "excited":
            step.excited_energy = energy
            return
        functional = step.method[0]
        if section.name == "scf":
            functional = re.sub(r".*E\((?:RO|R|U)?|\) *=", "", found[0])
            step.cycles += not step.not_met and energy != step.energy
            step.unconverged, step.not_met = step.not_met, False
        elif section.name in ("oniom", "counterpoise"):  # these sum the cycles of their parts
            step.cycles = 1
            step.excited_energy = None
        step.energy = energy
        step.method = functional, section.name

    def _forces(self, section: Section) -> None:
        step = self.step
        forces = vectors(section, len(self.numbers), decimals=9) * Hartree / Bohr
        if step.forces is None and (step.restored or step.standard is None):
            step.forces = forces
        elif not step.has_derivatives:
            step.unrestored_forces = forces
        step.has_derivatives = True
        step.restored = False

    def end_step(self) -> Iterator[Frame | Note]:
        step, self.step = self.step, _Step()
        echo, self.echo = self.echo, None
        structure, forces = _in_one_orientation(step, echo)
        is_excited = step.has_derivatives and step.excited_energy is not None
        energy = step.excited_energy if is_excited else step.energy
        level = *step.method, self.basis, "excited" if is_excited else "ground"
        if step.unconverged and not step.has_derivatives:
            yield NOT_CONVERGED
        elif energy is None:
            if step.has_derivatives:
                yield ONLY_FORCES
        elif structure is None:
            yield NO_ORIENTATION if step.standard else BROKEN
        elif not self._is_sound(step, structure) or not is_finite(energy, forces, structure.positions, structure.cell):
            yield BROKEN
        elif step.has_derivatives and step.cycles > 1:
            yield DISPLACED
        elif self.log.level not in (None, level):
            yield OTHER_METHOD
        else:
            self.log.level = level
            if step.excited_energy is not None and not is_excited:
                yield GROUND_STATE
            cell = np.zeros((3, 3))
            cell[: len(structure.cell)] = structure.cell
            pbc = np.arange(3) < len(structure.cell)
            values = {"energy": energy, "forces": forces, "charge": self.charge, "spin": self.spin}
            frame = make_frame(structure.numbers, structure.positions, cell, pbc, values, self.keys, EV)
            yield replace(frame, unconverged=step.unconverged)

    def _is_sound(self, step: _Step, structure: _Structure) -> bool:
        counts = {len(each.numbers) for each in (step.input, step.standard) if each}
        lacks_line = step.announced if step.has_derivatives else step.restored
        return counts == {self.atoms or len(structure.numbers)} and not lacks_line

    def is_step_whole(self) -> bool:
        return self.step.unconverged or (self.step.forces is not None and is_finite(self.step.forces))


def _structure(section: Section) -> _Structure:
    """Read an orientation's table, without its dummy atoms."""
    rows = section.rows
    numbers = np.array([int(number) for _, number, _, _ in rows], dtype=int)
    if (numbers == 0).any() or any(kind == _GHOST for _, _, kind, _ in rows):
        raise UserError("the structure has ghost atoms (Bq), which no model takes. Leave the file out.")
    coordinates = table([vector for *_, vector in rows], 3, decimals=6)
    if not rows or [int(center) for center, *_ in rows] != list(range(1, len(rows) + 1)):
        coordinates[:] = math.nan
    is_atom = ~np.isin(numbers, (_DUMMY, _TRANSLATION))
    return _Structure(numbers[is_atom].tolist(), coordinates[is_atom], coordinates[numbers == _TRANSLATION][:3])


def _in_one_orientation(step: _Step, echo: np.ndarray | None) -> tuple[_Structure | None, np.ndarray | None]:
    """Return a structure and the forces that go with it, or no structure if the log holds no such pair."""
    if not step.has_derivatives:
        return step.input or step.standard, None
    if step.forces is not None and step.input:
        return step.input, step.forces
    if step.forces is None and step.unrestored_forces is not None:
        return _without_torque(step.input, step.standard, step.unrestored_forces), step.unrestored_forces
    if step.forces is None or step.standard is None or len(step.standard.cell) or echo is None:
        return None, None
    return step.standard._replace(positions=echo) if _is_turned(step.standard.positions, echo) else None, step.forces


def _without_torque(first: _Structure | None, second: _Structure | None, forces: np.ndarray) -> _Structure | None:
    """Return the orientation in which the forces clearly exert no torque, as those on a free molecule must."""
    if first is None or second is None or not first.positions.shape == second.positions.shape == forces.shape:
        return None
    if np.array_equal(first.positions, second.positions):
        return first
    one, other = (np.linalg.norm(np.cross(each.positions, forces).sum(axis=0)) for each in (first, second))
    return first if other > 30 * one + 0.01 else second if one > 30 * other + 0.01 else None


def _is_turned(positions: np.ndarray, others: np.ndarray) -> bool:
    """Whether two sets of positions differ only in their orientation, by Kabsch's superposition."""
    if positions.shape != others.shape or not is_finite(positions, others):
        return False
    source, target = (each - each.mean(axis=0) for each in (positions, others))
    left, _, right = np.linalg.svd(source.T @ target)
    return np.allclose(source @ left @ right, target, rtol=0, atol=1e-4)


def _repeats(frame: Frame, previous: Frame, roughly: bool) -> bool:
    """Whether a frame is the one before again: exactly, or roughly, as when a later job computes it anew."""
    assert frame.energy is not None and previous.energy is not None
    if not np.array_equal(frame.numbers, previous.numbers) or abs(frame.energy - previous.energy) > 1e-4:
        return False
    if roughly:
        return _is_turned(frame.positions, previous.positions)
    same_forces = frame.forces is None or previous.forces is None or np.array_equal(frame.forces, previous.forces)
    return same_forces and frame.energy == previous.energy and np.array_equal(frame.positions, previous.positions)


def read_log(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield a frame for each structure of each job, but a structure that a later job repeats (Opt Freq) only once."""
    log = _Log()
    held: Frame | None = None  # until it is known whether the next frame adds its forces
    is_oriented = True
    try:
        for item in read_runs(path, _HEADINGS, _ROWS, lambda _: _Job(keys, log=log)):
            if isinstance(item, Note):
                is_oriented &= item is not NO_ORIENTATION
                yield item
            elif held and _repeats(item, held, log.archived):
                held = item if held.forces is None and item.forces is not None else held
            else:
                yield from [held] if held else []
                held = item
    except Unfinished:
        yield from [held] if held else []
        raise
    if held:
        yield held
    elif not is_oriented:
        raise UserError(f"{path}: Gaussian printed forces in the input orientation, but no positions in it. {_CURE}.")


def is_log(path: Path) -> bool:
    return _BANNER.search(head(path)) is not None


FORMAT = Format("Gaussian log", is_log, read_log, is_calculation=True)
