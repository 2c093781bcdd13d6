"""JSON records of a pymatgen structure with its labels, as in mlearn, MPtrj and MatPES.

A file is a list of records, a record on each line, or an object of records or of groups of them.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase.data import atomic_numbers

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats.base import Format, ending, open_text, reading
from nnet.datasets.atoms.formats.training_sets.json_stream import JsonStream
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys, label_names, spelling_of
from nnet.datasets.atoms.stated_units import stated_units
from nnet.datasets.atoms.units import contradiction, named_units, parse_units
from nnet.errors import UserError

SEARCHED = 2**20  # characters in which the first structure must start
_SITE = re.compile(r'"species"\s*:\s*\[\s*\{[^{}]{0,200}"element"')
_GEOMETRY_KEYS = ("structure", "molecule")
_COMPONENTS = ("xx", "yy", "zz", "yz", "xz", "xy")
_VASP = "eV,Ang,-kbar"

Record = dict[str, Any]


class NoStructure(UserError):
    """An entry of the file is no record."""


_PER_SITE = ("magmom", "magmoms", "charges", "bader_charges", "bader_magmoms")


class Layout(NamedTuple):
    """A published set of VASP's results, with the stress in kbar and positive under compression."""

    mark: str  # a key that only its records have
    energy: str
    stress: str
    order: tuple[int, ...] = (0, 1, 2, 3, 4, 5)  # where xx, yy, zz, yz, xz and xy are, if the stress has six numbers
    warning: str | None = None


MLEARN = Layout("virial_stress", "energy", "virial_stress", order=(0, 1, 2, 4, 5, 3))
# mlearn's authors state the order xx, yy, zz, xy, yz, xz, and its Li, Si and Ge have it. In its Cu, Ni and Mo, the last
# two follow the shear strains, and the stresses of EMT or a Morse potential, only when they are swapped.
MLEARN_SWAPPED = MLEARN._replace(
    order=(0, 1, 2, 5, 4, 3),
    warning="its stress is read in the order xx, yy, zz, xy, xz, yz, which mlearn's published Cu, Ni and Mo have. "
    "If it has mlearn's stated order, which ends in yz, xz, remove the key 'element'",
)
LAYOUTS = (
    MLEARN,
    Layout("matpes_id", "energy", "stress"),
    # MPtrj. Its corrected energy has shifts for phase diagrams, which depend on the bonding and have no forces.
    Layout("uncorrected_total_energy", "uncorrected_total_energy", "stress"),
    Layout("e_0_energy", "e_0_energy", "stress"),  # pymatgen's Vasprun.ionic_steps
)


def is_pymatgen_json(path: Path) -> bool:
    if ending(path) not in (".json", ".jsonl"):
        return False
    with suppress(Exception), open_text(path) as file:  # whichever format takes it then says what is wrong
        return _SITE.search(file.read(SEARCHED)) is not None
    return False


def is_training_set(path: Path) -> bool:
    """Tell labelled records from the structures and task documents that workflows leave beside a calculation."""
    try:
        with open_text(path) as file:
            records = _records(JsonStream(file))
            values = _values(next(records))
            layout = _layout(values)
            kinds = label_names(tuple(values), LabelKeys(energy=layout.energy if layout else None)).values()
            return "energy" in kinds and ("forces" in kinds or next(records, None) is not None)
    except Exception as error:  # faulty JSON is taken, so that reading it names the fault
        return isinstance(error, UserError | EOFError) and not isinstance(error, NoStructure)


