"""What can be wrong with one frame."""

from dataclasses import replace
from typing import Any

import numpy as np
from ase.data import chemical_symbols, covalent_radii

from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import Label
from nnet.errors import UserError
from nnet.geometry.neighbours import Neighbours, find_neighbours

TOO_CLOSE = 0.5  # of the sum of two covalent radii; triple bonds and the shortest metal bonds have over 0.6
IN_NANOMETRES = (0.05, 0.2)  # of that sum: where bonds fall if their lengths in nm are taken for Å
SURROUNDINGS = 3.5  # Å: the cutoff within which two atoms' neighbourhoods are compared
UNBALANCED = 0.01  # eV/Å: forces add up to less than this, unless some were changed
WEIGHTED = ("energy", "forces", "stress")  # the labels of `Frame.weights`


def edges_within(frame: Frame, cutoff: float) -> Neighbours:
    return find_neighbours(frame.positions.astype(float), frame.cell.astype(float), frame.pbc, cutoff, None)


def with_counted_labels(frame: Frame) -> Frame:
    """Return the frame without the labels of weight 0, which may be placeholders."""
    left_out: dict[str, Any] = {name: None for name, weight in zip(WEIGHTED, frame.weights, strict=True) if not weight}
    return replace(frame, **left_out) if left_out else frame


def seems_in_nanometres(frame: Frame) -> bool:
    """Whether most atoms are about a tenth of a bond from their nearest neighbour. A dimer may be so on purpose."""
    radii = covalent_radii[frame.numbers]
    shortest, longest = IN_NANOMETRES
    try:
        edges = edges_within(frame, 2 * longest * radii.max())
    except UserError:
        return False
    nearest = np.full(len(radii), np.inf)
    lengths = np.linalg.norm(edges.vectors, axis=1)
    np.minimum.at(nearest, edges.target, lengths / (radii[edges.source] + radii[edges.target]))
    return len(lengths) > 2 and bool(shortest < np.median(nearest) < longest)


def non_finite_label(frame: Frame, is_property: bool) -> str | None:
    """Name the first label that is not finite, if there is one."""
    labels: dict[str, Label | None]
    if is_property:
        labels = {"target": frame.scalar_label}
    else:
        labels = {"energy": frame.energy, "forces": frame.forces, "stress": frame.stress if frame.pbc.all() else None}
    return next((name for name, value in labels.items() if value is not None and not np.isfinite(value).all()), None)


def close_atoms(frame: Frame) -> str | None:
    """Name the two atoms that overlap most, if any do. Raise if no network can take the geometry."""
    radii = covalent_radii[frame.numbers]
    edges = edges_within(frame, 2 * TOO_CLOSE * radii.max())
    lengths = np.linalg.norm(edges.vectors, axis=1)
    relative_lengths = lengths / (radii[edges.source] + radii[edges.target])
    if not len(relative_lengths) or relative_lengths.min() >= TOO_CLOSE:
        return None
    worst = relative_lengths.argmin()
    atoms = sorted((edges.source[worst], edges.target[worst]))
    pair = [f"{chemical_symbols[frame.numbers[atom]]} {atom}" for atom in atoms]
    return f"{' and '.join(pair)} are {lengths[worst]:.2f} Å apart"


def is_usable(frame: Frame, is_property: bool) -> bool:
    """Whether `drop=true` keeps the frame."""
    try:
        close_atoms(frame)
    except UserError:
        return False
    labelled = frame.scalar_label is not None or (not is_property and frame.forces is not None)
    return labelled and not frame.unconverged and non_finite_label(frame, is_property) is None


def zeroed_forces(frame: Frame) -> int:
    """Count the atoms with a force component that was set to zero, as a constraint does.

    A zero that follows from symmetry is not counted, because the forces along its axis still add up to zero.
    """
    if frame.forces is None:
        return 0
    zero = frame.forces == 0
    if not zero.any():
        return 0
    if zero.all():
        edges = edges_within(frame, SURROUNDINGS)
        pulls = np.zeros(zero.shape)
        weights = (SURROUNDINGS - np.linalg.norm(edges.vectors, axis=1, keepdims=True)) ** 2
        np.add.at(pulls, edges.target, weights * edges.vectors)
        # A relaxed molecule or crystal of some symmetry may truly have none, but then many of its atoms are alike.
        distinct = len(np.unique(np.linalg.norm(pulls, axis=1).round(3)))
        return len(zero) if distinct == len(zero) > 3 else 0
    unbalanced = (np.abs(frame.forces.sum(axis=0)) > UNBALANCED).astype(int)
    # A lone zero may be rounding, but not a second on that atom or along that axis.
    repeated = (zero.sum(axis=1, keepdims=True) > 1) | (zero.mean(axis=0) > max(0.1, 1.5 / len(zero)))
    return int(((zero & repeated) @ unbalanced > 0).sum())
