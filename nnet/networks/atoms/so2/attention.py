"""Equivariant graph attention through two SO(2) maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.networks.atoms.so2.edges import Edges
from nnet.networks.atoms.so2.layers import DegreeLinear, Radial, SO2Linear, uniform
from nnet.networks.atoms.so2.shape import Orders, Shape
from nnet.networks.precision import full_precision


class Activation(nn.Module):
    """Maps `inputs` channels of each order, and `scalars` [edges, scalars], to the attention's hidden channels."""

    inputs: int
    scalars: int
    mixes_orders = True

    def forward(self, x: Orders, scalars: Tensor) -> Orders:
        raise NotImplementedError


class Attention(nn.Module):
    def __init__(
        self, shape: Shape, activation: Activation, radial_per_order: bool, epsilon: float, is_head: bool = False
    ) -> None:
        """A head gives one vector per atom, [atoms, 3], and computes only what that depends on."""
        super().__init__()
        self.shape = shape
        self.epsilon = epsilon
        self.is_head = is_head
        self.radial_per_order = radial_per_order
        degrees = shape.degrees_per_order
        # A vector has only the orders 0 and ±1, so a head needs no others unless its activation mixes them in.
        self.sizes = degrees[:3] if is_head and not activation.mixes_orders else degrees
        # Either each |m| has radial weights of its own, or all orders share one set per degree.
        self.radial_sizes = degrees[::2] if radial_per_order else degrees[:1]
        self.scalar_sizes = [shape.heads * shape.logit_channels, activation.scalars]
        values = shape.heads * shape.value_channels
        self.radial = Radial(shape, sum(self.radial_sizes) * 2 * shape.channels)
        self.first = SO2Linear(shape, 2 * shape.channels, activation.inputs, extras=sum(self.scalar_sizes))
        self.activation = activation
        self.second = SO2Linear(shape, shape.attention_channels, values)
        self.logit_norm = nn.LayerNorm(shape.logit_channels)
        self.logit_weight = uniform(shape.heads, shape.logit_channels)
        self.dropout = nn.Dropout(0.0 if is_head else shape.attention_dropout)
        self.projection = DegreeLinear(shape.l_max, values, 1 if is_head else shape.channels)

    def forward(self, x: Tensor, edges: Edges) -> Tensor:
        messages = edges.gather(x, self.shape, sum(self.sizes)).split(self.sizes, dim=1)
        weighted = [order * weight for order, weight in zip(messages, self._radial_weights(edges), strict=False)]
        extras, hidden = self.first(weighted)
        scores, scalars = extras.split(self.scalar_sizes, dim=1)
        hidden = self.activation(hidden, scalars)
        attention = self._attention(scores, edges)
        values = self.second.degree_1(hidden) if self.is_head else torch.cat(self.second(hidden)[1], dim=1)
        values = (values.unflatten(2, (self.shape.heads, -1)) * attention[:, None, :, None]).flatten(2)
        if not self.is_head:
            return self.projection(edges.sum(values, edges.out_of_frames))
        with full_precision(values):
            return edges.sum(values @ self.projection.weight[1].T, edges.frames).squeeze(2).T

    def _radial_weights(self, edges: Edges) -> Orders:
        weights = self.radial(*edges.radial).unflatten(1, (-1, 2 * self.shape.channels))
        if not self.radial_per_order:
            return [weights[:, abs(m) :] for m in self.shape.orders]
        parts = weights.split(self.radial_sizes, dim=1)
        return [parts[abs(m)] for m in self.shape.orders]

    def _attention(self, scores: Tensor, edges: Edges) -> Tensor:
        """Return each edge's weight, [edges, heads]."""
        with full_precision(scores):
            scores = self.logit_norm(scores.to(edges.frames.dtype).unflatten(1, self.logit_weight.shape))
            scores = 0.2 * scores + 0.8 * functional.silu(scores)  # a smooth leaky ReLU
            return self.dropout(edges.softmax((scores * self.logit_weight).sum(dim=2), self.epsilon))
