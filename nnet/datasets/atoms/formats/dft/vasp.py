"""The output of VASP and Quantum ESPRESSO, also of calculations that crashed or still run."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import IO, NamedTuple

import ase
import ase.io
import numpy as np
from ase.io.vasp_parsers.vasp_outcar_parsers import OutcarHeaderParser, outcarchunks

from nnet.datasets.atoms.formats.base import Format, Unfinished, head, open_text, reading
from nnet.datasets.atoms.frame import Frame, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV


class Code(NamedTuple):
    """How to recognise and parse one kind of output file of a DFT code."""

    start: re.Pattern[str]  # found near the top of the file
    end: str  # written when the calculation finishes
    parse: Callable[[IO[str]], Iterator[ase.Atoms]]
    # These two count the electronic steps of each frame. No line has their default.
    electronic_step: str = "\0"  # on one line of each electronic step
    ionic_step: str = "\0"  # on one line after a frame's last electronic step


def _outcar(text: IO[str]) -> Iterator[ase.Atoms]:
    return (chunk.build() for chunk in outcarchunks(text, header_parser=OutcarHeaderParser()))


_NELM = re.compile(r'NELM(?:\s*=|">)\s*(\d+)')
OUTCAR = Code(
    start=re.compile(r"\A\s*vasp\.\d.*\s+executed on"),
    end="General timing and accounting",
    parse=_outcar,
    electronic_step="- Iteration ",
    ionic_step="FREE ENERGIE OF THE ION-ELECTRON SYSTEM",
)
VASPRUN = Code(
    start=re.compile("<modeling>"),
    end="</modeling>",
    parse=lambda text: ase.io.iread(text, ":", "vasp-xml"),
    electronic_step="<scstep>",
    ionic_step="</calculation>",
)
ESPRESSO = Code(
    start=re.compile("Program PWSCF"),
    end="JOB DONE",
    parse=lambda text: ase.io.iread(text, ":", "espresso-out"),
)
_NAMES = {"outcar": OUTCAR, "vasprun.xml": VASPRUN, ".pwo": ESPRESSO}


def code_of(path: Path) -> Code | None:
    """Return the kind of output that a file is, or None. The name decides first, since a crash may leave it empty."""
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    for ending, code in _NAMES.items():
        if name.endswith(ending):
            return code
    first = head(path)
    return next((code for code in _NAMES.values() if code.start.search(first)), None)


def read_output(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    """Yield the complete frames. Raise `Unfinished` after the last if the calculation did not finish."""
    code = code_of(path)
    frames = 0
    failed = False
    assert code is not None
    inputs = _structure_with_constraints(path) if code is OUTCAR else None
    with tempfile.NamedTemporaryFile("w+", encoding="utf-8") as copy:
        with reading(path):
            finished, unconverged = _copy_whole_lines(path, copy.file, code)
        copy.seek(0)
        try:
            for atoms in code.parse(copy.file):
                results = atoms.calc.results if atoms.calc else {}
                failed = results.get("energy") is None or (not finished and results.get("forces") is None)
                if failed:
                    break
                if inputs is not None and np.array_equal(inputs.numbers, atoms.numbers):
                    atoms.set_constraint(inputs.constraints)
                yield replace(frame_from_atoms(atoms, keys, EV), unconverged=frames in unconverged)
                frames += 1
        except Exception:  # ASE raises anything where a crash cut the file short
            if finished:
                with reading(path, frames):
                    raise
    if failed or not finished or not frames:
        noun = "frame" if frames == 1 else "frames"
        raise Unfinished(f"the calculation did not finish; it has {frames} complete {noun}")


def files_of(output: Path) -> list[Path]:
    """Return the output and, for a file named OUTCAR, the CONTCAR and POSCAR that say which atoms are fixed."""
    beside = ("CONTCAR", "POSCAR") if re.fullmatch(r"OUTCAR(\.(gz|bz2|xz))?", output.name) else ()
    return [output, *(path for name in beside for path in sorted(output.parent.glob(f"{name}*"))[:1])]


def _structure_with_constraints(outcar: Path) -> ase.Atoms | None:
    for path in files_of(outcar)[1:]:
        with suppress(Exception), open_text(path) as file:  # a crash leaves the CONTCAR empty
            return ase.io.read(file, format="vasp")
    return None


def _copy_whole_lines(path: Path, copy: IO[str], code: Code) -> tuple[bool, set[int]]:
    """Copy the output as plain text for ASE, without a last line that was cut short.

    Return whether the calculation finished, and the frames whose electronic steps reached NELM.
    """
    finished = False
    nelm = math.inf
    steps = [0]
    with open_text(path) as file, suppress(EOFError):  # a compressed file may be cut too
        for line in dropwhile(str.isspace, file):
            finished |= code.end in line
            if finished or line.endswith("\n"):
                copy.write(line)
            if code.electronic_step in line:
                steps[-1] += 1
            elif code.ionic_step in line:
                steps.append(0)
            elif nelm == math.inf and (stated := _NELM.search(line)):
                nelm = int(stated[1])
    return finished, {frame for frame, count in enumerate(steps) if count >= nelm}


FORMAT = Format("VASP output", code_of, read_output, files_of, is_calculation=True)
