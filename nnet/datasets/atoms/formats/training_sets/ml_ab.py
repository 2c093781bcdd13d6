"""VASP's ML_AB and ML_ABN: the structures that DFT calculated while a force field learned."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.formats.base import Format, Note, head
from nnet.datasets.atoms.formats.dft.vasp import is_beside_output
from nnet.datasets.atoms.formats.training_sets.records import read_records, stated_table
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import parse_units
from nnet.errors import UserError

_START = re.compile(r".*Version.*\n\s*\*{10,}\s+The number of configurations\s+-{10,}\s+(\d+)")
_TITLE = re.compile(
    "Configuration num|System name|The number of atom types|The number of atoms|Atom types and atom numbers|CTIFOR"
    "|Primitive lattice vectors|Atomic positions|Total energy|Forces|Stress|XX YY ZZ|XY YZ ZX|Charges"
)
_RULES = ("*" * 40, "=" * 40, "-" * 40)
_UNITS = parse_units("eV,-kbar")


def is_ml_ab(path: Path) -> bool:
    return _START.match(head(path).lstrip()) is not None


def taken_from_folder(path: Path) -> bool:
    """A run's own output has the same steps, and ML_ABN continues ML_AB."""
    continued = path.name.startswith("ML_AB") and path.with_name(f"ML_ABN{path.name[5:]}").exists()
    return not (continued or is_beside_output(path))


def read_ml_ab(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    frames = 0
    for frame in read_records(path, _configurations, lambda blocks: [_frame(blocks, keys)]):
        yield frame
        frames += 1
    start = _START.match(head(path).lstrip())
    if start and int(start[1]) != frames:
        yield Note(f"its header counts {int(start[1])} configurations, but it has {frames}")


def _configurations(lines: Iterable[str]) -> Iterator[dict[str, list[str]]]:
    """Yield the lines under each title, for each configuration."""
    blocks: dict[str, list[str]] = {}
    rows: list[str] = []
    is_name = False
    for line in lines:
        text = line.strip()
        if not text or text.startswith(_RULES):
            is_name &= not text.startswith("=")
        elif is_name or not (title := _TITLE.match(text)):
            rows.append(line)
        elif title[0] == "Configuration num":
            if blocks:
                yield blocks
            blocks = {title[0]: (rows := [])}
        elif title[0] in blocks:
            raise UserError(f"it has '{title[0]}' twice. Correct or remove the configuration.")
        elif blocks:
            blocks[title[0]] = rows = []
            is_name = title[0] == "System name"
    if blocks:
        yield blocks


def _frame(blocks: dict[str, list[str]], keys: LabelKeys) -> Frame:
    def numbers(title: str, rows: int, columns: int) -> np.ndarray:
        lines = blocks.get(title, [])
        if len(lines) != rows:
            raise UserError(
                f"it has {len(lines)} lines under '{title}', not {rows}. "
                "If the file was cut, copy it again; otherwise correct or remove the configuration."
            )
        return stated_table(lines, columns)

    elements, counts = [], []
    for line in blocks.get("Atom types and atom numbers", []):
        kind = re.fullmatch(r"\s*([A-Z][a-z]?)(?:[\d_]\S*)?\s+(\d+)\s*", line)  # O1 and O2 are two types of oxygen
        if not kind or kind[1] not in atomic_numbers:
            raise UserError(f"'{line.strip()[:60]}' is not an element and its number of atoms. Correct that line.")
        elements.append(atomic_numbers[kind[1]])
        counts.append(int(kind[2]))
    atoms = sum(counts)
    positions = numbers("Atomic positions", atoms, 3)
    values = {"energy": numbers("Total energy", 1, 1).item(), "forces": numbers("Forces", atoms, 3)}
    (xx, yy, zz), (xy, yz, zx) = numbers("XX YY ZZ", 1, 3)[0], numbers("XY YZ ZX", 1, 3)[0]
    last = blocks["XY YZ ZX"][0]
    *earlier, decimals = (len(word.partition(".")[2]) for word in last.split())
    if not last[-1].isspace() and decimals < min(earlier, default=0):
        raise UserError("the file seems to end inside a number. Copy it again, or end it with a line break.")
    values["stress"] = np.array([xx, yy, zz, yz, zx, xy])
    cell = numbers("Primitive lattice vectors", 3, 3)
    return make_frame(np.repeat(elements, counts), positions, cell, True, values, keys, _UNITS)


FORMAT = Format("VASP's ML_AB", is_ml_ab, read_ml_ab, taken_from_folder=taken_from_folder)
