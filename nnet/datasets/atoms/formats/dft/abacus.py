"""ABACUS's running_*.log, with the MD_dump that holds the geometries of molecular dynamics."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.units import Bohr, GPa, Rydberg

from nnet.datasets.atoms.formats.base import COMPRESSED, Format, Note, Unfinished, head, lines_of, open_text, reading
from nnet.datasets.atoms.formats.dft.text import (
    NOT_CONVERGED,
    CutShort,
    Lines,
    element_of,
    finite,
    open_lines,
    row,
    table,
)
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_HEADING = re.compile(
    r"(?P<atoms>TOTAL ATOM NUMBER =)|(?P<scale>[Ll]attice constant \(Bohr\) =)|(?P<cell>Lattice vectors: \(C)"
    r"|(?P<positions>(?:DIRECT|CARTESIAN) COORDINATES)|(?P<md>STEP OF MOLECULAR DYNAMICS|MD STEP:)"
    r"|(?P<iteration>E_KohnSham)|(?P<energy>final etot is|#TOTAL ENERGY#)|(?P<final>!FINAL_ETOT_IS)"
    r"|(?P<failed>(?:!! ?)?(?i:convergence has not been achieved|SCF IS NOT CONVERGED))"
    r"|(?P<columns>atom +x +y +z +mag)|(?P<reciprocal>Reciprocal vectors: \(C)"
    r"|(?P<forces>#? ?TOTAL-FORCE)|(?P<stress>#? ?TOTAL-STRESS)|(?P<end>Finish +Time)"
    r"|(?P<model>(?:The esolver type has been set to :|#ENERGY SOLVER#) *(?:dp|lj|nep))|(?P<bands>NONSELF-CONSISTENT)"
)
_DECORATION = re.compile(r"[-><\s]*$|\s*(?:[Aa]toms?\s|Stress_x)")
_COMPARED = 8  # atoms whose forces show that a step of the log and one of MD_dump are the same


class _Geometry(NamedTuple):
    numbers: list[int]
    positions: np.ndarray
    cell: np.ndarray


@dataclass
class _Step:
    """One SCF, in eV and Å."""

    geometry: _Geometry | None  # None if the log does not print it
    number: int  # of the MD step
    energy: float | None
    unconverged: bool
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None


class _Log:
    """One pass over a log. The attributes hold what was printed last."""

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.finished = False
        self.is_md = False
        self.is_model = False
        self.is_bands = False
        self._atoms = 0
        self._scale = np.nan  # the lattice constant in Å, and the unit of the next two
        self._cell: np.ndarray | None = None
        self._cartesian: np.ndarray | None = None
        self._fractional: np.ndarray | None = None
        self._numbers: list[int] = []
        self._cell_end = 0  # the number of its last line
        self._has_moved = False
        self._number = 0
        self._numbers_follow = False  # early versions print an MD step's number after it, and not for every step
        self._iteration = ""
        self._step: _Step | None = None
        self._previous: _Step | None = None

    def steps(self) -> Iterator[_Step]:
        with suppress(CutShort):
            for line in self.lines:
                if not (found := _HEADING.match(line.lstrip())):
                    continue
                kind, text = found.lastgroup, found.string[found.end() :]
                if kind == "md" and self._step and not self.is_md:
                    self._numbers_follow = True
                if self._step and self._ends_step(self._step, kind):
                    self._previous, self._step = self._step, None
                    self._number += 1
                    yield self._previous
                self._read_section(kind, text, line)
        if self._step and (self.finished or self._is_whole(self._step)):
            yield self._step

    def _ends_step(self, step: _Step, kind: str | None) -> bool:
        # A hybrid functional has several SCFs before its forces, and the last counts.
        is_next_scf = kind in ("energy", "failed") and step.forces is not None
        return is_next_scf or kind in ("positions", "cell", "md")

    def _is_whole(self, step: _Step) -> bool:
        return step.forces is not None and (
            step.stress is not None or bool(self._previous and self._previous.stress is None)
        )

    def _read_section(self, kind: str | None, text: str, line: str) -> None:
        step = self._step
        if kind == "iteration":
            self._iteration = text
        elif kind == "atoms":
            self._atoms = _integer(text)
            self.finished = False
        elif kind == "scale":
            self._scale = row(text, 1)[0] * Bohr
        elif kind == "cell":
            self._cell = _lattice(self.lines)
            self._cell_end = self.lines.number
            self._has_moved = True
        elif kind == "columns" or (kind == "reciprocal" and self.lines.number > self._cell_end + 3):
            raise UserError("a table of coordinates or of lattice vectors has no heading. Copy the file again.")
        elif kind == "positions":
            self._read_positions(line)
        elif kind == "md":
            self.is_md = True
            self._number = _integer(text.strip(": ")) + self._numbers_follow
        elif kind == "energy":
            self._start_step(row(text.replace("eV", ""), 1)[0], unconverged=False)
        elif kind == "failed":
            self._start_step(row(self._iteration, 2)[1] if self._iteration else None, unconverged=True)
        elif kind in ("forces", "stress"):
            self._read_label(kind, text)
        elif kind == "final":
            self.finished = True
            energy = row(text.replace("eV", ""), 1)[0]
            # It has more digits than the last step's own line.
            if step and not self._previous and (step.energy is None or abs(energy - step.energy) < 1e-4):
                step.energy = energy
        self.finished |= kind == "end"
        self.is_model |= kind == "model"
        self.is_bands |= kind == "bands"

    def _start_step(self, energy: float | None, unconverged: bool) -> None:
        geometry = self._step.geometry if self._step else self._geometry()
        self._step = _Step(geometry, self._number, energy, unconverged)
        self._iteration = ""

    def _geometry(self) -> _Geometry | None:
        """Return the geometry if it is new. Where only the cell changed, the atoms moved with it."""
        has_moved, self._has_moved = self._has_moved, False
        if self._cell is None or not has_moved or (self.is_md and self._previous):
            return None
        if self._cartesian is not None:
            self._fractional = self._cartesian @ np.linalg.inv(self._cell)
            self._cartesian = None
        if self._fractional is None:
            return None
        cell = self._cell * self._scale
        return _Geometry(self._numbers, self._fractional @ cell, cell)

    def _rows(self, count: int) -> list[str]:
        """Return the rows of the table that starts after the next rules and column names."""
        if not count:
            raise UserError("a table comes before the line 'TOTAL ATOM NUMBER'. Copy the whole log again.")
        first = next(dropwhile(_DECORATION.match, self.lines), None)
        if first is None:
            raise CutShort
        return [first, *self.lines.take(count - 1)]

    def _atom_rows(self) -> list[list[str]]:
        rows = self._rows(self._atoms)
        if len(set(rows)) < len(rows):
            raise UserError("an atom is listed twice in a table. Copy the file again.")
        return [text.split() for text in rows]

    def _read_positions(self, heading: str) -> None:
        rows = self._atom_rows()
        positions = table([" ".join(words[1:4]) for words in rows], 3)
        self._numbers = [element_of(re.sub("^tau[cd]_", "", words[0])) for words in rows]
        self._has_moved = True
        if unit := re.search(r"UNIT = (.*) Bohr", heading):
            self._scale = row(unit[1], 1)[0] * Bohr  # this has more digits
            self._cartesian = positions
        else:
            self._cartesian, self._fractional = None, positions

    def _read_label(self, kind: str, unit: str) -> None:
        if self._step is None:  # as in orbital-free DFT, which prints only the final energy
            self._start_step(None, unconverged=False)
        assert self._step is not None
        if kind == "stress":
            if "kbar" not in unit.lower():
                raise UserError(f"the stress is in {unit.strip()}, and only kbar is read. Leave the file out.")
            rows = self._rows(3)
            stress = table(rows, 3) * (-0.1 * GPa)
            if np.abs(stress - stress.T).max() > 1e-3 * np.abs(stress).max() + 1e-4:
                raise UserError("the stress is not symmetric. Copy the file again, or leave it out.")
            self._step.stress = stress
        elif "eV/Ang" in unit or "Ry/Bohr" in unit:
            rows = [" ".join(words[1:]) for words in self._atom_rows()]
            self._step.forces = table(rows, 3) * (Rydberg / Bohr if "Ry" in unit else 1)


def _lattice(lines: Lines) -> np.ndarray:
    vectors = lines.table(3, 3)
    if np.isfinite(vectors).all() and np.linalg.matrix_rank(vectors) < 3:
        raise UserError("the lattice vectors span no volume. Copy the file again.")
    return vectors


def _integer(text: str) -> int:
    if not text.strip().isdecimal():
        raise UserError(f"expected a whole number, but found '{text.strip()[:80]}'. Copy the file again.")
    return int(text)


def read_log(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield a frame for each SCF, or in molecular dynamics for each step in MD_dump."""
    files = files_of(path)
    dump = next((file for file in files if _is_dump(file)), None)
    fixed = next((_fixed_atoms(file) for file in files[1:] if file.name.startswith("STRU")), None)
    frames = 0
    has_stress: set[bool] = set()
    md_steps: dict[int, _Step] = {}
    dump_has_forces = dump is not None and "FORCE" in head(dump)
    with open_lines(path) as lines:
        log = _Log(lines)
        for step in log.steps():
            if log.is_model:
                yield Note("left out, since its energies come from a fitted potential and not from DFT")
                return
            if log.is_bands or "_nscf" in path.name:  # it prints an energy, but not a self-consistent one
                continue
            has_stress.add(step.stress is not None)
            if dump and (log.is_md or "_md" in path.name):
                forces = step.forces[:_COMPARED].copy() if dump_has_forces and step.forces is not None else step.forces
                md_steps[step.number] = replace(step, forces=forces)
            elif log.is_md and step.geometry is None:
                yield Note("only the first step is read. Keep MD_dump beside the log: it has the other geometries")
            else:
                yield (frame := _frame(step, fixed, keys))
                frames += isinstance(frame, Frame)
    for dumped in _dumped_steps(dump, md_steps) if dump and md_steps else ():
        with reading(path):
            frame = dumped if isinstance(dumped, Note) else _frame(dumped, fixed, keys)
        yield frame
        frames += isinstance(frame, Frame)
    if len(has_stress) > 1:
        yield Note("the stress is not printed for every step")
    if not log.finished:
        raise Unfinished
    if not frames:
        yield Note("it has no self-consistent energy, as is usual for bands or a density of states")


