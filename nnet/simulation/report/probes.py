"""Experiments that show whether a potential behaves like one, whatever its errors on data."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ase
import numpy as np
from ase import units
from ase.calculators.calculator import Calculator
from ase.data import covalent_radii
from ase.md.verlet import VelocityVerlet
from scipy.spatial.transform import Rotation

from nnet.console import Progress
from nnet.errors import UserError

CLOSEST = 0.3  # of the sum of two covalent radii: where a dimer curve starts
DIMER_POINTS = 60
FINITE_DIFFERENCE_STEPS = {"float64": 1e-4, "float32": 5e-3}  # Å
BLOWN_UP = 1.0  # eV per atom of total energy gained or lost


def _energy_and_forces(atoms: ase.Atoms, calculator: Calculator) -> tuple[float, np.ndarray]:
    return calculator.get_potential_energy(atoms), calculator.get_forces(atoms)


class Dimer(NamedTuple):
    name: str
    bond: float  # Å: the sum of the covalent radii
    distances: np.ndarray
    energies: np.ndarray  # in eV, from that of the two atoms apart


def dimer(calculator: Calculator, numbers: tuple[int, int], cutoff: float, info: Mapping[str, Any]) -> Dimer:
    bond = float(covalent_radii[list(numbers)].sum())
    distances = np.geomspace(CLOSEST * bond, max(1.05 * cutoff, bond), DIMER_POINTS)
    pairs = [ase.Atoms(numbers, [(0, 0, 0), (distance, 0, 0)], tags=[2, 2], info=dict(info)) for distance in distances]
    energies = np.array(list(map(calculator.get_potential_energy, pairs)))
    return Dimer("-".join(pairs[0].symbols), bond, distances, energies - energies[-1])


def rotation_errors(calculator: Calculator, structures: Sequence[ase.Atoms]) -> tuple[float, float]:
    """Return the largest change of the energy per atom, and that of the forces as a share of their size."""
    energies, differences, sizes = [], [], []
    for seed, atoms in enumerate(structures):
        rotation = Rotation.random(random_state=seed).as_matrix()
        turned = atoms.copy()
        turned.positions, turned.cell = atoms.positions @ rotation.T, atoms.cell.array @ rotation.T
        energy, forces = _energy_and_forces(atoms, calculator)
        turned_energy, turned_forces = _energy_and_forces(turned, calculator)
        energies.append(abs(turned_energy - energy) / len(atoms))
        differences.append(turned_forces - forces @ rotation.T)
        sizes.append(forces)
    return max(energies), relative_error(np.concatenate(differences), np.concatenate(sizes))


def relative_error(errors: np.ndarray, values: np.ndarray) -> float:
    """Return the RMS error over the RMS value. That counts as at least 1 meV/Å, for relaxed structures."""
    return float(np.sqrt(np.mean(errors**2) / (np.mean(values**2) + 1e-6)))


def forces_and_slopes(
    calculator: Calculator, structures: Sequence[ase.Atoms], step: float, per_structure: int = 6
) -> np.ndarray:
    """Return [2, components]: some predicted force components, and minus the slope of the energy along them."""
    pairs = []
    generator = np.random.default_rng(0)
    for atoms in structures:
        forces = calculator.get_forces(atoms).ravel()
        for component in generator.permutation(len(forces))[:per_structure]:
            moved = [atoms.copy(), atoms.copy()]
            for copy, sign in zip(moved, (-1, 1), strict=True):
                copy.positions[divmod(component, 3)] += sign * step
            before, after = map(calculator.get_potential_energy, moved)
            pairs.append((forces[component], (before - after) / (2 * step)))
    return np.array(pairs).T


class Dynamics(NamedTuple):
    times: np.ndarray  # ps
    energies: np.ndarray  # total, in eV per atom, from the first
    temperatures: np.ndarray  # K
    blew_up: bool

    @property
    def drift(self) -> float:
        """From the first tenth of the run to the last, which averages out the integrator's own oscillation."""
        tenth = max(1, len(self.energies) // 10)
        return float(self.energies[-tenth:].mean() - self.energies[:tenth].mean())


def time_step(atoms: ase.Atoms) -> float:
    """Return a time step in fs, which is shorter if there are light atoms such as hydrogen."""
    return 0.5 if atoms.get_masses().min() < 5 else 1.0


def run_nve(
    calculator: Calculator,
    start: ase.Atoms,
    steps: int,
    step: float,
    temperature: float = 300.0,
    seconds: float = math.inf,
) -> Dynamics:
    """Run dynamics at constant energy, in steps of `step` fs, from random velocities at `temperature` K.

    It ends early after `seconds`.
    """
    deadline = time.monotonic() + seconds
    atoms = start.copy()
    masses = start.get_masses()[:, None]
    momenta = np.random.default_rng(0).standard_normal((len(atoms), 3)) * np.sqrt(masses)
    atoms.set_momenta(momenta - masses * momenta.sum(axis=0) / masses.sum())
    atoms.set_momenta(atoms.get_momenta() * np.sqrt(temperature / atoms.get_temperature()))
    atoms.calc = calculator
    rows = []
    blew_up = False
    with Progress("dynamics", steps, "step") as progress:
        try:
            for _ in VelocityVerlet(atoms, step * units.fs).irun(steps):
                rows.append((atoms.get_total_energy() / len(atoms), atoms.get_temperature()))
                progress.update(1 if len(rows) > 1 else 0)  # the first row is the start, not a step
                blew_up = not abs(rows[-1][0] - rows[0][0]) < BLOWN_UP  # written so that NaN counts too
                if blew_up or time.monotonic() > deadline:
                    break
        except UserError:  # two atoms met, or one left for infinity
            blew_up = True
    energies, temperatures = np.array(rows).T
    return Dynamics(np.arange(len(rows)) * step / 1000, energies - energies[0], temperatures, blew_up)
