"""ORCA's main output, and its .engrad file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols
from ase.units import Bohr, Hartree

from nnet.datasets.atoms.formats.base import (
    COMPRESSED,
    Format,
    Note,
    Unfinished,
    ending,
    head,
    lines_of,
    open_text,
    reading,
)
from nnet.datasets.atoms.formats.dft.text import (
    NOT_CONVERGED,
    CutShort,
    Lines,
    element_of,
    finite,
    is_bare_geometry,
    open_lines,
    row,
    table,
)
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_BANNER = "* O   R   C   A *"
_ENERGY = "FINAL SINGLE POINT ENERGY"
_MP2_GRADIENT = "The final MP2 gradient"
_GRADIENTS = ("CARTESIAN GRADIENT", "The cartesian gradient:", _MP2_GRADIENT)
_END = "****ORCA TERMINATED NORMALLY"
_END_OF_INPUT = "****END OF INPUT"
_HEADINGS: tuple[str, ...] = ("CARTESIAN COORDINATES (A", _ENERGY, *_GRADIENTS, _END, "Dispersion correction")
_HEADINGS += ("Total Charge  ", "Multiplicity           Mult", "* ", "|")
_DUMMIES = ("-", "DA", "X", "XX", "Xx")
_LINES_TO_INPUT = 600  # the output repeats its input after the credits
_SAME_ENERGY = 1e-8  # Hartree


@dataclass
class _Step:
    """What is printed for one geometry, in ORCA's units."""

    labels: list[str]
    positions: np.ndarray
    energy: float | None = None
    gradient: np.ndarray | None = None
    mp2_gradient: np.ndarray | None = None
    has_dispersion: bool = False
    has_ghosts: bool = False
    unconverged: bool = False
    is_from_input: bool = False
    is_closed: bool = False  # a further energy came, so what follows is of another geometry or method
    charge: float | None = None
    multiplicity: float | None = None


