"""The main output of CASTEP, the .castep file.

CASTEP appends to it, perhaps with other settings, so only its last run is read.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers
from ase.units import GPa

from nnet.datasets.atoms.formats.base import COMPRESSED, Format, Note, ending, head
from nnet.datasets.atoms.formats.dft.runs import BROKEN, Run, read_runs, vectors
from nnet.datasets.atoms.formats.dft.text import NOT_CONVERGED, Section, is_finite, open_lines, row
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys, voigt
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_START = re.compile(r"\| *(?:Welcome|Materials Studio).*CASTEP")
# In order of preference: the forces include any dispersion correction, and a metal's energy is extrapolated to 0 K.
_ENERGIES = {
    "zero_with_dispersion": r"NB dispersion corrected est\. 0K energy",
    "with_dispersion": "Dispersion corrected final energy",
    "zero": r"NB est\. 0K energy",
    "with_basis_correction": "Total energy corrected for finite basis set",
    "final": "Final energy",
}
_FREE_ENERGIES = {"free_with_dispersion": "Dispersion corrected final free energy", "free": "Final free energy"}
_HEADINGS = {
    **_ENERGIES,
    **_FREE_ENERGIES,
    "start": _START.pattern,
    "unit": r"output +(?:length|energy|force|pressure) unit +: +(?!(?:A|eV|eV/A|GPa)\s)\S",
    "search": "type of calculation +: transition state search",
    "mixture": "x +Mixture",
    "pair_potential": r"\*+ +PairParams",
    "charge": "net charge of system +:",
    "atoms": r"Total number of ions in cell += *\d+\s*$",
    "new_cell": r"Unit Cell\s*$",
    "cell": "Real Lattice",
    "new_fractions": r"Cell Contents\s*$",
    "fractions": "x +Element +Atom +Fractional coordinates of atoms",
    "cutoffs": "Calculating finite basis set correction",
    "failed": r"\*Warning\* max\. SCF cycles performed",
    "forces": r"\*+ [\w ]*Forces \*",
    "stress": r"\*+ [\w ]*Stress Tensor \*",
    "pressure": r"\* +Pressure:",
    "iteration": r"\w+: (?:starting|improving) iteration|Starting D?MD iteration",
    "done": "Total time +=",
}
_NUMBER = r" *(?:-?\d+\.\d+|\*{5,})"
_HELD = " ?\\(cons'd\\)"
_ROWS = {
    "cell": re.compile(rf"((?:{_NUMBER}){{3}}) (?:{_NUMBER}){{3}}\s*$"),
    "fractions": re.compile(rf" *x +([A-Z][a-z]?)\S* +\d+ ((?:{_NUMBER}){{3}}) +x"),
    "forces": re.compile(rf" *\* +[A-Z]\S* +\d+ ((?:{_NUMBER}(?:{_HELD})?){{3}}) *\*"),
    "stress": re.compile(rf" *\* +[xyz] ((?:{_NUMBER}){{3}}) +\*"),
}

NO_POSITIONS = Note("an SCF whose structure CASTEP did not print, as in finite displacements, is left out")
NO_STRESS = Note("CASTEP printed a pressure, but no stress tensor")
PARTLY_FIXED = Note("an atom is fixed along some axes only, and CASTEP may print its force along those as zero")
NO_FORCES = Note("some steps have no forces in it. Its .geom or .md file has them: name that file to read it instead")
EARLIER_RUNS = Note("the file holds several runs, and only the last is read. Split it to read the others")


@dataclass
class _Step:
    """What has been printed for a structure so far."""

    energies: dict[str, float] = field(default_factory=dict)
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    held: np.ndarray | None = None  # [atoms], the number of fixed axes
    tries_cutoffs: bool = False  # each gives an energy, and the last is at the run's own cutoff
    wants_stress: bool = False
    fault: Note | None = None


@dataclass
class _Run(Run):
    """Follows the sections of one run. A cell or coordinates that do not change are not printed again."""

    step: _Step = field(default_factory=_Step)
    atoms: int = 0
    structure: dict[str, np.ndarray] = field(default_factory=dict)  # "cell" and "fractions"
    due: set[str] = field(default_factory=set)  # those of them that are announced
    charge: float | None = None
    has_stress: bool = False

    def follow(self, section: Section) -> Iterator[Frame | Note]:
        step = self.step
        match section.name:
            case "unit" | "search" | "mixture":
                raise UserError(
                    f"'{' '.join(section.line.split())}': only CASTEP's default units, whole atoms and runs other "
                    "than transition state searches are read. Convert the file to extxyz."
                )
            case "pair_potential":
                raise UserError("the run uses a pair potential, so its energies are not those of DFT. Leave it out.")
            case "charge":
                self.charge = row(section.line.partition(":")[2], 1)[0]
            case "atoms":
                self.atoms = int(section.line.split()[-1])
            case "new_cell" | "new_fractions":
                self.due.add(section.name.removeprefix("new_"))
            case "cell" | "fractions":
                yield from self._structure(section)
            case "iteration":
                yield from self.end_step()
                self.structure["fractions"] = self.structure.get("fractions", np.full((1, 3), math.nan)) % 1
            case "cutoffs":
                step.tries_cutoffs = True
            case "failed":
                step.fault = NOT_CONVERGED
            case "forces":
                step.held = np.array([vector.count("cons'd") for (vector,) in section.rows])
                rows: list[tuple[str, ...]] = [(re.sub(_HELD, " ", vector),) for (vector,) in section.rows]
                step.forces = vectors(section._replace(rows=rows), self.atoms)
            case "stress":
                step.stress = voigt(vectors(section, 3) * GPa)
                self.has_stress = True
            case "pressure":
                step.wants_stress = True
            case _:
                yield from self._energy(section)

    def _structure(self, section: Section) -> Iterator[Frame | Note]:
        """Read the cell or the coordinates. After a relaxation they are printed again, with the final forces."""
        new = vectors(section, 3) if section.name == "cell" else vectors(section, self.atoms, 1)
        self.due.discard(section.name)
        if self.step.energies and not np.array_equal(new, self.structure.get(section.name, [])):
            yield from self.end_step()
        self.structure[section.name] = new
        if section.name == "fractions":
            if unknown := {symbol for symbol, _ in section.rows} - atomic_numbers.keys():
                raise UserError(f"the species '{min(unknown)}' names no element. Give it a chemical symbol.")
            self.numbers = [atomic_numbers[symbol] for symbol, _ in section.rows]

    def _energy(self, section: Section) -> Iterator[Frame | Note]:
        # With `iprint`, an SCF prints its estimate at 0 K for the first guess too. The step's follows its final energy.
        if section.name != "final" and (not self.step.energies or section.name in self.step.energies):
            return
        if section.name == "final" and self.step.energies:
            if self.step.tries_cutoffs and self.step.forces is None:
                self.step.energies.clear()
            else:
                yield from self.end_step()
                self.step.fault = NO_POSITIONS
        if self.due:
            self.structure |= dict.fromkeys(self.due, np.full((3, 3), math.nan))
            self.due.clear()
        self.step.energies[section.name] = row("".join(section.line.partition("=")[2].split()[:1]), 1)[0]

    def end_step(self) -> Iterator[Frame | Note]:
        step, self.step = self.step, _Step()
        energy = next((step.energies[name] for name in _ENERGIES if name in step.energies), None)
        free_energy = next((step.energies[name] for name in _FREE_ENERGIES if name in step.energies), energy)
        lacks_zero = free_energy != energy and not {"zero", "zero_with_dispersion"} & step.energies.keys()
        has_structure = len(self.structure) == 2 and is_finite(*self.structure.values())
        if step.fault:
            yield step.fault
        elif energy is None:
            if step.forces is not None or step.stress is not None:
                yield BROKEN
        elif lacks_zero or not has_structure or not is_finite(energy, free_energy, step.forces, step.stress):
            yield BROKEN
        else:
            if step.wants_stress and step.stress is None:
                yield NO_STRESS
            fixed = step.held == 3 if step.held is not None and step.held.any() else None
            if step.held is not None and (step.held % 3).any():
                yield PARTLY_FIXED
            values = {"energy": energy, "free_energy": free_energy, "forces": step.forces, "stress": step.stress}
            values["charge"] = self.charge
            cell = self.structure["cell"]
            positions = self.structure["fractions"] @ cell
            yield make_frame(self.numbers, positions, cell, True, values, self.keys, EV, fixed)

    def is_step_whole(self) -> bool:
        step = self.step
        needed = [step.forces, step.stress] if self.has_stress else [step.forces]
        return step.fault is NOT_CONVERGED or (all(each is not None for each in needed) and is_finite(*needed))


def read_output(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield a frame for each step of the file's last run."""
    with open_lines(path) as lines:
        runs = sum("CASTEP" in line and _START.match(line.lstrip()) is not None for line in lines)
    if runs > 1:
        yield EARLIER_RUNS
    starts = count(1)
    has_trajectory = len(files_of(path)) > 1
    for item in read_runs(path, _HEADINGS, _ROWS, lambda start: _Run(keys) if start and next(starts) >= runs else None):
        yield item
        if has_trajectory and isinstance(item, Frame) and item.forces is None:
            yield NO_FORCES


def files_of(output: Path) -> list[Path]:
    """Return the output, and the trajectories that repeat its steps."""
    seed = (output.with_suffix("") if output.suffix in COMPRESSED else output).stem
    beside = (output.with_name(seed + end + packed) for end in (".geom", ".md") for packed in ("", *COMPRESSED))
    return [output, *(file for file in beside if file != output and file.is_file())]


def is_output(path: Path) -> bool:
    """The name counts too, since a crash may leave the file empty."""
    return ending(path) == ".castep" or _START.search(head(path)) is not None


FORMAT = Format("CASTEP output", is_output, read_output, files_of, is_calculation=True, version=2)
