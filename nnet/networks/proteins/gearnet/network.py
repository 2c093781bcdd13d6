"""The authors' two encoders. Their outputs are the features of all layers, side by side."""

from dataclasses import asdict
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.architecture import HasArchitectureSpec
from nnet.errors import UserError, one_of
from nnet.geometry.residue_graph import MASKED, RELATIONS, TYPES, GraphSettings, ProteinGraph
from nnet.networks.proteins.gearnet import layers
from nnet.networks.proteins.gearnet.ieconv import IEConv, kernel_inputs
from nnet.networks.proteins.gearnet.layers import EDGE_FEATURES, BatchNorm, Convolution, EdgeConvolution


class Embeddings(NamedTuple):
    proteins: Tensor  # [proteins, width]
    residues: Tensor  # [residues, width]


class ProteinNetwork(HasArchitectureSpec, nn.Module):
    """Owns the settings of its graph, so that the two cannot disagree."""

    def __init__(self, blocks: int, channels: int, edge_messages: bool, readout: str, graph: dict[str, Any]) -> None:
        super().__init__()
        if not all(isinstance(size, Integral) and size > 0 for size in (blocks, channels)):
            raise UserError(f"blocks is {blocks!r} and channels {channels!r}. Give positive whole numbers.")
        one_of("readout", readout, ("sum", "mean"))
        self.graph_settings, self.edge_messages, self.readout = GraphSettings(**graph), bool(edge_messages), readout
        self.width = blocks * channels
        self._spec_arguments = {"blocks": int(blocks), "channels": int(channels)}
        self._spec_arguments |= {"edge_messages": self.edge_messages, "readout": readout, **asdict(self.graph_settings)}
        self._spec_settings = {}

    def _one_hot(self, graph: ProteinGraph) -> Tensor:
        return functional.one_hot(graph.types, MASKED + 1)[:, :MASKED].to(next(self.parameters()).dtype)

    def _read_out(self, hidden: list[Tensor], graph: ProteinGraph) -> Embeddings:
        residues = torch.cat(hidden, dim=1).to(next(self.parameters()).dtype)  # a long sum needs full precision
        proteins = residues.new_zeros(graph.proteins, self.width).index_add(0, graph.protein, residues)
        if self.readout == "mean":
            ones = torch.ones_like(residues[:, :1])
            proteins = proteins / ones.new_zeros(graph.proteins, 1).index_add(0, graph.protein, ones)
        return Embeddings(proteins, residues)

    def hot_blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Convolution | IEConv)]


class GearNet(ProteinNetwork):
    """With `edge_messages` it is GearNet-Edge. Further arguments are `GraphSettings`."""

    NAME = "gearnet"

    def __init__(
        self,
        *,
        blocks: int = 6,
        channels: int = 512,
        edge_messages: bool = False,
        readout: Literal["sum", "mean"] = "sum",
        **graph: Any,
    ) -> None:
        super().__init__(blocks, channels, edge_messages, readout, graph)
        widths = [EDGE_FEATURES, TYPES + 1, *[channels] * blocks]  # edges lag one layer behind residues
        self.layers = nn.ModuleList(Convolution(width, channels, RELATIONS, self_loop=True) for width in widths[1:-1])
        self.edge_layers = nn.ModuleList(
            EdgeConvolution(widths[n], widths[n + 1], self_loop=True) for n in range(blocks * self.edge_messages)
        )
        self.batch_norms = nn.ModuleList(BatchNorm(channels) for _ in range(blocks))

    def forward(self, graph: ProteinGraph) -> Embeddings:
        x, hidden = self._one_hot(graph), []
        messages = layers.edge_features(graph, x) if self.edge_messages else x
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Convolution)
            y = layer(layer.linear(layers.sum_of_sources(x, graph)), x)
            y = y + x if y.shape == x.shape else y
            if self.edge_messages:
                messages = self.edge_layers[number](messages, graph.lines)
                y = y + layer.linear(layers.sum_of_edges(messages, graph)).relu()
            hidden.append(x := self.batch_norms[number](y))
        return self._read_out(hidden, graph)


class GearNetIEConv(ProteinNetwork):
    """The encoder of the fold recipes, with or without `ieconv`. With it, outputs depend on the orientation."""

    NAME = "gearnet_ieconv"

    def __init__(
        self,
        *,
        blocks: int = 6,
        channels: int = 512,
        edge_messages: bool = True,
        ieconv: bool = True,
        dropout: float = 0.2,
        readout: Literal["sum", "mean"] = "sum",
        **graph: Any,
    ) -> None:
        super().__init__(blocks, channels, edge_messages, readout, graph)
        self._spec_arguments["ieconv"], self._spec_settings["dropout"] = bool(ieconv), float(dropout)
        self.linear, self.embedding_batch_norm = nn.Linear(TYPES + 1, channels), BatchNorm(channels)
        self.layers = nn.ModuleList(Convolution(channels, channels, RELATIONS, self_loop=False) for _ in range(blocks))
        self.ieconvs = nn.ModuleList(IEConv(channels, channels, dropout) for _ in range(blocks * bool(ieconv)))
        self.edge_layers = nn.ModuleList(
            EdgeConvolution(channels if number else EDGE_FEATURES, channels, self_loop=False)
            for number in range(blocks * self.edge_messages)
        )
        self.layer_norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(blocks))
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: ProteinGraph) -> Embeddings:
        types = self._one_hot(graph)
        x, hidden = self.embedding_batch_norm(self.linear(types)), []
        messages = layers.edge_features(graph, types) if self.edge_messages else x
        if self.ieconvs:
            rank = torch.arange(len(graph.target), device=x.device) - torch.searchsorted(graph.target, graph.target)
            geometry, slots = kernel_inputs(graph, types), graph.target * graph.max_degree + rank
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Convolution)
            received = layers.sum_of_sources(x, graph)
            if self.edge_messages:
                messages = self.edge_layers[number](messages, graph.lines)
                received = received + layers.sum_of_edges(messages, graph)
            y = layer(layer.linear(received), x)
            if self.ieconvs:
                y = y + self.ieconvs[number](x, geometry, graph, slots)
            hidden.append(x := self.layer_norms[number](self.dropout(y) + x))
        return self._read_out(hidden, graph)
