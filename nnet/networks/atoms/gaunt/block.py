"""One round of messages, then products of an atom's features. Features are [components, atoms, channels]."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.sphere import SphereGrid
from nnet.networks.atoms.gaunt.edges import EdgeTable


class FusedSums(NamedTuple):
    """Stand-ins for the sums over edges, and over the sphere's grid."""

    messages: Callable[[Tensor, Tensor, Tensor, EdgeTable], Tensor]  # also takes the weight of the radial layer
    filter: Callable[[Tensor, Tensor], Tensor]
    gaunt: Callable[[Tensor, Tensor, Tensor], Tensor]  # takes both factors side by side, and the grid's two matrices


class DegreeLinear(nn.Module):
    """Mixes channels, with a matrix per degree. If `damped`, that of degree l counts 1 / (l + 1) times."""

    def __init__(self, l_max: int, inputs: int, outputs: int, gain: float = 1.0, damped: bool = False) -> None:
        super().__init__()
        self.damped = damped
        self.weight = nn.Parameter(torch.randn(l_max + 1, inputs, outputs) * gain / inputs**0.5)
        degrees = torch.tensor([degree for degree in range(l_max + 1) for _ in range(2 * degree + 1)])
        self.register_buffer("degrees", degrees, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x, self.per_component())

    def per_component(self) -> Tensor:
        degrees = self.get_buffer("degrees")
        weights = self.weight.index_select(0, degrees)
        return weights / (degrees[:, None, None] + 1) if self.damped else weights


def bounded(x: Tensor, limit: float = 1.0) -> Tensor:
    """Leave small features as they are, and cap their RMS, so that no product runs away when atoms crowd."""
    mean_square = x.square().mean(dim=(0, 2), keepdim=True)
    return x * ((mean_square if limit == 1 else mean_square / limit**2) + 1).rsqrt()


def _padded(x: Tensor, components: int) -> Tensor:
    """Append zeros for the higher degrees that `x` lacks."""
    return x if len(x) == components else functional.pad(x, (0, 0, 0, 0, 0, components - len(x)))


def _radial_layer(radial_channels: int, channels: int, gain: float) -> nn.Linear:
    layer = nn.Linear(radial_channels, channels, bias=False)
    nn.init.normal_(layer.weight, std=gain * radial_channels**-0.5)
    return layer


class Filter(nn.Module):
    """Sums the sources' features, each times a function of the distance. They keep their directions across the edge."""

    def __init__(self, l_max: int, channels: int, filter_channels: int, radial_channels: int, gain: float) -> None:
        super().__init__()
        self.sent = DegreeLinear(l_max, channels, filter_channels)
        self.radial = _radial_layer(radial_channels, filter_channels, gain)
        self.mix = DegreeLinear(l_max, filter_channels, channels)

    def forward(self, x: Tensor, edges: EdgeTable, fused: FusedSums | None = None) -> Tensor:
        sent = self.sent(x).transpose(0, 1)
        weights = self.radial(edges.radial) * edges.weighted[:, 0, :, None]
        if fused is None:  # simulation/engine/messages.cpp computes the same
            sums = (sent.index_select(0, edges.source).unflatten(0, weights.shape[:2]) * weights[:, :, None]).sum(dim=1)
        else:
            sums = fused.filter(sent, weights)
        return self.mix(sums.transpose(0, 1))


class Messages(nn.Module):
    """An edge reads both its atoms' features in its own direction, and sends their product along that direction."""

    def __init__(
        self,
        l_max: int,
        channels: int,
        edge_channels: int,
        radial_channels: int,
        first: bool,
        limit: float = 1.0,
        radial_gain: float = 1.0,
        damped: bool = False,
    ) -> None:
        super().__init__()
        self.limit = limit
        self.first = first
        input_l_max = 0 if first else l_max
        self.ends = DegreeLinear(input_l_max, channels, 2 * edge_channels, gain=1 / (input_l_max + 1))
        self.radial = _radial_layer(radial_channels, edge_channels, radial_gain)
        self.mix = DegreeLinear(l_max, edge_channels, channels, damped=damped)
        self.filter: Filter | None = None

    def forward(self, x: Tensor, edges: EdgeTable, fused: FusedSums | None = None) -> Tensor:
        x = x if self.first else bounded(x, self.limit)
        target, source = self._ends(x, edges)
        if fused is None:
            received = self.mix(self._summed(target, source, edges))
        else:
            received = self.mix(fused.messages(target, source, self.radial.weight, edges))
        return received if self.filter is None else received + self.filter(x, edges, fused)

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
    """Multiplies pairs of an atom's features as functions on the sphere: a Gaunt product (Luo et al. 2024).

    If `gated`, a small network on the scalars scales each product, and adds to the scalars.
    """

    def __init__(
        self,
        l_max: int,
        channels: int,
        product_channels: int,
        scalars_only: bool,
        limit: float = 1.0,
        gated: bool = True,
    ) -> None:
        super().__init__()
        self.limit = limit
        self.scalars_only = scalars_only
        self.degrees = l_max + 1
        self.widths = [product_channels, channels]
        self.factors = DegreeLinear(l_max, channels, 2 * product_channels)
        self.scalars: nn.Module | None = None
        if gated:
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

    def forward(self, x: Tensor, fused: FusedSums | None = None) -> Tensor:
        normalised = bounded(x, self.limit)
        factors = self.factors(normalised)
        a, b = factors.chunk(2, dim=2)
        if self.scalars is None:
            if self.scalars_only:
                return x[:1] + self.mix((a * b).sum(dim=0, keepdim=True) / self.degrees)
            return x + self.mix(self._product(factors, fused))
        gate, scalars = self.scalars(normalised[:1]).split(self.widths, dim=2)
        if self.scalars_only:
            return x[:1] + scalars + self.mix((a * b).sum(dim=0, keepdim=True) * ((1 + gate) / self.degrees))
        return x + self.mix(self._product(factors, fused) * (1 + gate)) + _padded(scalars, len(x))

    def _product(self, factors: Tensor, fused: FusedSums | None) -> Tensor:
        to_grid, from_grid = (self.get_buffer(name).to(factors.dtype) for name in ("to_grid", "from_grid"))
        if fused is not None:
            return fused.gaunt(factors, to_grid, from_grid)
        a, b = factors.chunk(2, dim=2)
        return (from_grid @ ((to_grid @ a.flatten(1)) * (to_grid @ b.flatten(1)))).view_as(a)


class ProductsInARow(nn.ModuleList):
    def forward(self, x: Tensor, fused: FusedSums | None = None) -> Tensor:
        for products in self:
            x = products(x, fused)
        return x


class Block(nn.Module):
    def __init__(self, messages: Messages, products: Products | ProductsInARow) -> None:
        super().__init__()
        self.messages = messages
        self.products = products

    def forward(self, x: Tensor, edges: EdgeTable, fused: FusedSums | None = None) -> Tensor:
        received = self.messages(x, edges, fused)
        return self.products(_padded(edges.targets_of(x), len(received)) + received, fused)
