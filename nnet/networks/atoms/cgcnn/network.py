"""Gated convolutions on the crystal graph, and a head on the mean over atoms."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import AtomOutputs, conditioned
from nnet.networks.atoms.invariant.base import InvariantNetwork, sum_at_targets
from nnet.networks.atoms.invariant.elements import ElementFeatures, Features
from nnet.networks.atoms.invariant.layers import BatchNorm, EdgeLinear, Gate
from nnet.networks.precision import full_precision


class Convolution(nn.Module):
    def __init__(self, channels: int, basis_size: int) -> None:
        super().__init__()
        self.linear = EdgeLinear(channels, basis_size, 2 * channels)
        self.edge_norm = BatchNorm(2 * channels)
        self.gate = Gate()
        self.atom_norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor, basis: Tensor, graph: AtomGraph) -> Tensor:
        messages = self.gate(self.edge_norm(self.linear(x, basis, graph)))
        return functional.softplus(self.atom_norm(sum_at_targets(messages, graph.target, x)) + x)


class CGCNN(InvariantNetwork):
    """The crystal graph convolutional network (Xie and Grossman 2018), as the Open Catalyst baseline has it.

    It sees only distances. It averages over atoms, so it is not extensive, and its energy jumps at the cutoff.
    It has batch norm, so its training depends on the number of processes. Its predictions do not depend on the batch.
    The defaults are the baseline's sizes for all of S2EF.

    Args:
        channels: The width of an atom's features.
        blocks: The number of convolutions.
        head_channels: The width of the MLP that follows the mean over atoms.
        head_layers: The number of hidden layers in that MLP.
        basis_size: The number of Gaussians that encode a distance.
        cutoff: The radius of the neighbour list, in Å.
        max_neighbors: How many of its nearest neighbours an atom keeps, or None for all.
        element_features: Fixed features of the elements: the path of an `atom_init.json`, or a dict from atomic
            numbers to lists of numbers. Checkpoints hold the table. With None the features are learned.
    """

    NAME = "cgcnn"
    extensive = False
    samples_interact = True

    def __init__(
        self,
        *,
        channels: int = 512,
        blocks: int = 3,
        head_channels: int = 128,
        head_layers: int = 3,
        basis_size: int = 100,
        cutoff: float = 6.0,
        max_neighbors: int | None = 50,
        element_features: Features = None,
    ) -> None:
        sizes = {"channels": channels, "blocks": blocks, "head_channels": head_channels, "head_layers": head_layers}
        super().__init__(cutoff, max_neighbors, basis_size, **sizes)
        self.embedding = ElementFeatures(element_features, channels)
        self.elements = self.embedding.elements
        self._spec_arguments["element_features"] = self.embedding.given
        self.feature_size = self.embedding_size = channels
        self.blocks = nn.ModuleList(Convolution(channels, basis_size) for _ in range(blocks))
        self.energy_head = nn.Sequential()
        for inputs, outputs in pairwise([channels] + [head_channels] * head_layers):
            self.energy_head += nn.Sequential(nn.Linear(inputs, outputs), nn.Softplus())
        self.energy_head.append(nn.Linear(head_channels, 1))

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        x = conditioned(self.embedding(graph.atomic_numbers), graph)
        _, basis = self.lengths_and_basis(graph)
        for block in self.blocks:
            x = block(x, basis, graph)
        with full_precision(x):
            mean = graph.sum_per_structure(x) / graph.sum_per_structure(torch.ones_like(x[:, :1]))
            return AtomOutputs(self.energy_head(mean).flatten(), features=x)

    def hot_blocks(self) -> list[nn.Module]:
        # Batch norm stays outside: computing it again would update its statistics twice.
        return [module for module in self.modules() if isinstance(module, Gate)]
