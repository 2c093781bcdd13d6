"""ESM-GearNet (Zhang et al. 2023): GearNet on the residue states of a protein language model."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn

from nnet.architecture import ArchitectureSpec
from nnet.errors import UserError
from nnet.geometry.residue_graph import MASKED, RELATIONS, ProteinGraph
from nnet.networks.proteins.esm import ESM, SIZES, sizes_of
from nnet.networks.proteins.gearnet.layers import EDGE_FEATURES, Convolution, EdgeConvolution
from nnet.networks.proteins.gearnet.network import Embeddings, GearNet
from nnet.options import earlier_run, only_help

log = logging.getLogger(__name__)


class ESMGearNet(GearNet):
    """ESM-GearNet (Zhang et al. 2023). It needs the package `transformers`.

    ESM-2 reads each chain's sequence, and its last states take the place of GearNet's residue types. An embedding is
    GearNet's, followed by ESM's. A chain of over 1,022 residues is read in windows of that length, which overlap by
    half. A checkpoint holds ESM's weights, so it opens with no network connection.

    Args:
        esm: An ESM-2's name on Hugging Face, or its folder. Its weights are read at its first use.
        lr_ratio: ESM's learning rate over GearNet's. With 0 it is frozen, and each sequence's states are cached.
        blocks: The number of relational convolutions.
        channels: The width of each layer.
        edge_messages: Whether edges pass messages to each other too, as in GearNet-Edge. ESM's states then pass
            through a linear layer of that width first.
        readout: How residues are pooled into a protein's embedding: `"sum"` or `"mean"`.
        esm_dropout: The chance that training hides all of ESM's states of a protein, so that GearNet must learn from
            the structure even where the sequence would do. A task then predicts both with and without them, and takes
            a weighted mean.
        esm_sizes: The sizes in ESM's `config.json`, as a checkpoint keeps them. By default they are read from `esm`.
        **graph: `radius`, `most_in_radius`, `nearest` and `least_apart`, as for `GearNet`.

    Attributes:
        width: The width of an embedding: `blocks * channels`, plus the width of ESM.
    """

    NAME = "esm_gearnet"

    def __init__(
        self,
        esm: str | Path = "facebook/esm2_t33_650M_UR50D",
        *,
        lr_ratio: float = 0.0,
        blocks: int = 6,
        channels: int = 512,
        edge_messages: bool = False,
        readout: Literal["sum", "mean"] = "sum",
        esm_dropout: float = 0.0,
        esm_sizes: Mapping[str, int] | None = None,
        **graph: Any,
    ) -> None:
        super().__init__(blocks=blocks, channels=channels, edge_messages=edge_messages, readout=readout, **graph)
        if not (0 <= lr_ratio < math.inf and 0 <= esm_dropout < 1):
            raise UserError(
                f"lr_ratio is {lr_ratio} and esm_dropout {esm_dropout}. Give 0 or more, and a chance below 1."
            )
        self.source = str(esm)
        self.lr_ratio = float(lr_ratio)
        self.lr_ratios = {"esm": self.lr_ratio} if lr_ratio else {}
        self.esm_dropout = float(esm_dropout)
        sizes = dict(esm_sizes or _sizes_of_earlier_run(earlier_run().architecture) or _sizes_at(self.source))
        self._spec_arguments["esm_sizes"] = sizes
        self._spec_settings |= {"esm": self.source, "lr_ratio": self.lr_ratio, "esm_dropout": self.esm_dropout}
        self.esm = ESM(sizes)
        self._loaded_from: str | None = None
        # An edge's first message is as wide as its residues' input, and ESM's width would make the line graph slow.
        inputs = channels if edge_messages else sizes["hidden_size"]
        self.projection = nn.Linear(sizes["hidden_size"], inputs, bias=False) if edge_messages else nn.Identity()
        self.layers[0] = Convolution(inputs, channels, RELATIONS, self_loop=True)
        for number, width in enumerate([EDGE_FEATURES, channels][: len(self.edge_layers)]):
            self.edge_layers[number] = EdgeConvolution(width, channels, self_loop=True)
        self.width += sizes["hidden_size"]
        self.requires_grad_(True)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """A frozen ESM stays so."""
        super().requires_grad_(requires_grad)
        self.esm.requires_grad_(requires_grad and self.lr_ratio > 0)
        return self

    def get_extra_state(self) -> dict[str, Any]:
        return {"loaded_from": self._loaded_from}

    def set_extra_state(self, state: Any) -> None:
        self._loaded_from = state["loaded_from"]
        if self._loaded_from and Path(self._loaded_from).name != Path(self.source).name:
            log.warning("the checkpoint holds the weights of %s, so %s is not used.", self._loaded_from, self.source)

    def _load_pretrained(self) -> None:
        if not self._loaded_from:
            self.esm.load_pretrained(self.source)
            self._loaded_from = self.source

    def _before_step(self) -> None:
        self.esm.writes_cache = True

    def forward(self, graph: ProteinGraph) -> Embeddings:
        self._load_pretrained()
        if graph.chains:
            states = self.esm(graph.chains).index_select(0, graph.chain_places)
        else:  # the structure alone is asked for
            states = next(self.parameters()).new_zeros(len(graph.types), self.esm.model.config.hidden_size)
        if self.training and self.esm_dropout:
            kept = torch.rand(graph.proteins, 1, device=states.device) >= self.esm_dropout
            states = states * kept[graph.protein]
        hidden = self._hidden(self.projection(states).to(states.dtype) * (graph.types != MASKED)[:, None], graph)
        return self._read_out([*hidden, states], graph)


def _sizes_of_earlier_run(architecture: ArchitectureSpec | None) -> Mapping[str, int] | None:
    """A run that is continued or scored then needs no network connection."""
    network = architecture["parts"].get("network") if architecture else None
    return network["arguments"].get("esm_sizes") if network else None


def _sizes_at(source: str) -> Mapping[str, int]:
    return dict.fromkeys(SIZES, 2) if only_help() else sizes_of(source)
