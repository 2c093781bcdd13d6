"""Units of a file's numbers, as factors to eV and Å."""

import math
import re
from dataclasses import dataclass
from functools import cache

from ase import units as si

from nnet.errors import UserError

_ENERGIES = {"ev": 1.0, "mev": 1e-3, "kcalmol": si.kcal / si.mol, "kjmol": si.kJ / si.mol}
_ENERGIES |= dict.fromkeys(("hartree", "ha", "eh"), si.Hartree) | dict.fromkeys(("rydberg", "ry"), si.Rydberg)
_LENGTHS = dict.fromkeys(("angstrom", "ang", "a"), 1.0) | {"bohr": si.Bohr, "nm": 10.0}
# The quantity that each unit measures, and its size. Units are spelt in lower case without punctuation.
_KNOWN = {
    **{name: ("energy", size) for name, size in _ENERGIES.items()},
    **{name: ("length", size) for name, size in _LENGTHS.items()},
    **{e + r: ("forces", _ENERGIES[e] / _LENGTHS[r]) for e in _ENERGIES for r in _LENGTHS},
    **{f"{e}{r}3": ("stress", _ENERGIES[e] / _LENGTHS[r] ** 3) for e in _ENERGIES for r in _LENGTHS},
    **{name: ("stress", size * si.GPa) for name, size in {"gpa": 1, "kbar": 0.1, "mpa": 1e-3, "bar": 1e-4}.items()},
}
_SPELLINGS = str.maketrans({"å": "a", "ö": "o", "³": "3"})
_EXAMPLES = "eV, meV, kcal/mol, kJ/mol, Hartree, Ry; Ang, Bohr, nm; Hartree/Bohr; eV/Ang^3, GPa, kbar"


@dataclass(frozen=True)
class Units:
    """The factors that turn a file's numbers into eV and Å. A negative `forces` or `stress` reverses the sign."""

    energy: float = 1.0
    length: float = 1.0
    forces: float = 1.0
    stress: float = 1.0


def unit(text: str) -> tuple[str, float]:
    """Return what one unit measures, and its size."""
    spelling = re.sub(r"[^a-z3]", "", text.lower().translate(_SPELLINGS).replace("mole", "mol"))
    if spelling not in _KNOWN:
        raise UserError(f"'{text}' is not a known unit. Some that are: {_EXAMPLES}.")
    return _KNOWN[spelling]


@cache
def parse_units(text: str, usual_energy: float = 1.0) -> Units:
    """Read a list such as "Hartree,Bohr" or "eV,-kbar". Forces and stress follow the energy and length by default."""
    given: dict[str, float] = {}
    for word in re.findall(r"[^\s,;]+", text):
        kind, size = unit(word)
        if kind in given or (word.startswith("-") and kind in ("energy", "length")):
            raise UserError(f"units={text}: give one unit of each kind. Only forces and stress may have a minus sign.")
        given[kind] = -size if word.startswith("-") else size
    if "energy" not in given and abs(given.get("forces", 1)) != 1:
        raise UserError(
            f"units={text} names the unit of forces alone. Name that of energies too: units=Hartree,Bohr for "
            "positions in Bohr, or units=Hartree,Hartree/Bohr for positions in Å."
        )
    energy, length = given.get("energy", usual_energy), given.get("length", 1.0)
    return Units(energy, length, given.get("forces", energy / length), given.get("stress", energy / length**3))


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
