"""Finding the labels among everything that a file holds for one structure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.datasets.atoms.units import EV, Units, parse_units
from nnet.errors import UserError

# As OC20 names them.
RELAXED_ENERGY = "y_relaxed"
RELAXED_POSITIONS = "pos_relaxed"
_OTHER_SPELLINGS = {
    "forces": ("force",),
    "energies": ("energy",),  # ANI's, which its reader renames
    RELAXED_ENERGY: ("energy_relaxed", "relaxed_energy"),
    RELAXED_POSITIONS: ("positions_relaxed", "relaxed_positions"),
}
_KINDS = {"energy": "energy", "totenergy": "energy", "force": "forces", "forces": "forces"}
_KINDS |= {"stress": "stress", "virial": "virial", "virials": "virial"}
# The rest of a name is its family, as "ref" in REF_energy. These families, and any with both an energy and forces,
# are labels. A fermi_energy or a force_ewald is not.
_FAMILIES = {"", "ref", "reference", "dft", "qm", "true", "target", "vasp", "qe", "pbe", "scan", "xtb", "ccsd"}
_FILLERS = {"total", "tot", "potential", "pot"}
# What is said about a label, and so is none: GAP's energy_sigma, MACE's config_energy_weight, a committee's forces_std.
_ABOUT_A_LABEL = {"sigma", "weight", "weights", "std", "var", "variance", "error", "uncertainty", "unit", "units"}
_SHAPES = {"energy": "one number", "forces": "three numbers per atom", "stress": "six or nine numbers"}

Label = float | np.ndarray


@dataclass(frozen=True)
class LabelKeys:
    """What the user says of a file's labels. A key that is None is looked for.

    Its `repr` is part of the cache's keys: renaming the class or a field would convert every user's data again.
    """

    energy: str | None = None
    forces: str | None = None
    stress: str | None = None
    virial: str | None = None
    units: str | None = None
    is_property: bool = False  # `energy` is the key of a scalar property, whose unit is not converted
    lenient: bool = False  # labels are optional: an ambiguous or malformed one is left out

    def __post_init__(self) -> None:
        if not isinstance(self.units, str | None):
            raise UserError(f"units is {self.units!r}. Give a text, such as 'kcal/mol' or 'Hartree,Bohr'.")
        self.units_for()

    def units_for(self, stated: Units | None = None, usual: Units = EV) -> Units:
        """Return the units that the file states, or else those that the user gave, or else the format's usual ones."""
        return stated or (parse_units(self.units, usual.energy) if self.units else usual)


class Spelling(NamedTuple):
    name: str
    kind: str  # energy, forces, stress or virial
    family: str


@lru_cache(maxsize=1024)
def spelling_of(name: str) -> Spelling | None:
    """Split a name such as "REF_energy" into its kind and family. Return None unless it has exactly one kind."""
    words = [word for word in re.split(r"[_.\- ]", name.lower()) if word not in _FILLERS]
    if not _ABOUT_A_LABEL.isdisjoint(words[:1] + words[-1:]):  # energy_sigma_0 is VASP's energy without smearing
        return None
    kinds = [_KINDS[word] for word in words if word in _KINDS]
    return Spelling(name, kinds[0], "_".join(w for w in words if w not in _KINDS)) if len(kinds) == 1 else None


@lru_cache(maxsize=256)
def _candidates(names: tuple[str, ...], keys: LabelKeys) -> dict[str, list[Spelling]]:
    """List the names that each of energy, forces and stress may be under."""
    every = list(filter(None, map(spelling_of, names)))
    with_energy = {each.family for each in every if each.kind == "energy"}
    with_forces = {each.family for each in every if each.kind == "forces"}
    every = [each for each in every if each.family in _FAMILIES | (with_energy & with_forces)]
    named = {kind: getattr(keys, kind) for kind in ("energy", "forces", "stress", "virial") if getattr(keys, kind)}
    chosen = {kind: [Spelling(name, kind, "") for name in _named(names, key)] for kind, key in named.items()}
    # Naming dft_energy chooses dft_force over gap_force, and rules out the stress that goes with a plain energy.
    preferred = {each.family for each in every if each.name.lower() == named.get(each.kind, "").lower()}
    for kind, key in named.items():
        if not chosen[kind] and (spelling := spelling_of(key)):
            preferred.add(spelling.family)
    rivals: set[str] = set()
    if preferred:
        rivals |= {each.family for each in every if each.kind in named} - preferred
    if preferred - {""}:
        rivals |= {each.family for each in every} - preferred - {""}
    found = {}
    for label, kinds in {"energy": ["energy"], "forces": ["forces"], "stress": ["stress", "virial"]}.items():
        of_kind = [each for each in every if each.kind in kinds and each.family not in rivals]
        if chosen.keys() & kinds:
            found[label] = [each for kind in kinds for each in chosen.get(kind, [])]
        else:
            found[label] = [each for each in of_kind if each.family in preferred] or of_kind
    if "energy" not in named and not found["energy"]:
        found["energy"] = [Spelling(name, "energy", "") for name in _named(names, "free_energy")]
    return found


