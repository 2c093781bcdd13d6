"""The output of Quantum ESPRESSO's pw.x.

A run prints a summary with its structure. Each step then has an SCF cycle, its forces and stress, and the structure of
the next step. A file may hold several runs.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers
from ase.units import create_units

from nnet.datasets.atoms.formats.base import Format, Note, ending, head
from nnet.datasets.atoms.formats.dft.runs import BROKEN, Run, read_runs, vectors
from nnet.datasets.atoms.formats.dft.text import NOT_CONVERGED, Section, is_finite, row
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys, voigt
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_CODATA = create_units("2006")  # as in pw.x
RYDBERG: float = _CODATA["Ry"]
BOHR: float = _CODATA["Bohr"]

_HEADINGS = {
    "iteration": "iteration #",
    "accuracy": "estimated scf accuracy",
    "start": r"Program (?:PWSCF|\S+ +v\.)",
    "atoms": "number of atoms/cell",
    "electrons": "number of electrons +=",
    "threshold": "(?:scf )?convergence threshold +=",
    "alat": r"celldm\(1\)",
    "axes": "crystal axes:",
    "species": "atomic species +valence",
    "sites": r"site n\..*positions \((?:alat|a_0) units",
    "moved": "Atomic positions (?:from file used|read from)",
    "polaron": "Energy calculation for the neutral polaron",
    "scf_end": "End of self-consistent calculation",
    "converged": "convergence has been achieved",
    "failed": "(?:EXX )?convergence NOT achieved",
    "energy": "!!? +total energy +=",
    "charge": "! +total charge of GC-SCF",
    "potentiostat": "FCP: Total Charge",
    "refine": "EXX: now go back|NOW GO BACK TO REFINE",
    "refined": "EXX self-consistency reached",
    "bands": "End of band structure calculation",
    "forces": "Forces acting on atoms",
    "stress_begins": "Computing stress|entering subroutine stress",
    "stress": "total +stress",
    "volume": "new unit-cell volume",
    "cell": r"CELL_PARAMETERS *(?:\(.*\))?\s*$",
    "positions": r"ATOMIC_POSITIONS *(?:\(\w+\))?\s*$",
    "stopped": r"Maximum CPU time exceeded|Program stopped by user|Calculation (?:\(EXX\) )?stopped",
    "done": "JOB DONE|PWSCF +:.* CPU time, .* wall time",  # before version 4.2, the timings end a run
}
_NUMBER = r"(?:-?\d*\.\d+|\*+|NaN)"
_VECTOR = rf"({_NUMBER} *{_NUMBER} *{_NUMBER})"
_ROWS = {
    "axes": re.compile(r" *a\(\d\) = \((.*)\)"),
    "species": re.compile(r" *(\S+) +(\d+\.\d+) +[\d.*]+ +(\S*) *\("),
    "sites": re.compile(r" *\d+ +(\S+?) *tau\( *[\d*]+\) = \((.*)\)"),
    "forces": re.compile(rf" *atom *[\d*]+ type *\d+ +force = *{_VECTOR}\s*$"),
    "stress": re.compile(rf" *{_VECTOR} "),  # the columns in kbar follow
    "cell": re.compile(rf" *{_VECTOR}\s*$"),
    "positions": re.compile(rf" *([A-Za-z]\S*) +{_VECTOR}((?: +[01]){{3}})?\s*$"),
}

NO_POSITIONS = Note("a step whose positions pw.x did not print, as after a restart or under a driver, is left out")
NO_STRESS = Note("pw.x began to compute a stress, but printed none")
NO_LABELS = Note("a bands or nscf run has no total energy or forces, so it is left out")


@dataclass
class _Step:
    """A structure, and what has been printed for it so far, in eV and Å."""

    positions: np.ndarray | None = None
    fixed: np.ndarray | None = None
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    iterating: bool = False  # with `iprint`, old versions mark the energy of an iteration as they do the final one
    inner_energy: bool = False  # in a hybrid's cycle, the energy lacks the last update of exact exchange
    unconverged: bool = False
    wants_stress: bool = False
    fault: Note | None = None


@dataclass
class _Run(Run):
    """Follows the sections of one run."""

    step: _Step = field(default_factory=_Step)
    atoms: int = 0
    alat: float | None = None
    cell: np.ndarray | None = None
    next_cell: np.ndarray | None = None
    species: dict[str, tuple[float, str]] = field(default_factory=dict)  # each label's valence and element
    electrons: float | None = None
    charge: float | None = None
    spin: float | None = None
    threshold: float = math.inf
    has_stress: bool = False
    is_polaron: bool = False

    def follow(self, section: Section) -> Iterator[Frame | Note]:
        match section.name:
            case "atoms" | "electrons" | "threshold" | "alat" | "axes" | "species":
                self._summary(section)
            case "sites":
                yield from self._sites(section)
            case "volume":
                self.next_cell = np.full((3, 3), math.nan)  # until it is printed
            case "cell" if self.numbers:
                self.next_cell = vectors(section, 3) * self._length_unit(section.line)
            case "positions" if self.numbers:
                yield from self._move(section)
            case "scf_end" | "iteration" if self.step.energy is not None and not self.is_polaron:
                yield from self._repeat()
                self._result(section)
            case "bands":
                yield NO_LABELS
            case _:
                self._result(section)

    def _summary(self, section: Section) -> None:
        match section.name:
            case "atoms":
                atoms = _value(section.line)
                self.atoms = int(atoms) if math.isfinite(atoms) else 0
            case "electrons":
                self.electrons = _value(section.line)
                if spins := re.search(r"up: *([\d.]+), down: *([\d.]+)", section.line):
                    self.spin = round(abs(float(spins[1]) - float(spins[2])) + 1, 2)
            case "threshold":
                self.threshold = _value(section.line)
            case "alat":
                self.alat = _value(section.line) * BOHR
            case "axes" if self.alat is not None:
                self.next_cell = self.alat * vectors(section, 3)
            case "species":
                self.species = {label: (float(valence), element) for label, valence, element in section.rows}

    def _sites(self, section: Section) -> Iterator[Frame | Note]:
        """Read the summary's structure. A variable-cell run repeats it, with fewer digits, before its final SCF."""
        if not self.atoms or self.alat is None or self.next_cell is None:
            raise UserError("the summary lacks the number of atoms or the cell. Copy the file again.")
        if len(section.rows) != self.atoms:
            self.step.fault = BROKEN
            self.numbers = []
            return
        labels = [label for label, _ in section.rows]
        positions = vectors(section, self.atoms, 1) * self.alat
        cell, self.next_cell = self.next_cell, None
        if self.step.energy is None and _agree(self.step.positions, positions) and _agree(self.cell, cell):
            return
        yield from self.end_step()
        self.step.positions = positions
        self.cell = cell
        elements = {}
        for label in dict.fromkeys(labels):
            named = _element(label)
            stated = self.species.get(label, (0, ""))[1]
            elements[label] = atomic_numbers.get(stated) or named
            if not elements[label]:
                raise UserError(f"the species '{label}' names no element. Give it a chemical symbol in the file.")
            if elements[label] != named:
                yield Note(f"the species '{label}' is read as {stated}, the element of its pseudopotential")
        self.numbers = [elements[label] for label in labels]
        if self.electrons is not None and self.species.keys() >= set(labels):
            self.charge = round(sum(self.species[label][0] for label in labels) - self.electrons, 2) + 0.0

    def _length_unit(self, line: str) -> float:
        assert self.alat is not None
        if "=" in line:
            return _value(line.replace(")", " ")) * BOHR
        return BOHR if "bohr" in line else 1.0 if "angstrom" in line else self.alat

    def _move(self, section: Section) -> Iterator[Frame | Note]:
        yield from self.end_step()
        if self.next_cell is not None:
            self.cell, self.next_cell = self.next_cell, None
        positions = vectors(section, self.atoms, 1)
        assert self.cell is not None
        if "crystal" in section.line:  # by rows, as ASE does: a product of matrices rounds differently
            self.step.positions = np.array([np.dot(position, self.cell) for position in positions])
        else:
            self.step.positions = positions * self._length_unit(section.line)
        if any(if_pos for _, _, if_pos in section.rows):
            self.step.fixed = np.array([bool(if_pos) and "1" not in if_pos for _, _, if_pos in section.rows])

    def _repeat(self) -> Iterator[Frame | Note]:
        """Begin a second SCF, for which no structure was printed."""
        if self.step.forces is None and self.step.positions is not None:
            raise UserError(
                "a second SCF follows without forces or new positions, as in the output of QEHeat's all_currents.x, "
                "which does not say what structure each energy belongs to. Leave the file out."
            )
        yield from self.end_step()

    def _result(self, section: Section) -> None:
        step = self.step
        match section.name:
            case "iteration" | "scf_end":
                step.iterating = section.name == "iteration"
                step.energy = None
            case "energy" if not step.iterating:
                if step.forces is not None:
                    step.fault = BROKEN
                step.energy = _value(section.line) * RYDBERG
                step.inner_energy = False
            case "accuracy" if step.energy is not None:
                # With scf_must_converge=.false., pw.x calls any SCF converged. Both numbers are rounded.
                step.unconverged = _value(section.line.replace("<", "=")) > 1.1 * self.threshold + 1e-8
            case "converged":
                step.inner_energy = True
            case "refine":
                step.energy = None
            case "refined" if step.inner_energy:
                step.fault = BROKEN
            case "failed":
                step.fault = NOT_CONVERGED
            case "forces":
                step.forces = vectors(section, self.atoms) * RYDBERG / BOHR
            case "stress_begins":
                step.wants_stress = True
            case "stress":
                step.stress = voigt(vectors(section, 3)) * (-RYDBERG / BOHR**3)
                self.has_stress = True
            case "moved":
                step.positions = None
            case "charge":
                self.charge = _value(section.line)
            case "potentiostat":
                self.charge = None
            case "polaron":
                self.is_polaron = True
            case "stopped":
                self.stopped = True

    def end_step(self) -> Iterator[Frame | Note]:
        step, self.step = self.step, _Step()
        labels = {"energy": step.energy, "free_energy": step.energy, "forces": step.forces, "stress": step.stress}
        if step.fault:
            yield step.fault
        elif step.energy is None:
            if step.forces is not None or step.stress is not None:
                yield BROKEN
        elif step.positions is None or self.cell is None:
            yield NO_POSITIONS
        elif not is_finite(step.positions, self.cell, *labels.values()):
            yield BROKEN
        else:
            if step.wants_stress and step.stress is None:
                yield NO_STRESS
            values = labels | {"charge": self.charge, "spin": self.spin}
            frame = make_frame(self.numbers, step.positions, self.cell, True, values, self.keys, EV, step.fixed)
            yield replace(frame, unconverged=True) if step.unconverged else frame

    def is_step_whole(self) -> bool:
        step = self.step
        needed = [step.forces, step.stress] if step.wants_stress or self.has_stress else [step.forces]
        return step.fault is NOT_CONVERGED or (all(each is not None for each in needed) and is_finite(*needed))


def _value(line: str) -> float:
    """Return the number after the first equals sign."""
    return row("".join(line.partition("=")[2].split()[:1]), 1)[0]


def _agree(known: np.ndarray | None, rounded: np.ndarray) -> bool:
    return known is not None and known.shape == rounded.shape and np.allclose(known, rounded, atol=1e-4)


def _element(label: str) -> int:
    """Return the atomic number of a label such as "Fe2" or "c_h", or 0."""
    return atomic_numbers.get(label[:2].capitalize()) or atomic_numbers.get(label[0].upper(), 0)


def read_output(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield a frame for each converged SCF. The output of the suite's other programs is passed over."""
    return read_runs(path, _HEADINGS, _ROWS, lambda start: _Run(keys) if not start or "PWSCF" in start else None)


def is_output(path: Path) -> bool:
    """The name counts too, since a crash may leave the file empty."""
    return ending(path) == ".pwo" or re.search(r"^ *Program PWSCF", head(path), re.MULTILINE) is not None


FORMAT = Format("Quantum ESPRESSO output", is_output, read_output, is_calculation=True, version=2)
