"""Relational convolutions on residues and edges. Modules have the authors' names, so their weights load."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.residue_graph import ANGLE_BINS, RELATIONS, TYPES, LineGraph, ProteinGraph, SparseSum

MAX_SEQUENCE_DISTANCE = 10  # an edge's features do not tell greater distances apart
EDGE_FEATURES = 2 * TYPES + RELATIONS + MAX_SEQUENCE_DISTANCE + 2


class _SparseSumFunction(torch.autograd.Function):
    """Adds rows without gathering them, which for a line graph would take twenty times their memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sums: SparseSum) -> Tensor:
        ctx.sums = sums
        return functional.embedding_bag(sums.columns, x.detach(), sums.starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        sums = ctx.sums
        return functional.embedding_bag(sums.rows, gradient.contiguous(), sums.transposed_starts, mode="sum"), None


def sum_of_sources(x: Tensor, graph: ProteinGraph) -> Tensor:
    """Map [residues, channels] to [residues, relations * channels]."""
    return _SparseSumFunction.apply(x, graph.of_sources).view(len(x), -1)


def sum_of_edges(messages: Tensor, graph: ProteinGraph) -> Tensor:
    """Map [edges, channels] to [residues, relations * channels]."""
    sums = messages.new_zeros(len(graph.types) * RELATIONS, messages.shape[1])
    return sums.index_add(0, graph.target * RELATIONS + graph.relation, messages).view(len(graph.types), -1)


def edge_features(graph: ProteinGraph, like: Tensor) -> Tensor:
    """Return [edges, EDGE_FEATURES]: both residues' types, the relation, the sequence distance and the length."""
    types = graph.types * (graph.types < TYPES)  # here the authors take any other residue, or a masked one, for glycine
    classes = [(types[graph.source], TYPES), (types[graph.target], TYPES), (graph.relation, RELATIONS)]
    apart = graph.places[graph.source] - graph.places[graph.target]
    classes.append((apart.abs().clamp(max=MAX_SEQUENCE_DISTANCE), MAX_SEQUENCE_DISTANCE + 1))
    lengths = (graph.positions[graph.source] - graph.positions[graph.target]).norm(dim=1, keepdim=True)
    return torch.cat([*(functional.one_hot(values, count) for values, count in classes), lengths], dim=1).to(like.dtype)


class BatchNorm(nn.BatchNorm1d):
    """A batch norm that also trains on a single row, as an epoch's last batch may be. It then gives its bias."""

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
        per_pair = self.linear(_SparseSumFunction.apply(messages, lines.sums).view(-1, self.linear.in_features))
        return super().forward(per_pair.index_select(0, lines.pair), messages)


class MLP(nn.Module):
    def __init__(self, widths: Sequence[int], batch_norm: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.batch_norms = nn.ModuleList(BatchNorm(width) if batch_norm else nn.Identity() for width in widths[1:-1])
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in zip(self.layers, self.batch_norms, strict=False):
            x = self.dropout(norm(layer(x)).relu())
        return self.layers[-1](x)
