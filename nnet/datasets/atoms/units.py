"""Units of a file's numbers, as factors to eV and Å."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from ase import units as si

from nnet.errors import UserError

_ENERGIES = {"ev": 1.0, "mev": 1e-3, "kcalmol": si.kcal / si.mol, "kjmol": si.kJ / si.mol}
_ENERGIES |= dict.fromkeys(("hartree", "hartrees", "ha", "eh"), si.Hartree)
_ENERGIES |= dict.fromkeys(("rydberg", "ry"), si.Rydberg)
_LENGTHS = dict.fromkeys(("angstrom", "angstroms", "angs", "ang", "aa", "a"), 1.0)
_LENGTHS |= dict.fromkeys(("bohr", "bohrs"), si.Bohr) | dict.fromkeys(("nm", "nanometer", "nanometers"), 10.0)
# The quantity that each unit measures, and its size. Units are spelt in lower case without punctuation.
_KNOWN = {
    **{name: ("energy", size) for name, size in _ENERGIES.items()},
    **{name: ("length", size) for name, size in _LENGTHS.items()},
    **{e + r: ("forces", _ENERGIES[e] / _LENGTHS[r]) for e in _ENERGIES for r in _LENGTHS},
    **{f"{e}{r}3": ("stress", _ENERGIES[e] / _LENGTHS[r] ** 3) for e in _ENERGIES for r in _LENGTHS},
    **{name: ("stress", size * si.GPa) for name, size in {"gpa": 1, "kbar": 0.1, "mpa": 1e-3, "bar": 1e-4}.items()},
}
# Atomic units name a size only where the quantity is known.
_ATOMIC = {"energy": "Hartree", "length": "Bohr", "forces": "Hartree/Bohr", "stress": "Hartree/Bohr^3"}
_SPELLINGS = str.maketrans({"å": "a", "ö": "o", "³": "3"})
EXAMPLES = "eV, meV, kcal/mol, kJ/mol, Hartree, Ry; Ang, Bohr, nm; Hartree/Bohr; eV/Ang^3, GPa, kbar"


@dataclass(frozen=True)
class Units:
    """The factors that turn a file's numbers into eV and Å. A negative `forces` or `stress` reverses the sign."""

    energy: float = 1.0
    length: float = 1.0
    forces: float = 1.0
    stress: float = 1.0
    virial: float | None = None  # if it is not in the unit of energy


def _spelling(text: str) -> str:
    return re.sub(r"per|[^a-z3]", "", text.lower().translate(_SPELLINGS).replace("mole", "mol"))


def unit(text: str) -> tuple[str, float]:
    """Return what one unit measures, and its size."""
    spelling = _spelling(text)
    if spelling not in _KNOWN:
        raise UserError(f"'{text}' is not a known unit. Some that are: {EXAMPLES}.")
    return _KNOWN[spelling]


@lru_cache(maxsize=256)
def size_of(text: str, kind: str) -> float | None:
    """Return the size of a unit of "energy", "length", "forces" or "stress", or None if it is no such unit."""
    spelling = _spelling(text)
    if spelling in ("au", "atomic", "atomicunit", "atomicunits"):
        spelling = _spelling(_ATOMIC[kind])
    measures, size = _KNOWN.get(spelling, ("", None))
    return size if measures == kind else None


@cache
def named_units(text: str) -> Mapping[str, float]:
    """Return the size of each unit in a list such as "Hartree,Bohr" or "eV,-kbar", by what it measures."""
    given: dict[str, float] = {}
    for word in re.findall(r"[^\s,;]+", text):
        kind, size = unit(word)
        if kind in given or (word.startswith("-") and kind in ("energy", "length")):
            raise UserError(f"units={text}: give one unit of each kind. Only forces and stress may have a minus sign.")
        given[kind] = -size if word.startswith("-") else size
    return given


@cache
def parse_units(text: str, usual_energy: float = 1.0) -> Units:
    """Read a list such as "Hartree,Bohr" or "eV,-kbar"."""
    given = named_units(text)
    if "energy" not in given and abs(given.get("forces", 1)) != 1:
        raise UserError(
            f"units={text} names the unit of forces alone. Name that of energies too: units=Hartree,Bohr for "
            "positions in Bohr, or units=Hartree,Hartree/Bohr for positions in Å."
        )
    return completed({"energy": usual_energy, **given})


def completed(sizes: Mapping[str, float]) -> Units:
    """Fill in the units that are not named. Those of forces and stress follow from the energy and the length."""
    energy = sizes.get("energy", 1.0)
    length = sizes.get("length", 1.0)
    forces = sizes.get("forces", energy / length)
    return Units(energy, length, forces, sizes.get("stress", energy / length**3), sizes.get("virial"))


def contradiction(stated: Mapping[str, float], given: str | None) -> str | None:
    """Return a warning if the sizes that a file states differ from those that the user named in `units=`."""
    named = named_units(given or "")
    for kind, size in stated.items():
        if kind in named and not math.isclose(abs(named[kind]), abs(size), rel_tol=1e-4):
            return f"it has its own unit of {kind}, which contradicts units={given}. That option is ignored for it"
    return None


EV = Units()
KCAL_PER_MOL = parse_units("kcal/mol")
HARTREE = parse_units("Hartree")


def mistaken_for(label: str, factor: float) -> str:
    """Name the mix-up of units that best explains why the "forces" or the "stress" need this factor."""
    own = {"forces": ("Hartree/Bohr", "Ry/Bohr", "eV/Bohr"), "stress": ("GPa", "kbar", "Hartree/Bohr^3", "Ry/Bohr^3")}
    factors = {f"{label} in {name}": unit(name)[1] for name in own[label]}
    for name in ("kcal/mol", "kJ/mol", "Hartree", "meV"):
        factors |= {f"{label} from {name}": unit(name)[1], f"energies in {name}": 1 / unit(name)[1]}
    return min(factors, key=lambda name: abs(math.log(factors[name] / factor)))
