"""ASE's SQLite databases, also SchNetPack's, which keep labels in `data` and their units in the metadata."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ase.db
import numpy as np

from nnet.datasets.frame import Frame, frame_from_atoms
from nnet.datasets.labels import LabelKeys, spelling_of
from nnet.datasets.reader import reading, unpacked
from nnet.datasets.units import EV, Units, unit
from nnet.errors import UserError


def read_database(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    with reading(path), unpacked(path) as plain:
        database = ase.db.connect(plain, type="db", use_lock_file=False)
        stated = _stated_units(database.metadata, keys)
        for row in database.select():
            atoms = row.toatoms(add_additional_information=True)
            in_data = [name for name in row.data if _kind(name, keys)] if atoms.calc is None else []
            if in_data and not (stated or keys.units or keys.is_property or keys.lenient):
                raise UserError(
                    f"it keeps '{in_data[0]}' as SchNetPack does, and states no unit. "
                    "Say which it is, as in units=kcal/mol or units=eV."
                )
            if in_data and not (stated or keys.units):
                atoms.info["data"] = {name: value for name, value in row.data.items() if name not in in_data}
            yield frame_from_atoms(atoms, keys, stated)


def _kind(name: str, keys: LabelKeys) -> str | None:
    """Return which label a name is for, if any."""
    for kind in ("energy", "forces", "stress", "virial"):
        if name.lower() == (getattr(keys, kind) or "").lower():
            return None if keys.is_property and kind == "energy" else kind
    spelling = spelling_of(name)
    return spelling.kind if spelling and not spelling.family and not keys.is_property else None


def _stated_units(metadata: Mapping[str, Any], keys: LabelKeys) -> Units | None:
    named = metadata.get("_property_unit_dict") or {}
    sizes = {kind: _size(text) for name, text in named.items() if (kind := _kind(name, keys))}
    length = _size(metadata.get("_distance_unit") or "Ang")
    if not sizes:
        return replace(EV, length=length) if keys.is_property and "_distance_unit" in metadata else None
    energy = sizes.get("energy", sizes.get("forces", 1.0) * length)
    return Units(energy, length, sizes.get("forces", energy / length), sizes.get("stress", energy / length**3))


def _size(stated: Any) -> float:
    """SchNetPack names a unit, or gives its size in ASE's units."""
    stated = np.ravel(stated)[0]
    return unit(stated)[1] if isinstance(stated, str) else float(stated)
