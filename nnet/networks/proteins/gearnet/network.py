"""The authors' two encoders. Their outputs are the features of all layers, side by side."""

from collections.abc import Mapping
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
    """The base class of the encoders. Each holds the settings of its graph, so that the two cannot disagree."""

    lr_ratios: Mapping[str, float] = {}  # factors on the learning rate, by the name of a submodule
    esm_dropout = 0.0  # the share of training in which a language model's states are hidden

    def __init__(self, blocks: int, channels: int, edge_messages: bool, readout: str, graph: dict[str, Any]) -> None:
        super().__init__()
        if not all(isinstance(size, Integral) and size > 0 for size in (blocks, channels)):
            raise UserError(f"blocks is {blocks!r} and channels {channels!r}. Give positive whole numbers.")
        one_of("readout", readout, ("sum", "mean"))
        self.graph_settings = GraphSettings(**graph)
        self.edge_messages = bool(edge_messages)
        self.readout = readout
        self.width = blocks * channels
        self._spec_arguments = {"blocks": int(blocks), "channels": int(channels)}
        self._spec_arguments |= {"edge_messages": self.edge_messages, "readout": readout, **asdict(self.graph_settings)}
        self._spec_settings = {}

    def _load_pretrained(self) -> None:
        """Fetch the weights that the network starts from, unless it has them."""

    def _before_step(self) -> None:
        """Be told that a run is training it."""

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
    """GearNet (Zhang et al. 2023), a relational graph network that encodes a protein's structure.

    It gives an embedding for each residue and for each protein: the features of all layers, side by side. It has
    batch norm, so its training depends on the number of processes.

    Args:
        blocks: The number of relational convolutions.
        channels: The width of each layer.
        edge_messages: Whether edges pass messages to each other too, on the line graph. This is GearNet-Edge.
        readout: How residues are pooled into a protein's embedding: `"sum"` or `"mean"`.
        **graph: The settings of the spatial edges between residues. `radius` (10.0) is the cutoff of the radius
            graph, in Å, and `most_in_radius` (32) caps a residue's neighbours in it. `nearest` (10) is the k of the
            k-nearest-neighbour graph. `least_apart` (5) is the smallest sequence distance that either joins.

    Attributes:
        width: The width of an embedding, `blocks * channels`.

    Example:
        ```python
        import nnet

        network = nnet.networks.GearNet(blocks=3, channels=128, edge_messages=True, radius=8.0)
        model = nnet.models.MultiviewContrast(network)
        ```
    """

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
        self.edge_layers = nn.ModuleList()
        if self.edge_messages:
            self.edge_layers.extend(EdgeConvolution(widths[n], widths[n + 1], self_loop=True) for n in range(blocks))
        self.batch_norms = nn.ModuleList(BatchNorm(channels) for _ in range(blocks))

    def forward(self, graph: ProteinGraph) -> Embeddings:
        return self._read_out(self._hidden(self._one_hot(graph), graph), graph)

    def _hidden(self, x: Tensor, graph: ProteinGraph) -> list[Tensor]:
        hidden = []
        messages = layers.edge_features(graph, x) if self.edge_messages else x
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Convolution)
            y = layer(layer.linear(layers.sum_of_sources(x, graph)), x)
            y = y + x if y.shape == x.shape else y
            if self.edge_messages:
                messages = self.edge_layers[number](messages, graph.lines)
                y = y + layer.linear(layers.sum_of_edges(messages, graph)).relu()
            x = self.batch_norms[number](y)
            hidden.append(x)
        return hidden


class GearNetIEConv(ProteinNetwork):
    """GearNet-Edge-IEConv (Zhang et al. 2023), the encoder of the authors' recipes for fold classification.

    Unlike `GearNet`, it embeds the residue types first, and has layer norm and dropout. It has batch norm too, so its
    training depends on the number of processes.

    Args:
        blocks: The number of relational convolutions.
        channels: The width of each layer.
        edge_messages: Whether edges pass messages to each other too, on the line graph.
        ieconv: Whether each layer adds an intrinsic-extrinsic convolution (Hermosilla et al. 2021). With it, the
            outputs depend on a protein's orientation.
        dropout: The dropout rate in each layer.
        readout: How residues are pooled into a protein's embedding: `"sum"` or `"mean"`.
        **graph: `radius`, `most_in_radius`, `nearest` and `least_apart`, as for `GearNet`.

    Attributes:
        width: The width of an embedding, `blocks * channels`.
    """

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
        self._spec_arguments["ieconv"] = bool(ieconv)
        self._spec_settings["dropout"] = float(dropout)
        self.linear = nn.Linear(TYPES + 1, channels)
        self.embedding_batch_norm = BatchNorm(channels)
        self.layers = nn.ModuleList(Convolution(channels, channels, RELATIONS, self_loop=False) for _ in range(blocks))
        self.ieconvs = nn.ModuleList()
        if ieconv:
            self.ieconvs.extend(IEConv(channels, channels, dropout) for _ in range(blocks))
        self.edge_layers = nn.ModuleList()
        if self.edge_messages:
            self.edge_layers.extend(
                EdgeConvolution(channels if number else EDGE_FEATURES, channels, self_loop=False)
                for number in range(blocks)
            )
        self.layer_norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(blocks))
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: ProteinGraph) -> Embeddings:
        types = self._one_hot(graph)
        x = self.embedding_batch_norm(self.linear(types))
        hidden = []
        messages = layers.edge_features(graph, types) if self.edge_messages else x
        if self.ieconvs:
            column = torch.arange(len(graph.target), device=x.device) - torch.searchsorted(graph.target, graph.target)
            geometry = kernel_inputs(graph, types)
            slots = graph.target * graph.max_in_edges + column
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Convolution)
            received = layers.sum_of_sources(x, graph)
            if self.edge_messages:
                messages = self.edge_layers[number](messages, graph.lines)
                received = received + layers.sum_of_edges(messages, graph)
            y = layer(layer.linear(received), x)
            if self.ieconvs:
                y = y + self.ieconvs[number](x, geometry, graph, slots)
            x = self.layer_norms[number](self.dropout(y) + x)
            hidden.append(x)
        return self._read_out(hidden, graph)