def _frame(step: _Step, fixed: np.ndarray | None, keys: LabelKeys) -> Frame | Note:
    if step.unconverged and (step.forces is None or step.energy is None):
        return NOT_CONVERGED
    if step.geometry is None or step.energy is None:
        return Note("left out steps whose geometry or energy is not printed")
    if fixed is not None and len(fixed) != len(step.geometry.numbers):
        raise UserError("the STRU file of this calculation has another number of atoms. Restore it, or move it away.")
    values = {"energy": step.energy, "free_energy": step.energy, "forces": step.forces, "stress": step.stress}
    frame = make_frame(*step.geometry, True, values, keys, EV, fixed=fixed)
    return finite(replace(frame, unconverged=step.unconverged))


def _dumped_steps(dump: Path, steps: dict[int, _Step]) -> Iterator[_Step | Note]:
    """Give the log's steps their geometries. A restart appends to MD_dump, so the last of a repeated step counts."""
    with open_lines(dump) as lines:
        left = Counter(_integer(line[7:]) for line in lines if line.startswith("MDSTEP:"))
    numbers = sorted(left)
    period = min(np.diff(numbers), default=1)
    if any(number % period == 0 and number not in left for number in steps):
        yield Note("left out steps that are not in MD_dump")
    atoms = next((len(step.geometry.numbers) for step in steps.values() if step.geometry), 0)
    with open_lines(dump) as lines:
        for line in lines:
            if not line.startswith("MDSTEP:"):
                continue
            number = _integer(line[7:])
            left[number] -= 1
            if left[number]:
                continue
            try:
                geometry, forces = _dumped_step(lines, atoms)
            except CutShort:
                yield Note("MD_dump ends inside its last step, which is left out")
                return
            step = steps.get(number)
            if step is None or not _agree(forces, step.forces):
                yield Note("left out steps of MD_dump whose energy is not in the log, as after a restart")
            else:
                yield replace(step, geometry=geometry, forces=step.forces if forces is None else forces)