def read_output(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield a frame for each geometry that has a final energy."""
    engrad_path = next((file for file in files_of(path)[1:] if ending(file) == ".engrad"), None)
    engrad = None
    if engrad_path:
        with suppress(UserError):  # a crash may leave it empty, and the output is enough
            engrad = _engrad(engrad_path)
    frames = 0
    has_gradients = False
    has_engrad_energy = False
    with open_lines(path) as lines:
        output = _Output(lines)
        for step in output.steps():
            if isinstance(step, Note):
                yield step
                continue
            if step.gradient is None and not step.has_dispersion:
                step.gradient = step.mp2_gradient
            if engrad and _is_same(step, engrad):
                has_engrad_energy = True
                # After an optimisation, the .engrad has the last energy with the gradient of the step before.
                if step.gradient is None and not has_gradients:
                    step.gradient = engrad.gradient
            has_gradients |= step.gradient is not None or step.mp2_gradient is not None
            if step.gradient is None and step.mp2_gradient is not None:
                yield Note("left out MP2 gradients, which may lack the dispersion correction. An .engrad file has it")
            frame = _frame(step, keys)
            frames += isinstance(frame, Frame)
            yield frame
    if engrad and not frames and output.finished and _is_same(output.without_geometry, engrad):
        yield _frame(replace(engrad, charge=output.charge, multiplicity=output.multiplicity), keys)
        return
    if output.without_geometry:
        yield Note("left out energies whose geometry is not printed. Run without MiniPrint, or with EnGrad")
    if not output.finished:
        raise Unfinished
    if engrad and not has_engrad_energy:
        yield Note("left out the .engrad file beside it, whose energy is not in this output. Name that file to read it")
    if not frames:
        yield Note("it has no geometry that can be read with a final energy")


def _is_same(step: _Step | None, engrad: _Step) -> bool:
    if step is None or step.energy is None or engrad.energy is None:
        return False
    return abs(step.energy - engrad.energy) < _SAME_ENERGY and len(step.labels) in (0, len(engrad.labels))


def _frame(step: _Step, keys: LabelKeys) -> Frame | Note:
    if step.energy is None:
        return Note("left out geometries that have no final energy")
    if step.has_ghosts or any(label == "Q" or label.endswith((":", ">")) for label in step.labels):
        return Note("left out geometries with ghost atoms or embedding charges")
    if step.unconverged and step.gradient is None:
        return NOT_CONVERGED
    real = np.array([label not in _DUMMIES for label in step.labels])
    values = {
        "energy": step.energy * Hartree,
        "free_energy": step.energy * Hartree,
        "forces": None if step.gradient is None else step.gradient[real] * (-Hartree / Bohr),
        "charge": step.charge,
        "spin": step.multiplicity,
    }
    numbers = [element_of(label) for label in step.labels if label not in _DUMMIES]
    frame = make_frame(numbers, step.positions[real], np.zeros((3, 3)), False, values, keys, EV)
    return finite(replace(frame, unconverged=step.unconverged))


class _Output:
    """One pass over a main output. The attributes hold what was printed last."""

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.finished = False
        self.charge: float | None = None
        self.multiplicity: float | None = None
        self.without_geometry: _Step | None = None  # an energy that has no coordinates of its own
        self._step: _Step | None = None
        self._input: list[str] = []

    def steps(self) -> Iterator[_Step | Note]:
        with suppress(CutShort):
            for line in self.lines:
                if not (text := line.lstrip()).startswith(_HEADINGS):
                    continue
                if text.startswith("CARTESIAN COORDINATES (ANGSTROEM)"):
                    self.finished = False
                    last, self._step = self._step, None
                    if last and last.energy is not None and not last.is_from_input:
                        yield last
                    self._step = self._geometry()
                    # A basis-set extrapolation prints its geometry once for each basis.
                    is_new = last and not (last.is_from_input or np.array_equal(last.positions, self._step.positions))
                    if last and last.energy is None and is_new:
                        yield last
                elif note := self._read_section(text):
                    yield note
        last = self._step
        if last is None or (last.is_from_input and last.is_closed):
            return
        if self.finished or (last.gradient is not None and last.energy is not None):
            yield last

    def _read_section(self, text: str) -> Note | None:
        step = self._step
        if text.startswith("|"):
            if echoed := re.match(r"\| *\d+>(.*)", text):
                self._input.append(echoed[1].partition("#")[0].strip())
            if _END_OF_INPUT in text and step is None:
                self._step = _input_geometry(self._input)
        elif text.startswith(_END):
            self.finished = True
        elif text.startswith("Total Charge") and "...." in text:
            self.charge = row(text.split()[-1], 1)[0]
        elif text.startswith("Multiplicity"):
            self.multiplicity = row(text.split()[-1], 1)[0]
        elif text.startswith(_ENERGY):
            self._read_energy(text.removeprefix(_ENERGY))
        elif step is None or step.is_closed:
            pass
        elif text.startswith(_GRADIENTS):
            gradient = self._gradient(len(step.labels))
            if text.startswith(_MP2_GRADIENT):
                step.mp2_gradient = gradient
            elif step.gradient is None:
                step.gradient = gradient
            elif not np.allclose(gradient, step.gradient, rtol=0, atol=1e-5):
                return Note("a geometry has several gradients, as for several states, and the first is read")
        elif text.startswith("CARTESIAN COORDINATES (A.U.)"):
            self._check_nuclei(step)
        elif text.startswith("Dispersion"):
            step.has_dispersion = True
        elif "CONVERGED AFTER" in text and step.energy is None:
            step.unconverged = "NOT" in text
        return None

    def _read_energy(self, text: str) -> None:
        number, _, remark = text.partition("(")
        if not number.strip():
            raise UserError("it is a QM/MM or ONIOM calculation, whose labels mix methods. Leave it out.")
        energy = row(number, 1)[0]
        step = self._step
        if step and step.energy in (None, energy):
            step.energy = energy
            step.unconverged |= "not fully converged" in remark
            step.charge = self.charge
            step.multiplicity = self.multiplicity
            return
        self.without_geometry = _Step([], np.zeros((0, 3)), energy)
        if step:
            step.is_closed = True

    def _block(self) -> list[list[str]]:
        """Return the words of the rows between a heading's underline and the next blank line."""
        self.lines.next()
        rows = []
        while words := self.lines.next().split():
            rows.append(words)
        return rows

    def _geometry(self) -> _Step:
        rows = self._block()
        return _Step([words[0] for words in rows], table([" ".join(words[1:]) for words in rows], 3, decimals=6))

    def _check_nuclei(self, step: _Step) -> None:
        """Use the second table of coordinates, which has the nuclear charges."""
        rows = list(takewhile(lambda words: words[0].isdecimal(), self._block()[1:]))
        if len(rows) != len(step.labels):
            raise UserError("the coordinates in Å and in Bohr list different atoms. Copy the file again.")
        step.has_ghosts = any(words[2:3] == ["0.0000"] and words[1] not in _DUMMIES for words in rows)

    def _gradient(self, atoms: int) -> np.ndarray:
        line = self.lines.next()
        while not line.strip("- \n") or line.startswith("WARNING"):
            line = self.lines.next()
        rows = [text.rpartition(":") for text in (line, *self.lines.take(atoms - 1))]
        indices = ["".join(label.split()[:1]) for label, _, _ in rows]
        first = int(indices[0] != "0")  # the MP2 module counts from 0
        if indices != [str(first + atom) for atom in range(atoms)]:
            raise UserError(f"the gradient does not have one row for each of the {atoms} atoms. Copy the file again.")
        return table([values for _, _, values in rows], 3)


def _input_geometry(lines: list[str]) -> _Step | None:
    """Return the geometry of an input that can only be a single point on it. MiniPrint prints no other."""
    text = "\n".join(filter(None, lines))
    found = re.search(r"(?im)^\* *xyz +\S+ +\S+\n((?:[a-z]{1,2}(?:[ \t]+-?\d+\.?\d*){3}\n)+)\*", text)
    if not found or re.search(r"(?i)bohr|sym|new_job|compound|paras|opt|%md|neb|irc|goat|scan|dock|solvator", text):
        return None
    rows = [line.split(None, 1) for line in found[1].splitlines()]
    return _Step([label for label, _ in rows], table([values for _, values in rows], 3), is_from_input=True)


def _engrad(path: Path) -> _Step:
    with open_lines(path) as lines:
        rows = [line for line in lines if line.strip() and not line.startswith("#")]
        # ORCA prints seven decimals, so a last line without its line break is whole if it has them.
        if re.search(r"\.\d{7}\s*$", lines.rest):
            rows.append(lines.rest)
        atoms = int(rows[0]) if rows and rows[0].strip().isdecimal() else 0
        if not atoms or len(rows) != 2 + 4 * atoms:
            raise UserError(
                "expected a number of atoms, an energy, three lines of gradient per atom and one of coordinates. "
                "The file is incomplete: copy it again, or leave it out."
            )
        nuclei = table(rows[-atoms:], 4)
        if not np.isin(nuclei[:, 0], range(len(chemical_symbols))).all():
            raise UserError("an atomic number is that of no element. Correct it, or leave the file out.")
        labels = [chemical_symbols[int(number)] for number in nuclei[:, 0]]
        return _Step(labels, nuclei[:, 1:] * Bohr, row(rows[1], 1)[0], table(rows[2:-atoms], 1).reshape(atoms, 3))


def read_engrad(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield the file's one frame."""
    step = _engrad(path)
    with reading(path):
        yield _frame(step, keys)


def files_of(output: Path) -> list[Path]:
    """Return the output, its .engrad, and the geometries that ORCA read or wrote for it."""
    start = ""
    with suppress(OSError, EOFError, UserError), open_text(output) as file:
        start = "".join(islice(lines_of(file), _LINES_TO_INPUT))
    name = output.with_suffix("") if output.suffix in COMPRESSED else output
    inputs = re.findall(r"(?m)^NAME = (\S+)", start)
    stems = [*re.findall(r'(?i)> *%base +"([^"/]+)"', start), *(Path(each).stem for each in inputs), name.stem]
    names = [stem + end for stem in stems for end in (".engrad", ".xyz", "_trj.xyz")]
    names += re.findall(r"(?i)> *\* *xyzfile +\S+ +\S+ +([^\s/*]+\.xyz)", start)
    beside = [output.with_name(name + packed) for name in dict.fromkeys(names) for packed in ("", *COMPRESSED)]
    return [output, *(file for file in beside if file.is_file() and (ending(file) != ".xyz" or is_bare_geometry(file)))]


def _is_calculation(output: Path) -> bool:
    """For the first guess of an atom with an ECP, ORCA writes a lone atom's output beside the job's input."""
    job = re.fullmatch(r"(.+)_atom\d+\.out", output.name)
    return not (job and any(output.with_name(job[1] + end).exists() for end in (".inp", ".out", ".gbw")))


FORMAT = Format(
    "ORCA output", lambda path: _BANNER in head(path), read_output, files_of, _is_calculation, is_calculation=True
)
ENGRAD = Format("ORCA .engrad", lambda path: ending(path) == ".engrad", read_engrad, is_calculation=True)
