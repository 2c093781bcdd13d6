"""VASP's vasprun.xml, also of a run that crashed, still runs, or was appended to another."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser
from xml.parsers import expat

import numpy as np
from ase.data import atomic_numbers
from ase.units import GPa

from nnet.datasets.atoms.formats.base import Format, Note, ending, head, reading
from nnet.datasets.atoms.formats.dft import vasp
from nnet.datasets.atoms.formats.dft.text import Lines, open_lines, row
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

_ROOT = "<modeling>"
_FORCES = '<varray name="forces"'
_START = re.compile(rf"\s*(<\?xml.*?\?>)?\s*{_ROOT}")
# The parser is spared the eigenvalues and densities of states, which are most of a file, and the user's own texts,
# in which VASP does not escape "&" and "<".
_UNREAD = re.compile(r'<(?:r>[^<\n]*</r>|i type="string".*?</i>|\?xml.*?\?>)')
_LINES_AT_ONCE = 2000
_EV_PER_KBAR_A3 = 1e-22 / 1.60217733e-19  # with VASP's own elementary charge


def is_vasprun(path: Path) -> bool:
    if vasp.is_named(path, "vasprun.xml") or _START.match(head(path)):
        return True
    return ending(path) == ".xml" and _ROOT in head(path)


def read_vasprun(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield the steps that DFT calculated. Raise `Unfinished` after the last if the calculation did not finish."""
    tally = vasp.Tally(keys)
    run = None
    with open_lines(path) as lines:
        for line, text in _pieces(lines):
            if text.startswith(_ROOT):
                if run:
                    yield from run.close()
                    tally.restart()
                run = _Run(tally, line)
            if run:
                yield from run.feed(text)
    if run:
        with reading(path):
            yield from run.close()
    elif head(path).strip() and not head(path).lstrip().startswith("<"):
        yield Note("it is named like VASP's vasprun.xml, but holds something else, and was left out")
        return
    yield from tally.ending()


def _pieces(lines: Lines) -> Iterator[tuple[int, str]]:
    """Yield the text in pieces, each with the number of its first line. Each run begins a piece."""
    line = 1
    is_last = False
    while not is_last:
        whole = list(islice(lines, _LINES_AT_ONCE))
        is_last = len(whole) < _LINES_AT_ONCE
        text = "".join(whole) + lines.rest
        # A crash may leave zeros where the file system had not yet written.
        before, *runs = _UNREAD.sub("", text.rstrip("\0")).split(_ROOT)
        for piece in (before, *(_ROOT + each for each in runs)):
            yield line, piece
            line += piece.count("\n")


