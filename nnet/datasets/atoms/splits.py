"""Choosing which frames to hold out of training.

`equiformer_split` is the random split that Equiformer's authors use for molecules. `hold_out` splits a user's own
calculations, so that no validation frame is the neighbour or the copy of a training frame.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet.datasets.atoms.fields import head_in
from nnet.datasets.atoms.frame import MAX_ELEMENTS, Frame
from nnet.errors import UserError
from nnet.geometry.neighbours import is_isolated_atom, nearest_image

SPLITS = ("train", "val", "test")
# Distances between consecutive frames, in Å, as a root mean square over atoms.
NEIGHBOURING = 0.5  # a frame this near to the one before continues its trajectory
RESTART = 0.02  # a file that starts this near to the last frame is a restart
MAX_HELD_OUT = 2000
MAX_WHOLE_SHARE = 0.25  # of all frames: a longer trajectory is not held out whole


def equiformer_split(source: object, total: int, training: int, validation: int) -> dict[str, np.ndarray]:
    """Return the indices of each split. Those left over are the test set."""
    if min(training, validation) < 1:
        raise UserError(f"{source} has {total} structures, too few to split. Give more.")
    order = np.random.default_rng(1).permutation(total)
    return dict(zip(SPLITS, np.split(order, [training, training + validation]), strict=True))


class TrajectoryIndex(NamedTuple):
    """What `hold_out` needs to know of each frame: its trajectory, its copies and its elements."""

    trajectories: np.ndarray  # [frames]: the same number for the consecutive frames of a trajectory
    moves: np.ndarray  # [frames, 2], in Å: from the frame before, and from the fourth before, within a trajectory
    geometries: np.ndarray  # [frames]: the same number for copies
    elements: np.ndarray  # [frames, elements], bool; none for an isolated atom

    def is_uncorrelated(self, frames: np.ndarray) -> bool:
        """Whether frames are as far from their neighbours as from earlier ones, as rattled copies of a crystal are."""
        near, far = self.moves[frames[4:]].T
        return len(near) > 4 and bool(np.median(near) > 0.8 * np.median(far))


class _Indexer:
    """Builds a `TrajectoryIndex` from frames that come in order."""

    def __init__(self) -> None:
        self.places: list[int] = []
        self._moves: list[tuple[float, float]] = []
        self._geometries: list[int] = []
        self._elements: list[np.ndarray] = []
        self._recent: deque[Frame] = deque(maxlen=4)  # the last frames of the current trajectory
        self._last_file: Path | None = None
        self._file_before: Path | None = None  # of the frame before the last

    def add(self, place: int, file: Path, frame: Frame) -> None:
        recent = self._recent
        move = _distance(recent[-1], frame) if recent else np.inf
        # Another file carries a trajectory on if it is a restart, or if each file is one snapshot.
        restarts = len(recent) > 1 and move <= max(RESTART, 1.2 * self._moves[-1][0])
        if not (move < NEIGHBOURING and (file == self._last_file or self._file_before != self._last_file or restarts)):
            recent.clear()
        self._moves.append((move if recent else np.nan, _distance(recent[0], frame) if len(recent) == 4 else np.nan))
        self._geometries.append(geometry_key(frame))
        self._elements.append(bonded_elements(frame))
        self.places.append(place)
        recent.append(frame)
        self._file_before, self._last_file = self._last_file, file

    def index(self) -> TrajectoryIndex:
        moves = np.reshape(self._moves, (-1, 2))
        elements = np.reshape(self._elements, (-1, MAX_ELEMENTS + 1))
        return TrajectoryIndex(np.cumsum(np.isnan(moves[:, 0])) - 1, moves, np.array(self._geometries), elements)


def index_by_head(frames: Iterable[tuple[Path, Frame]]) -> list[tuple[list[int], TrajectoryIndex]]:
    """Index frames that come in order, each with its file. Return each head's places among them, and its index."""
    indexers: dict[str | None, _Indexer] = defaultdict(_Indexer)
    for place, (file, frame) in enumerate(frames):
        indexers[head_in(frame)].add(place, file, frame)
    return [(each.places, each.index()) for each in indexers.values()]


