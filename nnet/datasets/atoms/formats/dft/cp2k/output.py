"""CP2K's main output: each evaluation of the energy, with the cell, forces and stress that are printed for it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase.geometry import cell_to_cellpar, cellpar_to_cell
from ase.units import Bohr, Hartree

from nnet.datasets.atoms.formats.dft.cp2k.inputs import CHANGING_CELL, size_of
from nnet.datasets.atoms.formats.dft.text import CutShort, Lines, element_of, row, table
from nnet.errors import UserError

PRINTED_CELL_ERROR = 6e-4  # Å: cell vectors are printed with three decimals
_HEADING = re.compile(
    r"(?P<start>CP2K\| version string)|(?P<end>\*.*PROGRAM ENDED AT)|(?P<run_type>GLOBAL\| Run type)"
    r"|(?P<ensemble>MD(?:_PAR)?\| Ensemble [Tt]ype)|(?P<charge>(?:DFT|xTB)\| Charge  )|(?P<spin>DFT\| Multiplicity)"
    r"|(?P<cell>CELL\| Vector a)|(?P<periodic>(?:CELL|POISSON)\| Periodicity)|(?P<atoms>- Atoms:)"
    r"|(?P<positions>MODULE QUICKSTEP: +ATOMIC COORDINATES IN)"
    r"|(?P<converged>\*\*\* SCF run converged|outer SCF loop converged)"
    r"|(?P<failed>\*.*SCF run NOT converged|outer SCF loop FAILED|Leaving inner SCF loop)"
    r"|(?P<energy>ENERGY\| Total FORCE_EVAL)|(?P<forces>ATOMIC FORCES in|FORCES\| Atomic forces)"
    r"|(?P<stress>(?:NUMERICAL )?STRESS TENSOR (?=\[)|STRESS\| (?:Analytical|Numerical) stress tensor)"
    r"|(?P<strained>[*#].*NUMERICAL STRESS)|(?P<line_search>\*\*\* +CONJUGATE GRADIENTS)"
    r"|(?P<step>(?:MD|OPT)\| Step number|STEP NUMBER +=|-+ +Informations at step =)"
    r"|(?P<lengths>MD\| Cell lengths \[bohr\]|CELL LNTHS\[bohr\] +=)"
    r"|(?P<angles>MD\| Cell angles \[deg\]|CELL ANGLS\[deg\] +=)"
)


@dataclass
class Run:
    """What one start of the program prints of itself. A restart appends another run to the same output."""

    run_type: str = ""
    ensemble: str = ""
    method: str = ""
    numbers: list[int] = field(default_factory=list)
    positions: np.ndarray | None = None  # those at the start
    has_ghosts: bool = False
    cell: np.ndarray | None = None  # that at the start
    periodic: list[str] = field(default_factory=list)
    charge: float | None = None
    multiplicity: float | None = None
    has_numerical_stress: bool = False
    has_line_search: bool = False  # conjugate gradients
    finished: bool = False

    @property
    def has_fixed_cell(self) -> bool:
        is_known = self.run_type == "GEO_OPT" or bool(self.ensemble) or self.run_type.startswith("ENERGY")
        return is_known and self.ensemble != "REFTRAJ" and not CHANGING_CELL.search(self.ensemble)


@dataclass
class Evaluation:
    """One SCF, in eV and Å but for `hartrees`."""

    run: Run
    hartrees: float  # the energy, as the trajectory repeats it
    unconverged: bool
    cell: np.ndarray | None
    step: int | None = None  # of the dynamics or the optimisation, if this is its last evaluation
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None


def values_of(hartrees: float, forces: np.ndarray | None, stress: np.ndarray | None, run: Run) -> dict[str, Any]:
    """Return the values of a frame. With smearing, CP2K's energy is the free energy, to which the forces belong."""
    energies = dict.fromkeys(("energy", "free_energy"), hartrees * Hartree)
    return energies | {"forces": forces, "stress": stress, "charge": run.charge, "spin": run.multiplicity}


def pbc_of(periodic: list[str]) -> list[bool]:
    """Return the axes along which both the cell and the Poisson solver are periodic. CP2K's default is all."""
    return [all(axis in axes.upper() for axes in periodic) for axis in "XYZ"]