def _named(names: tuple[str, ...], key: str) -> list[str]:
    """Return `key` if it is among the names, and otherwise its other spellings and letter cases."""
    spellings = key.lower(), *_OTHER_SPELLINGS.get(key, ())
    return [key] if key in names else [name for name in names if name.lower() in spellings]


def find_value(values: Mapping[str, Any], key: str) -> Any:
    """Look a key up in any letter case. Return None if it is absent."""
    return next((values[name] for name in _named(tuple(values), key)), None)


def voigt(stress: ArrayLike) -> np.ndarray:
    """Return ASE's six components of a stress given as six or as nine."""
    stress = np.asarray(stress, dtype=np.float64).ravel()
    return stress if len(stress) == 6 else stress.reshape(9)[[0, 4, 8, 5, 2, 1]]


def labels_from(values: Mapping[str, Any], keys: LabelKeys, units: Units, volume: float) -> dict[str, Any]:
    """Return a `Frame`'s labels, in eV and Å. `volume` is in Å³, and 0 without a cell. No value is None."""
    candidates = dict(_candidates(tuple(values), keys))
    relaxed = find_value(values, RELAXED_POSITIONS)
    if relaxed is not None and keys.energy in (None, "energy", RELAXED_ENERGY):
        names = _named(tuple(values), RELAXED_ENERGY) or _named(tuple(values), "energy")
        candidates["energy"] = [Spelling(name, "energy", "") for name in names]
    labels: dict[str, Any] = {"relaxed_positions": None if relaxed is None else np.asarray(relaxed) * units.length}
    spellings = []
    if not keys.is_property:
        _refuse_mixed(candidates["energy"], candidates["forces"], keys)
    for label, found in candidates.items():
        found = [each for each in found if volume or each.kind != "virial"]
        try:
            labels[label] = _agreed(label, {each: _converted(each, values, keys, units, volume) for each in found})
        except UserError:
            if not (keys.lenient or (keys.is_property and label != "energy")):
                raise
            labels[label] = None
        if labels[label] is not None and found[0].name.lower() != label and not getattr(keys, found[0].kind):
            spellings.append(f"{label} from '{found[0].name}'")
    lacking = labels["energy"] is None or labels["forces"] is None
    return labels | {"other_keys": ", ".join(values) if lacking else "", "spellings": tuple(spellings)}


@lru_cache(maxsize=256)
def label_names(names: tuple[str, ...], keys: LabelKeys) -> Mapping[str, str]:
    """Return which of a structure's keys are read as labels, with the kind of each."""
    return {each.name: each.kind for found in _candidates(names, keys).values() for each in found}


def _refuse_mixed(energies: list[Spelling], forces: list[Spelling], keys: LabelKeys) -> None:
    """Refuse an energy and forces of different families, such as dft_energy with xtb_forces."""
    of_energies = {each.family for each in energies}
    of_forces = {each.family for each in forces}
    if keys.lenient or not (of_energies and of_forces) or "" in of_energies | of_forces:
        return
    if of_energies.isdisjoint(of_forces):
        energy, force = energies[0].name, forces[0].name
        raise UserError(
            f"'{energy}' and '{force}' seem to be of different methods. "
            f"If they belong together, pass energy_key={energy} forces_key={force}."
        )


def _converted(found: Spelling, values: Mapping[str, Any], keys: LabelKeys, units: Units, volume: float) -> Label:
    """Return a label in eV and Å. A virial becomes a stress, and a property keeps its unit."""
    try:
        if isinstance(values[found.name], bool | np.bool_) and not keys.is_property:
            raise TypeError
        value = np.asarray(values[found.name], dtype=np.float64)
        if found.kind == "energy":
            return value.item() * (1 if keys.is_property else units.energy)
        if found.kind == "forces":
            return value.reshape(-1, 3) * units.forces
        if found.kind == "stress":
            return voigt(value) * units.stress
        return voigt(value) * (-np.sign(units.stress) * (units.virial or units.energy) / volume)
    except (TypeError, ValueError):
        option = "target" if keys.is_property else f"{found.kind}_key"
        raise UserError(
            f"'{found.name}' must be {_SHAPES.get(found.kind, _SHAPES['stress'])}. "
            f"Correct the frame, or name another label with {option}=."
        ) from None


def _agreed(label: str, found: Mapping[Spelling, Label]) -> Label | None:
    """Return the value that all candidates for a label share, or None if there is no candidate."""
    if not found:
        return None
    first, *others = found.values()
    relative = {"energy": 1e-9, "forces": 1e-5, "stress": 1e-3}[label]
    for other in others:
        if np.shape(other) != np.shape(first) or not np.allclose(other, first, relative, 1e-5, equal_nan=True):
            *some, last = (f"{each.kind}_key={each.name}" for each in found)
            names = ", ".join(f"'{each.name}'" for each in found)
            raise UserError(
                f"{names} could each be the {label}, and they disagree. Choose {', '.join(some)} or {last}."
            )
    return first
