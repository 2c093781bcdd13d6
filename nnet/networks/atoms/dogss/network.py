"""Convolutions give each edge a spring, and the atoms descend on the springs' energy."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import AtomOutputs
from nnet.networks.atoms.invariant.base import InvariantNetwork, sum_at_targets
from nnet.networks.atoms.invariant.elements import ElementFeatures, Features
from nnet.networks.atoms.invariant.layers import BatchNorm, EdgeLinear, Gate
from nnet.networks.precision import full_precision

MOMENTUM = 0.8
STEP_SIZE = 0.3
# The authors divide the stiffness by the edges in the batch, which would make a prediction depend on its batch.
STIFFNESS = 1 / 12
INITIAL_GAIN = 0.1  # of the springs' norms, so that training starts near the initial positions


class Convolution(nn.Module):
    def __init__(self, channels: int, edge_channels: int) -> None:
        super().__init__()
        self.widths = [2 * channels, 2 * edge_channels]
        self.gate = Gate()
        self.linear = EdgeLinear(channels, edge_channels, sum(self.widths))
        self.norm = BatchNorm(sum(self.widths))
        self.atom_norm = BatchNorm(channels)
        self.edge_norm = BatchNorm(edge_channels)

    def forward(self, x: Tensor, edges: Tensor, graph: AtomGraph) -> tuple[Tensor, Tensor]:
        to_atoms, to_edges = map(self.gate, self.norm(self.linear(x, edges, graph)).split(self.widths, dim=1))
        x = functional.softplus(x + self.atom_norm(sum_at_targets(to_atoms, graph.target, x)))
        return x, functional.softplus(edges + self.edge_norm(to_edges))


class Descent(nn.Module):
    """One step with momentum on U = Σ stiffness (rest length - length)²."""

    def forward(
        self,
        displacement: Tensor,
        velocity: Tensor,
        springs: tuple[Tensor, Tensor],
        edges: tuple[Tensor, ...],
        free: Tensor,
    ) -> tuple[Tensor, Tensor]:
        rest_length, stiffness = springs
        edge_vectors, source, target = edges
        edge_vectors = edge_vectors + displacement.index_select(0, source) - displacement.index_select(0, target)
        pull = 2 * stiffness * (1 - rest_length * edge_vectors.square().sum(dim=1, keepdim=True).rsqrt()) * edge_vectors
        gradient = torch.zeros_like(displacement).index_add(0, source, pull).index_add(0, target, -pull)
        velocity = MOMENTUM * velocity + (1 - MOMENTUM) * gradient * free
        return displacement - STEP_SIZE * velocity, velocity


class DOGSS(InvariantNetwork):
    """DOGSS (Yoon and Ulissi 2020): a network that predicts relaxed positions, for `RelaxedPositions`.

    Convolutions give each edge a rest length and a stiffness. The free atoms then move down the energy of these
    springs, by gradient descent with momentum, and training differentiates through the steps.
    It has batch norm, so its training depends on the number of processes. Its predictions do not depend on the batch.
    The defaults are the sizes of the authors' example.

    Args:
        channels: The width of an atom's features.
        blocks: The number of convolutions.
        head_channels: The number of outputs that are averaged into each rest length and each stiffness.
        steps: The number of steps of gradient descent.
        basis_size: The number of Gaussians that encode a distance, which is also the width of an edge's features.
        cutoff: The radius of the neighbour list, in Å. The graph stays that of the initial structure.
        max_neighbors: How many of its nearest neighbours an atom keeps, or None for all.
        element_features: Fixed features of the elements: the path of an `atom_init.json`, or a dict from atomic
            numbers to lists of numbers. Checkpoints hold the table. With None the features are learned.
    """

    NAME = "dogss"
    predicts_positions = True
    samples_interact = True

    def __init__(
        self,
        *,
        channels: int = 236,
        blocks: int = 12,
        head_channels: int = 4,
        steps: int = 150,
        basis_size: int = 31,
        cutoff: float = 6.0,
        max_neighbors: int | None = 12,
        element_features: Features = None,
    ) -> None:
        sizes = {"channels": channels, "blocks": blocks, "head_channels": head_channels, "steps": steps}
        super().__init__(cutoff, max_neighbors, basis_size, **sizes)
        self.steps = steps
        self.embedding = ElementFeatures(element_features, channels)
        self.elements = self.embedding.elements
        self._spec_arguments["element_features"] = self.embedding.given
        self.blocks = nn.ModuleList(Convolution(channels, basis_size) for _ in range(blocks))
        self.springs = EdgeLinear(channels, basis_size, 2 * head_channels)
        self.spring_norm = BatchNorm(2 * head_channels)
        nn.init.constant_(self.spring_norm.weight, INITIAL_GAIN)
        self.descent = Descent()

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        x = self.embedding(graph.atomic_numbers)
        lengths, edges = self.lengths_and_basis(graph)
        for block in self.blocks:
            x, edges = block(x, edges, graph)
        with full_precision(x):
            stretch, stiffness = self.spring_norm(self.springs(x, edges, graph)).chunk(2, dim=1)
            rest_length = functional.softplus(stretch + lengths).mean(dim=1, keepdim=True)
            springs = rest_length, STIFFNESS * functional.softplus(stiffness).mean(dim=1, keepdim=True)
            displacement, velocity = x.new_zeros(graph.atoms, 3), x.new_zeros(graph.atoms, 3)
            free = graph.free[:, None].to(x.dtype)
            initial_edges = graph.vectors, graph.source, graph.target
            for _ in range(self.steps):
                displacement, velocity = self.descent(displacement, velocity, springs, initial_edges, free)
        return AtomOutputs(x.new_zeros(graph.structures), displacement)

    def hot_blocks(self) -> list[nn.Module]:
        return [self.descent]
