"""ASE's SQLite databases, also SchNetPack's, which keep labels in `data` and their units in the metadata."""

from collections.abc import Iterator
from pathlib import Path

import ase.db
import numpy as np
from numpy.typing import ArrayLike

from nnet.datasets.atoms.formats.base import Format, Note, ending, reading, unpacked
from nnet.datasets.atoms.frame import Frame, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys, spelling_of
from nnet.datasets.atoms.units import Units, contradiction, unit
from nnet.errors import UserError


def read_database(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    with reading(path, failure="ASE cannot read it as a database"), unpacked(path) as plain:
        database = ase.db.connect(plain, type="db", use_lock_file=False)
        stated = database.metadata.get("_property_unit_dict")
        distance = database.metadata.get("_distance_unit")
        factors = {name: _factor(each) for name, each in (stated or {}).items() if each and _is_label(name, keys)}
        units = Units(length=_factor(distance or "Ang")) if factors or (distance and not keys.units) else None
        sizes = {spelling.kind: size for name, size in factors.items() if (spelling := spelling_of(name))}
        if units and (warning := contradiction(sizes | {"length": units.length}, keys.units)):
            yield Note(warning)
        for row in database.select():
            atoms = row.toatoms(add_additional_information=True)
            data = {
                name: np.multiply(value, factors[name]) if name in factors else value
                for name, value in row.data.items()
            }
            without_unit = [name for name in data if _is_label(name, keys) and name not in factors]
            if without_unit and atoms.calc is None and not (factors or keys.units or keys.is_property or keys.lenient):
                raise UserError(
                    f"it keeps '{without_unit[0]}' as SchNetPack does, and states no unit. "
                    "Say which it is, as in units=kcal/mol or units=eV."
                )
            if atoms.calc is None and (factors or not keys.units):
                data = {name: value for name, value in data.items() if name not in without_unit}
            atoms.info["data"] = data
            yield frame_from_atoms(atoms, keys, units)


def _is_label(name: str, keys: LabelKeys) -> bool:
    """Whether a name is that of an energy or a derivative, and so needs a unit. A target keeps its own."""
    named = [(key or "").lower() for key in (keys.energy, keys.forces, keys.stress, keys.virial)]
    return not (keys.is_property and name.lower() == named[0]) and (name.lower() in named or bool(spelling_of(name)))


def _factor(stated: ArrayLike) -> float:
    """Return the factor to eV and Å of a unit, which SchNetPack gives by its name or as that factor."""
    first = np.ravel(stated)[0]
    return unit(first)[1] if isinstance(first, str) else float(first)


FORMAT = Format("ASE database", lambda path: ending(path) == ".db", read_database, version=2)
