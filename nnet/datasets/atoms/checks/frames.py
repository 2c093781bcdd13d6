"""What can be wrong with one frame."""

from typing import Any

import numpy as np
from ase.data import chemical_symbols, covalent_radii

from nnet.datasets.atoms.frame import Frame
from nnet.errors import UserError
from nnet.geometry.neighbours import Neighbours, find_neighbours

TOO_CLOSE = 0.5  # of the sum of two covalent radii; triple bonds and the shortest metal bonds have over 0.6
SURROUNDINGS = 3.5  # Å
UNBALANCED = 0.01  # eV/Å: forces add up to less than this, unless some were changed


def edges_within(frame: Frame, cutoff: float) -> Neighbours:
    return find_neighbours(frame.positions.astype(float), frame.cell.astype(float), frame.pbc, cutoff, None)


def non_finite_label(frame: Frame, with_derivatives: bool) -> str | None:
    stress = frame.stress if frame.pbc.all() else None
    labels: dict[str, Any] = {"energy": frame.energy, "forces": frame.forces, "stress": stress}
    labels = labels if with_derivatives else {"target": frame.energy}
    return next((name for name, value in labels.items() if value is not None and not np.isfinite(value).all()), None)


def close_atoms(frame: Frame) -> str | None:
    """Name the two atoms that overlap most, if any do. Raise if no network can take the geometry."""
    radii = covalent_radii[frame.numbers]
    edges = edges_within(frame, 2 * TOO_CLOSE * radii.max())
    lengths = np.linalg.norm(edges.vectors, axis=1)
    shares = lengths / (radii[edges.source] + radii[edges.target])
    if not len(shares) or shares.min() >= TOO_CLOSE:
        return None
    worst = shares.argmin()
    pair = (
        f"{chemical_symbols[frame.numbers[atom]]} {atom}" for atom in sorted((edges.source[worst], edges.target[worst]))
    )
    return f"{' and '.join(pair)} are {lengths[worst]:.2f} Å apart"


def is_usable(frame: Frame, with_derivatives: bool) -> bool:
    try:
        close_atoms(frame)
    except UserError:
        return False
    labelled = frame.energy is not None or (with_derivatives and frame.forces is not None)
    return labelled and not frame.unconverged and non_finite_label(frame, with_derivatives) is None


def zeroed_forces(frame: Frame) -> int:
    """Count the atoms with a force component that was set to zero. One that symmetry makes zero is in balance."""
    if frame.forces is None or not (zero := frame.forces == 0).any():
        return 0
    if zero.all():
        edges = edges_within(frame, SURROUNDINGS)
        pulls, weights = (
            np.zeros(zero.shape),
            (SURROUNDINGS - np.linalg.norm(edges.vectors, axis=1, keepdims=True)) ** 2,
        )
        np.add.at(pulls, edges.target, weights * edges.vectors)
        # A relaxed molecule or crystal of some symmetry may truly have none, but then many of its atoms are alike.
        alike = len(np.unique(np.linalg.norm(pulls, axis=1).round(3)))
        return len(zero) if alike == len(zero) > 3 else 0
    unbalanced = (np.abs(frame.forces.sum(axis=0)) > UNBALANCED).astype(int)
    # A lone zero may be rounding, but not a second on that atom or along that axis.
    repeated = (zero.sum(axis=1, keepdims=True) > 1) | (zero.mean(axis=0) > max(0.1, 1.5 / len(zero)))
    return int(((zero & repeated) @ unbalanced > 0).sum())
