"""The input.data of n2p2 and RuNNer. It states no units: they are taken for Hartree and Bohr, unless given."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats.base import Format, Note, ending, head
from nnet.datasets.atoms.formats.dft.vasp import is_beside_output
from nnet.datasets.atoms.formats.training_sets.records import between, read_records, stated_table
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV, Units, completed, named_units
from nnet.errors import UserError

_START = re.compile(r"\s*(#.*\n\s*)*begin\b.*\n\s*(#.*\n\s*)*(comment|lattice|atom|energy|charge)\s")
_ATOM = re.compile(r"^ *atom\s", re.MULTILINE)
_ATOMIC_UNITS = named_units("Hartree,Bohr")
# What follows an atom's position and element, unless its "begin" line says otherwise, as RuNNer 2's may.
_COLUMNS = ["charge", "atom_energy", "forces(3)"]
_AS_IN_ASE = {"force": "forces", "charge": "initial_charges", "charges": "initial_charges"}
# Beside input.data, nnp-train writes its split of that file, and nnp-predict its predictions.
_DERIVED = ("train.data", "test.data", "output.data")


def is_n2p2(path: Path) -> bool:
    return bool(_START.match(head(path)) or (ending(path) == ".data" and _ATOM.search(head(path))))


def taken_from_folder(path: Path) -> bool:
    return not (is_beside_output(path) or (path.name in _DERIVED and path.with_name("input.data").exists()))


def read_n2p2(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    given = named_units(keys.units or "")
    if ("energy" in given) != ("length" in given):
        raise UserError(
            f"{path}: n2p2's files are usually in Hartree and Bohr, and units={keys.units} replaces only one of those. "
            "Name the units of both energy and length, as in units=eV,Ang or units=Hartree,Bohr."
        )
    if "energy" not in given:
        yield Note(
            "n2p2's format states no units, so Hartree and Bohr are assumed. "
            "Pass units=Hartree,Bohr to confirm that, or others such as units=eV,Ang"
        )
    parse = partial(_parse, completed({**_ATOMIC_UNITS, **given}), keys)
    yield from read_records(path, partial(between, "begin", "end"), parse)


def _layout(begin: str) -> list[tuple[str, int]]:
    """Return the name and the width of each quantity that follows an atom's element."""
    words = [word for word in begin.split()[1:] if "=" not in word]  # n2p2 may say set=train
    if words and not (
        len(words) > 1 and words[0].startswith("position") and words[1].startswith(("element", "symbol"))
    ):
        raise UserError(f"'{begin.strip()[:60]}' must name position(3) and element first. Correct that line.")
    parts = [re.findall(r"(.+?)(?:\((\d+)\))?$", word)[0] for word in (words[2:] if words else _COLUMNS)]
    return [(_AS_IN_ASE.get(name, name), int(width or 1)) for name, width in parts]


def _parse(units: Units, keys: LabelKeys, lines: list[str]) -> Iterator[Frame | Note]:
    rows: dict[str, list[str]] = {"atom": [], "lattice": [], "energy": [], "charge": [], "comment": []}
    for line in lines[1:]:
        word, rest = [*line.split(None, 1), ""][:2]
        if word in rows:
            rows[word].append(rest)
        else:
            yield Note(f"lines that start with '{word[:20]}' are not read")
    if len(rows["lattice"]) not in (0, 3) or len(rows["energy"]) > 1 or len(rows["charge"]) > 1:
        raise UserError(
            "it must have three lattice lines or none, and at most one energy and one charge. Correct or remove it."
        )
    layout = _layout(lines[0])
    width = sum(each for _, each in layout)
    atoms = [row.split(None, 4) for row in rows["atom"]]
    if wrong := [words for words in atoms if len(words) < 4 or words[3] not in atomic_numbers]:
        raise UserError(f"'atom {' '.join(wrong[0]).strip()[:80]}' has no element after its position. Correct it.")
    table = stated_table([" ".join(words[:3] + words[4:]) for words in atoms], 3 + width)
    positions, *parts = np.split(table, np.cumsum([3, *(each for _, each in layout)])[:-1], axis=1)
    columns = {name: part[:, 0] if each == 1 else part for (name, each), part in zip(layout, parts, strict=True)}
    forces = columns.pop("forces", None)
    info: dict[str, Any] = {"total_charge": stated_table(rows["charge"], 1).item()} if rows["charge"] else {}
    values = info | columns
    if forces is not None:
        values["forces"] = forces * units.forces
    if rows["energy"]:
        values["energy"] = stated_table(rows["energy"], 1).item() * units.energy
    cell = stated_table(rows["lattice"], 3) if rows["lattice"] else np.zeros((3, 3))
    elements = np.array([atomic_numbers[words[3]] for words in atoms])
    frame = make_frame(elements, positions * units.length, cell * units.length, bool(rows["lattice"]), values, keys, EV)
    frame.extras = Extras.pack(info, columns)
    yield frame


FORMAT = Format("n2p2's input.data", is_n2p2, read_n2p2, taken_from_folder=taken_from_folder, version=2)
