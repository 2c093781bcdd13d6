"""GearNet's graph of a protein's residues, and the graph of its edges (Zhang et al., ICLR 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from torch import Tensor

SEQUENCE_REACH = 2  # relations 0 to 4 join residues up to this far apart along a chain
BY_RADIUS = 5  # the relation of residues within a radius
BY_NEAREST = 6  # the relation of the k nearest neighbours
RELATIONS = 7
ANGLE_BINS = 8
# The cosines of the bins' boundaries. They are computed as sines, so that a right angle gives exactly 0.
_COSINES = np.sin(np.pi * (0.5 - np.arange(1, ANGLE_BINS) / ANGLE_BINS))
SAME_POINT = 1e-10  # Å
TYPES = 20  # the standard residues; any other has this type
MASKED = TYPES + 1  # the type of a residue that the network may not see
HIDDEN_LETTER = "#"  # in a chain's sequence, of a residue that a language model may not see either


@dataclass(frozen=True)
class GraphSettings:
    radius: float = 10.0  # Å
    most_in_radius: int = 32
    nearest: int = 10
    least_apart: int = 5  # a spatial edge joins only residues at least this far apart in the sequence


class ResidueEdges(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    relation: np.ndarray

    def only(self, kept: np.ndarray) -> "ResidueEdges":
        return ResidueEdges(self.source[kept], self.target[kept], self.relation[kept])


def residue_edges(positions: np.ndarray, chains: np.ndarray, settings: GraphSettings) -> ResidueEdges:
    """Return one protein's edges, sorted by target, relation and source. A pair may have several relations."""
    positions = positions.astype(np.float64)
    residues = np.arange(len(positions))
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
    spatial = {
        BY_RADIUS: (source[kept], target[kept]),
        BY_NEAREST: (nearest.ravel(), residues.repeat(nearest.shape[1])),
    }
    for relation, (source, target) in spatial.items():
        kept = np.abs(source - target) >= settings.least_apart
        kept &= np.linalg.norm(positions[source] - positions[target], axis=1) >= SAME_POINT
        parts.append((source[kept], target[kept], relation))

    source, target = (np.concatenate([part[end] for part in parts]) for end in (0, 1))
    relations = np.concatenate([np.full(len(part[0]), part[2]) for part in parts])
    order = np.lexsort((source, relations, target))
    return ResidueEdges(source, target, relations).only(order)


class Protein(NamedTuple):
    """One protein's graph."""

    positions: np.ndarray
    types: np.ndarray
    places: np.ndarray  # along the sequence; a crop leaves gaps
    edges: ResidueEdges
    chains: tuple[str, ...] = ()  # the sequences of the whole protein, whatever part of it this graph has
    chain_places: np.ndarray | None = None  # of each residue, in those sequences end to end

    def crop(self, inside: np.ndarray) -> "Protein":
        """Keep the residues of a mask, and the edges among them."""
        source, target, relation = self.edges.only(inside[self.edges.source] & inside[self.edges.target])
        numbers = np.cumsum(inside) - 1
        edges = ResidueEdges(numbers[source], numbers[target], relation)
        chain_places = None if self.chain_places is None else self.chain_places[inside]
        return Protein(
            self.positions[inside], self.types[inside], self.places[inside], edges, self.chains, chain_places
        )

    def with_masked_letters(self) -> "Protein":
        """Hide the masked residues in the sequences too."""
        assert self.chain_places is not None
        letters = np.array(list("".join(self.chains)))
        letters[self.chain_places[self.types == MASKED]] = HIDDEN_LETTER
        chains = np.split(letters, np.cumsum([len(chain) for chain in self.chains[:-1]], dtype=int))
        return self._replace(chains=tuple("".join(chain) for chain in chains))

    def without_edges(self, numbers: np.ndarray) -> "Protein":
        return self._replace(edges=self.edges.only(np.delete(np.arange(len(self.edges.source)), numbers)))


