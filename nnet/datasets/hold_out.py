"""Choosing validation frames that are not the neighbours, or the copies, of training frames."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nnet.datasets.frame import MOST_ELEMENTS, Frame
from nnet.geometry.neighbours import is_isolated_atom, nearest_image

NEIGHBOURING = 0.5  # Å, root mean square: a frame this near to the one before continues its trajectory
MOST_HELD_OUT = 2000
LARGEST_WHOLE = 0.25  # of all frames: training cannot spare a longer trajectory


class Outline(NamedTuple):
    """What the choice needs of each frame."""

    trajectories: np.ndarray  # [frames]: the same number for consecutive frames of one
    geometries: np.ndarray  # [frames]: the same number for copies
    elements: np.ndarray  # [frames, elements], bool; none for an isolated atom

    @classmethod
    def of(cls, frames: Iterable[tuple[object, Frame]]) -> "Outline":
        """Take each frame with its file."""
        starts, geometries, elements, file_before, before = [], [], [], None, None
        for file, frame in frames:
            starts.append(before is None or file != file_before or not _continues(before, frame))
            geometries.append(geometry_key(frame))
            elements.append(bonded_elements(frame))
            file_before, before = file, frame
        return cls(np.cumsum(starts) - 1, np.array(geometries), np.array(elements))


def geometry_key(frame: Frame) -> int:
    rounded = np.round(np.vstack([frame.positions, frame.cell * frame.pbc[:, None]]).astype(np.float32), 3) + 0.0
    content = frame.numbers.astype(np.uint8).tobytes() + rounded.tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())


def bonded_elements(frame: Frame) -> np.ndarray:
    present = np.bincount(frame.numbers, minlength=MOST_ELEMENTS + 1) > 0
    return present & (not is_isolated_atom(len(frame.numbers), np.nan_to_num(frame.cell), frame.pbc))


def _continues(before: Frame, frame: Frame) -> bool:
    if not (np.array_equal(before.numbers, frame.numbers) and before.is_finite and frame.is_finite):
        return False
    moves = frame.positions - before.positions
    moves = nearest_image(moves, frame.cell * frame.pbc[:, None]) if frame.pbc.any() else moves
    return bool(np.square(moves).sum(axis=1).mean() < NEIGHBOURING**2)


def hold_out(outline: Outline, share: float, seed: int) -> np.ndarray:
    """Return a mask of about `share` of the frames: short trajectories whole, and the end of each long one.

    Isolated atoms stay in training, and so does whatever it needs to have seen every element.
    """
    bonded = np.flatnonzero(outline.elements.any(axis=1))
    share = min(share, MOST_HELD_OUT / max(len(bonded), 1))
    trajectories = np.split(bonded, np.flatnonzero(np.diff(outline.trajectories[bonded])) + 1)
    longest = max(1, min(LARGEST_WHOLE * len(bonded), MOST_HELD_OUT))
    short = [each for each in trajectories if len(each) <= longest]
    held, trained_on = np.zeros(len(outline.elements), dtype=bool), outline.elements.sum(axis=0)
    order = np.argsort(outline.geometries, kind="stable")
    ordered = outline.geometries[order]

    def take(frames: np.ndarray) -> int:
        keys = np.unique(outline.geometries[frames])
        spans = zip(np.searchsorted(ordered, keys), np.searchsorted(ordered, keys, side="right"), strict=True)
        copies = np.concatenate([frames, *(order[start:end] for start, end in spans)])
        frames = np.unique(copies[~held[copies]])
        counts = outline.elements[frames].sum(axis=0)
        if ((counts >= trained_on) & (counts > 0)).any():
            return 0
        held[frames], trained_on[:] = True, trained_on - counts
        return len(frames)

    for trajectory in trajectories:
        if len(trajectory) > longest:
            take(trajectory[-max(1, round(share * len(trajectory))) :])
    wanted, shuffled = share * sum(map(len, short)), np.random.default_rng(seed).permutation(len(short))
    for number in shuffled:
        if len(short[number]) <= 2 * wanted:  # taking it then comes nearer to the share than leaving it
            wanted -= take(short[number])
    if not held.any():
        any(take(short[number]) for number in sorted(shuffled, key=lambda number: len(short[number])))
    return held
