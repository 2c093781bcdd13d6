"""The output of VASP and Quantum ESPRESSO, also of calculations that crashed or still run."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import IO, NamedTuple

import ase
import ase.io
from ase.io.vasp_parsers.vasp_outcar_parsers import OutcarHeaderParser, outcarchunks

from nnet.datasets.frame import Frame, frame_from_atoms
from nnet.datasets.labels import LabelKeys
from nnet.datasets.reader import Unfinished, head, open_text, reading
from nnet.datasets.units import EV


class Code(NamedTuple):
    start: re.Pattern[str]  # near the top of its files
    end: str  # written when it finishes
    parse: Callable[[IO[str], Path], Iterator[ase.Atoms]]  # takes the text and its folder


def _outcar(text: IO[str], folder: Path) -> Iterator[ase.Atoms]:
    # ASE reads the fixed atoms from the CONTCAR or POSCAR of the folder.
    return (chunk.build() for chunk in outcarchunks(text, header_parser=OutcarHeaderParser(workdir=folder)))


OUTCAR = Code(re.compile(r"\A\s*vasp\.\d.*\s+executed on"), "General timing and accounting", _outcar)
VASPRUN = Code(re.compile("<modeling>"), "</modeling>", lambda text, _: ase.io.iread(text, ":", "vasp-xml"))
ESPRESSO = Code(re.compile("Program PWSCF"), "JOB DONE", lambda text, _: ase.io.iread(text, ":", "espresso-out"))
_NAMES = {"outcar": OUTCAR, "vasprun.xml": VASPRUN, ".pwo": ESPRESSO}


def code_of(path: Path) -> Code | None:
    """Tell by the name, which an empty file has too, or else by the first lines."""
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    if named := next((code for ending, code in _NAMES.items() if name.endswith(ending)), None):
        return named
    first = head(path)
    return next((code for code in _NAMES.values() if code.start.search(first)), None)


def read_output(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    code, frames = code_of(path), 0
    assert code is not None
    with tempfile.NamedTemporaryFile("w+", encoding="utf-8") as copy:
        with reading(path):
            finished = _copy_whole_lines(path, copy.file, code.end)
        copy.seek(0)
        try:
            for atoms in code.parse(copy.file, path.parent):
                results = atoms.calc.results if atoms.calc else {}
                if not finished and (results.get("energy") is None or results.get("forces") is None):
                    break
                yield frame_from_atoms(atoms, keys, EV)
                frames += 1
        except Exception:
            if finished:
                with reading(path, frames):
                    raise
    if not finished:
        raise Unfinished(f"the calculation did not finish; it has {frames} complete frame{'s' * (frames != 1)}")


def _copy_whole_lines(path: Path, copy: IO[str], end: str) -> bool:
    """Give ASE plain text with no number cut short, and return whether it has the mark of the `end`."""
    finished = False
    with open_text(path) as file, suppress(EOFError):  # a compressed file may be cut too
        for line in dropwhile(str.isspace, file):
            finished |= end in line
            copy.write(line * (finished or line.endswith("\n")))
    return finished
