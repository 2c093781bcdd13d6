"""The linear maps, tables and radial functions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.networks.atoms.so2.shape import Orders, Shape, by_degree
from nnet.networks.precision import full_precision


def uniform(*shape: int, gain: float = 1.0) -> nn.Parameter:
    bound = gain * shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def dense(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def add_to_scalars(x: Tensor, scalars: Tensor) -> Tensor:
    """Add [atoms, channels] to the first of [components, atoms, channels]."""
    first, rest = x.split([1, x.shape[0] - 1])
    return torch.cat([first + scalars, rest])


class Table(nn.Module):
    """An embedding with a vector per element. Only matrices take weight decay, so without `decays` it is kept flat."""

    def __init__(self, values: Tensor, decays: bool) -> None:
        super().__init__()
        self.width = values.shape[1]
        self.weight = nn.Parameter(values if decays else values.flatten())

    def forward(self) -> Tensor:
        return self.weight.view(-1, self.width)


class DegreeLinear(nn.Module):
    """One matrix per degree, and a bias on degree 0."""

    def __init__(self, l_max: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = uniform(l_max + 1, outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, before: Tensor | None = None, after: Tensor | None = None) -> Tensor:
        """Apply the layer, between two optional matrices that act alike on all degrees.

        `before` and `after` are multiplied into the weights, which is cheaper than applying them to `x`.
        """
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if before is not None:
            weight = weight @ before
        if after is not None:
            weight, bias = (weight.mT @ after.T).mT, after @ bias
        biases = [bias] + [None] * (len(weight) - 1)
        return torch.cat(list(map(functional.linear, by_degree(x), weight.unbind(), biases)))


class SO2Linear(nn.Module):
    """Mixes degrees and channels within an order, so commutes with turns about the edge (Passaro and Zitnick 2023)."""

    def __init__(self, shape: Shape, inputs: int, outputs: int, extras: int = 0) -> None:
        super().__init__()
        degrees = shape.l_max + 1
        self.outputs = outputs
        self.extras = extras
        self.order_0 = dense(degrees * inputs, extras + degrees * outputs)
        # For each m > 0, the real part above the imaginary part.
        self.orders = nn.ParameterList(
            uniform(2 * (degrees - m) * outputs, (degrees - m) * inputs, gain=0.5**0.5)
            for m in range(1, shape.m_max + 1)
        )

    def forward(self, x: Orders) -> tuple[Tensor, Orders]:
        """Return the extra scalars [edges, extras], and as many orders as were given."""
        zero = self.order_0(x[0].flatten(1))
        extras, zero = zero.split([self.extras, zero.shape[1] - self.extras], dim=1)
        y = [zero]
        for weight, plus, minus in zip(self.orders, x[1::2], x[2::2], strict=False):
            real, imaginary = weight.chunk(2)
            y += _complex_product(real, imaginary, plus.flatten(1), minus.flatten(1))
        return extras, [each.unflatten(1, (-1, self.outputs)) for each in y]

    def degree_1(self, x: Orders) -> Tensor:
        """Return only the output of degree 1, [edges, 3, outputs], for m = -1, 0, +1."""
        rows = slice(self.extras + self.outputs, self.extras + 2 * self.outputs)
        zero = functional.linear(x[0].flatten(1), self.order_0.weight[rows], self.order_0.bias[rows])
        real, imaginary = (part[: self.outputs] for part in self.orders[0].chunk(2))
        plus, minus = _complex_product(real, imaginary, x[1].flatten(1), x[2].flatten(1))
        return torch.stack([minus, zero, plus], dim=1)


def _complex_product(real: Tensor, imaginary: Tensor, plus: Tensor, minus: Tensor) -> tuple[Tensor, Tensor]:
    """(real + i imaginary)(plus + i minus), in three matrix products where the plain form takes four."""
    shared = (plus + minus) @ real.T
    return shared - minus @ (real + imaginary).T, shared + plus @ (imaginary - real).T


class Radial(nn.Module):
    """Maps an edge's length and its two elements to [edges, outputs]."""

    def __init__(self, shape: Shape, outputs: int) -> None:
        super().__init__()
        width = shape.edge_channels
        self.source = Table(torch.empty(shape.elements, width).uniform_(-0.001, 0.001), shape.tables_decay)
        self.target = Table(torch.empty(shape.elements, width).uniform_(-0.001, 0.001), shape.tables_decay)
        self.first = dense(shape.basis_size + 2 * width, width)
        self.hidden = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), dense(width, width), nn.LayerNorm(width), nn.SiLU())
        self.last = dense(width, outputs)

    def forward(self, basis: Tensor, source_elements: Tensor, target_elements: Tensor) -> Tensor:
        width = self.source.width
        with full_precision(basis):
            of_length, of_source, of_target = self.first.weight.split([basis.shape[1], width, width], dim=1)
            # The first layer acts on each element once, not on each edge.
            x = functional.linear(basis, of_length, self.first.bias)
            x = x + (self.source() @ of_source.T).index_select(0, source_elements)
            x = self.hidden(x + (self.target() @ of_target.T).index_select(0, target_elements))
        return self.last(x)
