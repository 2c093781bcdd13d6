"""VASP's OUTCAR, also of a run that crashed, still runs, or was appended to another."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import ase
import ase.io
import numpy as np
from ase.units import GPa

from nnet.datasets.atoms.formats.base import Format, Note, head, open_text
from nnet.datasets.atoms.formats.dft import vasp
from nnet.datasets.atoms.formats.dft.text import Section, numbers, open_lines, row, sections
from nnet.datasets.atoms.frame import Frame, fixed_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

_START = re.compile(r"\s*vasp\.\d.*\s+executed on")
_END = "General timing and accounting"
_HEADINGS = {
    "iteration": "-+ Iteration",
    "moment": r"number of electron +\S+ +magnetization",
    "banner": r"vasp\.\d",
    "start": "executed on",
    "potential": "POTCAR:",
    "dimensions": "k-points +NKPTS|number of dos|non local maximal|total plane-waves|max r-space|dimension x,y,z",
    "counts": "ions per type",
    "valences": "ZVAL   =",
    "setting": r"(?:NELM   |ICHARG |ISIF   |NELECT |NUPDOWN)= {2,}-?\d",  # as VASP aligns them, not as INCAR has them
    "stress": "in kB",
    "cell": "direct lattice vectors",
    "forces": r"POSITION +TOTAL-FORCE",
    "predicted": "ML FREE ENERGIE",
    "results": "FREE ENERGIE OF THE ION-ELECTRON SYSTEM",
    "free_energy": "free +energy +TOTEN",
    "energy": "energy +without entropy",
    "end": _END,
}
_ROWS = dict.fromkeys(("cell", "forces"), re.compile(r"(\s*-?(?:[\d*]|\.\d|NaN|Inf).*)"))
_NO_FORCES = "for which it has no positions and forces, as with NWRITE=0; vasprun.xml has them"


def is_outcar(path: Path) -> bool:
    if vasp.is_named(path, "outcar") or _START.match(head(path)):
        return True
    return "outcar" in path.name.lower() and "\n POTCAR:  " in head(path)  # its first lines were removed


def files_of(outcar: Path) -> list[Path]:
    """Return the output and, for a file named OUTCAR, the CONTCAR and POSCAR that say which atoms are fixed."""
    beside = ("CONTCAR", "POSCAR") if re.fullmatch(r"OUTCAR(\.(gz|bz2|xz))?", outcar.name) else ()
    return [outcar, *(path for name in beside for path in sorted(outcar.parent.glob(f"{name}*"))[:1])]


def read_outcar(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield the steps that DFT calculated. Raise `Unfinished` after the last if the calculation did not finish."""
    tally = vasp.Tally(keys)
    inputs = _structure_with_constraints(path)
    run = _Run(tally, _Header(inputs))
    recognised = False
    with open_lines(path) as lines:
        for section in sections(lines, _HEADINGS, _ROWS):
            recognised = True
            if section.name == "start" and run.header.potentials:
                yield from run.close()
                tally.restart()
                run = _Run(tally, _Header(inputs))
            elif "vasp." not in section.line:  # the next run may begin in the middle of a line
                yield from run.take(section)
        tally.finished |= _END in lines.rest
        yield from run.close()
    if not recognised and head(path).strip().count("\n"):
        yield Note("it is named like VASP's OUTCAR, but holds something else, and was left out")
        return
    yield from tally.ending()


def _structure_with_constraints(outcar: Path) -> ase.Atoms | None:
    for path in files_of(outcar)[1:]:
        with suppress(Exception), open_text(path) as file:  # a crash leaves the CONTCAR empty
            return ase.io.read(file, format="vasp")
    return None


@dataclass
class _Header:
    """What a run says before its first step. The properties are for when all of that has been read."""

    inputs: ase.Atoms | None
    settings: vasp.Settings = field(default_factory=vasp.Settings)
    potentials: list[str] = field(default_factory=list)
    valences: list[float] = field(default_factory=list)
    atoms: int | None = None
    ions_per_type: str = ""
    further_counts: list[int] = field(default_factory=list)

    def take(self, section: Section) -> None:
        line = section.line
        match section.name:
            case "potential":
                self.potentials.append(line.partition(":")[2])
            case "valences":
                self.valences += numbers(line.partition("=")[2], 2)
            case "counts":
                self.ions_per_type = self.ions_per_type or line.partition("=")[2].strip()
            case "dimensions" if self.ions_per_type:
                # With over ten kinds, Fortran begins its format again, and prints the other counts as dimensions.
                self.further_counts += map(int, re.findall(r"= *(\d+)", line))
            case "dimensions" if found := re.search(r"NIONS *= *(\d+)", line):
                self.atoms = int(found[1])
            case "setting":
                name, value = re.findall(r"(\w+) *= *(-?[\d.]+)", line)[0]
                setattr(self.settings, name.lower(), float(value))

    @cached_property
    def counts(self) -> list[int]:
        """The number of atoms of each kind."""
        if not re.fullmatch(r"[\d ]+", self.ions_per_type):
            raise UserError("its header gives no 'ions per type'. Read the run's vasprun.xml instead.")
        counts = [int(word) for word in self.ions_per_type.split()]
        if self.atoms is None or sum(counts) == self.atoms:
            return counts
        # Fields are four wide, so a count of 1000 or more joins the one before it.
        counts = [int(digits[::-1]) for digits in re.findall(r"\d{1,4}", self.ions_per_type[::-1])][::-1]
        return counts if sum(counts) == self.atoms else counts + self.further_counts

    @cached_property
    def elements(self) -> np.ndarray:
        # Each potential is named twice: in a list, and before its data.
        kinds = [vasp.element_of(title) for title in self.potentials]
        first, half = kinds[: len(self.counts)], len(kinds) // 2
        if len(first) < len(self.counts) or not (first == kinds[-len(first) :] or kinds[:half] == kinds[half:]):
            raise UserError(
                f"its {len(kinds)} POTCAR lines do not fit the {len(self.counts)} of 'ions per type'. "
                "Read the run's vasprun.xml instead."
            )
        return np.repeat(first, self.counts)

    @cached_property
    def valence(self) -> float | None:
        return float(np.dot(self.valences, self.counts)) if len(self.valences) == len(self.counts) else None

    @cached_property
    def fixed(self) -> np.ndarray | None:
        if self.inputs is None or not np.array_equal(self.inputs.numbers, self.elements):
            return None
        return fixed_atoms(self.inputs)


