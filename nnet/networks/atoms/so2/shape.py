"""The sizes of a network, and the order of its components.

An atom's features are [(L+1)², atoms, channels], by degree l and then order m, so each degree is one matrix.
An edge's are a list of [edges, degrees, channels], for m = 0, +1, -1, ... ±M, each with the degrees from |m| to L.
"""

from dataclasses import dataclass

from torch import Tensor

Orders = list[Tensor]
Component = tuple[int, int]  # degree, order


@dataclass(frozen=True)
class Shape:
    """The sizes that all layers of a network share. `l_max` is L, and `m_max` is M."""

    l_max: int
    m_max: int
    channels: int
    attention_channels: int
    heads: int
    logit_channels: int
    value_channels: int
    feed_forward_channels: int
    edge_channels: int
    basis_size: int
    elements: int
    attention_dropout: float
    tables_decay: bool  # whether the element tables take weight decay

    @property
    def orders(self) -> list[int]:
        return [0, *(sign * m for m in range(1, self.m_max + 1) for sign in (1, -1))]

    @property
    def degrees_per_order(self) -> list[int]:
        return [self.l_max + 1 - abs(m) for m in self.orders]

    @property
    def edge_components(self) -> list[Component]:
        return [(degree, m) for m in self.orders for degree in range(abs(m), self.l_max + 1)]

    @property
    def atom_components(self) -> list[Component]:
        return [(degree, m) for degree in range(self.l_max + 1) for m in range(-degree, degree + 1)]

    def truncation_gain(self, degree: int) -> float:
        """Return the factor that makes up for the orders beyond M, which edges drop."""
        return max((2 * degree + 1) / (2 * self.m_max + 1), 1) ** 0.5


def by_degree(x: Tensor) -> tuple[Tensor, ...]:
    """Split an atom's components into one tensor per degree."""
    return x.split([2 * degree + 1 for degree in range(round(x.shape[0] ** 0.5))])
