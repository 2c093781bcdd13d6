"""Energies that stand apart from the rest: those of single frames, and of whole files."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from nnet.arithmetic import ceil_div
from nnet.datasets.atoms.frame import MAX_ELEMENTS, Frame

MIN_FRAMES = 5
# The least offsets that are reported, in eV per atom: against similar frames, and where there are none.
MIN_OFFSET = 0.01
MIN_OFFSET_OF_UNLIKE = 2.0
MAX_COMPARED = 50


def excess_energies(frames: Sequence[Frame]) -> np.ndarray:
    """Return each frame's energy per atom, less a per-element fit that is robust to outliers."""
    counts = np.array([np.bincount(frame.numbers, minlength=MAX_ELEMENTS + 1) for frame in frames])
    composition = counts[:, counts.any(axis=0)] / counts.sum(axis=1, keepdims=True)
    energies = np.array([frame.energy for frame in frames]) / counts.sum(axis=1)
    weights = np.ones(len(frames))
    for _ in range(20):  # reweighted least squares, towards the least absolute error
        per_element = np.linalg.lstsq(composition * weights[:, None], energies * weights, rcond=1e-9)[0]
        residuals = energies - composition @ per_element
        weights = np.maximum(np.abs(residuals), 1e-3) ** -0.5
    return residuals


def is_outlier(values: np.ndarray, least_spread: float) -> np.ndarray:
    """Mark what lies beyond the middle 80% by over three times its width. That spares a second phase or a hot run."""
    if len(values) < 2 * MIN_FRAMES:
        return np.zeros(len(values), dtype=bool)
    low, high = np.quantile(values, 0.1, method="higher"), np.quantile(values, 0.9, method="lower")
    margin = 3 * max(high - low, least_spread)
    return (values < low - margin) | (values > high + margin)


def find_offsets(frames: Sequence[Frame], excess: np.ndarray, groups: np.ndarray) -> dict[int, tuple[float, int]]:
    """Find the groups of frames whose energies are shifted against similar frames of the other groups.

    Return each one's offset in eV per atom, and the group that it was mostly compared with.
    """
    descriptors = np.array([_descriptor(frame) for frame in frames])
    spread = np.ptp(descriptors, axis=0)
    descriptors = descriptors[:, spread > 0] if spread.any() else descriptors[:, :1]
    sizes = np.bincount(groups)
    found: dict[int, tuple[float, int]] = {}
    for group in np.argsort(-sizes, kind="stable")[::-1].tolist():  # of two that differ, the smaller or later is named
        own, others = np.flatnonzero(groups == group), np.flatnonzero(~np.isin(groups, [group, *found]))
        if min(len(own), len(others)) < MIN_FRAMES:
            continue
        own, others = own[:: ceil_div(len(own), MAX_COMPARED)], others[:: ceil_div(len(others), 20 * MAX_COMPARED)]
        distances, nearest = KDTree(descriptors[others]).query(descriptors[own])
        differences = excess[own] - excess[others[nearest]]
        alike = distances < 1
        least = MIN_OFFSET_OF_UNLIKE
        if alike.sum() >= max(MIN_FRAMES, len(own) / 3):
            least = MIN_OFFSET
            differences = differences[alike]
        offset = float(np.median(differences))
        if abs(offset) > max(least, 4 * np.median(np.abs(differences - offset))):
            found[group] = offset, int(np.bincount(groups[others[nearest]]).argmax())
    return found


def _descriptor(frame: Frame) -> np.ndarray:
    """Describe composition, size, density and forces, so that frames under 1 apart should have similar energies."""
    composition = np.bincount(frame.numbers, minlength=MAX_ELEMENTS + 1) / len(frame.numbers)
    volume = abs(np.linalg.det(frame.cell)) / len(frame.numbers) if frame.pbc.all() else 1.0
    force = 0.0 if frame.forces is None else np.sqrt(np.mean(np.square(frame.forces, dtype=float)))
    return np.append(composition / 0.01, np.log([len(frame.numbers), volume, force + 0.05]) / [0.5, 0.02, 0.15])
