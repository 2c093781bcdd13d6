"""Whether forces and stress are the derivatives of the energies, in sign and unit.

A factor is what the labels would have to be multiplied by to agree with the energies: 1 if they do.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from nnet.arithmetic import ceil_div
from nnet.datasets.atoms.checks.frames import edges_within
from nnet.datasets.atoms.frame import Frame
from nnet.geometry.neighbours import nearest_image

# Between frames that differ by more than these, the trapezoid rule is poor.
MAX_MOVE = 0.3  # Å, of any atom
MAX_STRAIN = 0.08
MAX_MOVE_UNDER_STRAIN = 0.02  # Å: atoms that move less within a strained cell do no work worth counting
MAX_PAIRS = 300
MIN_PAIRS = 3
# Where no frames are near to each other, a pair potential is fitted. Its Gaussian basis is in Å.
PAIR_CUTOFF = 4.0
PAIR_CENTRES = np.linspace(0.7, 3.4, 19)
PAIR_WIDTH = 0.17
MAX_FITTED_ATOMS = 3000
MIN_FITTED_FRAMES = 10
MAX_FITTED_ELEMENTS = 6
FIT_TOLERANCE = 6.0  # the fit is off by up to 3 on true labels, and by at least 13 with a wrong energy unit


class Factor(NamedTuple):
    value: float
    tolerance: float  # the ratio within which it is known
    frames: tuple[int, ...]  # a pair of frames that shows it, if there is one
    against_forces: bool = False  # for a stress: the energies told nothing, so the forces were taken to be right

    @property
    def is_wrong(self) -> bool:
        return not 1 / self.tolerance < self.value < self.tolerance


def from_nearby_frames(frames: Sequence[Frame]) -> dict[str, Factor]:
    """Compare energy differences with the work of the mean force, and of the mean stress, between two frames."""
    found: dict[str, list[tuple[float, float, int, int]]] = defaultdict(list)
    for first, second in _nearest_pairs(frames):
        a, b = frames[first], frames[second]
        assert a.energy is not None and b.energy is not None
        cells = [frame.cell.astype(np.float64) * frame.pbc[:, None] for frame in (a, b)]
        strain = np.linalg.pinv(cells[0]) @ (cells[1] - cells[0])
        moves = nearest_image(b.positions - a.positions - a.positions @ strain, cells[1])
        farthest = np.linalg.norm(moves - moves.mean(axis=0), axis=1).max()
        strained = np.abs(strain).max()
        if strained < 1e-6 and farthest < MAX_MOVE and a.forces is not None and b.forces is not None:
            found["forces"].append((b.energy - a.energy, -((a.forces + b.forces) * moves).sum() / 2, first, second))
        elif (
            1e-4 < strained < MAX_STRAIN
            and farthest < MAX_MOVE_UNDER_STRAIN
            and a.stress is not None
            and b.stress is not None
        ):
            mean = voigt_6_to_full_3x3_stress(a.stress + b.stress) / 2 * abs(np.linalg.det(cells[0] + cells[1])) / 8
            found["stress"].append((b.energy - a.energy, (mean * strain).sum(), first, second))
    factors = {label: _common_ratio(np.array(rows)) for label, rows in found.items()}
    return {label: factor for label, factor in factors.items() if factor}


def _nearest_pairs(frames: Sequence[Frame]) -> list[tuple[int, int]]:
    """Pair each frame with the next, and with the most similar, of those that have the same atoms."""
    alike: dict[bytes, list[int]] = defaultdict(list)
    for number, frame in enumerate(frames):
        alike[frame.numbers.tobytes()].append(number)
    pairs: set[tuple[int, int]] = set()
    for numbers in alike.values():
        if len(numbers) > 1:
            points = np.array([np.append(frames[each].positions[:8], frames[each].cell) for each in numbers])
            distances, nearest = KDTree(points).query(points, k=2)
            near = [(numbers[i], numbers[j]) for i, j in np.sort(nearest[distances[:, 1] < 2], axis=1)]
            pairs |= {*near, *pairwise(numbers)}
    return sorted(pairs)[:: ceil_div(len(pairs), MAX_PAIRS) or 1]


def _common_ratio(rows: np.ndarray) -> Factor | None:
    """Return the ratio of energy difference to work, if most of the pairs with the larger works agree on it.

    A row holds the energy difference, the work, and the numbers of the two frames.
    """
    rows = rows[(np.abs(rows[:, 0]) > 1e-5) & (rows[:, 1] != 0)]
    rows = rows[np.argsort(-np.abs(rows[:, 1]))][: max(MIN_PAIRS, len(rows) // 2)]
    if len(rows) < MIN_PAIRS:
        return None
    ratios = rows[:, 0] / rows[:, 1]
    ratio = float(np.median(ratios))
    agreeing = np.abs(ratios - ratio) < 0.3 * abs(ratio)
    return Factor(ratio, 1.6, tuple(rows[agreeing][0, 2:].astype(int).tolist())) if agreeing.mean() > 0.7 else None


def from_pair_potential(frames: Sequence[Frame], of_forces: Factor | None) -> dict[str, Factor]:
    """Fit a pair potential to the forces alone, and compare its energies and stresses with the labels.

    `of_forces` is the forces' factor, if it is known. Forces say little of how the energy changes with the volume, so
    the energies of cells of many sizes may give none, and only the shear components of the stress are compared.
    """
    numbers = [number for number, frame in enumerate(frames) if frame.forces is not None and frame.forces.any()]
    if len(numbers) < MIN_FITTED_FRAMES:
        return {}
    sizes = np.array([np.abs(frames[number].forces).max() for number in numbers])  # type: ignore[arg-type]
    numbers = np.array(numbers)[sizes <= 10 * np.median(sizes)].tolist()
    atoms = sum(len(frames[number].numbers) for number in numbers)
    numbers = numbers[:: max(1, min(atoms // MAX_FITTED_ATOMS, len(numbers) // (3 * MIN_FITTED_FRAMES)))]
    fitted = [frames[number] for number in numbers]
    elements = np.unique(np.concatenate([frame.numbers for frame in fitted]))
    if len(elements) > MAX_FITTED_ELEMENTS:
        return {}
    energies, forces, virials = zip(*(_pair_terms(frame, elements) for frame in fitted), strict=True)
    # Ridge regression, by the normal equations.
    normal: Any = sum(each.T @ each for each in forces)
    if not np.trace(normal):
        return {}
    projection = sum(each.T @ np.ravel(frame.forces) for each, frame in zip(forces, fitted, strict=True))
    weights = np.linalg.solve(normal + 1e-6 * np.trace(normal) / len(normal) * np.eye(len(normal)), projection)
    if weights @ projection < 0.5 * sum(np.square(frame.forces, dtype=float).sum() for frame in fitted):
        return {}  # it explains under half of the forces

    kinds = [frame.numbers.tobytes() + frame.config_type.encode() for frame in fitted]
    if slope := _slope(np.array(energies) @ weights, np.array([frame.energy for frame in fitted]), kinds):
        of_forces = Factor(slope, FIT_TOLERANCE, ())
    factors = {"forces": of_forces} if of_forces else {}
    rows = [row for row, frame in enumerate(fitted) if frame.stress is not None and frame.pbc.all()]
    shear = [virials[row] @ weights / abs(np.linalg.det(fitted[row].cell)) for row in rows]
    labels = [fitted[row].stress[3:] for row in rows]
    if len(rows) >= MIN_FITTED_FRAMES:
        of_stress = _slope(np.ravel(shear), np.ravel(labels), [b""] * 3 * len(rows))
        if of_stress:
            scale = of_forces.value if of_forces else 1.0
            factors["stress"] = Factor(scale / of_stress, FIT_TOLERANCE, (), against_forces=of_forces is None)
    return factors


def _pair_terms(frame: Frame, elements: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each basis function's energy [terms], forces [3 atoms, terms] and derivatives by shears [3, terms]."""
    edges = edges_within(frame, PAIR_CUTOFF)
    kinds = np.sort(np.searchsorted(elements, frame.numbers)[np.stack([edges.source, edges.target])], axis=0)
    pair = kinds[1] * (kinds[1] + 1) // 2 + kinds[0]
    pairs = len(elements) * (len(elements) + 1) // 2
    lengths = np.linalg.norm(edges.vectors, axis=1, keepdims=True)
    values = np.exp(-(((lengths - PAIR_CENTRES) / PAIR_WIDTH) ** 2) / 2)
    slopes = values * (PAIR_CENTRES - lengths) / PAIR_WIDTH**2 / lengths  # the derivative, divided by the length
    rows = edges.target * pairs + pair
    x, y, z = edges.vectors.T

    def summed(weights: np.ndarray, terms: np.ndarray) -> np.ndarray:
        adding = csr_array((weights, (rows, np.arange(len(rows)))), shape=(len(frame.numbers) * pairs, len(rows)))
        return (adding @ terms).reshape(len(frame.numbers), -1)

    forces = np.stack([summed(component, slopes) for component in (x, y, z)], axis=1)
    virial = [summed(each / 2, slopes).sum(axis=0) for each in (y * z, x * z, x * y)]
    return summed(np.full(len(rows), 0.5), values).sum(axis=0), forces.reshape(-1, forces.shape[2]), np.array(virial)


def _slope(x: np.ndarray, y: np.ndarray, kinds: Sequence[bytes]) -> float | None:
    """Return the ratio of the spreads of y and x within kinds, signed, if they are clearly correlated."""
    kind = np.unique([each.hex() for each in kinds], return_inverse=True)[1]
    x, y = (each - (np.bincount(kind, each) / np.bincount(kind))[kind] for each in (x, y))
    freedom = len(kind) - kind.max() - 2
    if freedom < 5 or not (x @ x and y @ y):
        return None
    explained = (x @ y) ** 2 / (x @ x * (y @ y))
    return float(np.sign(x @ y) * np.sqrt(y @ y / (x @ x))) if explained > max(0.15, 16 / (16 + freedom)) else None
