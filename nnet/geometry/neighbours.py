"""The neighbour list of one structure."""

from typing import NamedTuple

import numpy as np
import vesin

from nnet.errors import UserError

SAME_POINT = 0.01  # Å: closer atoms have no direction between them
SAME_SHELL = 1e-4  # Å: well above the rounding of float32 positions
THINNEST_CELL = 0.1  # Å: thinner than any real cell; the number of images grows without bound below it
ISOLATION_DISTANCE = 7.0  # Å: a single atom this far from its images is an isolated atom, not a crystal


class Neighbours(NamedTuple):
    """Edges sorted by target, nearest source first."""

    source: np.ndarray  # [edges]
    target: np.ndarray  # [edges]
    vectors: np.ndarray  # [edges, 3], float64, in Å: from the target to the source's image
    column: np.ndarray  # [edges]: the edge's place among those of its target, which is `AtomGraph.rank`


def find_neighbours(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, limit: int | None
) -> Neighbours:
    """Find every image within `cutoff` of each atom, and keep the `limit` nearest.

    A limit that falls among equidistant atoms keeps their whole shell, so that symmetry survives.
    """
    if not (np.isfinite(positions).all() and np.isfinite(cell).all()):
        raise UserError("a position or a cell vector is not finite. Correct or remove the structure.")
    _check_cell(cell[pbc])
    search = vesin.NeighborList(cutoff=cutoff, full_list=True, n_threads=1)
    target, source, vectors, lengths = search.compute(positions, cell * pbc[:, None], pbc.tolist(), "ijDd")
    source, target = source.astype(np.int64), target.astype(np.int64)
    if len(lengths) and lengths.min() <= SAME_POINT:
        first, second = sorted((source[lengths.argmin()], target[lengths.argmin()]))
        raise UserError(f"atoms {first} and {second} are at one point. Correct or remove the structure.")

    order = np.argsort(target * (2.0 * cutoff) + lengths)
    target, lengths = target[order], lengths[order]
    counts = np.bincount(target, minlength=len(positions))
    start = (np.cumsum(counts) - counts)[target]
    column = np.arange(len(target)) - start
    if limit is not None and counts.max() > limit:
        keep = lengths <= lengths[start + np.minimum(counts[target], limit) - 1] + SAME_SHELL
        order, target, column = order[keep], target[keep], column[keep]
    return Neighbours(source[order], target, vectors.take(order, axis=0), column)


def is_isolated_atom(atoms: int, cell: np.ndarray, pbc: np.ndarray) -> bool:
    """Return whether a structure is a single atom, far from its periodic images."""
    if atoms > 1 or not (np.linalg.norm(cell[pbc], axis=1) > ISOLATION_DISTANCE).all():
        return False
    return not pbc.any() or bool(np.linalg.svd(cell[pbc], compute_uv=False).min() > ISOLATION_DISTANCE / 2)


def nearest_image(differences: np.ndarray, periodic_cell: np.ndarray) -> np.ndarray:
    """Wrap [n, 3] to fractional coordinates within ±½. The cell's rows are zero for open axes."""
    return differences - np.round(differences @ np.linalg.pinv(periodic_cell)) @ periodic_cell


def _check_cell(periodic_vectors: np.ndarray) -> None:
    # The smallest singular value is the least distance between opposite faces, to within a factor of √3.
    if len(periodic_vectors) and np.linalg.eigvalsh(periodic_vectors @ periodic_vectors.T)[0] < THINNEST_CELL**2:
        raise UserError(
            f"the cell is under about {THINNEST_CELL} Å thick along a periodic axis. "
            "Give the cell in Å, or set pbc to False for that axis."
        )
