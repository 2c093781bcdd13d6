"""A list of edges as padded rows, one per target, with all the sorting done on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.gaunt.edges import EdgeRows

SMALLEST = 2  # of every axis: compiled code treats sizes 0 and 1 as special cases


class Edges(NamedTuple):
    """Sorted by target. The targets are the first of the sources."""

    source: np.ndarray
    target: np.ndarray
    vectors: np.ndarray
    targets: int
    sources: int


def _slots(rows: np.ndarray, count: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the place of each of these sorted row numbers in a flattened table, and that table's shape."""
    lengths = np.bincount(rows, minlength=max(count, SMALLEST))
    width = max(int(lengths.max()), SMALLEST)
    padding_before = np.arange(len(lengths)) * width - (np.cumsum(lengths) - lengths)
    return np.arange(len(rows)) + np.repeat(padding_before, lengths), (len(lengths), width)


def lay_out(edges: Edges, cutoff: float, like: Tensor) -> tuple[EdgeRows, np.ndarray]:
    """Return the rows, in the type and on the device of `like`, and each edge's slot in them."""
    slot, shape = _slots(edges.target, edges.targets)
    # NumPy's stable sort of 16-bit numbers takes linear time.
    order = np.argsort(edges.source.astype(np.min_scalar_type(edges.sources)), kind="stable")
    slot_by_source, shape_by_source = _slots(edges.source[order], edges.sources)
    in_order = slot[order]

    vectors = np.full((3, *shape), cutoff, dtype=np.float64 if like.dtype == torch.float64 else np.float32)
    for axis in range(3):
        vectors[axis].ravel()[slot] = edges.vectors[:, axis]
    source = np.zeros(shape, dtype=np.int64)
    source.ravel()[slot] = edges.source
    place_by_source = np.full(shape, -1)
    place_by_source.ravel()[in_order] = slot_by_source
    place_by_target = np.full(shape_by_source, -1)
    place_by_target.ravel()[slot_by_source] = in_order
    arrays = vectors, source, place_by_source, place_by_target
    return EdgeRows(*(torch.from_numpy(each).to(like.device) for each in arrays)), slot


@dataclass(frozen=True)
class RowGraph(AtomGraph):
    """Rows as a graph of their targets, for the readout and the priors. Each atom is a structure of its own."""

    source_numbers: Tensor | None = None

    @classmethod
    def of(cls, rows: EdgeRows, numbers: Tensor, head: Tensor | None) -> "RowGraph":
        """`numbers` and `head` are those of all sources."""
        targets, width = rows.source.shape
        unused = numbers.new_empty(0)
        return cls(
            atomic_numbers=numbers.narrow(0, 0, targets),
            tags=unused,
            free=unused,
            structure=torch.arange(targets, device=numbers.device),
            source=rows.source.flatten(),
            target=unused,
            vectors=rows.vectors.flatten(1).T,
            rank=unused,
            structures=targets,
            max_degree=width,
            head=head,
            source_numbers=numbers,
        )

    def _elements_at_ends(self) -> Tensor:
        assert self.source_numbers is not None
        at_targets = self.atomic_numbers[:, None].expand(-1, self.max_degree).flatten()
        return torch.stack([self.source_numbers[self.source], at_targets])

    def sum_at_targets(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (self.atoms, self.max_degree)).sum(dim=1)

    def sum_per_structure(self, values: Tensor) -> Tensor:
        return values
