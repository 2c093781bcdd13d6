"""Extra inputs, such as the total charge: numbers that a network is told besides elements and positions."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from nnet.datasets.atoms.sample import origin_of
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.models.atoms.fields.values import (
    ByName,
    Example,
    Layout,
    field_of,
    finite,
    in_one_layout,
    other_names,
    pack_state,
    unpack_state,
)
from nnet.models.atoms.statistics import DatasetStatistics
from nnet.networks.atoms.base import AtomisticNetwork

log = logging.getLogger(__name__)

HIDDEN = 32


class ExtraInput(nn.Module):
    """Reads one input from samples, and embeds it if the network has an `embedding_size`.

    The embedding starts at zero, so that adding an input leaves a pretrained network's predictions as they were.
    """

    def __init__(self, name: str, network: AtomisticNetwork) -> None:
        super().__init__()
        self.name = name
        self.layout: Layout | None = None  # until the training set is seen
        self.mean = 0.0
        self.spread = 1.0
        self.low = 0.0  # the range of the training values
        self.high = 0.0
        self._has_warned = False
        self.embedding: nn.Module | None = None
        if network.embedding_size is not None:
            last = nn.Linear(HIDDEN, network.embedding_size, bias=False)
            nn.init.zeros_(last.weight)
            self.embedding = nn.Sequential(nn.Linear(1, HIDDEN), nn.SiLU(), last)

    def read(self, sample: Any) -> np.ndarray:
        values = field_of(sample, self.name)
        if values is None:
            raise UserError(
                f"{origin_of(sample)} has no '{self.name}', which this model needs as an input."
                f"{other_names(sample, self.name)} Add it to the frame, as in atoms.info['{self.name}'] = 0."
            )
        finite(values, self.name, sample)
        if self.layout is None:
            return values
        return self.layout.fitted(values, self.name, len(sample.pos), origin_of(sample))

    def take_statistics(self, examples: Sequence[Example]) -> None:
        """A pretrained input keeps its scale, and widens its range."""
        layout, arrays = in_one_layout(examples, self.name)
        values = np.concatenate(arrays)
        low, high = float(values.min()), float(values.max())
        if self.layout is None:
            if layout.shape and self.embedding is not None:
                raise UserError(
                    f"the input '{self.name}' is {layout}, and this network takes only numbers. "
                    "Give a number, or write a network that reads graph.fields."
                )
            self.layout = layout
            self.mean = float(values.mean())
            self.spread = float(values.std()) if low < high else 1.0
            self.low, self.high = low, high
        self.low, self.high = min(low, self.low), max(high, self.high)
        log.info("The input '%s' is %s, from %g to %g.", self.name, self.layout, low, high)
        if self.low == self.high:
            log.warning("'%s' is %g on every training frame, so the model cannot learn its effect.", self.name, low)

    def warn_if_outside(self, values: np.ndarray, sample: Any) -> None:
        """Warn, once, of a value that is well outside those of training."""
        margin = 0.05 * (self.high - self.low)
        outside = values[(values < self.low - margin) | (values > self.high + margin)]
        if self.layout is not None and len(outside) and not self._has_warned:
            self._has_warned = True
            message = "%s: '%s' is %g, and training had %g to %g. The prediction is an extrapolation."
            log.warning(message, origin_of(sample), self.name, outside[0], self.low, self.high)

    def forward(self, graph: AtomGraph) -> Tensor:
        """Return [atoms, embedding_size]."""
        assert self.embedding is not None
        embedded: Tensor = self.embedding((graph.fields[self.name].reshape(-1, 1) - self.mean) / self.spread)
        return embedded if self.layout is not None and self.layout.per_atom else embedded[graph.structure]

    def get_extra_state(self) -> Tensor:
        return pack_state(self.layout, self.mean, self.spread, self.low, self.high)

    def set_extra_state(self, state: Tensor) -> None:
        self.layout, (self.mean, self.spread, self.low, self.high) = unpack_state(state)


class ExtraInputs(ByName[ExtraInput]):
    """All extra inputs of a model."""

    def read(self, sample: Any, warn: bool = False) -> dict[str, np.ndarray]:
        inputs = {each.name: each.read(sample) for each in self}
        for each in self if warn else ():
            each.warn_if_outside(inputs[each.name], sample)
        return inputs

    def take_statistics(self, statistics: DatasetStatistics) -> None:
        for each in self:
            each.take_statistics(statistics.examples_of(each.name))

    def embeddings(self, graph: AtomGraph) -> list[Tensor]:
        return [each(graph) for each in self if each.embedding is not None]


class _Watched(Mapping[str, Tensor]):
    def __init__(self, fields: Mapping[str, Tensor]) -> None:
        self._fields = fields
        self.unread = list(fields)

    def __getitem__(self, name: str) -> Tensor:
        self.unread = [each for each in self.unread if each != name]
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def refuse_unread_inputs(network: AtomisticNetwork, graph: AtomGraph) -> None:
    """Run a network that takes no embedding of the inputs, to see that it looks each of them up."""
    fields = _Watched(graph.fields)
    network(replace(graph, fields=fields))
    if fields.unread:
        raise UserError(
            f"{type(network).__name__} never reads the input '{fields.unread[0]}'. In its forward, use "
            f"graph.fields['{fields.unread[0]}'], or set its embedding_size and add graph.conditioning to its atoms."
        )
