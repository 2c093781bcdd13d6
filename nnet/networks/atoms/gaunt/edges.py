"""Each atom's edges as a row of a table, so that sums over them are matrix products."""

import math
from typing import Any, NamedTuple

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
    # Only from `of_rows`, where the targets are the first of the sources: the inverse of `place_by_source`.
    place_by_target: Tensor | None = None

    def targets_of(self, x: Tensor) -> Tensor:
        """Keep the targets' features, of the sources' [components, atoms, channels]."""
        return x if self.place_by_target is None else x.narrow(1, 0, self.harmonics.shape[0])

    def to_targets(self, values: Tensor) -> Tensor:
        """Move a value per edge from the table by source to that by target."""
        if self.place_by_target is None:
            return values.index_select(0, self.place_by_source)
        return _Reorder.apply(values, 0, self.place_by_source, self.place_by_target)


class EdgeRows(NamedTuple):
    """The layout of an `EdgeTable`, made ahead on the host. Padding has the place -1, and lies beyond the cutoff."""

    vectors: Tensor  # [3, targets, width]
    source: Tensor  # [targets, width]
    place_by_source: Tensor  # [targets, width]
    place_by_target: Tensor  # [sources, their width]


class _Reorder(torch.autograd.Function):
    """A permutation, whose gradient is a gather and not a scatter. The values of padding must not count."""

    @staticmethod
    def forward(context: Any, values: Tensor, axis: int, order: Tensor, inverse: Tensor) -> Tensor:
        context.axis = axis
        context.save_for_backward(inverse)
        return values.index_select(axis, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.index_select(context.axis, *context.saved_tensors), None, None, None


class EdgeEncoder(nn.Module):
    """The radial basis is cos(n π exp(-steepness r / cutoff)), which resolves bonds more finely than the far field.

    A learned layer of `radial_channels` follows. With None, the cosines are only damped, by 1 / n.
    """

    def __init__(
        self, cutoff: float, l_max: int, basis_size: int, radial_channels: int | None, steepness: float = 2.0
    ) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.l_max = l_max
        self.basis_size = basis_size
        self.steepness = steepness
        self.radial = None if radial_channels is None else nn.Linear(basis_size, radial_channels)
        if self.radial is not None:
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
        radial = self._radial(torch.cos(torch.exp(-self.steepness * scaled_lengths) * self._frequencies(lengths)))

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

    def of_rows(self, rows: EdgeRows, mean_degree: Tensor) -> EdgeTable:
        """Return what `forward` does, for simulations, where some atoms may be sources alone.

        Edges are the last axis here, so that a compiler's loops over them use whole vector registers.
        """
        vectors = rows.vectors.flatten(1)
        lengths = vectors.square().sum(dim=0).sqrt()
        directions = vectors / lengths
        scaled_lengths = lengths / self.cutoff
        radial = self._radial(
            torch.cos(self._frequencies(lengths)[:, None] * torch.exp(-self.steepness * scaled_lengths)).T
        )
        harmonics = self._harmonic_columns(torch.ones_like(lengths), directions)
        weighted = harmonics * (envelope(scaled_lengths) * mean_degree.rsqrt())

        place_by_source = rows.place_by_source.flatten().clamp(min=0)
        place_by_target = rows.place_by_target.flatten().clamp(min=0)
        filled = (rows.place_by_target.flatten() >= 0).to(lengths.dtype)
        by_source = self._harmonic_columns(filled, _Reorder.apply(directions, 1, place_by_target, place_by_source))
        return EdgeTable(
            harmonics=harmonics.T.unflatten(0, rows.source.shape),
            weighted=weighted.T.unflatten(0, rows.source.shape).mT,
            by_source=by_source.T.unflatten(0, rows.place_by_target.shape),
            place_by_source=place_by_source,
            source=rows.source.flatten(),
            radial=radial.unflatten(0, rows.source.shape),
            place_by_target=place_by_target,
        )

    def _frequencies(self, like: Tensor) -> Tensor:
        return math.pi * torch.arange(1, self.basis_size + 1, device=like.device, dtype=like.dtype)

    def _radial(self, cosines: Tensor) -> Tensor:
        """Map [edges, basis size] to [edges, radial channels]."""
        if self.radial is not None:
            return nn.functional.silu(self.radial(cosines))
        mean_square = sum(n**-2 for n in range(1, self.basis_size + 1)) / self.basis_size
        return cosines * (math.pi / mean_square**0.5 / self._frequencies(cosines))

    def _harmonic_columns(self, filled: Tensor, directions: Tensor) -> Tensor:
        """Map unit vectors [3, edges] to [components, edges], which are zero where `filled` is."""
        degrees = [filled[None], directions * (math.sqrt(3) * filled)]
        for degree in range(2, self.l_max + 1):
            product = (degrees[-1][:, None] * degrees[1]).flatten(0, 1)
            degrees.append(self.get_buffer(f"recursion_{degree}").to(product.dtype).T @ product)
        return torch.cat(degrees)

    def _harmonics(self, directions: Tensor) -> Tensor:
        """Map unit vectors [edges, 3] to [edges, components], each with a mean square of 1 over the sphere."""
        degrees = [torch.ones_like(directions[:, :1]), math.sqrt(3) * directions]
        for degree in range(2, self.l_max + 1):
            product = (degrees[-1][:, :, None] * degrees[1][:, None]).flatten(1)
            degrees.append(product @ self.get_buffer(f"recursion_{degree}").to(product.dtype))
        return torch.cat(degrees, dim=1)
