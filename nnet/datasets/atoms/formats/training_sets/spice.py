"""SPICE's HDF5 files: a group per molecule, with its conformations, energies and gradients in atomic units."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats.base import Format, Note, reading
from nnet.datasets.atoms.formats.training_sets.ani import is_hdf5, open_hdf5
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import completed, contradiction, size_of
from nnet.errors import UserError
from nnet.files import version_of

ENERGIES = ("dft_total_energy", "formation_energy")  # the first that a molecule has is read
CHARGES = "mbis_charges"
DIPOLE = "scf_dipole"
GRADIENT = "dft_total_gradient"
GROUPS_SEARCHED = 10
_FORMAL_CHARGE = re.compile(r"(\++|-+)(\d*)(?::\d+)?\]")  # at the end of an atom of SMILES, as in [Mg+2:1]


def is_spice(path: Path) -> bool:
    return is_hdf5(path) and _has_conformations(path, version_of(path))


@lru_cache(maxsize=64)  # a compressed file is unpacked for the answer
def _has_conformations(path: Path, version: object) -> bool:
    with suppress(UserError), open_hdf5(path) as file:  # ANI's reader names the fault
        return any(f"{name}/conformations" in file for name in islice(file, GROUPS_SEARCHED))
    return False


def read_spice(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    with open_hdf5(path) as file:
        for name, group in file.items():
            with reading(Path(group.name), failure="it is not laid out as SPICE's molecules are"):
                yield from _conformations(name, group, keys)


def _conformations(name: str, group: Any, keys: LabelKeys) -> Iterator[Frame | Note]:
    if not len(group["conformations"]):  # SPICE's downloader leaves a molecule empty if all its forces are large
        yield Note("some of its molecules have no conformations")
        return
    if "atomic_numbers" not in group:
        raise UserError("it has no 'atomic_numbers', like the inputs of SPICE's calculations. Give their results.")
    positions = group["conformations"][()]
    energy = keys.energy or next((each for each in ENERGIES if each in group), ENERGIES[0])
    forces = keys.forces or GRADIENT
    arrays = {key: group[key][()] for key in (energy, forces) if key in group}
    if uneven := [key for key, array in arrays.items() if np.shape(array)[:1] != (len(positions),)]:
        raise UserError(f"'{uneven[0]}' lacks a row for each of the {len(positions)} conformations. Correct it.")
    sizes = {"length": _size(group, "conformations", "length"), "forces": _size(group, forces, "forces")}
    if not keys.is_property:
        sizes["energy"] = _size(group, energy, "energy")
    if warning := contradiction(sizes, keys.units):
        yield Note(warning)
    if "gradient" in forces:
        sizes["forces"] *= -1
    units = completed(sizes)
    own_keys = replace(keys, energy=energy, forces=forces)
    about = _description(name, group)
    further = {key: group[key][()] for key in (CHARGES, DIPOLE) if np.shape(group.get(key))[:1] == (len(positions),)}
    numbers = group["atomic_numbers"][()]
    for row, conformation in enumerate(positions):
        values = about | {key: array[row] for key, array in arrays.items()}
        frame = make_frame(numbers, conformation, np.zeros(9), False, values, own_keys, units)
        frame.extras = Extras.pack(
            about | ({DIPOLE: further[DIPOLE][row]} if DIPOLE in further else {}),
            {CHARGES: further[CHARGES][row].ravel()} if CHARGES in further else {},
        )
        if frame.energy is not None and not keys.energy:
            frame.spellings += (f"energy from '{energy}'",)
        yield frame


def _size(group: Any, key: str, kind: str) -> float:
    """Return the size of an array's unit. The first releases state none, and are in atomic units."""
    text = _text(group[key].attrs.get("units", "au")) if key in group else "au"
    size = size_of(text, kind)
    if size is None:
        raise UserError(f"'{key}' is in '{text}', which is no known unit of {kind}. Correct it.")
    return size


def _description(name: str, group: Any) -> dict[str, Any]:
    about: dict[str, Any] = {"molecule": name}
    if "subset" in group:
        about["config_type"] = _text(group["subset"][()])
    if "smiles" in group:
        about["smiles"] = _text(group["smiles"][()])
        charges = _FORMAL_CHARGE.findall(about["smiles"])
        about["total_charge"] = sum(int(signs[0] + (digits or str(len(signs)))) for signs, digits in charges)
    return about


def _text(value: Any) -> str:
    first = np.ravel(value)[0]
    return first.decode() if isinstance(first, bytes) else str(first)


FORMAT = Format("SPICE HDF5", is_spice, read_spice)
