"""The neighbour list of one structure."""

from typing import Any, NamedTuple

import numpy as np
import vesin

from nnet.errors import UserError

SAME_POINT = 0.01  # Å: closer atoms have no direction between them
SAME_SHELL = 1e-4  # Å: well above the rounding of float32 positions
THINNEST_CELL = 0.1  # Å: thinner than any real cell; the number of images grows without bound below it
ISOLATION_DISTANCE = 7.0  # Å: a single atom this far from its images is an isolated atom, not a crystal
MAX_NEIGHBOURS = 10_000  # per atom, on average. Diamond has 1,300 within 12 Å
SAMPLED_PAIRS = 10_000  # enough to know that average to about 10% near the limit
FEW_EDGES = 5_000_000  # a structure that cannot have more is spared the estimate
MAX_DENSE = 30  # atoms: up to here, listing all pairs of a molecule is faster than a search
DISTINCT = 1e-10  # Å: far above the rounding of float64
BYTES_PER_EDGE = 130  # a little under what the search takes at its peak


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
    check_geometry(positions, cell, pbc, cutoff)
    try:
        return _search(positions, cell, pbc, cutoff, limit)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate" not in str(error):  # vesin has no error of its own for it
            raise
    raise _out_of_memory(len(positions), cutoff)


def check_geometry(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> None:
    """Refuse a structure whose neighbours cannot be listed, before any memory is taken for them."""
    if not (np.isfinite(positions).all() and np.isfinite(cell).all()):
        raise UserError("a position or a cell vector is not finite. Correct or remove the structure.")
    lattice = cell[pbc]
    # The smallest singular value is the least distance between opposite faces, to within a factor of √3.
    squared = np.linalg.eigvalsh(lattice @ lattice.T)[0] if len(lattice) else np.inf
    if squared < THINNEST_CELL**2:
        raise UserError(
            f"the cell is under about {THINNEST_CELL} Å thick along a periodic axis. "
            "Give the cell in Å, or set pbc to False for that axis."
        )
    upper_bound = len(positions) * (2 * cutoff / squared**0.5 + 1) ** len(lattice)  # of an atom's neighbours
    if upper_bound > min(MAX_NEIGHBOURS, FEW_EDGES / max(len(positions), 1)):
        _check_sampled_pairs(positions, lattice, cutoff)


def _check_sampled_pairs(positions: np.ndarray, lattice: np.ndarray, cutoff: float) -> None:
    """Estimate the neighbours per atom from the share of random pairs of an atom and an image that lie within reach."""
    random = np.random.default_rng(0)
    pairs = random.integers(len(positions), size=(SAMPLED_PAIRS, 2))
    vectors = positions[pairs[:, 0]] - positions[pairs[:, 1]]
    candidates = float(len(positions))
    if len(lattice):
        reach = np.floor(cutoff * np.linalg.norm(np.linalg.pinv(lattice), axis=0) + 0.5)  # in cells, along each axis
        shifts = np.floor(random.random((SAMPLED_PAIRS, len(lattice))) * (2 * reach + 1)) - reach
        vectors = nearest_image(vectors, lattice) + shifts @ lattice
        candidates *= np.prod(2 * reach + 1)
    lengths = np.linalg.norm(vectors, axis=1)
    hits = np.count_nonzero(lengths < cutoff)
    estimate = candidates * max(hits - 2 * hits**0.5, 0) / SAMPLED_PAIRS  # on the low side, so chance refuses nothing
    if estimate > MAX_NEIGHBOURS:
        raise UserError(
            f"each atom has about {float(f'{estimate:.2g}'):,.0f} neighbours within {cutoff:.3g} Å, and the limit is "
            f"{MAX_NEIGHBOURS:,}. Check the cutoff, the positions and the cell, which are all taken to be in Å. "
            "For a file in nm, pass units=nm."
        )
    if len(coincident := pairs[(lengths <= SAME_POINT) & (pairs[:, 0] != pairs[:, 1])]):
        raise _at_one_point(*coincident[0])
    try:  # vesin may abort the process when it runs out of memory. This reserves addresses, and touches none
        np.empty(int(estimate * len(positions) * BYTES_PER_EDGE), dtype=np.uint8)
    except MemoryError:
        raise _out_of_memory(len(positions), cutoff) from None


def _at_one_point(*atoms: int) -> UserError:
    return UserError(f"atoms {min(atoms)} and {max(atoms)} are at one point. Correct or remove the structure.")


def _out_of_memory(atoms: int, cutoff: float) -> UserError:
    return UserError(
        f"the neighbours of {atoms:,} atoms within {cutoff:.3g} Å do not fit in memory. "
        "Check that the atoms do not overlap, lower the cutoff, or ask for more memory."
    )


def _all_pairs(positions: np.ndarray, cutoff: float) -> Any:
    """Return what vesin would for a small molecule, sooner. Return None if rounding could tell the two apart.

    Equal distances are left to vesin, so that edges keep their order and runs their bits.
    """
    vectors = positions - positions[:, None]
    lengths = np.sqrt(np.einsum("ijk,ijk->ij", vectors, vectors))
    ordered = np.sort(lengths, axis=1)
    if (ordered[:, 1:] - ordered[:, :-1] < DISTINCT).any() or (np.abs(lengths - cutoff) < DISTINCT).any():
        return None
    target, source = np.nonzero((lengths < cutoff) & (lengths > 0))
    return target, source, vectors[target, source], lengths[target, source]


def _search(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, limit: int | None) -> Neighbours:
    pairs = _all_pairs(positions, cutoff) if len(positions) <= MAX_DENSE and not pbc.any() else None
    if pairs is None:
        search = vesin.NeighborList(cutoff=cutoff, full_list=True, n_threads=1)
        pairs = search.compute(positions, cell * pbc[:, None], pbc.tolist(), "ijDd")
    target, source, vectors, lengths = pairs
    return nearest_first(target, source, vectors, lengths, len(positions), cutoff, limit)[0]


def nearest_first(
    target: np.ndarray,
    source: np.ndarray,
    vectors: np.ndarray,
    lengths: np.ndarray,
    atoms: int,
    cutoff: float,
    limit: int | None,
) -> tuple[Neighbours, np.ndarray]:
    """Sort pairs, and keep each target's `limit` nearest. Also return the place of each edge among the pairs."""
    source, target = source.astype(np.int64), target.astype(np.int64)
    if len(lengths) and lengths.min() <= SAME_POINT:
        raise _at_one_point(source[lengths.argmin()], target[lengths.argmin()])

    order = np.argsort(target * (2.0 * cutoff) + lengths)
    target, lengths = target[order], lengths[order]
    counts = np.bincount(target, minlength=atoms)
    start = (np.cumsum(counts) - counts)[target]
    column = np.arange(len(target)) - start
    if limit is not None and counts.max() > limit:
        keep = lengths <= lengths[start + np.minimum(counts[target], limit) - 1] + SAME_SHELL
        order, target, column = order[keep], target[keep], column[keep]
    return Neighbours(source[order], target, vectors.take(order, axis=0), column), order


def is_isolated_atom(atoms: int, cell: np.ndarray, pbc: np.ndarray) -> bool:
    """Return whether a structure is a single atom, far from its periodic images."""
    if atoms > 1 or not (np.linalg.norm(cell[pbc], axis=1) > ISOLATION_DISTANCE).all():
        return False
    return not pbc.any() or bool(np.linalg.svd(cell[pbc], compute_uv=False).min() > ISOLATION_DISTANCE / 2)


def nearest_image(differences: np.ndarray, periodic_cell: np.ndarray) -> np.ndarray:
    """Wrap [n, 3] to fractional coordinates within ±½. The cell's rows are zero for open axes."""
    return differences - np.round(differences @ np.linalg.pinv(periodic_cell)) @ periodic_cell
