"""A batch of structures as one graph: the input of every atomistic network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnet.geometry.neighbours import Neighbours


class Noised(NamedTuple):
    """The input of denoising: which atoms were moved, and the forces before that."""

    atoms: Tensor  # [atoms], bool
    forces: Tensor  # [atoms, 3], in eV/Å


def envelope(reach: Tensor) -> Tensor:
    """Fall from 1 at zero to 0 at one, where the slope is zero too."""
    return (1 - reach.square()).clamp(min=0).square()


@dataclass(frozen=True)
class AtomGraph:
    atomic_numbers: Tensor  # [atoms]
    tags: Tensor  # [atoms]: OC20's 0 sub-surface, 1 surface, 2 adsorbate; 0 where the file has none
    free: Tensor  # [atoms]: False for fixed atoms
    structure: Tensor  # [atoms]: the structure that each atom belongs to
    source: Tensor  # [edges]
    target: Tensor  # [edges], sorted
    vectors: Tensor  # [edges, 3], in Å: from the target to the source's image
    rank: Tensor  # [edges]: the edge's place among those of its target
    structures: int
    max_degree: int  # kept on the host, so that no step waits for the device to learn a shape
    noised: Noised | None = None

    @property
    def atoms(self) -> int:
        return self.atomic_numbers.shape[0]

    @classmethod
    def join(
        cls,
        numbers: Sequence[np.ndarray],
        tags: Sequence[np.ndarray],
        neighbours: Sequence[Neighbours],
        free: Sequence[np.ndarray] | None = None,
    ) -> "AtomGraph":
        sizes = np.array([len(each) for each in numbers])
        shifted = list(zip(neighbours, np.cumsum(sizes) - sizes, strict=True))
        rank = np.concatenate([edges.rank for edges in neighbours])
        return cls(
            atomic_numbers=torch.from_numpy(np.concatenate(numbers)),
            tags=torch.from_numpy(np.concatenate(tags)),
            free=torch.from_numpy(np.ones(sizes.sum(), dtype=bool) if free is None else np.concatenate(free)),
            structure=torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)),
            source=torch.from_numpy(np.concatenate([edges.source + first for edges, first in shifted])),
            target=torch.from_numpy(np.concatenate([edges.target + first for edges, first in shifted])),
            vectors=torch.from_numpy(np.concatenate([edges.vectors for edges in neighbours])),
            rank=torch.from_numpy(rank),
            structures=len(sizes),
            max_degree=int(rank.max(initial=-1)) + 1,
        )

    def sizes(self) -> Tensor:
        """Return the number of atoms in each structure."""
        return self.sum_per_structure(torch.ones_like(self.structure))

    def lengths(self) -> Tensor:
        return self.vectors.square().sum(dim=1).sqrt()

    def solitude(self, cutoff: float) -> Tensor:
        """Return [atoms]: 1 for an atom with no neighbour, and smoothly less with each, down to about 0 in a solid."""
        return torch.exp(-2 * self.sum_at_targets(envelope(self.lengths() / cutoff)))

    def sum_at_targets(self, values: Tensor) -> Tensor:
        """Map [edges, ...] to [atoms, ...]."""
        return values.new_zeros(self.atoms, *values.shape[1:]).index_add(0, self.target, values)

    def sum_per_structure(self, values: Tensor) -> Tensor:
        """Map [atoms, ...] to [structures, ...]."""
        return values.new_zeros(self.structures, *values.shape[1:]).index_add(0, self.structure, values)
