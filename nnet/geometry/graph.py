"""A batch of structures as one graph: the input of every atomistic network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnet.geometry.neighbours import Neighbours


class Noised(NamedTuple):
    """The input of denoising: which atoms were moved, and the forces before that."""

    atoms: Tensor  # [atoms], bool
    forces: Tensor  # [atoms, 3], in eV/Å


def envelope(scaled_length: Tensor) -> Tensor:
    """Return a smooth cutoff function of length / cutoff. It is 1 at zero, and it and its slope are 0 from one on."""
    return (1 - scaled_length.square()).clamp(min=0).square()


@dataclass(frozen=True)
class AtomGraph:
    """A batch of structures as one graph: the input of every `AtomisticNetwork`.

    The model builds the graph with the network's `cutoff` and `max_neighbors`. An edge leads from a source atom, or
    from one of its periodic images, to a target atom. Edges are sorted by target, with the nearest source first.

    A network takes its geometry from `vectors`, or from `pos` and `cell`. The model differentiates the energy by all
    three to get forces and stress. Only `vectors` know of periodic images: `pos[source] - pos[target]` does not.
    Each argument below is also a read-only field.

    Args:
        atomic_numbers: The element of each atom, [atoms].
        tags: OC20's tags, [atoms]: 0 sub-surface, 1 surface, 2 adsorbate. They are all 0 if the file has none, or
            if the network does not set `uses_tags`.
        free: False for fixed atoms, [atoms].
        structure: The index of each atom's structure, [atoms]. PyTorch Geometric calls it `batch`.
        source: The index of each edge's source atom, [edges].
        target: The index of each edge's target atom, [edges].
        vectors: The edge vectors, from the target to the source's image, [edges, 3], in Å.
        rank: Each edge's place among the edges of its target, [edges]. The nearest neighbour has 0.
        structures: The number of structures.
        max_degree: The largest number of edges that one atom is the target of. It is a degree in the sense of graph
            theory, not the l_max that networks take under the same name.
        noised: None, except in training with `DeNS`. Then `noised.atoms`, [atoms], is True for the atoms that were
            moved, and `noised.forces`, [atoms, 3], holds the force labels from before the move, in eV/Å.
        pos: The positions, [atoms, 3], in Å. They are not wrapped into the cell.
        cell: The lattice vectors as rows, [structures, 3, 3], in Å. The row of an axis that is not periodic is zero.
        pbc: Which axes are periodic, [structures, 3].
        fields: The model's `extra_inputs` by name, as the files have them: [structures, ...] or [atoms, ...].
        conditioning: None, or the model's embedding of those inputs, [atoms, embedding_size], which a network that
            states an `embedding_size` adds to its embedding of the elements.
        head: None, or for a model with several heads the index of each structure's head, [structures].
    """

    atomic_numbers: Tensor
    tags: Tensor
    free: Tensor
    structure: Tensor
    source: Tensor
    target: Tensor
    vectors: Tensor
    rank: Tensor
    structures: int
    max_degree: int  # kept on the host, so that no step waits for the device to learn a shape
    noised: Noised | None = None
    pos: Tensor | None = None
    cell: Tensor | None = None
    pbc: Tensor | None = None
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    conditioning: Tensor | None = None
    head: Tensor | None = None

    @property
    def atoms(self) -> int:
        """The number of atoms in all structures together."""
        return self.atomic_numbers.shape[0]

    @classmethod
    def join(
        cls,
        numbers: Sequence[np.ndarray],
        tags: Sequence[np.ndarray],
        neighbours: Sequence[Neighbours],
        free: Sequence[np.ndarray] | None = None,
    ) -> "AtomGraph":
        """Join the neighbour lists of several structures into one graph, on the CPU.

        Models call this when they collate a batch. Each argument has one entry per structure.

        Args:
            numbers: The atomic numbers.
            tags: OC20's tags, or zeros.
            neighbours: The neighbour lists.
            free: Masks that are False for fixed atoms. By default all atoms are free.

        Returns:
            The graph, with the atoms numbered through all structures.
        """
        sizes = np.array([len(each) for each in numbers])
        shifted = list(zip(neighbours, np.cumsum(sizes) - sizes, strict=True))
        columns = np.concatenate([edges.column for edges in neighbours])
        return cls(
            atomic_numbers=torch.from_numpy(np.concatenate(numbers)),
            tags=torch.from_numpy(np.concatenate(tags)),
            free=torch.from_numpy(np.ones(sizes.sum(), dtype=bool) if free is None else np.concatenate(free)),
            structure=torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)),
            source=torch.from_numpy(np.concatenate([edges.source + first for edges, first in shifted])),
            target=torch.from_numpy(np.concatenate([edges.target + first for edges, first in shifted])),
            vectors=torch.from_numpy(np.concatenate([edges.vectors for edges in neighbours])),
            rank=torch.from_numpy(columns),
            structures=len(sizes),
            max_degree=int(columns.max(initial=-1)) + 1,
        )

    def sizes(self) -> Tensor:
        """Count the atoms of each structure.

        Returns:
            The counts, [structures].
        """
        return self.sum_per_structure(torch.ones_like(self.structure))

    def lengths(self) -> Tensor:
        """Compute the length of each edge.

        Returns:
            The lengths, [edges], in Å.
        """
        return self.vectors.square().sum(dim=1).sqrt()

    def _elements_at_ends(self) -> Tensor:
        """Return the atomic numbers of each edge's source and target, [2, edges]."""
        return self.atomic_numbers[torch.stack([self.source, self.target])]

    def solitude(self, cutoff: float) -> Tensor:
        """Measure how isolated each atom is, as a smooth function of the edges' lengths.

        Multiply an atom's energy by `1 - solitude` to make it exactly zero for an isolated atom.

        Args:
            cutoff: The distance in Å from which a neighbour no longer counts.

        Returns:
            A value per atom, [atoms]. It is 1 without neighbours, and falls with each, to about 0 in a solid.
        """
        return torch.exp(-2 * self.sum_at_targets(envelope(self.lengths() / cutoff)))

    def sum_at_targets(self, values: Tensor) -> Tensor:
        """Add up the values of each atom's incoming edges (a scatter sum).

        Args:
            values: A value per edge, [edges, ...].

        Returns:
            The sums, [atoms, ...].
        """
        return values.new_zeros(self.atoms, *values.shape[1:]).index_add(0, self.target, values)

    def sum_per_structure(self, values: Tensor) -> Tensor:
        """Add up the values of each structure's atoms (sum pooling).

        Args:
            values: A value per atom, [atoms, ...].

        Returns:
            The sums, [structures, ...].
        """
        return values.new_zeros(self.structures, *values.shape[1:]).index_add(0, self.structure, values)


def edge_slots(graph: AtomGraph) -> tuple[Tensor, int]:
    """Lay the edges out in a padded table with one row per target atom.

    Returns:
        Each edge's index in the flattened table, [edges], and the table's width.
    """
    width = max(graph.max_degree, 2)  # compiled code treats sizes 0 and 1 as special cases
    return graph.target * width + graph.rank, width
