"""What a file states about a structure besides its labels: their weights, and the charge and spin."""

import math
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from nnet.datasets.atoms.labels import LabelKeys, label_names
from nnet.errors import UserError

# Names are in lower case without punctuation. Of two names for one thing, the first counts.
_NAMES = {
    "config_weight": ("configweight",),
    "energy_weight": ("configenergyweight",),
    "forces_weight": ("configforcesweight", "configforceweight"),
    "stress_weight": ("configstressweight",),
    "virial_weight": ("configvirialsweight", "configvirialweight"),
    "charge": ("totalcharge", "totcharge", "netcharge", "molecularcharge", "charge"),
    "spin": ("spinmultiplicity", "multiplicity", "mult", "totalspin", "spin"),
}


@lru_cache(maxsize=256)
def _spelt(names: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the file's own names for each of `_NAMES` that it has."""
    plain = {re.sub(r"[_\- ]", "", name.lower()): name for name in names}
    found = {what: [plain[each] for each in spellings if each in plain] for what, spellings in _NAMES.items()}
    return {what: own for what, own in found.items() if own}


def weights_in(values: Mapping[str, Any], keys: LabelKeys) -> tuple[float, float, float]:
    """Return the weights of the energy, the forces and the stress, as MACE names them.

    If the stress and the virial both have one, it is that of the label which was read.
    """
    names = _spelt(tuple(values))
    given = {what: _weight(own[0], values[own[0]]) for what, own in names.items() if what.endswith("weight")}
    from_virial = "stress" not in label_names(tuple(values), keys).values()
    first, second = ("virial_weight", "stress_weight") if from_virial else ("stress_weight", "virial_weight")
    whole = given.get("config_weight", 1.0)
    stress = given.get(first, given.get(second, 1.0))
    return whole * given.get("energy_weight", 1.0), whole * given.get("forces_weight", 1.0), whole * stress


def _weight(name: str, value: object) -> float:
    weight = _scalar(np.squeeze(np.asarray(value)))
    if weight is None or weight < 0:
        shown = str(value).partition("\n")[0][:40]
        raise UserError(f"{name} is {shown}. A weight must be one finite number, 0 or more: correct the frame.")
    return weight


def total_in(values: Mapping[str, Any], what: str) -> float | None:
    """Return the "charge" or the "spin" of the whole structure. A column with a value for each atom is neither."""
    found = (_scalar(values[name]) for name in _spelt(tuple(values)).get(what, ()))
    return next((each for each in found if each is not None), None)


def names_total(names: Collection[str], what: str) -> bool:
    """Whether one of the names is a spelling of the "charge" or the "spin"."""
    return what in _spelt(tuple(names))


def _scalar(value: Any) -> float | None:
    """Return a value that is one finite number, and None for anything else."""
    if np.ndim(value) or np.asarray(value).dtype.kind == "b":
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None
