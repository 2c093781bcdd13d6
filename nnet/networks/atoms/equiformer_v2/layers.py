"""Separable norm, separable S² activation and the feed-forward network (sections 4.2 to 4.4 of the paper)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.sphere import SphereGrid
from nnet.networks.atoms.equiformer_v2.grid_silu import grid_silu
from nnet.networks.atoms.so2.attention import Activation
from nnet.networks.atoms.so2.grids import Grid, split_orders, stack_orders
from nnet.networks.atoms.so2.layers import DegreeLinear, add_to_scalars, dense
from nnet.networks.atoms.so2.shape import Orders, Shape, by_degree


class SeparableNorm(nn.Module):
    """A layer norm on degree 0, and one root mean square over all others, in which each degree counts alike."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.scalars = nn.LayerNorm(shape.channels)
        self.gain = nn.Parameter(torch.ones(shape.l_max * shape.channels))  # flat, so that it does not decay

    def forward(self, x: Tensor) -> Tensor:
        scalars, *others = by_degree(x)
        power = torch.stack([each.square().mean(dim=(0, 2)) for each in others]).mean(dim=0)
        scales = (power[:, None] + 1e-5).rsqrt() * self.gain.view(len(others), 1, -1)
        return torch.cat([self.scalars(scalars), *(each * scale for each, scale in zip(others, scales, strict=True))])


class SeparableS2(Activation):
    """SiLU of the function on the sphere. Degree 0 is replaced by SiLU of scalars of its own."""

    def __init__(self, shape: Shape, points: SphereGrid) -> None:
        super().__init__()
        self.inputs = self.scalars = shape.attention_channels
        self.grid = Grid(shape, points, on_edges=True, keeps_scalars=False)
        self.sizes = shape.degrees_per_order

    def forward(self, x: Orders, scalars: Tensor) -> Orders:
        stacked = stack_orders(x)
        matrices = [self.grid.forth.to(stacked.dtype), self.grid.back.to(stacked.dtype).T]
        y = grid_silu(stacked.flatten(1), [], matrices).view_as(stacked)
        return split_orders(add_to_scalars(y, functional.silu(scalars)), self.sizes)


class FeedForward(nn.Module):
    """A three-layer network at each point of the sphere, and another for degree 0."""

    def __init__(self, shape: Shape, points: SphereGrid, outputs: int) -> None:
        super().__init__()
        hidden = shape.feed_forward_channels
        self.first = DegreeLinear(shape.l_max, shape.channels, hidden)
        self.scalar = dense(shape.channels, hidden)
        self.on_grid = nn.ModuleList(dense(hidden, hidden, bias=False) for _ in range(3))
        self.last = DegreeLinear(shape.l_max, hidden, outputs)
        self.grid = Grid(shape, points, on_edges=False, keeps_scalars=False)

    def forward(self, x: Tensor) -> Tensor:
        # Maps of the channels commute with the grid, which has many more points than there are components.
        before, middle, after = self.on_grid
        values = functional.silu(self.grid.values(self.first(x, after=before.weight)))
        hidden = self.grid.components(functional.silu(middle(values)))
        return add_to_scalars(self.last(hidden, before=after.weight), self._of_scalars(x))

    def scalars(self, x: Tensor) -> Tensor:
        """Return only degree 0 of the output, [atoms, outputs], which the grid does not reach."""
        return self._of_scalars(x) + self.last.bias

    def _of_scalars(self, x: Tensor) -> Tensor:
        return functional.silu(self.scalar(x[0])) @ self.last.weight[0].T
