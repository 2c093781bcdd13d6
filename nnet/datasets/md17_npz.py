"""One molecule's trajectory as NumPy arrays: sGDML's layout, which MD17 uses, and rMD17's."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from ase import units

from nnet.datasets.frame import Frame
from nnet.datasets.reader import reading
from nnet.errors import UserError

LAYOUTS = (("z", "R", "E", "F"), ("nuclear_charges", "coords", "energies", "forces"))
# sGDML's files may state their units. Without that they are the first of each.
_UNITS = {
    "e_unit": {"kcal/mol": units.kcal / units.mol, "ev": 1.0, "hartree": units.Hartree, "ha": units.Hartree},
    "r_unit": {"ang": 1.0, "angstrom": 1.0, "bohr": units.Bohr},
}


class Trajectory(NamedTuple):
    numbers: np.ndarray  # [atoms]
    positions: np.ndarray  # [frames, atoms, 3], in Å
    energies: np.ndarray  # [frames], in eV
    forces: np.ndarray  # [frames, atoms, 3], in eV/Å


def load_trajectory(file: Path | IO[bytes]) -> Trajectory:
    with np.load(file, allow_pickle=False) as arrays:
        keys = next((keys for keys in LAYOUTS if set(keys) <= set(arrays)), None)
        if keys is None:
            wanted = " or ".join(", ".join(keys) for keys in LAYOUTS)
            raise UserError(f"it has the arrays {', '.join(arrays)}. Give a file with {wanted}.")
        numbers, positions, energies, forces = (arrays[key] for key in keys)
        energy, length = (_unit(name, arrays.get(name)) for name in _UNITS)
    if not positions.shape == forces.shape == (energies.size, numbers.size, 3):
        shapes = ", ".join(
            f"{key} {list(x.shape)}" for key, x in zip(keys, (numbers, positions, energies, forces), strict=True)
        )
        raise UserError(f"the shapes of its arrays disagree: {shapes}. Write it again.")
    return Trajectory(
        numbers.ravel().astype(np.int64),
        positions * length,
        energies.ravel().astype(np.float64) * energy,
        forces * (energy / length),
    )


def _unit(name: str, stated: np.ndarray | None) -> float:
    known = _UNITS[name]
    text = next(iter(known)) if stated is None else str(stated.astype(str).item()).lower()
    if text not in known:
        raise UserError(f"its {name} is '{text}'. Convert it to one of {', '.join(known)}.")
    return known[text]


def read_npz(path: Path) -> Iterator[Frame]:
    with reading(path):
        numbers, *series = load_trajectory(path)
        for number, (positions, energy, forces) in enumerate(zip(*series, strict=True)):
            yield Frame(
                numbers, positions, np.zeros((3, 3)), np.zeros(3, dtype=bool), float(energy), forces, fid=number
            )