def read_json(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    with reading(path):
        file = open_text(path)
    with file:
        records = _records(JsonStream(file))
        for number in count():
            with reading(path, number, "it is not laid out as pymatgen writes structures"):
                record = next(records, None)
                if record is None:
                    return
                frame = _frame(record, keys)
            yield frame


def _records(stream: JsonStream) -> Iterator[Record]:
    while start := stream.peek():
        if start == "[":
            for item in stream.items():
                yield from _records_in(item)
            continue
        members = stream.members()
        key, first = next(members, ("", None))
        if key not in _GEOMETRY_KEYS and _holds_records(first):
            yield from _records_in(first)
            for _, value in members:
                yield from _records_in(value)
        else:
            yield from _records_in({key: first, **dict(members)})


def _geometry(record: Any) -> Record | None:
    """Return the structure of a record. A bare structure is its own record."""
    if not isinstance(record, dict):
        return None
    candidates = (*(record.get(key) for key in _GEOMETRY_KEYS), record)
    return next((each for each in candidates if isinstance(each, dict) and "sites" in each), None)


def _holds_records(value: Any) -> bool:
    if _geometry(value):
        return True
    entries = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return _holds_records(next(iter(entries))) if entries else False


def _records_in(value: Any) -> Iterator[Record]:
    if _geometry(value):
        yield value
    elif isinstance(value, dict) and isinstance(value.get("structure"), list):  # CHGNet's lists, one for each key
        length = len(value["structure"])
        columns = {key: each for key, each in value.items() if isinstance(each, list) and each}
        if uneven := [key for key, each in columns.items() if len(each) != length]:
            raise UserError(f"it has {length} structures, but {len(columns[uneven[0]])} of '{uneven[0]}'. Correct it.")
        for row in range(length):
            yield from _records_in({key: each[row] for key, each in columns.items()})
    elif _holds_records(value):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _records_in(entry)
    elif value not in ({}, []):
        found = f"the keys {', '.join(list(value)[:12])}" if isinstance(value, dict) else f"only {str(value)[:40]}"
        raise NoStructure(f"an entry has no 'structure' with 'sites', but {found}. Give a list of such entries.")


def _values(record: Record) -> Record:
    """Return what a record holds besides its geometry, with what is nested under the usual keys."""
    geometry = _geometry(record) or {}
    values = {key: geometry.get(key) for key in ("charge", "spin_multiplicity")}
    properties = [site.get("properties") or {} for site in geometry["sites"]]
    for key in properties[0] if properties else ():
        if spelling_of(key) or key == "selective_dynamics":
            values[key] = [each[key] for each in properties]
    for part in (geometry.get("properties"), record.get("data"), record, record.get("outputs")):
        if isinstance(part, dict):
            values |= {key: value for key, value in part.items() if not isinstance(value, dict | None)}
    values["config_type"] = values.get("config_type", values.get("group"))
    return {key: value for key, value in values.items() if value is not None and key != "sites" and key[:1] != "@"}


def _frame(record: Record, keys: LabelKeys) -> Frame:
    geometry = _geometry(record) or {}
    lattice = geometry.get("lattice")
    cell = np.array(lattice["matrix"], dtype=np.float64) if lattice else np.zeros((3, 3))
    pbc = lattice.get("pbc", True) if lattice else False
    numbers = list(map(_atomic_number, geometry["sites"]))
    positions = [site["xyz"] if "xyz" in site else np.dot(site["abc"], cell) for site in geometry["sites"]]
    values = _values(record)
    moves = values.pop("selective_dynamics", None)
    fixed = None if moves is None else ~np.any(moves, axis=1)
    extras = Extras.pack(
        {key: value for key, value in values.items() if np.isscalar(value)}, _columns(geometry, values)
    )
    layout = _layout(values)
    if layout is None:
        warnings = _drop_stress_of_unknown_unit(values, keys)
        frame = make_frame(numbers, positions, cell, pbc, values, keys, fixed=fixed)
    else:
        warnings = list(filter(None, [contradiction(named_units(_VASP), keys.units), layout.warning]))
        own_keys = _use_layout(layout, values, keys)
        frame = make_frame(numbers, positions, cell, pbc, values, own_keys, parse_units(_VASP), fixed)
        if not keys.energy and layout.energy != "energy":
            frame.spellings += (f"energy from '{layout.energy}'",)
        if frame.stress is not None:
            order = ", ".join(name for _, name in sorted(zip(layout.order, _COMPONENTS, strict=True)))
            frame.spellings += (f"stress in kbar with VASP's sign (six numbers as {order})",)
    frame.warnings += tuple(warnings)
    frame.extras = extras
    return frame


def _columns(geometry: Record, values: Record) -> Record:
    """Return the sites' own numbers, and the lists with a number per site, such as MPtrj's `magmom`."""
    properties = [site.get("properties") or {} for site in geometry["sites"]]
    lists = {key: [each.get(key) for each in properties] for key in properties[0]} if properties else {}
    lists |= {key: value for key, value in values.items() if key in _PER_SITE and isinstance(value, list)}
    return {
        key: column
        for key, column in lists.items()
        if len(column) == len(properties) and all(isinstance(each, int | float) for each in column)
    }


def _layout(values: Record) -> Layout | None:
    if MLEARN.mark in values and values.get("element") in ("Cu", "Ni", "Mo") and {"group", "tag"} <= values.keys():
        return MLEARN_SWAPPED
    return next((layout for layout in LAYOUTS if layout.mark in values), None)


def _use_layout(layout: Layout, values: Record, keys: LabelKeys) -> LabelKeys:
    """Put the stress in ASE's order, and return the keys of the labels that the user did not name."""
    if np.shape(values.get(layout.stress, [])) == (6,):
        values[layout.stress] = [values[layout.stress][place] for place in layout.order]
    stress = keys.stress or (None if keys.virial else layout.stress)
    return replace(keys, energy=keys.energy or layout.energy, stress=stress)


def _drop_stress_of_unknown_unit(values: Record, keys: LabelKeys) -> list[str]:
    """Such files hold kbar, GPa or eV/Å³, with either sign, so none of these is a safe guess."""
    names = [name for name, kind in label_names(tuple(values), keys).items() if kind == "stress"]
    if not names or "stress" in named_units(keys.units or "") or "stress" in stated_units(values, keys).kinds:
        return []
    for name in names:
        del values[name]
    if keys.is_property or keys.lenient:
        return []
    return [
        f"its '{names[0]}' is left out, because its unit and sign are not stated. "
        "Give them with units=-kbar for VASP's, units=GPa or units=eV/Ang^3"
    ]


def _atomic_number(site: Mapping[str, Any]) -> int:
    first, *others = site["species"]
    if others or first.get("occu", 1) < 0.99:
        raise UserError("a site is partly occupied. Give an ordered structure, or leave it out.")
    symbol = "H" if first["element"] in ("D", "T") else first["element"]
    if symbol not in atomic_numbers:
        raise UserError(f"the element '{symbol}' is no chemical symbol. Correct or remove the structure.")
    return int(atomic_numbers[symbol])


FORMAT = Format("pymatgen JSON", is_pymatgen_json, read_json, taken_from_folder=is_training_set)
