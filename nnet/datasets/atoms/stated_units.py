"""Units that a structure states among its keys, as in `energy_unit=Hartree`."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from nnet.datasets.atoms.labels import LabelKeys, label_names, spelling_of
from nnet.datasets.atoms.units import EV, EXAMPLES, Units, completed, contradiction, named_units, size_of
from nnet.errors import UserError

_KEY = re.compile(r"(?:(?P<before>.+?)[-_. ]?)?units?|units?[-_. ](?:of[-_. ])?(?P<after>.+)", re.IGNORECASE)
_LENGTH = re.compile(r"r|pos|length|distance|(position|coord|coordinate)s?", re.IGNORECASE)
_SHORT = {"e": "energy", "f": "forces"}
# Whole systems of units: those of LAMMPS, ASE and quantum chemistry.
_SYSTEMS = {"metal": "eV", "ase": "eV", "real": "kcal/mol"} | dict.fromkeys(("au", "a.u.", "atomic"), "Hartree,Bohr")
_ALL = "all"  # the kind of a key such as `units`, which names no quantity


class Statement(NamedTuple):
    """The units of a structure's numbers, and what the user is told of them."""

    units: Units
    conversions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()  # the quantities whose unit the keys state


@lru_cache(maxsize=1024)
def _subject(name: str) -> str | None:
    """Return what a key gives the unit of, such as "REF_energy". That is "" for `units`, and None for other keys."""
    match = _KEY.fullmatch(name)
    return (match["before"] or match["after"] or "") if match else None


def _kind(subject: str) -> str | None:
    """Return the quantity that a subject names in general. "fermi_energy" names none."""
    if not subject:
        return _ALL
    if _LENGTH.fullmatch(subject):
        return "length"
    spelling = spelling_of(subject)
    return spelling.kind if spelling and not spelling.family else _SHORT.get(subject.lower())


def _sizes(kind: str, text: str) -> Mapping[str, float]:
    """Return the sizes that the value of a key states, or nothing if it is no known unit of that kind."""
    if kind != _ALL:
        size = size_of(text, "energy" if kind == "virial" else kind)
        return {kind: size} if size else {}
    try:
        return named_units(_SYSTEMS.get(text.lower(), text))
    except UserError:
        return {}


def states_other_units(name: object, value: object) -> bool:
    """Whether a key says that a structure's numbers in general are in other units than eV and Å."""
    subject = _subject(str(name))
    kind = None if subject is None else _kind(subject)
    return kind is not None and any(size != 1 for size in _sizes(kind, str(value)).values())


def stated_units(values: Mapping[str, Any], keys: LabelKeys) -> Statement:
    """Return the units that the keys state. `units=` gives the others, unless it contradicts them."""
    stated = tuple((name, str(value)) for name, value in values.items() if _states_a_unit(name, value))
    return _statement(stated, tuple(values), keys) if stated else Statement(keys.units_for())


def _states_a_unit(name: str, value: object) -> bool:
    return isinstance(value, str) and _subject(name) is not None


@lru_cache(maxsize=256)
def _statement(stated: tuple[tuple[str, str], ...], names: tuple[str, ...], keys: LabelKeys) -> Statement:
    labels = {} if keys.is_property else label_names(names, keys)  # a property keeps its unit
    given = named_units(keys.units or "")
    sizes: dict[str, float] = {}
    conversions = []
    warnings = []
    energy_alone = False
    # The key that names its subject most exactly comes last, and so counts.
    for name, text in sorted(stated, key=lambda each: len(_subject(each[0]) or "")):
        subject = _subject(name) or ""
        kind = labels.get(subject) or _kind(subject)
        if kind is None or kind not in (_ALL, "length", *labels.values()):
            continue
        found = dict(_sizes(kind, text))
        if not found and kind == _ALL and not keys.is_property:
            warnings.append(f"{name}={text} names no known unit, and is ignored. Unless it is eV and Å, pass units=")
        elif not found and kind not in (_ALL, *given):
            raise UserError(f"{name}={text} is no known unit of {kind}. Correct it, or pass units=. Known: {EXAMPLES}.")
        # QM9's columns, for one, are chosen with the key of the energy without all being energies.
        if keys.energy in labels and not spelling_of(keys.energy or "") and found.pop("energy", 1) != 1:
            warnings.append(f"{name}={text} is not applied to '{keys.energy}'. To convert that, pass units={text}")
        if any(size != 1 for size in found.values()):
            conversions.append(f"{'numbers' if kind == _ALL else kind} in {text}")
        energy_alone |= kind == "energy" and "energy" in found
        sizes |= found
    if warning := contradiction(sizes, keys.units):
        warnings.append(warning)
        given = {}
    units = completed({**sizes, **given})
    if energy_alone and not given.keys() & {"energy", "forces"} and (units.energy, units.length) != (1, 1):
        units, doubts = _without_derivatives({**sizes, **given}, set(labels.values()))
        warnings += doubts
    return Statement(units, tuple(conversions), tuple(warnings), tuple(sizes))


def _without_derivatives(sizes: Mapping[str, float], kinds: set[str]) -> tuple[Units, list[str]]:
    """Choose units for forces and stress where a file states that of the energy but not theirs, and say so."""
    follow = "length" in sizes
    units = completed(sizes if follow else {"forces": EV.forces, "stress": EV.stress, **sizes})
    chosen = "its units of energy and length" if follow else "eV and Å"
    return units, [
        f"it states the unit of the energy but not of the {kind}, which nnet reads in {chosen}. "
        "If that is wrong, give both, as in units=Hartree,Hartree/Bohr,GPa"
        for kind in ("forces", "stress")
        if kind in kinds and kind not in sizes
    ]
