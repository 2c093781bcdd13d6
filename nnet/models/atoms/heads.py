"""Several levels of theory on one network. Each head has its own readout; the normaliser holds its references."""

import json
import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nnet.errors import UserError, suggestion
from nnet.geometry.graph import AtomGraph
from nnet.models.atoms.fields.values import head_of
from nnet.models.atoms.prediction import features_of
from nnet.models.atoms.statistics import DatasetStatistics
from nnet.networks.atoms.base import AtomisticNetwork, AtomOutputs
from nnet.training.data.sources import open_source
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)

DEFAULT = "default"  # the head of structures that name none


class Heads(nn.Module):
    """The names of the heads and, if there are several, what each adds to the shared network.

    A head adds a linear readout of each atom's last features to the energy. It also adds a vector to the embedding of
    the elements, through which it reaches direct forces and extra targets. Both start at zero.
    """

    def __init__(self, names: Sequence[str], network: AtomisticNetwork) -> None:
        super().__init__()
        self.names = tuple(names)
        self._has_warned = False
        like = next(network.parameters(), torch.zeros(()))

        def zeros(width: int | None) -> nn.Parameter | None:
            return nn.Parameter(like.new_zeros(len(names), width)) if width and len(names) > 1 else None

        self.readouts = zeros(network.feature_size)
        self.embeddings = zeros(network.embedding_size)

    def index_of(self, name: str | None, origin: str) -> int | None:
        """Return the index of the head that a structure names, or None if there is only one."""
        if len(self.names) == 1:
            if name not in (None, *self.names) and not self._has_warned:
                self._has_warned = True
                log.warning("%s is of the head '%s', and this model has only '%s'.", origin, name, *self.names)
            return None
        if (name or DEFAULT) not in self.names:
            fault = "names no head" if name is None else f"is of the head '{name}'"
            raise UserError(
                f"{origin} {fault}, and this model's heads are {', '.join(self.names)}."
                f"{suggestion(name, self.names) if name else ''} Choose one with head=, or in atoms.info['head']. "
                "In a config, a set may also be given as {head: set}."
            )
        return self.names.index(name or DEFAULT)

    def split(self, statistics: DatasetStatistics) -> list[DatasetStatistics]:
        """Return the statistics of each head that has structures."""
        indices = {name: self.index_of(name or None, at) or 0 for name, at in statistics.first_in_head.items()}
        rows = np.array([indices[name] for name in statistics.heads])
        return [statistics.of_rows(rows == index, index) for index in sorted(set(indices.values()))]

    def embeddings_of(self, graph: AtomGraph) -> list[Tensor]:
        """Return what to add to the embedding of the elements, [atoms, embedding_size], if there is anything."""
        return [] if self.embeddings is None or graph.head is None else [self.embeddings[graph.head[graph.structure]]]

    def energy(self, outputs: AtomOutputs, graph: AtomGraph, network: AtomisticNetwork) -> Tensor:
        """Return the network's raw energy, [structures], with each structure's own readout added."""
        if (per_atom := self.read_out(outputs, graph, network)) is None:
            return outputs.energy
        total = graph.sum_per_structure(per_atom)
        return outputs.energy + (total * network.atom_share() if network.extensive else total / graph.sizes())

    def read_out(self, outputs: AtomOutputs, graph: AtomGraph, network: AtomisticNetwork) -> Tensor | None:
        """Return what each atom's head adds to the network's output for it, if there is anything."""
        if self.readouts is None or graph.head is None:
            return None
        weights = self.readouts[graph.head[graph.structure]]
        per_atom = (features_of(outputs, graph, network) * weights).mean(dim=1) * (1 - graph.solitude(network.cutoff))
        return per_atom.double()

    def get_extra_state(self) -> Tensor:
        """The names, as the bytes of a JSON list, since scripts expect only tensors in a state dict."""
        return torch.tensor(list(json.dumps(self.names).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.names = names_from(state)


def names_from(state: Tensor | None) -> tuple[str, ...]:
    return () if state is None else tuple(json.loads(bytes(state.tolist())))


def heads_for(
    statistics: DatasetStatistics, earlier: Heads | None, network: AtomisticNetwork
) -> tuple[Heads | None, list[int]]:
    """Return the heads of a model that trains on these structures, and which of them are new to it.

    A model with several heads keeps them, and a new one starts as a copy of its first.
    """
    counts = Counter(str(name) or DEFAULT for name in statistics.heads)
    known = (DEFAULT,) if earlier is None else earlier.names
    names = list(dict.fromkeys([*known, *counts]) if len(known) > 1 else counts)
    if len(names) == 1:
        return (None if names == [DEFAULT] else Heads(names, network)), []
    heads = earlier if earlier is not None and list(known) == names else Heads(names, network)
    if earlier is not None and heads is not earlier:
        with torch.no_grad():
            for name, table in earlier.named_parameters():
                heads.get_parameter(name).copy_(with_rows(table, len(names)))
    log.info("Heads, with their structures: %s.", ", ".join(f"{name} {counts[name]:,}" for name in names))
    if idle := [name for name in names if not counts[name]]:
        message = "no structure is of the head '%s', so it will get worse. Keep its data with replay=."
        log.warning(message, "' or '".join(idle))
    if not list(heads.parameters()):
        log.warning(
            "%s has no feature_size or embedding_size, so its heads differ only in their reference energies, "
            "unless it reads graph.head.",
            type(network).__name__,
        )
    return heads, [index for index, name in enumerate(names) if name not in known]


def heads_in(dataset: Dataset, max_samples: int) -> list[str]:
    """List the heads that a fixed subset of the samples name."""
    source = open_source(dataset, "the dataset", needs_size=False)
    return sorted({head_of(source.read(index)) or DEFAULT for index in source.subset(max_samples).tolist()})


def with_rows(table: Tensor, heads: int) -> Tensor:
    """Return a table with a row per head, or with no such axis for a single head. New rows copy the first."""
    rows = table.reshape(-1, table.shape[-1])
    if heads < 2:
        return table if table.ndim == 1 else rows[0].clone()
    return torch.cat([rows, rows[:1].expand(heads, -1)])[:heads].clone()
