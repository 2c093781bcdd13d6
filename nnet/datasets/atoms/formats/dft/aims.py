"""The output of FHI-aims.

A relaxation prints each structure before its SCF cycle. Molecular dynamics and a socket's driver print it afterwards.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from ase.stress import full_3x3_to_voigt_6_stress

from nnet.datasets.atoms.formats.base import Format, Note, head
from nnet.datasets.atoms.formats.dft.runs import BROKEN, Run, read_runs, vectors
from nnet.datasets.atoms.formats.dft.text import NOT_CONVERGED, Section, element_of, is_finite, row, table
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_HEADINGS = {
    "start": "Invoking FHI-aims",
    "atoms": r"\| Number of atoms +: *\d+\s*$",
    "periodic": r"\| Number of lattice vectors +: *3",
    "electrons": "The structure contains.*total of",
    "ghost": r"empty +-?\d",
    "constraint": r"Found relaxation constraint for atom +\d+:",
    "cell": r"\| Unit cell:",
    "sites": r"\| Atomic structure:",
    "cycle": "Begin self-consistency loop",
    "again": (
        "Self-consistency cycle not yet converged - restarting mixer|Calculation of numerical stress completed"
        r"|(?:\| )?Components of the stress tensor \(for mathematical"
    ),
    "failed": r"\*.*(?:SELF-CONSISTENCY CYCLE DID NOT CONVERGE|SCF cycle not converged)",
    "energy": "Energy and forces in a compact form",
    "forces": "Total atomic forces",
    "stress": r"\| +(?:Analytical stress tensor - Symmetrized|Numerical stress tensor)",
    "pressure": r"\| +Pressure:",
    "correlated": r"\| Total [Ee]nergy after the post-s\.c\.f\.",
    "driven": "@ DRIVER MODE: Received positions",
    "next": "Updated atomic structure",
    "used": "(?:Final a|A)tomic structure .* used in the preceding time step",
    "done": "Have a nice day",
}
_STRUCTURE = re.compile(
    r"\s*(?:(lattice_vector)\s(.*)|(atom)\s(.*\S)\s+[A-Za-z]\S*|(?:velocity|constrain_|initial_).*)?\s*$"
)
_ROWS = {
    "cell": re.compile(r" *\|([-\d.* ]+)$"),
    "sites": re.compile(r" *\| *\d+: Species +(\S+)(.*)"),
    "energy": re.compile(r" *\| (Total energy|Electronic free energy).*?: *(\S+) eV"),
    "forces": re.compile(r" *\| *\d+((?: +(?:\S+E[-+]\d\d+|-?\d+\.\d+|\*+|NaN)){3})\s*$"),
    "stress": re.compile(r" *\| +[xyz] +([-\d*][-\d.*E+ ]*)\|"),
    "next": _STRUCTURE,
    "used": _STRUCTURE,
}

NO_POSITIONS = Note("a step whose structure FHI-aims did not print is left out")
NO_STRESS = Note("FHI-aims printed a pressure, but no stress tensor")
PARTLY_FIXED = Note("an atom is fixed along some axes only, and FHI-aims may print its force along those as zero")
CORRELATED = Note("the energy is that of the SCF cycle, without the correlation (MP2, RPA) that was computed after it")


@dataclass
class _Step:
    """A structure, and what has been printed for it so far."""

    positions: np.ndarray | None = None
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    again: bool = False  # another SCF cycle follows for the same structure, and replaces the results
    unconverged: bool = False
    wants_stress: bool = False


@dataclass
class _Run(Run):
    """Follows the sections of one run."""

    step: _Step = field(default_factory=_Step)
    atoms: int = 0
    cell: np.ndarray | None = None
    electrons: float | None = None
    fixed_axes: dict[int, set[str]] = field(default_factory=dict)

    def follow(self, section: Section) -> Iterator[Frame | Note]:
        step = self.step
        match section.name:
            case "cycle" if step.again:
                self.step = _Step(step.positions, stress=step.stress)
            case "cycle" if step.energy is not None or step.forces is not None:
                yield from self.end_step()
            case "again":
                step.again = True
            case "failed":
                step.unconverged = True
            case "energy":
                if step.energy is not None:  # the structure between two steps is lost
                    yield from self.end_step()
                energies = [number for name, number in section.rows if name == "Electronic free energy"]
                self.step.energy = row(energies[0], 1)[0] if energies else math.nan
            case "forces":
                step.forces = vectors(section, self.atoms)
            case "stress":
                if step.energy is not None and step.stress is not None and not step.again:
                    yield from self.end_step()
                self.step.stress = full_3x3_to_voigt_6_stress(vectors(section, 3))
            case "pressure":
                step.wants_stress = True
            case "correlated":
                yield CORRELATED
            case "driven" if step.energy is None:
                step.positions = None
            case "next":
                yield from self.end_step()
                self._structure(section)
            case "used":
                self._structure(section)
                yield from self.end_step()
            case _:
                self._input(section)

    def _input(self, section: Section) -> None:
        match section.name:
            case "atoms" if not self.numbers:
                self.atoms = int(section.line.split()[-1])
            case "periodic" if self.cell is None:
                self.cell = np.full((3, 3), math.nan)  # until it is printed
            case "electrons":
                self.electrons = row(section.line.partition("total of")[2].partition("electrons")[0], 1)[0]
            case "ghost":
                raise UserError("the structure has empty sites (ghost atoms), which no model takes. Leave it out.")
            case "constraint":
                atom, _, held = section.line.partition("atom")[2].partition(":")
                axes = "xyz" if "All coordinates fixed" in held else re.findall(r"\b[xyz]\b", held)
                self.fixed_axes.setdefault(int(atom) - 1, set()).update(axes)
            case "cell":
                self.cell = vectors(section, 3)
            case "sites":
                if not self.atoms or len(section.rows) != self.atoms:
                    self.numbers = [0]  # the run has begun, and all its steps are broken
                else:
                    self.numbers = [element_of(species) for species, _ in section.rows]
                self.step.positions = vectors(section, self.atoms, 1)

    def _structure(self, section: Section) -> None:
        """Read a block in the syntax of geometry.in. One at fixed volume may leave out the cell."""
        cell = [vector for is_cell, vector, _, _ in section.rows if is_cell]
        positions = [vector for _, _, is_atom, vector in section.rows if is_atom]
        if cell:
            self.cell = table(cell, 3) if len(cell) == 3 else np.full((3, 3), math.nan)
        self.step.positions = table(positions, 3) if len(positions) == self.atoms else np.full((1, 3), math.nan)

    def end_step(self) -> Iterator[Frame | Note]:
        step, self.step = self.step, _Step()
        if step.again or (step.unconverged and step.forces is None):
            yield NOT_CONVERGED
        elif step.energy is None:
            if step.forces is not None:
                yield BROKEN
        elif step.positions is None:
            yield NO_POSITIONS
        elif not (any(self.numbers) and is_finite(step.positions, self.cell, step.energy, step.forces, step.stress)):
            yield BROKEN
        else:
            if step.wants_stress and step.stress is None:
                yield NO_STRESS
            if step.forces is not None and any(len(axes) < 3 for axes in self.fixed_axes.values()):
                yield PARTLY_FIXED
            yield replace(self._frame(step, step.positions), unconverged=step.unconverged)

    def _frame(self, step: _Step, positions: np.ndarray) -> Frame:
        charge = None if self.electrons is None else round(sum(self.numbers) - self.electrons, 3) + 0.0
        values = {"energy": step.energy, "free_energy": step.energy, "forces": step.forces, "stress": step.stress}
        fixed = np.array([len(self.fixed_axes.get(atom, ())) == 3 for atom in range(self.atoms)])
        return make_frame(
            self.numbers,
            positions,
            np.zeros((3, 3)) if self.cell is None else self.cell,
            self.cell is not None,
            values | {"charge": charge},
            self.keys,
            EV,
            fixed if self.fixed_axes else None,
        )

    def is_step_whole(self) -> bool:
        step = self.step
        if step.unconverged:
            return True
        return step.positions is not None and step.forces is not None and is_finite(step.forces) and not step.again


def read_output(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield a frame for each step, with its electronic free energy, of which the forces are the derivative."""
    return read_runs(path, _HEADINGS, _ROWS, lambda _: _Run(keys))


FORMAT = Format("FHI-aims output", lambda path: "Invoking FHI-aims ..." in head(path), read_output, is_calculation=True)
