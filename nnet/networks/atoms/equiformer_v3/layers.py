"""Merged norm, SwiGLU on the sphere, gates and the stress head.

The grids only form a product of two band-limited functions, so the smallest exact quadrature gives the authors' result.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.sphere import SphereGrid
from nnet.networks.atoms.so2.attention import Activation
from nnet.networks.atoms.so2.grids import Grid, split_orders, stack_orders
from nnet.networks.atoms.so2.layers import DegreeLinear, add_to_scalars, dense
from nnet.networks.atoms.so2.shape import Orders, Shape, by_degree


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return functional.silu(gate) * value


def product_on(grid: Grid, x: Tensor) -> Tensor:
    """Multiply the two halves of the channels of [components, n, channels] as functions on the sphere."""
    first, second = x.chunk(2, dim=2)
    return grid.components(grid.values(first) * grid.values(second))


class MergedNorm(nn.Module):
    """One root mean square over all degrees, in which each counts alike."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones((shape.l_max + 1) * shape.channels))  # flat, so that it does not decay
        self.bias = nn.Parameter(torch.zeros(shape.channels))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(by_degree(x))
        parts[0] = parts[0] - parts[0].mean(dim=2, keepdim=True)
        power = torch.stack([each.square().mean(dim=(0, 2)) for each in parts]).mean(dim=0)
        scales = (power[:, None] + 1e-5).rsqrt() * self.gain.view(len(parts), 1, -1)
        scalars, *others = (each * scale for each, scale in zip(parts, scales, strict=True))
        return torch.cat([scalars + self.bias, *others])


class SphereSwiGLU(Activation):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.inputs = 2 * shape.attention_channels
        self.scalars = 3 * shape.attention_channels
        self.grid = Grid(shape, SphereGrid.exact(3 * shape.l_max, 3 * shape.m_max), on_edges=True)
        self.sizes = shape.degrees_per_order

    def forward(self, x: Orders, scalars: Tensor) -> Orders:
        own, gates = scalars.split(self.inputs, dim=1)
        y = product_on(self.grid, stack_orders(x)) * gates.sigmoid()
        return split_orders(add_to_scalars(y, swiglu(own)), self.sizes)


class Gate(Activation):
    """SiLU on degree 0, and a sigmoid gate on each channel of every other degree."""

    mixes_orders = False

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.inputs = shape.attention_channels
        self.scalars = shape.l_max * shape.attention_channels

    def forward(self, x: Orders, scalars: Tensor) -> Orders:
        gates = scalars.unflatten(1, (-1, self.inputs)).sigmoid()
        zero = x[0] * torch.cat([x[0][:, :1].sigmoid(), gates], dim=1)
        return [zero, *(order * gates[:, -order.shape[1] :] for order in x[1:])]


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels = shape.channels
        hidden = shape.feed_forward_channels
        self.first = DegreeLinear(shape.l_max, channels, hidden)
        self.scalar = dense(channels, 2 * hidden)
        self.gate = dense(channels, hidden)
        self.before_grid = dense(hidden, 2 * hidden, bias=False)
        self.after_grid = dense(hidden, hidden, bias=False)
        self.last = DegreeLinear(shape.l_max, hidden, channels)
        self.grid = Grid(shape, SphereGrid.exact(3 * shape.l_max, 3 * shape.l_max), on_edges=False)
        with torch.no_grad():  # degree 0 is the sum of two paths
            self.last.weight[0] *= 0.5**0.5

    def forward(self, x: Tensor) -> Tensor:
        # Maps of the channels commute with the grid, which has many more points than there are components.
        hidden = product_on(self.grid, self.first(x, after=self.before_grid.weight)) * self.gate(x[0]).sigmoid()
        scalars = swiglu(self.scalar(x[0])) @ self.last.weight[0].T
        return add_to_scalars(self.last(hidden, before=self.after_grid.weight), scalars)


class StressHead(nn.Module):
    """Maps features to a symmetric tensor per atom, [atoms, 3, 3], from their degrees 0 and 2."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        hidden = shape.feed_forward_channels
        self.first = DegreeLinear(shape.l_max, shape.channels, hidden)
        self.gate = dense(shape.channels, shape.l_max * hidden)
        self.last = DegreeLinear(shape.l_max, hidden, 1)

    def forward(self, x: Tensor) -> Tensor:
        scalars, _, tensors, *_ = by_degree(x)
        gates = self.gate(x[0]).unflatten(1, (-1, len(self.first.bias)))[:, 1].sigmoid()
        trace = functional.silu(scalars[0] @ self.first.weight[0].T + self.first.bias) @ self.last.weight[0, 0]
        xz, xy, axial, yz, planar = (tensors @ self.first.weight[2].T * gates) @ self.last.weight[2, 0] / 2**0.5
        mean = (trace + self.last.bias) / 3**0.5
        axial = axial / 3**0.5
        xx, yy, zz = mean - axial - planar, mean + 2 * axial, mean - axial + planar
        return torch.stack([xx, xy, xz, xy, yy, yz, xz, yz, zz], dim=1).unflatten(1, (3, 3))
