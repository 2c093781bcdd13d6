"""Relational convolutions on residues and edges. Modules have the authors' names, so their weights load."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.residue_graph import ANGLE_BINS, RELATIONS, TYPES, LineGraph, ProteinGraph, Sums

FARTHEST_COUNTED = 10  # along the sequence, in an edge's features
EDGE_FEATURES = 2 * TYPES + RELATIONS + FARTHEST_COUNTED + 2


class _Summed(torch.autograd.Function):
    """Adds rows without gathering them, which for a line graph would take twenty times their memory."""

    @staticmethod
    def forward(context: Any, x: Tensor, sums: Sums) -> Tensor:
        context.sums = sums
        return functional.embedding_bag(sums.columns, x.detach(), sums.starts, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sums = context.sums
        return functional.embedding_bag(sums.rows, gradient.contiguous(), sums.transposed_starts, mode="sum"), None


def sum_of_sources(x: Tensor, graph: ProteinGraph) -> Tensor:
    """Map [residues, channels] to [residues, relations * channels]."""
    return _Summed.apply(x, graph.of_sources).view(len(x), -1)


def sum_of_edges(messages: Tensor, graph: ProteinGraph) -> Tensor:
    """Map [edges, channels] to [residues, relations * channels]."""
    sums = messages.new_zeros(len(graph.types) * RELATIONS, messages.shape[1])
    return sums.index_add(0, graph.target * RELATIONS + graph.relation, messages).view(len(graph.types), -1)


def edge_features(graph: ProteinGraph, like: Tensor) -> Tensor:
    types = graph.types * (graph.types < TYPES)  # here the authors take any other residue, or a masked one, for glycine
    classes = [(types[graph.source], TYPES), (types[graph.target], TYPES), (graph.relation, RELATIONS)]
    apart = graph.places[graph.source] - graph.places[graph.target]
    classes.append((apart.abs().clamp(max=FARTHEST_COUNTED), FARTHEST_COUNTED + 1))
    lengths = (graph.positions[graph.source] - graph.positions[graph.target]).norm(dim=1, keepdim=True)
    return torch.cat([*(functional.one_hot(*each) for each in classes), lengths], dim=1).to(like.dtype)


class BatchNorm(nn.BatchNorm1d):
    """Takes a lone row too, as the last batch of an epoch may be. That equals its mean, so only the bias is left."""

    def forward(self, input: Tensor) -> Tensor:
        return 0 * input + self.bias if self.training and len(input) < 2 else super().forward(input)


class Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, relations: int, self_loop: bool) -> None:
        super().__init__()
        self.batch_norm = BatchNorm(outputs)
        self.self_loop = nn.Linear(inputs, outputs) if self_loop else None
        self.linear = nn.Linear(relations * inputs, outputs)

    def forward(self, received: Tensor, own: Tensor) -> Tensor:
        """`received` has been through `linear`."""
        return self.batch_norm(received if self.self_loop is None else received + self.self_loop(own)).relu()


class EdgeConvolution(Convolution):
    def __init__(self, inputs: int, outputs: int, self_loop: bool) -> None:
        super().__init__(inputs, outputs, ANGLE_BINS, self_loop)

    def forward(self, messages: Tensor, lines: LineGraph) -> Tensor:  # type: ignore[override]
        per_pair = self.linear(_Summed.apply(messages, lines.sums).view(-1, self.linear.in_features))
        return super().forward(per_pair.index_select(0, lines.pair), messages)


class MLP(nn.Module):
    def __init__(self, widths: Sequence[int], batch_norm: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.batch_norms = nn.ModuleList(BatchNorm(width) if batch_norm else nn.Identity() for width in widths[1:-1])
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in zip(self.layers, self.batch_norms, strict=False):
            x = self.dropout(norm(layer(x)).relu())
        return self.layers[-1](x)
