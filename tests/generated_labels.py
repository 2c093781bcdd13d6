"""Generated molecules with charges, a dipole and other further labels, from formulas."""

import ase.build
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import covalent_radii
from structures import with_labels

ELECTRONEGATIVITY = {1: 2.2, 6: 2.55, 7: 3.04, 8: 3.44}


def polar_molecules(count, seed=0, names=("H2O", "NH3", "H2CO", "CH3OH")):
    """Return rattled molecules with EMT's labels. Charge flows along each bond, the more the shorter the bond."""
    random, molecules = np.random.default_rng(seed), []
    for number in range(count):
        atoms = ase.build.molecule(names[number % len(names)])
        atoms.rattle(0.06, rng=random)
        atoms.rotate(random.uniform(0, 360), random.normal(size=3))
        atoms.translate(random.normal(scale=3, size=3))
        pull = np.array([ELECTRONEGATIVITY[each] for each in atoms.numbers])
        radii = covalent_radii[atoms.numbers]
        overlap = np.exp(-2 * (atoms.get_all_distances() - radii - radii[:, None]))
        charges = 0.3 * ((pull - pull[:, None]) * overlap).sum(axis=1)
        atoms = with_labels(atoms, charges=charges, dipole=charges @ atoms.positions)
        atoms.info["gap"] = 5 + np.abs(charges).mean()
        molecules.append(atoms)
    return molecules


def charged_clusters(count, seed=0, charges=(-2, -1, 0, 1, 2)):
    """Return copper clusters with EMT's labels, plus the Coulomb energy of a total charge that the atoms share."""
    random, clusters = np.random.default_rng(seed), []
    octahedron = 1.75 * np.vstack([np.eye(3), -np.eye(3)])
    for number in range(count):
        size, charge = 4 + number % 3, int(random.choice(charges))
        atoms = ase.Atoms(
            f"Cu{size}", random.permutation(octahedron)[:size] + random.normal(scale=0.08, size=(size, 3))
        )
        atoms.rotate(random.uniform(0, 360), random.normal(size=3))
        labels = with_labels(atoms).calc.results
        vectors = atoms.positions[:, None] - atoms.positions
        distances = np.linalg.norm(vectors, axis=2) + np.diag(np.full(size, np.inf))
        strength = 14.4 * (charge / size) ** 2
        atoms.calc = SinglePointCalculator(
            atoms,
            energy=labels["energy"] + strength * (0.5 / distances).sum() + 2 * charge,
            forces=labels["forces"] + strength * (vectors / distances[..., None] ** 3).sum(axis=1),
        )
        atoms.info["charge"] = charge
        clusters.append(atoms)
    return clusters
