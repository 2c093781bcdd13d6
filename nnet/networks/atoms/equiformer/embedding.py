"""An atom's first features: its element, its tag, and the edges around it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnet.networks.atoms.equiformer.edges import Edges
from nnet.networks.atoms.equiformer.irreps import SCALAR, Features, Irreps, components, degree, tensor_product_paths
from nnet.networks.atoms.equiformer.messages import path_weights
from nnet.networks.atoms.equiformer.radial import RadialNetwork


class Table(nn.Module):
    """A linear layer on a one-hot vector."""

    def __init__(self, rows: int, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, index: Tensor) -> Tensor:
        return (self.weight.index_select(0, index) + self.bias)[:, None]


class DegreeEmbedding(nn.Module):
    """The paper's edge-degree embedding, which tells an atom about the edges around it.

    It is the sum over an atom's edges of Linear(tensor product(a learned constant, harmonics; radial weights)).
    The constant is a scalar, so only paths from scalars act. The weights of the other paths are kept,
    because the authors' networks and parameter counts have them.
    """

    def __init__(self, irreps: Irreps, harmonics: Sequence[str], radial_widths: Sequence[int]) -> None:
        super().__init__()
        self.irreps = irreps
        self.paths = tensor_product_paths(irreps, harmonics, irreps)
        self.constant = Table(1, irreps[SCALAR])
        self.radial = RadialNetwork(radial_widths, sum(path.channels for path in self.paths))
        self.weights = path_weights(self.paths, irreps)
        self.bias = nn.Parameter(torch.zeros(irreps[SCALAR]))

    def forward(self, edges: Edges) -> Features:
        # The last radial layer is linear, so it too runs after the sum. A column of ones carries its offset.
        hidden = edges.to_table(self.radial.hidden(edges.basis))
        hidden = torch.cat([hidden, edges.filled[..., None]], dim=2)
        last_layer = torch.cat([self.radial.weight.T, self.radial.offset]).split([p.channels for p in self.paths], 1)
        constant = self.constant.weight + self.constant.bias

        x = {kind: hidden.new_zeros(len(hidden), components(kind), size) for kind, size in self.irreps.items()}
        x[SCALAR] = edges.filled.sum(dim=1)[:, None, None] * self.bias
        for path, radial in zip(self.paths, last_layer, strict=True):
            if path.input == SCALAR:
                order_zero = edges.wigner[path.harmonic][:, degree(path.output)]
                harmonics = edges.to_table(order_zero * components(path.output) ** 0.5)
                summed = harmonics.mT @ hidden
                x[path.output] = x[path.output] + summed @ ((radial * constant) @ self.weights[path.name])
        return x
