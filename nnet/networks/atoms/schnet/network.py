"""Continuous-filter convolutions, and a sum of atomic energies."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import AtomOutputs, conditioned
from nnet.networks.atoms.invariant.base import InvariantNetwork, sum_at_targets
from nnet.networks.precision import full_precision


class ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(x) - math.log(2)


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), ShiftedSoftplus(), nn.Linear(hidden, outputs))


class Interaction(nn.Module):
    def __init__(self, channels: int, filters: int, basis_size: int) -> None:
        super().__init__()
        self.filter = two_layers(basis_size, filters, filters)
        self.before = nn.Linear(channels, filters, bias=False)
        self.after = two_layers(filters, channels, channels)

    def forward(self, x: Tensor, basis: Tensor, envelope: Tensor, source: Tensor, target: Tensor) -> Tensor:
        messages = self.before(x).index_select(0, source) * self.filter(basis) * envelope
        return x + self.after(sum_at_targets(messages, target, x))


class SchNet(InvariantNetwork):
    """SchNet (Schütt et al. 2017), as the Open Catalyst baseline has it.

    It applies continuous-filter convolutions to distances, and sums atomic energies. It has weights for atomic
    numbers below 100, and no force head. The defaults are the baseline's sizes for S2EF-2M and larger sets.

    Args:
        channels: The width of an atom's features.
        filters: The width of the continuous filters, and so of a message.
        blocks: The number of interaction blocks.
        basis_size: The number of Gaussians that encode a distance.
        cutoff: The radius of the neighbour list, in Å.
        max_neighbors: How many of its nearest neighbours an atom keeps, or None for all.
    """

    NAME = "schnet"
    elements = range(100)

    def __init__(
        self,
        *,
        channels: int = 1024,
        filters: int = 256,
        blocks: int = 5,
        basis_size: int = 200,
        cutoff: float = 6.0,
        max_neighbors: int | None = 50,
    ) -> None:
        super().__init__(cutoff, max_neighbors, basis_size, channels=channels, filters=filters, blocks=blocks)
        self.embedding = nn.Embedding(len(self.elements), channels)
        self.feature_size = self.embedding_size = channels
        self.blocks = nn.ModuleList(Interaction(channels, filters, basis_size) for _ in range(blocks))
        self.energy_head = two_layers(channels, channels // 2, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        lengths, basis = self.lengths_and_basis(graph)
        envelope = (torch.cos(lengths * (math.pi / self.cutoff)) + 1) / 2
        x = conditioned(self.embedding(graph.atomic_numbers), graph)
        for block in self.blocks:
            x = block(x, basis, envelope, graph.source, graph.target)
        with full_precision(x):
            energies = self.energy_head(x).flatten().double()
            return AtomOutputs(graph.sum_per_structure(energies), features=x, energies=energies)

    def hot_blocks(self) -> list[nn.Module]:
        return list(self.blocks)