def _agree(dumped: np.ndarray | None, logged: np.ndarray | None) -> bool:
    return dumped is None or logged is None or np.allclose(dumped[: len(logged)], logged, rtol=1e-4, atol=1e-4)


def _dumped_step(lines: Lines, atoms: int) -> tuple[_Geometry, np.ndarray | None]:
    """Read a step of MD_dump. Without a stated unit, the lattice constant is in Bohr and is the unit of positions."""
    constant, heading = lines.take(2)
    if not (constant.startswith("LATTICE_CONSTANT:") and heading.startswith("LATTICE_VECTORS")):
        raise UserError("expected LATTICE_CONSTANT and LATTICE_VECTORS after MDSTEP. Copy the file again.")
    scale = row(constant[17:].replace("Angstrom", ""), 1)[0] * (1 if "Angstrom" in constant else Bohr)
    cell = _lattice(lines) * scale
    columns = lines.next()
    if columns.startswith("VIRIAL"):
        columns = lines.take(4)[-1]
    rows = [text.split(None, 2) for text in lines.take(atoms)]
    if not columns.startswith("INDEX") or [words[:-2] for words in rows] != [[str(atom)] for atom in range(atoms)]:
        raise UserError(f"the step does not have one row for each of the log's {atoms} atoms. Copy both files again.")
    values = table([words[2] for words in rows], 3 + 3 * ("FORCE" in columns) + 3 * ("VELOCIT" in columns))
    positions = values[:, :3] * (1 if "POSITION (Angstrom)" in columns else scale)
    geometry = _Geometry([element_of(words[1]) for words in rows], positions, cell)
    return geometry, values[:, 3:6] if "FORCE" in columns else None