def refined(printed: np.ndarray, exact: np.ndarray | None) -> np.ndarray:
    """Return the cell with more digits if it is the one that was printed."""
    return exact if exact is not None and np.abs(exact - printed).max() < PRINTED_CELL_ERROR else printed


class Output:
    """One pass over a main output. `run` is the latest."""

    def __init__(self, lines: Lines) -> None:
        self.run = Run()
        self.has_run_without_energy = False
        self._lines = lines
        self._atoms = 0
        self._unconverged = False
        self._cell: np.ndarray | None = None  # the latest that is known
        self._is_new_cell = False
        self._cell_step: int | None = None
        self._lengths: list[float] = []
        self._evaluation: Evaluation | None = None

    def evaluations(self) -> Iterator[Evaluation]:
        with suppress(CutShort):
            for line in self._lines:
                if not (found := _HEADING.match(line.lstrip())):
                    continue
                kind, text = found.lastgroup, found.string[found.end() :]
                if self._evaluation and kind in ("energy", "start", "converged", "failed"):
                    yield self._evaluation
                    self._evaluation = None
                if kind in ("forces", "stress", "step", "lengths", "angles"):
                    if self._evaluation:
                        self._read_result(self._evaluation, kind, text)
                elif kind == "cell":
                    self._read_cell(line)
                else:
                    self._read_setting(kind, text)
        if self._evaluation:
            yield self._evaluation

    def forces_alone(self, atoms: int) -> list[np.ndarray | None]:
        """Return the tables of a file that holds only Quickstep's forces. One that was cut is None."""
        self.run.method = "QS"
        self._atoms = atoms
        tables: list[np.ndarray | None] = []
        with suppress(CutShort):
            for line in self._lines:
                if (found := _HEADING.match(line.lstrip())) and found.lastgroup == "forces":
                    tables.append(None)
                    tables[-1] = self._forces(found.string[found.end() :].strip())
        return tables

    def _read_setting(self, kind: str | None, text: str) -> None:
        run = self.run
        if kind == "start":
            self.run = Run()
            self._cell = self._cell_step = None
            self._unconverged = False
        elif kind == "end":
            run.finished = True
            self.has_run_without_energy |= not run.method
        elif kind == "run_type":
            run.run_type = text.strip()
        elif kind == "ensemble":
            run.ensemble = text.strip()
        elif kind == "charge":
            run.charge = row(text, 1)[0]
        elif kind == "spin":
            run.multiplicity = row(text, 1)[0]
        elif kind == "periodic" and text.strip() not in run.periodic:
            run.periodic.append(text.strip())
        elif kind == "atoms" and text.strip().isdecimal():
            self._atoms = int(text)
        elif kind == "positions" and not run.method:
            self._read_positions(text)
        elif kind in ("converged", "failed"):
            self._unconverged = kind == "failed"
        elif kind == "line_search":
            run.has_line_search = True
        elif kind == "strained":
            run.has_numerical_stress = True
        elif kind == "energy":
            self._read_energy(text)

    def _read_energy(self, text: str) -> None:
        found = re.match(r" *\( *(\w+) *\) energy [(\[](\S+)[)\]]:?(.*)", text)
        if not found:
            raise UserError("expected a method, a unit and an energy after 'Total FORCE_EVAL'. Copy the file again.")
        energy = row(found[3], 1)[0] * (1 if found[2] in ("a.u.", "hartree") else size_of(found[2]) / Hartree)
        is_known = self._is_new_cell or self.run.has_fixed_cell
        self._evaluation = Evaluation(self.run, energy, self._unconverged, self._cell if is_known else None)
        self.run.method = found[1]
        self._is_new_cell = False

    def _read_result(self, evaluation: Evaluation, kind: str, text: str) -> None:
        if kind == "forces":
            evaluation.forces = self._forces(text.strip())
        elif kind == "stress":
            rows = self._rows(3, r"(?i)\s*(?:STRESS\|)?\s*([xyz]) +([-\d*N].*)")
            if [axis.lower() for axis, _ in rows] != list("xyz"):
                raise UserError("the stress does not have the rows x, y and z. Copy the file again.")
            evaluation.stress = table([values for _, values in rows], 3, decimals=8) * -size_of(text.strip())
        elif kind == "step" and text.strip("- \n").isdecimal():
            evaluation.step = int(text.strip("- \n"))
        elif kind == "lengths":
            self._lengths = [length * Bohr for length in row(text, 3)]
            if self.run.ensemble == "NPT_I" and self.run.cell is not None:
                evaluation.cell = self.run.cell * (self._lengths / np.linalg.norm(self.run.cell, axis=1))[:, None]
        elif kind == "angles" and self._lengths and self.run.ensemble.endswith("_F"):
            evaluation.cell = self._cell = self._strained_cell(evaluation.step, row(text, 3))
            self._cell_step = evaluation.step

    def _strained_cell(self, step: int | None, angles: list[float]) -> np.ndarray | None:
        """Orient a cell of which only lengths and angles are printed. Each step applies a symmetric strain."""
        if self._cell is None or step is None or self._cell_step not in (None, step - 1):
            return None
        if not np.isfinite([*self._lengths, *angles]).all():
            return None
        deformation = np.linalg.solve(self._cell, cellpar_to_cell([*self._lengths, *angles]))
        axes, stretches, _ = np.linalg.svd(deformation)
        return self._cell @ (axes * stretches) @ axes.T

    def _read_cell(self, first: str) -> None:
        lines = [first, *self._lines.take(2)]
        rows = [
            re.match(rf" *CELL\| Vector {axis} \[(\w+)\]:(.*)\|.\| =(.*)", lines["abc".index(axis)]) for axis in "abc"
        ]
        found = [each for each in rows if each]
        if len(found) < 3:
            raise UserError("the cell does not have the vectors a, b and c. Copy the file again.")
        size = size_of(found[0][1])
        cell = table([each[2] for each in found], 3, decimals=3) * size
        # Since version 8, lengths and angles have more digits than the vectors.
        if any(re.search(r"\.\d{6}", each[3]) for each in found):
            lengths = table([each[3] for each in found], 1)[:, 0] * size
            angles = [row(line.rpartition(":")[2], 1)[0] for line in self._lines.take(3)]
            if not (
                np.isfinite([*lengths, *angles]).all() and np.allclose(angles, cell_to_cellpar(cell)[3:], atol=0.2)
            ):
                raise UserError("the cell's lengths and angles are not those of its vectors. Copy the file again.")
            cell = refined(cell, cellpar_to_cell([*lengths, *angles]))
        self._cell = cell
        self._is_new_cell = True
        if self.run.cell is None:
            self.run.cell = cell

    def _rows(self, count: int, pattern: str) -> list[tuple[str, ...]]:
        """Return the groups of a table's rows, which start within a few lines."""
        matches = re.compile(pattern).match
        first = next((line for _ in range(6) if matches(line := self._lines.next())), "")
        rows = [matches(line) for line in (first, *self._lines.take(count - 1))]
        if not all(rows):
            raise UserError(f"a table does not have its {count} rows. Copy the file again.")
        return [found.groups() for found in rows if found]

    def _atom_rows(self, pattern: str) -> list[tuple[str, ...]]:
        if not self._atoms:
            raise UserError("a table of atoms comes before the line '- Atoms:' that counts them. Copy the file again.")
        rows = self._rows(self._atoms, r"\s*(?:FORCES\|)?\s*(\d+) " + pattern)
        if [int(groups[0]) for groups in rows] != list(range(1, self._atoms + 1)):
            raise UserError(f"a table does not have one row for each of the {self._atoms} atoms. Copy the file again.")
        return [groups[1:] for groups in rows]

    def _read_positions(self, unit: str) -> None:
        rows = self._atom_rows(r" *\d+ +(\S+) +\d+ (.*)")
        values = table([text for _, text in rows], 5, decimals=6)
        self.run.positions = values[:, :3] * size_of(unit.strip())
        self.run.has_ghosts = bool((values[:, 3] == 0).any())
        self.run.numbers = [] if self.run.has_ghosts else [element_of(symbol) for symbol, _ in rows]

    def _forces(self, unit: str) -> np.ndarray | None:
        if self.run.method != "QS" or not self._atoms:  # the table then has more atoms than Quickstep counted
            return None
        if unit == "[a.u.]":
            rows = self._atom_rows(r" *\d+ +\S+ (.*)")
            return table([text for (text,) in rows], 3, decimals=8) * (Hartree / Bohr)
        return table([text for (text,) in self._atom_rows("(.*)")], 4)[:, :3] * size_of(unit)
