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

from nnet.datasets.atoms.formats.base import Unfinished, head, open_text, reading
from nnet.datasets.atoms.frame import Frame, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV


class Code(NamedTuple):
    start: re.Pattern[str]  # near the top of its files
    end: str  # written when it finishes
    parse: Callable[[IO[str]], Iterator[ase.Atoms]]
    electronic_step: str = "\0"  # on a line of each
    ionic_step: str = "\0"  # on a line after the last of those


def _outcar(text: IO[str]) -> Iterator[ase.Atoms]:
    return (chunk.build() for chunk in outcarchunks(text, header_parser=OutcarHeaderParser()))


_LIMIT = re.compile(r'NELM(?:\s*=|">)\s*(\d+)')
OUTCAR = Code(
    re.compile(r"\A\s*vasp\.\d.*\s+executed on"),
    *("General timing and accounting", _outcar, "- Iteration ", "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"),
)
VASPRUN = Code(
    re.compile("<modeling>"),
    "</modeling>",
    lambda text: ase.io.iread(text, ":", "vasp-xml"),
    "<scstep>",
    "</calculation>",
)
ESPRESSO = Code(re.compile("Program PWSCF"), "JOB DONE", lambda text: ase.io.iread(text, ":", "espresso-out"))
_NAMES = {"outcar": OUTCAR, "vasprun.xml": VASPRUN, ".pwo": ESPRESSO}


def code_of(path: Path) -> Code | None:
    """Tell by the name, which an empty file has too, or else by the first lines."""
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    if named := next((code for ending, code in _NAMES.items() if name.endswith(ending)), None):
        return named
    first = head(path)
    return next((code for code in _NAMES.values() if code.start.search(first)), None)


def read_output(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    code, frames, failed = code_of(path), 0, False
    assert code is not None
    inputs = _structure_with_constraints(path) if code is OUTCAR else None
    with tempfile.NamedTemporaryFile("w+", encoding="utf-8") as copy:
        with reading(path):
            finished, unconverged = _copy_whole_lines(path, copy.file, code)
        copy.seek(0)
        try:
            for atoms in code.parse(copy.file):
                results = atoms.calc.results if atoms.calc else {}
                if failed := results.get("energy") is None or (not finished and results.get("forces") is None):
                    break
                if inputs is not None and np.array_equal(inputs.numbers, atoms.numbers):
                    atoms.set_constraint(inputs.constraints)
                yield replace(frame_from_atoms(atoms, keys, EV), unconverged=frames in unconverged)
                frames += 1
        except Exception:
            if finished:
                with reading(path, frames):
                    raise
    if failed or not finished or not frames:
        raise Unfinished(f"the calculation did not finish; it has {frames} complete frame{'s' * (frames != 1)}")


def files_of(output: Path) -> list[Path]:
    """An OUTCAR does not say which atoms are fixed. The inputs beside it do, unless it has been renamed."""
    beside = ("CONTCAR", "POSCAR") if re.fullmatch(r"OUTCAR(\.(gz|bz2|xz))?", output.name) else ()
    return [output, *(path for name in beside for path in sorted(output.parent.glob(f"{name}*"))[:1])]


def _structure_with_constraints(outcar: Path) -> ase.Atoms | None:
    for path in files_of(outcar)[1:]:
        with suppress(Exception), open_text(path) as file:  # a crash leaves the CONTCAR empty
            return ase.io.read(file, format="vasp")
    return None


def _copy_whole_lines(path: Path, copy: IO[str], code: Code) -> tuple[bool, set[int]]:
    """Give ASE plain text with no number cut short. Return whether it has an end, and the unconverged frames."""
    finished, limit, steps = False, math.inf, [0]
    with open_text(path) as file, suppress(EOFError):  # a compressed file may be cut too
        for line in dropwhile(str.isspace, file):
            finished |= code.end in line
            copy.write(line * (finished or line.endswith("\n")))
            if code.electronic_step in line:
                steps[-1] += 1
            elif code.ionic_step in line:
                steps.append(0)
            elif limit == math.inf and (stated := _LIMIT.search(line)):
                limit = int(stated[1])
    return finished, {frame for frame, count in enumerate(steps) if count >= limit}