def _fixed_atoms(stru: Path) -> np.ndarray | None:
    """Return which atoms of a STRU file are held along all three axes, or None if none is."""
    with reading(stru), open_text(stru) as file:
        lines = dropwhile(lambda line: not line.lstrip().startswith("ATOMIC_POSITIONS"), lines_of(file))
        atoms = [found[1] for line in lines if (found := re.match(r"\s*(?:[-+.\d]\S*\s+){3}([^#/]*)", line + " "))]
    fixed = np.array([re.search(r"(^|\bm\s+)0\s+0\s+0(?!\S)", flags) is not None for flags in atoms])
    return fixed if fixed.any() else None


def _is_log(path: Path) -> bool:
    return re.search(r"(?m)^ *READING (GENERAL|UNITCELL) INFORMATION", head(path)) is not None and path.suffix != ".md"


def _is_dump(path: Path) -> bool:
    return head(path).startswith("MDSTEP:")


def _beside(path: Path, *names: str) -> list[Path]:
    """Return the first of these files that exists, plain or compressed, as a list."""
    files = (Path(os.path.normpath(path.parent / f"{name}{packed}")) for name in names for packed in ("", *COMPRESSED))
    return list(filter(Path.is_file, files))[:1]


def files_of(log: Path) -> list[Path]:
    """Return the log, the MD_dump of molecular dynamics and, if atoms move, the STRU that says which are fixed."""
    is_md = "_md" in log.name or not log.name.startswith("running_")
    stru = ["../STRU"] if log.absolute().parent.name.startswith("OUT.") else []
    moves = re.search("_md|relax", log.name)
    return [log, *(_beside(log, "MD_dump") if is_md else ()), *(_beside(log, *stru, "STRU_ION_D") if moves else ())]


def _is_of_first_process(log: Path) -> bool:
    """With out_alllog, each process writes the same calculation into a log of its own."""
    rank = re.fullmatch(r"(running_[a-z-]+)_(\d+)\.log", log.name)
    return not (rank and int(rank[2]) > 1 and "DRANK = 1\n" not in head(log) and _beside(log, f"{rank[1]}_1.log"))


def _log_of(dump: Path) -> list[Path]:
    return _beside(dump, "running_md.log", "running_md_1.log")


def read_dump(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Read the calculation that an MD_dump belongs to."""
    if not (logs := _log_of(path)) or path not in files_of(logs[0]):
        raise UserError(f"{path}: ABACUS's MD_dump has no energies. Keep that name, and running_md.log beside it.")
    return read_log(logs[0], keys)


FORMAT = Format("ABACUS log", _is_log, read_log, files_of, _is_of_first_process, is_calculation=True)
DUMP = Format(
    "ABACUS MD_dump",
    _is_dump,
    read_dump,
    lambda dump: [dump, *(file for log in _log_of(dump) for file in files_of(log) if file != dump)],
    main_file=lambda dump: next((dump.with_name(log.name) for log in _log_of(dump)), dump),
    is_calculation=True,
)
