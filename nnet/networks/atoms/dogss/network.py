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

MOMENTUM, STEP_SIZE = 0.8, 0.3
# The authors divide the stiffness by the edges in the batch, which would make a prediction depend on its batch.
STIFFNESS = 1 / 12
FIRST_GAIN = 0.1  # of the springs' norms, so that training starts near the initial positions


class Convolution(nn.Module):
    def __init__(self, channels: int, edge_channels: int) -> None:
        super().__init__()
        self.widths, self.gate = [2 * channels, 2 * edge_channels], Gate()
        self.linear, self.norm = EdgeLinear(channels, edge_channels, sum(self.widths)), BatchNorm(sum(self.widths))
        self.atom_norm, self.edge_norm = BatchNorm(channels), BatchNorm(edge_channels)

    def forward(self, x: Tensor, edges: Tensor, graph: AtomGraph) -> tuple[Tensor, Tensor]:
        to_atoms, to_edges = map(self.gate, self.norm(self.linear(x, edges, graph)).split(self.widths, dim=1))
        x = functional.softplus(x + self.atom_norm(sum_at_targets(to_atoms, graph.target, x)))
        return x, functional.softplus(edges + self.edge_norm(to_edges))


class Descent(nn.Module):
    """One step with momentum on U = Σ stiffness (rest - length)²."""

    def forward(
        self, moved: Tensor, velocity: Tensor, springs: tuple[Tensor, Tensor], edges: tuple[Tensor, ...], free: Tensor
    ) -> tuple[Tensor, Tensor]:
        (rest, stiffness), (vectors, source, target) = springs, edges
        vectors = vectors + moved.index_select(0, source) - moved.index_select(0, target)
        pull = 2 * stiffness * (1 - rest * vectors.square().sum(dim=1, keepdim=True).rsqrt()) * vectors
        gradient = torch.zeros_like(moved).index_add(0, source, pull).index_add(0, target, -pull)
        velocity = MOMENTUM * velocity + (1 - MOMENTUM) * gradient * free
        return moved - STEP_SIZE * velocity, velocity


class DOGSS(InvariantNetwork):
    """The defaults are the sizes of the authors' example. `element_features` is the path of an `atom_init.json`."""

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
        self.steps, self.embedding = steps, ElementFeatures(element_features, channels)
        self.elements, self._spec_arguments["element_features"] = self.embedding.elements, self.embedding.given
        self.blocks = nn.ModuleList(Convolution(channels, basis_size) for _ in range(blocks))
        self.springs, self.spring_norm = (
            EdgeLinear(channels, basis_size, 2 * head_channels),
            BatchNorm(2 * head_channels),
        )
        nn.init.constant_(self.spring_norm.weight, FIRST_GAIN)
        self.descent = Descent()

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        x, (lengths, edges) = self.embedding(graph.atomic_numbers), self.lengths_and_basis(graph)
        for block in self.blocks:
            x, edges = block(x, edges, graph)
        with full_precision(x):
            stretch, stiffness = self.spring_norm(self.springs(x, edges, graph)).chunk(2, dim=1)
            rest = functional.softplus(stretch + lengths).mean(dim=1, keepdim=True)
            springs = rest, STIFFNESS * functional.softplus(stiffness).mean(dim=1, keepdim=True)
            moved, velocity = x.new_zeros(graph.atoms, 3), x.new_zeros(graph.atoms, 3)
            free = graph.free[:, None].to(x.dtype)
            for _ in range(self.steps):
                moved, velocity = self.descent(
                    moved, velocity, springs, (graph.vectors, graph.source, graph.target), free
                )
        return AtomOutputs(x.new_zeros(graph.structures), moved)

    def hot_blocks(self) -> list[nn.Module]:
        return [self.descent]
