"""The parts of CGCNN's convolution."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.graph import AtomGraph

MOMENTUM = 0.1  # of batch norm's running statistics


class EdgeLinear(nn.Linear):
    """A linear map of the target's, the source's and the edge's features. The atoms' part runs once per atom."""

    def __init__(self, atom_channels: int, edge_channels: int, outputs: int) -> None:
        super().__init__(2 * atom_channels + edge_channels, outputs)
        self.widths = [atom_channels, atom_channels, edge_channels]

    def forward(self, atoms: Tensor, edges: Tensor, graph: AtomGraph) -> Tensor:  # type: ignore[override]
        of_target, of_source, of_edge = self.weight.split(self.widths, dim=1)
        ends = (atoms @ of_target.T).index_select(0, graph.target) + (atoms @ of_source.T).index_select(0, graph.source)
        return ends + functional.linear(edges, of_edge, self.bias)


class _HiddenFromForces(torch.autograd.Function):
    """The identity, except that a backward pass which will be differentiated again takes it for a constant."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor | None:
        return None if torch.is_grad_enabled() else gradient


class BatchNorm(nn.Module):
    """A batch norm whose statistics count as constants in the forces, as they do in evaluation."""

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        mean = self.mean.clone()
        variance = self.variance.clone()
        if self.training and len(x) > 1:  # a lone atom gives fewer rows
            mean = x.mean(dim=0)
            variance = (x - mean).square().mean(dim=0)
            mean, variance = _HiddenFromForces.apply(mean), _HiddenFromForces.apply(variance)
            self.mean.lerp_(mean.detach(), MOMENTUM)
            self.variance.lerp_(variance.detach(), MOMENTUM)
        return torch.addcmul(self.bias, x - mean, self.weight * (variance + 1e-5).rsqrt())


class Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=1)
        return torch.sigmoid(gate) * functional.softplus(value)
