"""GearNet's graph of a protein's residues, and the graph of its edges (Zhang et al., ICLR 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

SEQUENCE_REACH = 2  # relations 0 to 4 join residues up to this far apart along a chain
BY_RADIUS, BY_RANK, RELATIONS = 5, 6, 7
ANGLE_BINS = 8
SAME_POINT = 1e-10  # Å


@dataclass(frozen=True)
class GraphSettings:
    radius: float = 10.0  # Å
    most_in_radius: int = 32
    nearest: int = 10
    least_apart: int = 5  # along the sequence, of residues that an edge through space joins


class ResidueEdges(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    relation: np.ndarray


def residue_edges(positions: np.ndarray, chains: np.ndarray, settings: GraphSettings) -> ResidueEdges:
    """Return one protein's edges, sorted by target, relation and source. A pair may have several relations."""
    positions, residues = positions.astype(np.float64), np.arange(len(positions))
    parts = []
    for relation, offset in enumerate(range(-SEQUENCE_REACH, SEQUENCE_REACH + 1)):
        target = residues[max(offset, 0) : max(len(residues) + min(offset, 0), 0)]
        target = target[chains[target] == chains[target - offset]]
        parts.append((target - offset, target, relation))

    tree = KDTree(positions)
    pairs = tree.query_pairs(np.nextafter(settings.radius, 0), output_type="ndarray")
    source, target = np.concatenate([pairs, pairs[:, ::-1], np.stack([residues, residues], axis=1)]).T
    order = np.lexsort((source, target))
    source, target = source[order], target[order]
    # As on the authors' GPUs, the cap keeps the earliest in the sequence, and counts the residue itself as one more.
    kept = np.arange(len(target)) - np.searchsorted(target, target) <= settings.most_in_radius
    nearest = tree.query(positions, k=np.arange(1, min(settings.nearest + 1, len(residues)) + 1))[1]
    spatial = {BY_RADIUS: (source[kept], target[kept]), BY_RANK: (nearest.ravel(), residues.repeat(nearest.shape[1]))}
    for relation, (source, target) in spatial.items():
        kept = np.abs(source - target) >= settings.least_apart
        kept &= np.linalg.norm(positions[source] - positions[target], axis=1) >= SAME_POINT
        parts.append((source[kept], target[kept], relation))

    source, target = (np.concatenate([part[end] for part in parts]) for end in (0, 1))
    relations = np.concatenate([np.full(len(part[0]), part[2]) for part in parts])
    order = np.lexsort((source, relations, target))
    return ResidueEdges(source[order], target[order], relations[order])


class Sums(NamedTuple):
    """A matrix of zeros and ones, as the columns of each row, and its transpose likewise."""

    columns: Tensor
    starts: Tensor
    rows: Tensor
    transposed_starts: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "Sums":
        parts = []
        for major, minor, size in ((rows, columns, shape[0]), (columns, rows, shape[1])):
            counts = np.bincount(major, minlength=size)
            parts += [minor[np.argsort(major, kind="stable")], np.cumsum(counts) - counts]
        return cls(*map(torch.from_numpy, parts))


class LineGraph(NamedTuple):
    """Edges of one source and target receive the same messages, so those are summed once per such pair."""

    pair: Tensor  # [edges]
    sums: Sums  # from edges to (pair, angle bin)


def line_graph(positions: np.ndarray, edges: ResidueEdges) -> LineGraph:
    """Every edge k → j sends to every edge j → i, in the bin of the angle at j. Edges must be sorted by target."""
    pairs, pair = np.unique(edges.source * len(positions) + edges.target, return_inverse=True)
    middle, end = np.divmod(pairs, len(positions))
    first, counts = np.searchsorted(edges.target, middle), np.bincount(edges.target, minlength=len(positions))[middle]
    receiver = np.repeat(np.arange(len(pairs)), counts)
    sender = np.arange(len(receiver)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    positions = positions.astype(np.float64)
    onward = (positions[end] - positions[middle])[receiver]
    back = (positions[edges.source] - positions[edges.target])[sender]
    # Adding zero turns -0.0, whose angle would be π, into 0.0.
    angles = np.arctan2(np.linalg.norm(np.cross(onward, back), axis=1), np.einsum("ij,ij->i", onward, back) + 0.0)
    bins = np.minimum((angles * (ANGLE_BINS / np.pi)).astype(np.int64), ANGLE_BINS - 1)
    shape = len(pairs) * ANGLE_BINS, len(edges.source)
    return LineGraph(torch.from_numpy(pair), Sums.of(receiver * ANGLE_BINS + bins, sender, shape))


@dataclass(frozen=True)
class ProteinGraph:
    """A batch of proteins as one graph."""

    positions: Tensor  # [residues, 3], in Å
    types: Tensor  # [residues]: 0 to 19, or 20 for any other
    protein: Tensor  # [residues]
    source: Tensor  # [edges]
    target: Tensor  # [edges], sorted
    relation: Tensor  # [edges]
    of_sources: Sums  # from residues to (target, relation)
    lines: LineGraph | None
    proteins: int
    max_degree: int  # kept on the host, so that no step waits for the device to learn a shape

    @classmethod
    def join(
        cls, positions: Sequence[np.ndarray], types: Sequence[np.ndarray], edges: Sequence[ResidueEdges], lines: bool
    ) -> "ProteinGraph":
        sizes, points = np.array([len(each) for each in types]), np.concatenate(positions)
        firsts = np.repeat(np.cumsum(sizes) - sizes, [len(each.source) for each in edges])
        source, target, relation = map(np.concatenate, zip(*edges, strict=True))
        joined = ResidueEdges(source + firsts, target + firsts, relation)
        arrays = points, np.concatenate(types), np.repeat(np.arange(len(sizes)), sizes), *joined
        tensors = dict(
            zip(("positions", "types", "protein", *joined._fields), map(torch.from_numpy, arrays), strict=True)
        )
        return cls(
            **tensors,
            of_sources=Sums.of(
                joined.target * RELATIONS + relation, joined.source, (len(points) * RELATIONS, len(points))
            ),
            lines=line_graph(points, joined) if lines else None,
            proteins=len(sizes),
            max_degree=int(np.bincount(joined.target).max()),
        )
