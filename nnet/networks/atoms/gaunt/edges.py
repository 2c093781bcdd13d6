"""Each atom's edges as a row of a table, so that sums over them are matrix products."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnet.geometry.coupling import coupling
from nnet.geometry.graph import AtomGraph, edge_slots, envelope


class EdgeTable(NamedTuple):
    """Rows are padded with edges at the cutoff, which have no weight."""

    harmonics: Tensor  # [targets, width, components]
    weighted: Tensor  # [targets, components, width]: the same, fading to zero at the cutoff
    by_source: Tensor  # [sources, width, components]: the harmonics again, with each edge in its source's row
    place_by_source: Tensor  # [targets * width]: where each edge is in that table
    source: Tensor  # [targets * width]
    radial: Tensor  # [targets, width, radial channels]


class EdgeEncoder(nn.Module):
    def __init__(self, cutoff: float, l_max: int, basis_size: int, radial_channels: int) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.l_max = l_max
        self.radial = nn.Linear(basis_size, radial_channels)
        nn.init.normal_(self.radial.weight, std=2 * basis_size**-0.5)
        for degree in range(2, l_max + 1):
            # Y_l is the highest part of Y_(l-1) times Y_1. On the polar axis each is √(2l + 1) at m = 0.
            product = coupling(degree - 1, 1, degree)
            on_axis = product[degree - 1, 1, degree] * math.sqrt(3 * (2 * degree - 1))
            recursion = torch.tensor(product * math.sqrt(2 * degree + 1) / on_axis).flatten(0, 1)
            self.register_buffer(f"recursion_{degree}", recursion, persistent=False)

    def forward(self, graph: AtomGraph, mean_degree: Tensor) -> EdgeTable:
        slot, width = edge_slots(graph)
        size = graph.atoms, width
        slots = graph.atoms * width
        edge_vectors = graph.vectors.new_full((slots, 3), self.cutoff).index_copy(0, slot, graph.vectors)
        lengths = edge_vectors.square().sum(dim=1, keepdim=True).sqrt()
        harmonics = self._harmonics(edge_vectors / lengths)
        scaled_lengths = lengths / self.cutoff
        # Cosines of exp(-2 r / cutoff) resolve bonds more finely than the far field.
        frequencies = math.pi * torch.arange(1, self.radial.in_features + 1, device=slot.device, dtype=lengths.dtype)
        radial = nn.functional.silu(self.radial(torch.cos(torch.exp(-2 * scaled_lengths) * frequencies)))

        # Without a neighbour limit an atom is the source of as many edges as it is the target of. So in the order of
        # their sources, the edges fill the same slots.
        slot_by_source = torch.empty_like(slot).index_copy(0, graph.source.argsort(stable=True), slot)
        empty = slot.new_zeros(slots)
        return EdgeTable(
            harmonics=harmonics.unflatten(0, size),
            weighted=(harmonics * (envelope(scaled_lengths) * mean_degree.rsqrt())).unflatten(0, size).mT,
            by_source=harmonics.index_select(0, empty.index_copy(0, slot_by_source, slot)).unflatten(0, size),
            place_by_source=empty.index_copy(0, slot, slot_by_source),
            source=empty.index_copy(0, slot, graph.source),
            radial=radial.unflatten(0, size),
        )

    def _harmonics(self, directions: Tensor) -> Tensor:
        """Map unit vectors [edges, 3] to [edges, components], each with a mean square of 1 over the sphere."""
        degrees = [torch.ones_like(directions[:, :1]), math.sqrt(3) * directions]
        for degree in range(2, self.l_max + 1):
            product = (degrees[-1][:, :, None] * degrees[1][:, None]).flatten(1)
            degrees.append(product @ self.get_buffer(f"recursion_{degree}").to(product.dtype))
        return torch.cat(degrees, dim=1)