@dataclass
class _Run:
    """One run of VASP, as far as it has been read.

    A step's energy follows its forces, but comes before them in VASP 4 and the first versions of 5.
    """

    tally: vasp.Tally
    header: _Header
    step: dict[str, Section] = field(default_factory=dict)  # what was printed since the latest electronic step
    ionic_step: str = ""
    electronic_steps: int = 0
    predicted: bool = False  # the force field has made a step, which DFT may still calculate

    def take(self, section: Section) -> Iterator[Frame]:
        """Take in a section, and yield the frame that it completes."""
        match section.name:
            case "iteration":
                yield from self._end_step()
                number = section.line.partition("(")[0]
                self.electronic_steps = self.electronic_steps + 1 if number == self.ionic_step else 1
                self.ionic_step, self.predicted = number, False
            case "predicted":
                yield from self._end_step()
                self.tally.left_out[vasp.PREDICTED] += self.predicted
                self.predicted = True
            case "end":
                yield from self._end_step()
                self.tally.finished = True
            case "free_energy" | "energy" if "results" not in self.step:  # those of an electronic step
                pass
            case "forces" if "(ML)" in section.line:
                pass
            case "moment" | "stress" | "cell" | "forces" | "results" | "free_energy" | "energy":
                self.step[section.name] = section
                if section.name == "energy" and "forces" in self.step:
                    yield from self._end_step()
            case _:
                self.header.take(section)

    def close(self) -> Iterator[Frame]:
        """Yield the step in which the run was cut, if that is whole."""
        self.tally.left_out[vasp.PREDICTED] += self.predicted
        rows = self.step["forces"].rows if self.step.keys() >= {"forces", "energy"} else []
        if rows and len(rows) >= sum(self.header.counts) and "vasp." not in rows[-1][0]:
            yield from self._end_step()

    def _end_step(self) -> Iterator[Frame]:
        step, self.step = self.step, {}
        if "energy" not in step:
            self.tally.left_out[vasp.NO_ENERGY] += "forces" in step
            return
        if "forces" in step:
            yield from self._frames(step)
        else:
            self.tally.left_out[_NO_FORCES] += 1
        self.electronic_steps, self.predicted = 0, False

    def _frames(self, step: dict[str, Section]) -> Iterator[Frame]:
        header = self.header
        # The reciprocal vectors follow on each row, and may have overflowed.
        vectors = [" ".join(map(str, numbers(text, 9)[:3])) for (text,) in step["cell"].rows] if "cell" in step else []
        cell = vasp.block("lattice vectors", vectors, (3, 3), 9)
        # Further columns may give the forces and energies without the van der Waals term. The first have it.
        rows = [text for (text,) in step["forces"].rows]
        columns = vasp.block("forces", rows, (sum(header.counts), 9 if "w/o vdW" in step["forces"].line else 6), 6)
        texts = {
            "energy": _after("sigma->0)", step["energy"]),
            "free_energy": _after("TOTEN", step.get("free_energy", step["results"])),
        }
        if np.isnan(cell).any() or any("*" in text for text in (*rows, *texts.values())):
            self.tally.left_out[vasp.OVERFLOWED] += 1
            return
        values: dict[str, float | np.ndarray] = {name: row(text, 1)[0] for name, text in texts.items()}
        values["forces"] = columns[:, 3:6]
        if "stress" in step:
            kilobar = np.array(row(step["stress"].line.partition("kB")[2], 6, 5))
            values |= self.tally.stress(-kilobar[[0, 1, 2, 4, 5, 3]] * 1e-1 * GPa, header.settings)
        if "moment" in step and (moment := numbers(step["moment"].line.partition("magnetization")[2], 7)):
            values["magmom"] = moment[0] if len(moment) == 1 else np.array(moment)
        header.settings.valence = header.valence
        whole = vasp.Step(header.elements, columns[:, :3], cell, values, self.electronic_steps, header.fixed)
        yield from self.tally.frames(whole, header.settings)


def _after(label: str, section: Section) -> str:
    """Return the word that follows a label and its equals sign."""
    found = re.search(rf"{re.escape(label)} *= *(\S+)", section.line)
    if not found:
        raise UserError(f"a step's energies lack '{label} ='. Repair the step, or leave the file out.")
    return found[1]


FORMAT = Format("VASP's OUTCAR", is_outcar, read_outcar, files_of, is_calculation=True)
