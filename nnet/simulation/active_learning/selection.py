"""Choosing frames that are uncertain and unlike each other."""

from collections.abc import Sequence

import ase
import numpy as np
from scipy.spatial import KDTree

from nnet.geometry.neighbours import find_neighbours

CUTOFF = 5.0  # Å
WIDTH = 0.2  # Å
CENTRES = np.arange(0.6, CUTOFF, WIDTH)
# Each element has a weight in each channel. The first ignores the elements, and the others tell them apart.
FREQUENCIES = np.array([0.0, 1.0, 2.3, 3.7])


def descriptor(atoms: ase.Atoms) -> np.ndarray:
    """Return smooth radial distribution functions. Rotating a frame, or renumbering its atoms, leaves them equal."""
    edges = find_neighbours(atoms.positions, atoms.cell.array, atoms.pbc, CUTOFF, None)
    lengths = np.linalg.norm(edges.vectors, axis=1, keepdims=True)
    radial = np.exp(-0.5 * ((lengths - CENTRES) / WIDTH) ** 2) * np.cos(np.pi / 2 * lengths / CUTOFF)
    weights = np.cos(atoms.numbers[:, None] * FREQUENCIES)
    return ((weights[edges.source] * weights[edges.target]).T @ radial).ravel() / len(atoms)


def choose(candidates: Sequence[ase.Atoms], known: Sequence[ase.Atoms], count: int) -> list[ase.Atoms]:
    """Take, one by one, the frame with the largest product of its spread and its distance from all frames so far."""
    if not candidates:
        return []
    spreads = np.array([each.info["spread"] for each in candidates])
    descriptors = np.array(list(map(descriptor, candidates)))
    distances, _ = KDTree(list(map(descriptor, known))).query(descriptors)
    chosen: list[ase.Atoms] = []
    while len(chosen) < count and (spreads * distances).max() > 0:
        best = int(np.argmax(spreads * distances))
        chosen.append(candidates[best])
        distances = np.minimum(distances, np.linalg.norm(descriptors - descriptors[best], axis=1))
    return chosen
