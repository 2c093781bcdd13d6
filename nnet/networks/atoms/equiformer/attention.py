"""Equivariant graph attention (section 4.3 of the paper)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nnet.networks.atoms.equiformer.edges import Edges
from nnet.networks.atoms.equiformer.irreps import SCALAR, Features, Irreps, Path, tensor_product_paths
from nnet.networks.atoms.equiformer.layers import LEAKY_GAIN, Gate, Linear, smooth_leaky_relu
from nnet.networks.atoms.equiformer.messages import CoupledSum, RadialConvolution, weighted_sum
from nnet.networks.precision import full_precision


@dataclass(frozen=True)
class AttentionShape:
    messages: Irreps
    harmonics: Sequence[str]
    head: Irreps
    heads: int
    nonlinear: bool
    radial_widths: Sequence[int]
    dropout: float

    @property
    def values(self) -> Irreps:
        return {kind: channels * self.heads for kind, channels in self.head.items()}

    def paths_to(self, outputs: Irreps) -> list[Path]:
        return tensor_product_paths(self.messages, self.harmonics, outputs)

    @property
    def coupled_paths(self) -> list[Path]:
        """The paths of the second tensor product, which only nonlinear messages have."""
        return self.paths_to(self.values) if self.nonlinear else []


class EdgeAttention(nn.Module):
    """The part of an attention layer that works on edges, and takes nearly all of the network's time."""

    def __init__(self, shape: AttentionShape) -> None:
        super().__init__()
        self.gate = Gate(shape.messages)
        convolved = self.gate.inputs if shape.nonlinear else shape.values
        # The scalars for the attention logits come out of the same matrix product as the message's own.
        self.scalar_split = [shape.values[SCALAR], convolved[SCALAR]]
        self.convolution = RadialConvolution(
            shape.paths_to(convolved), convolved | {SCALAR: sum(self.scalar_split)}, shape.radial_widths
        )
        bound = (6 / (shape.heads + shape.head[SCALAR])) ** 0.5
        self.logit_weight = nn.Parameter(torch.empty(shape.heads, shape.head[SCALAR]).uniform_(-bound, bound))
        self.dropout = nn.Dropout(shape.dropout)
        self.value = CoupledSum(shape.coupled_paths, shape.values, shape.heads) if shape.nonlinear else None

    def forward(self, at_source: Features, at_target: Features, edges: Edges, couplings: dict[str, Tensor]) -> Features:
        fused = torch.compiler.is_compiling()  # the same sums, in forms that suit a compiler and are slow without
        messages = self.convolution(edges.gather(at_source, at_target, fused), edges.basis)
        scores, messages[SCALAR] = messages[SCALAR].split(self.scalar_split, dim=2)
        scores = smooth_leaky_relu(scores.squeeze(1)).unflatten(1, self.logit_weight.shape)
        attention = self.dropout(edges.softmax(LEAKY_GAIN * (scores * self.logit_weight).sum(dim=2)))
        values = messages if self.value is None else self.gate(messages)
        values = {kind: value.to(attention.dtype) for kind, value in values.items()}
        with full_precision(attention):
            if self.value is None:
                return weighted_sum(values, attention, edges)
            return self.value(values, attention, edges, couplings, fused)


class Attention(nn.Module):
    def __init__(self, inputs: Irreps, outputs: Irreps, shape: AttentionShape) -> None:
        super().__init__()
        self.from_source = Linear(inputs, shape.messages)
        self.from_target = Linear(inputs, shape.messages, bias=False)
        self.over_edges = EdgeAttention(shape)
        self.projection = Linear(shape.values, outputs)

    def forward(self, x: Features, edges: Edges, couplings: dict[str, Tensor]) -> Features:
        return self.project(self.over_edges(self.from_source(x), self.from_target(x), edges, couplings))

    def project(self, sums: Features) -> Features:
        with full_precision(sums[SCALAR]):  # in the force head, this gives the forces
            return self.projection(sums)