def geometry_key(frame: Frame) -> int:
    """Return a hash that is equal for frames with the same atoms, in the same order, to 0.001 Å."""
    rounded = np.round(np.vstack([frame.positions, frame.cell * frame.pbc[:, None]]).astype(np.float32), 3) + 0.0
    content = frame.numbers.astype(np.uint8).tobytes() + rounded.tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())


def bonded_elements(frame: Frame) -> np.ndarray:
    """Return a mask over atomic numbers of the frame's elements. An isolated atom has none."""
    present = np.bincount(frame.numbers, minlength=MAX_ELEMENTS + 1) > 0
    return present & (not is_isolated_atom(len(frame.numbers), np.nan_to_num(frame.cell), frame.pbc))


def _distance(before: Frame, frame: Frame) -> float:
    """Return the root mean square move of the atoms, in Å, or infinity if the frames cannot be compared."""
    if not (np.array_equal(before.numbers, frame.numbers) and before.is_finite and frame.is_finite):
        return np.inf
    moves = frame.positions - before.positions
    moves = nearest_image(moves, frame.cell * frame.pbc[:, None]) if frame.pbc.any() else moves
    return float(np.sqrt(np.square(moves).sum(axis=1).mean()))


def trajectories_of(index: TrajectoryIndex) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the frames of each trajectory that is short enough to hold out whole, and those of each longer one.

    Each frame of a long trajectory counts as a short one if the frames are uncorrelated.
    """
    bonded = np.flatnonzero(index.elements.any(axis=1))
    longest = max(1, min(MAX_WHOLE_SHARE * len(bonded), MAX_HELD_OUT))
    short = []
    long = []
    for frames in np.split(bonded, np.flatnonzero(np.diff(index.trajectories[bonded])) + 1):
        if len(frames) <= longest:
            short.append(frames)
        elif index.is_uncorrelated(frames):
            short += list(frames[:, None])
        else:
            long.append(frames)
    return short, long


def hold_out(index: TrajectoryIndex, share: float, seed: int) -> np.ndarray:
    """Return a mask of about `share` of the frames: short trajectories whole, and the end of each long one.

    Isolated atoms stay in training, and so does whatever it needs to have seen every element.
    """
    short, long = trajectories_of(index)
    share = min(share, MAX_HELD_OUT / max(len(index.elements), 1))
    held = np.zeros(len(index.elements), dtype=bool)
    frames_with_element = index.elements.sum(axis=0)
    order = np.argsort(index.geometries, kind="stable")
    ordered = index.geometries[order]

    def take(frames: np.ndarray) -> int:
        """Hold out frames and their copies, unless training would lose an element. Return how many were taken."""
        keys = np.unique(index.geometries[frames])
        spans = zip(np.searchsorted(ordered, keys), np.searchsorted(ordered, keys, side="right"), strict=True)
        copies = np.concatenate([frames, *(order[start:end] for start, end in spans)])
        frames = np.unique(copies[~held[copies]])
        counts = index.elements[frames].sum(axis=0)
        if ((counts >= frames_with_element) & (counts > 0)).any():
            return 0
        held[frames] = True
        frames_with_element[:] = frames_with_element - counts
        return len(frames)

    for trajectory in long:
        take(trajectory[-max(1, round(share * len(trajectory))) :])
    wanted = share * sum(map(len, short))
    shuffled = np.random.default_rng(seed).permutation(len(short))
    for number in shuffled:
        if len(short[number]) <= 2 * wanted:  # taking it then comes nearer to the share than leaving it
            wanted -= take(short[number])
    if not held.any():
        for number in sorted(shuffled, key=lambda number: len(short[number])):
            if take(short[number]):
                break
    return held


def hold_out_of_each(heads: Sequence[tuple[list[int], TrajectoryIndex]], share: float, seed: int) -> np.ndarray:
    """Hold out a share of each head. Copies of those frames in other heads go too, unless they are a whole head."""
    held = np.zeros(sum(len(places) for places, _ in heads), dtype=bool)
    masks = [hold_out(index, share, seed) for _, index in heads]
    geometries = [key for (_, index), mask in zip(heads, masks, strict=True) for key in index.geometries[mask]]
    for (places, index), mask in zip(heads, masks, strict=True):
        with_copies = np.isin(index.geometries, geometries)
        held[places] = mask if with_copies.all() else with_copies
    return held
