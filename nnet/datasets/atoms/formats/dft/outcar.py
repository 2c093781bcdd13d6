"""VASP's OUTCAR, also of a run that crashed, still runs, or was appended to another."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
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
    "atoms": r"number of dos.*NIONS",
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
    run = _Run(tally, inputs)
    recognised = False
    with open_lines(path) as lines:
        for section in sections(lines, _HEADINGS, _ROWS):
            recognised = True
            if section.name == "start" and run.potentials:
                run.close()
                tally.restart()
                run = _Run(tally, inputs)
            elif "vasp." not in section.line:  # the next run may begin in the middle of a line
                yield from run.take(section)
        tally.finished |= _END in lines.rest
    if not recognised and head(path).strip().count("\n"):
        yield Note("it is named like VASP's OUTCAR, but holds something else, and was left out")
        return
    run.close()
    yield from tally.ending()


def _structure_with_constraints(outcar: Path) -> ase.Atoms | None:
    for path in files_of(outcar)[1:]:
        with suppress(Exception), open_text(path) as file:  # a crash leaves the CONTCAR empty
            return ase.io.read(file, format="vasp")
    return None


@dataclass
class _Run:
    """One run of VASP, as far as it has been read."""

    tally: vasp.Tally
    inputs: ase.Atoms | None
    settings: vasp.Settings = field(default_factory=vasp.Settings)
    potentials: list[str] = field(default_factory=list)
    header: dict[str, Section] = field(default_factory=dict)
    step: dict[str, Section] = field(default_factory=dict)  # what was printed since the latest electronic step
    ionic_step: str = ""
    electronic_steps: int = 0
    predicted: bool = False  # the force field has made a step, which DFT may still calculate
    elements: np.ndarray | None = None
    fixed: np.ndarray | None = None

    def take(self, section: Section) -> Iterator[Frame]:
        """Take in a section, and yield the frame that it completes."""
        match section.name:
            case "iteration":
                self._drop_step()
                number = section.line.partition("(")[0]
                self.electronic_steps = self.electronic_steps + 1 if number == self.ionic_step else 1
                self.ionic_step, self.predicted = number, False
            case "potential":
                self.potentials.append(section.line.partition(":")[2])
            case "atoms" | "counts" | "valences":
                self.header[section.name] = section
            case "setting":
                name, value = re.findall(r"(\w+) *= *(-?[\d.]+)", section.line)[0]
                setattr(self.settings, name.lower(), float(value))
            case "predicted":
                self._drop_step()
                self.tally.left_out[vasp.PREDICTED] += self.predicted
                self.predicted = True
            case "forces" if "(ML)" in section.line:
                pass
            case "energy" if "results" in self.step:
                self.step["energy"] = section
                yield from self._frames()
                self.step, self.electronic_steps, self.predicted = {}, 0, False
            case "end":
                self._drop_step()
                self.tally.finished = True
            case "free_energy" if "results" not in self.step:  # that of an electronic step
                pass
            case _:
                self.step[section.name] = section

    def close(self) -> None:
        self.tally.left_out[vasp.PREDICTED] += self.predicted

    def _drop_step(self) -> None:
        self.tally.left_out[vasp.NO_ENERGY] += "forces" in self.step
        self.step = {}

    def _frames(self) -> Iterator[Frame]:
        step = self.step
        if "forces" not in step:
            self.tally.left_out[_NO_FORCES] += 1
            return
        rows = [text for (text,) in step["forces"].rows]
        elements = self._elements(len(rows))
        # The reciprocal vectors follow on each row, and may have overflowed.
        vectors = [" ".join(map(str, numbers(text, 9)[:3])) for (text,) in step["cell"].rows] if "cell" in step else []
        cell = vasp.block("lattice vectors", vectors, (3, 3), 9)
        columns = vasp.block("positions and forces", rows, (len(elements), 6), 6)
        # Where a second column gives the energies without the van der Waals term, the first has them with it.
        texts = {
            "energy": _after("sigma->0)", step["energy"]),
            "free_energy": _after("TOTEN", step.get("free_energy", step["results"])),
        }
        if np.isnan(cell).any() or any("*" in text for text in (*rows, *texts.values())):
            self.tally.left_out[vasp.OVERFLOWED] += 1
            return
        values: dict[str, float | np.ndarray] = {name: row(text, 1)[0] for name, text in texts.items()}
        values["forces"] = columns[:, 3:]
        if "stress" in step:
            kilobar = np.array(row(step["stress"].line.partition("kB")[2], 6, 5))
            values |= self.tally.stress(-kilobar[[0, 1, 2, 4, 5, 3]] * 1e-1 * GPa, self.settings)
        if "moment" in step and (moment := numbers(step["moment"].line.partition("magnetization")[2], 7)):
            values["magmom"] = moment[0] if len(moment) == 1 else np.array(moment)
        whole = vasp.Step(elements, columns[:, :3], cell, values, self.electronic_steps, self.fixed)
        yield from self.tally.frames(whole, self.settings)

    def _elements(self, atoms: int) -> np.ndarray:
        """Return the atomic numbers, from the header."""
        if self.elements is not None:
            return self.elements
        counts = self._counts()
        # Each potential is named twice: in a list, and before its data.
        kinds = [vasp.element_of(title) for title in self.potentials]
        first, half = kinds[: len(counts)], len(kinds) // 2
        if len(first) < len(counts) or not (first == kinds[-len(counts) :] or kinds[:half] == kinds[half:]):
            raise UserError(
                f"its {len(kinds)} POTCAR lines do not fit the {len(counts)} of 'ions per type'. "
                "Read the run's vasprun.xml instead."
            )
        vasp.check_rows("positions and forces", atoms, sum(counts))
        self.elements = np.repeat(first, counts)
        if "valences" in self.header:
            valences = numbers(self.header["valences"].line.partition("=")[2], 2)
            self.settings.valence = float(np.dot(valences, counts)) if len(valences) == len(counts) else None
        if self.inputs is not None and np.array_equal(self.inputs.numbers, self.elements):
            self.fixed = fixed_atoms(self.inputs)
        return self.elements

    def _counts(self) -> list[int]:
        """Return the number of atoms of each kind."""
        text = self.header["counts"].line.partition("=")[2].rstrip() if "counts" in self.header else ""
        if not re.fullmatch(r"[\d ]+", text):
            raise UserError("its header gives no 'ions per type'. Read the run's vasprun.xml instead.")
        counts = [int(word) for word in text.split()]
        if "atoms" in self.header and str(sum(counts)) != self.header["atoms"].line.split()[-1]:
            # Fields are four wide, so a count of 1000 or more joins the one before it.
            counts = [int(digits[::-1]) for digits in re.findall(r"\d{1,4}", text[::-1])][::-1]
        return counts


def _after(label: str, section: Section) -> str:
    """Return the word that follows a label and its equals sign."""
    found = re.search(rf"{re.escape(label)} *= *(\S+)", section.line)
    if not found:
        raise UserError(f"a step's energies lack '{label} ='. Repair the step, or leave the file out.")
    return found[1]


FORMAT = Format("VASP's OUTCAR", is_outcar, read_outcar, files_of, is_calculation=True)