class _Run:
    """One run of VASP, as far as it has been read. Only its latest ionic step is held in memory."""

    def __init__(self, tally: vasp.Tally, first_line: int) -> None:
        self._tally = tally
        self._first_line = first_line
        self._parser: XMLPullParser = XMLPullParser(("start", "end"))
        self._open: list[Element] = []
        self._settings = vasp.Settings()
        self._elements = np.empty(0, dtype=int)
        self._fixed: np.ndarray | None = None
        self._unread_forces = 0  # blocks that the text has, but that the parser has not reached
        self._fault = ""  # where the XML stops being well-formed

    def feed(self, text: str) -> Iterator[Frame]:
        """Take in more text, and yield the frames that it completes."""
        self._unread_forces += text.count(_FORCES)
        if not (self._fault or self._tally.finished):
            self._parser.feed(text)
            yield from self._events()

    def close(self) -> Iterator[Frame]:
        """Yield the step in which the text ends, if that has come as far as its energy."""
        if not (self._fault or self._tally.finished):
            with suppress(ParseError):  # the run was cut
                self._parser.close()
            yield from self._events()
        step = self._open[1] if len(self._open) > 1 and self._open[1].tag == "calculation" else None
        is_whole = step is not None and step.find("energy") not in (None, *self._open[2:3])
        if self._fault and (self._unread_forces or (step is not None and not is_whole)):
            raise UserError(f"{self._fault}. Repair that line, or read the run's OUTCAR instead.")
        if self._tally.finished and self._unread_forces:
            raise UserError("steps follow </modeling>, so two runs wrote to it. Read the run's OUTCAR instead.")
        if self._fault:
            self._tally.note(f"{self._fault}, after its last step")
            self._tally.finished = True
        if step is not None and is_whole:
            yield from self._frames(step)

    def _events(self) -> Iterator[Frame]:
        try:
            for event, element in cast(Iterator[tuple[str, Element]], self._parser.read_events()):
                if event == "start":
                    self._open.append(element)
                    continue
                self._open.pop()
                if element.tag == "varray":
                    self._unread_forces -= element.get("name") == "forces"
                if len(self._open) == 1:
                    yield from self._take(element)
                    self._open[0].remove(element)
                elif not self._open:
                    self._tally.finished = True
                    return
        except ParseError as error:
            line = self._first_line + error.position[0] - 1
            self._fault = f"line {line} is not well-formed XML ({expat.ErrorString(error.code)})"

    def _take(self, element: Element) -> Iterator[Frame]:
        """Take in a child of the root."""
        match element.tag, element.get("name"):
            case "calculation", _:
                yield from self._frames(element)
            case "varray", "forces":  # the force field's steps stand outside any <calculation>
                self._tally.left_out[vasp.PREDICTED] += 1
            case "parameters", _:
                for name in ("nelm", "icharg", "isif", "nupdown", "pstress", "nelect"):
                    text = element.findtext(f".//i[@name='{name.upper()}']", "*")
                    if "*" not in text:
                        setattr(self._settings, name, row(text, 1)[0])
            case "atominfo", _:
                self._read_atoms(element)
            case "structure", "initialpos":
                flags = [text.split() for text in _rows(element, "selective")]
                if any("F" in each for each in flags):
                    self._fixed = np.array([each == ["F"] * 3 for each in flags])

    def _read_atoms(self, info: Element) -> None:
        atoms, kinds = (
            [
                [(cell.text or "").strip() for cell in record]
                for record in info.iterfind(f"array[@name='{name}']/set/rc")
            ]
            for name in ("atoms", "atomtypes")
        )
        symbols = [record[0] for record in atoms]
        # Some versions write "X" for Xe and "r" for Zr. A kind has a count, a symbol, a mass, a valence and a title.
        known = atomic_numbers | {kind[1]: vasp.element_of(kind[4]) for kind in kinds if kind[1] in ("X", "r")}
        if unknown := [symbol for symbol in symbols if not known.get(symbol)]:
            raise UserError(f"<atominfo> has '{unknown[0]}', which is no element. Write the chemical symbol there.")
        self._elements = np.array([known[symbol] for symbol in symbols])
        if kinds:
            self._settings.valence = sum(row(kind[0], 1)[0] * row(kind[3], 1)[0] for kind in kinds)

    def _frames(self, step: Element) -> Iterator[Frame]:
        if step.find("calculation") is not None:
            raise UserError("a <calculation> is not closed. Repair it, or read the run's OUTCAR instead.")
        forces, stress = _rows(step, "forces"), _rows(step, "stress")
        if step.find("energy") is None:
            self._tally.left_out[vasp.NO_ENERGY] += bool(forces)
            return
        # Those that follow the structure belong to a linear response.
        electronic = [each for each in takewhile(lambda each: each.tag != "structure", step) if each.tag == "scstep"]
        if not electronic:
            self._tally.left_out[vasp.PREDICTED] += 1
            return
        vectors, fractions = _rows(step, "basis", "structure/crystal/"), _rows(step, "positions", "structure/")
        texts = [_energy(step, "e_fr_energy"), *(_energy(electronic[-1], n) for n in ("e_0_energy", "e_fr_energy"))]
        if any("*" in text for text in (*vectors, *fractions, *forces, *texts)):
            self._tally.left_out[vasp.OVERFLOWED] += 1
            return
        shape = len(self._elements), 3
        cell = vasp.block("lattice vectors", vectors, (3, 3), 8)
        positions = np.dot(vasp.block("positions", fractions, shape, 8), cell)
        # The step's own free energy includes the van der Waals term, which the electronic steps lack, but also PV.
        # Its own energy at zero smearing is wrong before VASP 6.1, so the difference is taken from the last of those.
        enthalpy, without_smearing, with_smearing = (row(text, 1)[0] for text in texts)
        free_energy = enthalpy - self._settings.pstress * _EV_PER_KBAR_A3 * np.linalg.det(cell)
        values = {"energy": free_energy + (without_smearing - with_smearing), "free_energy": free_energy}
        if forces:
            values["forces"] = vasp.block("forces", forces, shape, 8)
        if stress:
            values |= self._tally.stress(vasp.block("stress", stress, (3, 3), 8) * (-0.1 * GPa), self._settings)
        whole = vasp.Step(self._elements, positions, cell, values, len(electronic), self._fixed)
        yield from self._tally.frames(whole, self._settings)


def _rows(parent: Element, name: str, under: str = "") -> list[str]:
    return [each.text or "" for each in parent.iterfind(f"{under}varray[@name='{name}']/v")]


def _energy(step: Element, name: str) -> str:
    text = step.findtext(f"energy/i[@name='{name}']")
    if text is None:
        raise UserError(f"a <{step.tag}> lacks its {name}. Repair it, or read the run's OUTCAR instead.")
    return text


FORMAT = Format("VASP's vasprun.xml", is_vasprun, read_vasprun, is_calculation=True)
