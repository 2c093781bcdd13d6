"""Energies that stand apart from the rest: those of single frames, and of whole files."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from nnet.datasets.atoms.frame import MAX_ELEMENTS, Frame

MIN_FRAMES = 5
SMALLEST_OFFSET, PLAIN_OFFSET = 0.01, 2.0  # eV per atom; the second needs no frames that are alike
MAX_COMPARED = 50


def excess_energies(frames: Sequence[Frame]) -> np.ndarray:
    """Return each frame's energy per atom, less a fit per element that outliers do not bend."""
    counts = np.array([np.bincount(frame.numbers, minlength=MAX_ELEMENTS + 1) for frame in frames])
    shares = counts[:, counts.any(axis=0)] / counts.sum(axis=1, keepdims=True)
    energies = np.array([frame.energy for frame in frames]) / counts.sum(axis=1)
    weights = np.ones(len(frames))
    for _ in range(20):  # reweighted least squares, towards the least absolute error
        left = energies - shares @ np.linalg.lstsq(shares * weights[:, None], energies * weights, rcond=1e-9)[0]
        weights = np.maximum(np.abs(left), 1e-3) ** -0.5
    return left


def far_out(values: np.ndarray, least_spread: float) -> np.ndarray:
    """Mark what lies beyond the middle 80% by over three times its width. That spares a second phase or a hot run."""
    if len(values) < 2 * MIN_FRAMES:
        return np.zeros(len(values), dtype=bool)
    low, high = np.quantile(values, 0.1, method="higher"), np.quantile(values, 0.9, method="lower")
    margin = 3 * max(high - low, least_spread)
    return (values < low - margin) | (values > high + margin)


def offsets(frames: Sequence[Frame], excess: np.ndarray, groups: np.ndarray) -> dict[int, tuple[float, int]]:
    """Return the groups whose frames lie above or below like frames of the others: by how much, and against which."""
    looks = np.array([_look(frame) for frame in frames])
    looks = looks[:, np.ptp(looks, axis=0) > 0] if np.ptp(looks, axis=0).any() else looks[:, :1]
    sizes, found = np.bincount(groups), dict[int, tuple[float, int]]()
    for group in np.argsort(-sizes, kind="stable")[::-1].tolist():  # of two that differ, the smaller or later is named
        own, others = np.flatnonzero(groups == group), np.flatnonzero(~np.isin(groups, [group, *found]))
        if min(len(own), len(others)) < MIN_FRAMES:
            continue
        own, others = own[:: -(-len(own) // MAX_COMPARED)], others[:: -(-len(others) // (20 * MAX_COMPARED))]
        distances, nearest = KDTree(looks[others]).query(looks[own])
        differences, alike = excess[own] - excess[others[nearest]], distances < 1
        least = SMALLEST_OFFSET if alike.sum() >= max(MIN_FRAMES, len(own) / 3) else PLAIN_OFFSET
        differences = differences[alike] if least == SMALLEST_OFFSET else differences
        offset = float(np.median(differences))
        if abs(offset) > max(least, 4 * np.median(np.abs(differences - offset))):
            found[group] = offset, int(np.bincount(groups[others[nearest]]).argmax())
    return found


def _look(frame: Frame) -> np.ndarray:
    """Describe a frame so that two less than 1 apart should have like energies: make-up, size, density and forces."""
    shares = np.bincount(frame.numbers, minlength=MAX_ELEMENTS + 1) / len(frame.numbers)
    volume = abs(np.linalg.det(frame.cell)) / len(frame.numbers) if frame.pbc.all() else 1.0
    force = 0.0 if frame.forces is None else np.sqrt(np.mean(np.square(frame.forces, dtype=float)))
    return np.append(shares / 0.01, np.log([len(frame.numbers), volume, force + 0.05]) / [0.5, 0.02, 0.15])
