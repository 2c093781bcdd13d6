"""The parts of CGCNN's convolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.graph import AtomGraph


class EdgeLinear(nn.Linear):
    """A linear map of the target's, the source's and the edge's features. The atoms' share runs once per atom."""

    def __init__(self, atom_channels: int, edge_channels: int, outputs: int) -> None:
        super().__init__(2 * atom_channels + edge_channels, outputs)
        self.widths = [atom_channels, atom_channels, edge_channels]

    def forward(self, atoms: Tensor, edges: Tensor, graph: AtomGraph) -> Tensor:  # type: ignore[override]
        of_target, of_source, of_edge = self.weight.split(self.widths, dim=1)
        ends = (atoms @ of_target.T).index_select(0, graph.target) + (atoms @ of_source.T).index_select(0, graph.source)
        return ends + functional.linear(edges, of_edge, self.bias)


class BatchNorm(nn.BatchNorm1d):
    """A batch of fewer than two rows, as a lone atom gives, takes the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if len(x) > 1:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None
        return (x - self.running_mean) * (self.running_var + self.eps).rsqrt() * self.weight + self.bias


class Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=1)
        return torch.sigmoid(gate) * functional.softplus(value)
