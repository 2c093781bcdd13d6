"""The intrinsic-extrinsic convolution (Hermosilla et al., ICLR 2021), as GearNet's authors simplified it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.residue_graph import ProteinGraph
from nnet.networks.proteins.gearnet.layers import MLP, BatchNorm

KERNEL_INPUTS = 14
KERNEL_WIDTH = 32
PER_STEP = 1 / 6  # the scale of a distance along the sequence


def kernel_inputs(graph: ProteinGraph, like: Tensor) -> Tensor:
    """Return [edges, 14]. A residue's frame follows the backbone of its own protein, never that of the next."""
    positions = graph.positions.to(like.dtype)
    starts = functional.pad(graph.protein.diff() > 0, (1, 0), value=True)
    starts, ends = starts[:, None], starts.roll(-1)[:, None]
    along = functional.normalize(torch.where(starts, 1.0, positions - positions.roll(1, 0)))
    onward = along.roll(-1, 0)
    bend = functional.normalize(torch.where(ends, 1.0, along - onward))
    normal = functional.normalize(torch.where(ends, 1.0, torch.linalg.cross(along, onward)))
    frames = torch.stack([bend, normal, torch.linalg.cross(bend, normal)], dim=1)
    own = frames[graph.source]
    edge_vectors = positions[graph.target] - positions[graph.source]
    apart = (graph.source - graph.target).abs()[:, None].to(like.dtype) * PER_STEP
    values = torch.cat(
        [(own * edge_vectors[:, None]).sum(dim=2), (own * frames[graph.target]).sum(dim=2), apart], dim=1
    )
    return torch.cat([values, 1 - 2 * values.abs()], dim=1)


def _table_with_ones(values: Tensor, slots: Tensor, residues: int, width: int) -> Tensor:
    """Map [edges, channels] to [residues, width, channels + 1]. The last channel is 1 at each edge, for a bias."""
    table = values.new_zeros(residues * width, values.shape[1] + 1)
    return table.index_copy(0, slots, functional.pad(values, (0, 1), value=1)).view(residues, width, -1)


class IEConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        width = inputs // 4
        self.linear1 = nn.Linear(inputs, width)
        self.linear2 = nn.Linear(width, outputs)
        self.kernel = MLP([KERNEL_INPUTS, KERNEL_WIDTH, (width + 1) * width])
        self.input_batch_norm = BatchNorm(inputs)
        self.output_batch_norm = BatchNorm(outputs)
        self.message_batch_norm = BatchNorm(width)
        self.update_batch_norm = BatchNorm(width)
        self.dropout = nn.Dropout(dropout / 4)
        self.message_dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, geometry: Tensor, graph: ProteinGraph, slots: Tensor) -> Tensor:
        """`slots` places each edge in a table of [residues, max_in_edges]."""
        values = self.linear1(self.dropout(self.input_batch_norm(x).relu())).index_select(0, graph.source)
        values = self.message_dropout(self.message_batch_norm(values).relu())
        first, last = self.kernel.layers
        # The kernel is linear in its hidden units, so edges are summed first and its last layer runs once per residue.
        hidden = first(geometry).relu()
        values = _table_with_ones(values, slots, len(x), graph.max_in_edges)
        hidden = _table_with_ones(hidden, slots, len(x), graph.max_in_edges)
        # A message is K[0] + K[1:] v, where K has a row per output after the first.
        kernel = torch.column_stack([last.weight, last.bias]).view(values.shape[2], -1, KERNEL_WIDTH + 1)  # type: ignore[list-item]
        weights = torch.cat([kernel[1:], kernel[0, :, None]], dim=1)
        update = (values.mT @ hidden).flatten(1) @ weights.flatten(1).T
        return self.output_batch_norm(self.linear2(self.dropout(self.update_batch_norm(update).relu())))
