"""One round of messages, then products of an atom's features. Features are [components, atoms, channels]."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.sphere import SphereGrid
from nnet.networks.atoms.gaunt.edges import EdgeTable

# Stands in for `Messages._summed`, and also takes the weight of the radial layer.
FusedSums = Callable[[Tensor, Tensor, Tensor, EdgeTable], Tensor]


class DegreeLinear(nn.Module):
    """Mixes channels, with a matrix per degree."""

    def __init__(self, l_max: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(l_max + 1, inputs, outputs) * gain / inputs**0.5)
        degrees = torch.tensor([degree for degree in range(l_max + 1) for _ in range(2 * degree + 1)])
        self.register_buffer("degrees", degrees, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x, self.per_component())

    def per_component(self) -> Tensor:
        return self.weight.index_select(0, self.get_buffer("degrees"))


def bounded(x: Tensor) -> Tensor:
    """Leave small features as they are, and cap large ones, so that no product runs away when atoms crowd."""
    return x * (x.square().mean(dim=(0, 2), keepdim=True) + 1).rsqrt()


def _padded(x: Tensor, components: int) -> Tensor:
    """Append zeros for the higher degrees that `x` lacks."""
    return x if len(x) == components else functional.pad(x, (0, 0, 0, 0, 0, components - len(x)))


class Messages(nn.Module):
    """An edge reads both its atoms' features in its own direction, and sends their product along that direction."""

    def __init__(self, l_max: int, channels: int, edge_channels: int, radial_channels: int, first: bool) -> None:
        super().__init__()
        self.first = first
        input_l_max = 0 if first else l_max
        self.ends = DegreeLinear(input_l_max, channels, 2 * edge_channels, gain=1 / (input_l_max + 1))
        self.radial = nn.Linear(radial_channels, edge_channels, bias=False)
        nn.init.normal_(self.radial.weight, std=radial_channels**-0.5)
        self.mix = DegreeLinear(l_max, edge_channels, channels)

    def forward(self, x: Tensor, edges: EdgeTable, fused: FusedSums | None = None) -> Tensor:
        target, source = self._ends(x if self.first else bounded(x), edges)
        sums = (
            self._summed(target, source, edges) if fused is None else fused(target, source, self.radial.weight, edges)
        )
        return self.mix(sums)

    def _summed(self, target: Tensor, source: Tensor, edges: EdgeTable) -> Tensor:
        """Return [components, targets, edge channels]. simulation/engine/messages.cpp computes the same."""
        if self.first:  # there are only scalars yet, which are the same in every direction
            source = source[:, 0].index_select(0, edges.source)
        else:
            target = torch.bmm(edges.harmonics, target)
            source = edges.to_targets(torch.bmm(edges.by_source, source).flatten(0, 1))
        radial = self.radial(edges.radial)
        messages = (target + 1) * source.view_as(radial) * radial
        return torch.bmm(edges.weighted, messages).transpose(0, 1)

    def _ends(self, x: Tensor, edges: EdgeTable) -> Sequence[Tensor]:
        """Return what atoms show as targets and as sources, [atoms, components, edge channels]."""
        if edges.place_by_target is None:
            return self.ends(x).transpose(0, 1).chunk(2, dim=2)
        halves = self.ends.per_component().chunk(2, dim=2)
        return [
            torch.bmm(rows, half).transpose(0, 1) for rows, half in zip((edges.targets_of(x), x), halves, strict=True)
        ]


class Products(nn.Module):
    """Multiplies pairs of an atom's features as functions on the sphere: a Gaunt product (Luo et al. 2024)."""

    def __init__(self, l_max: int, channels: int, product_channels: int, scalars_only: bool) -> None:
        super().__init__()
        self.scalars_only = scalars_only
        self.degrees = l_max + 1
        self.widths = [product_channels, channels]
        self.factors = DegreeLinear(l_max, channels, 2 * product_channels)
        self.scalars = nn.Sequential(
            nn.Linear(channels, 2 * channels), nn.SiLU(), nn.Linear(2 * channels, product_channels + channels)
        )
        self.mix = DegreeLinear(0 if scalars_only else l_max, product_channels, channels, gain=0.5)
        grid = SphereGrid.exact(3 * l_max, 3 * l_max)
        components = [(degree, order) for degree in range(self.degrees) for order in range(-degree, degree + 1)]
        values = np.stack([grid.harmonic(degree, order) for degree, order in components], axis=1)
        self.register_buffer("to_grid", torch.tensor(values / self.degrees), persistent=False)
        from_grid = values.T * grid.point_weights() * self.degrees
        self.register_buffer("from_grid", torch.tensor(from_grid), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        normalised = bounded(x)
        a, b = self.factors(normalised).chunk(2, dim=2)
        gate, scalars = self.scalars(normalised[:1]).split(self.widths, dim=2)
        if self.scalars_only:
            return x[:1] + scalars + self.mix((a * b).sum(dim=0, keepdim=True) * ((1 + gate) / self.degrees))
        to_grid, from_grid = (self.get_buffer(name).to(a.dtype) for name in ("to_grid", "from_grid"))
        product = from_grid @ ((to_grid @ a.flatten(1)) * (to_grid @ b.flatten(1)))
        return x + self.mix(product.view_as(a) * (1 + gate)) + _padded(scalars, len(x))


class Block(nn.Module):
    def __init__(self, messages: Messages, products: Products) -> None:
        super().__init__()
        self.messages = messages
        self.products = products

    def forward(self, x: Tensor, edges: EdgeTable, fused: FusedSums | None = None) -> Tensor:
        received = self.messages(x, edges, fused)
        return self.products(_padded(edges.targets_of(x), len(received)) + received)