def angle_bins(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the bin of the angle between two vectors, among equal bins of [0, π]. A zero vector gives bin 0."""
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return _bins(np.einsum("ij,ij->i", first, second), lengths).astype(np.int64)


def _bins(products: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    cosines = np.divide(products, lengths, out=np.ones_like(products), where=lengths > 0)
    return sum((cosines <= limit for limit in _COSINES), np.zeros(len(cosines), dtype=np.int8))


class SparseSum(NamedTuple):
    """A sparse matrix of zeros and ones in CSR form, and its transpose in the same form for the backward pass."""

    columns: Tensor
    starts: Tensor
    rows: Tensor
    transposed_starts: Tensor

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "SparseSum":
        matrix = csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape)  # sorts by counting
        parts = (part for each in (matrix, matrix.tocsc()) for part in (each.indices, each.indptr[:-1]))
        return cls(*(torch.from_numpy(part.astype(np.int32, copy=False)) for part in parts))


class LineGraph(NamedTuple):
    """Edges of one source and target receive the same messages, so those are summed once per such pair."""

    pair: Tensor  # [edges]
    sums: SparseSum  # from edges to (pair, angle bin)


def line_graph(positions: np.ndarray, edges: ResidueEdges) -> LineGraph:
    """Every edge k → j sends to every edge j → i, in the bin of the angle at j. Edges must be sorted by target."""
    pairs, pair = np.unique(edges.source * len(positions) + edges.target, return_inverse=True)
    middle, end = np.divmod(pairs, len(positions))
    first = np.searchsorted(edges.target, middle)
    counts = np.bincount(edges.target, minlength=len(positions))[middle]
    sender = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    positions = positions.astype(np.float64)
    onward, back = positions[end] - positions[middle], positions[edges.source] - positions[edges.target]
    products = np.einsum("ij,ij->i", onward.repeat(counts, axis=0), back.take(sender, axis=0))
    bins = _bins(products, np.linalg.norm(onward, axis=1).repeat(counts) * np.linalg.norm(back, axis=1).take(sender))
    rows = np.arange(0, len(pairs) * ANGLE_BINS, ANGLE_BINS, dtype=np.int32).repeat(counts) + bins
    sums = SparseSum.of(rows, sender.astype(np.int32), (len(pairs) * ANGLE_BINS, len(edges.source)))
    return LineGraph(torch.from_numpy(pair), sums)


@dataclass(frozen=True)
class ProteinGraph:
    """A batch of proteins as one graph."""

    positions: Tensor  # [residues, 3], in Å
    types: Tensor  # [residues]
    places: Tensor  # [residues]: the position in the sequence
    protein: Tensor  # [residues]: the index of the residue's protein
    source: Tensor  # [edges]
    target: Tensor  # [edges], sorted
    relation: Tensor  # [edges]
    of_sources: SparseSum  # from residues to (target, relation)
    lines: LineGraph | None
    proteins: int
    max_in_edges: int  # kept on the host, so that no step waits for the device to learn a shape
    chains: tuple[str, ...]  # the sequences of all proteins
    chain_places: Tensor  # [residues]: in those sequences end to end

    @classmethod
    def join(cls, proteins: Sequence[Protein], lines: bool) -> "ProteinGraph":
        sizes = np.array([len(each.types) for each in proteins])
        edges = [each.edges for each in proteins]
        positions = np.concatenate([each.positions for each in proteins])
        firsts = np.repeat(np.cumsum(sizes) - sizes, [len(each.source) for each in edges])
        source, target, relation = map(np.concatenate, zip(*edges, strict=True))
        joined = ResidueEdges(source + firsts, target + firsts, relation)
        residues = int(sizes.sum())
        starts = np.cumsum([0, *(sum(map(len, each.chains)) for each in proteins)])
        chain_places = [each.places if each.chain_places is None else each.chain_places for each in proteins]
        return cls(
            positions=torch.from_numpy(positions),
            types=torch.from_numpy(np.concatenate([each.types for each in proteins])),
            places=torch.from_numpy(np.concatenate([each.places for each in proteins])),
            protein=torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)),
            source=torch.from_numpy(joined.source),
            target=torch.from_numpy(joined.target),
            relation=torch.from_numpy(relation),
            of_sources=SparseSum.of(
                joined.target * RELATIONS + relation, joined.source, (residues * RELATIONS, residues)
            ),
            lines=line_graph(positions, joined) if lines else None,
            proteins=len(sizes),
            max_in_edges=int(np.bincount(joined.target).max(initial=1)),
            chains=tuple(chain for each in proteins for chain in each.chains),
            chain_places=torch.from_numpy(np.concatenate(chain_places) + np.repeat(starts[:-1], sizes)),
        )
