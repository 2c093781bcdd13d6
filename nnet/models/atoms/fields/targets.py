"""Extra targets, such as charges or a dipole: labels that a force field learns besides energy and forces."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.datasets.atoms.sample import origin_of
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph, envelope
from nnet.models.atoms.batch import AtomBatch, Structure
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
from nnet.models.atoms.losses import Loss, errors
from nnet.models.atoms.metrics import masked_mae
from nnet.models.atoms.normaliser import Float64Buffers
from nnet.models.atoms.prediction import Prediction, check_shape, features_of
from nnet.models.atoms.statistics import DatasetStatistics, first_sample, fit_references, grows_with_size, robust_rms
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs
from nnet.networks.precision import full_precision
from nnet.training.data.sources import describe
from nnet.training.protocol import Dataset, SumAndCount

log = logging.getLogger(__name__)

POOLINGS = ("auto", "sum", "mean")
HIDDEN = 64
BASIS_SIZE = 8
SMALLEST_SCALE = 1e-3  # of the labels' own size, for labels that the elements alone explain


def for_each_target(argument: str, value: Any, names: Sequence[str], default: Any) -> dict[str, Any]:
    """Spell out an argument that is one value for all extra targets, or a dict by name."""
    given = value if isinstance(value, Mapping) else dict.fromkeys(names, value)
    if unknown := [name for name in given if name not in names]:
        raise UserError(f"{argument} names '{unknown[0]}', which is not among extra_targets. Correct the name.")
    if not names and value not in (default, {}):
        raise UserError(f"{argument} applies to extra_targets, and there are none. Name some, or leave it out.")
    return {name: given.get(name, default) for name in names}


class Readout(nn.Module):
    """Turns invariant features into a number or a vector per atom. It starts at zero.

    A vector is a sum of the directions to the atom's neighbours, each with a learned weight. So it rotates with the
    structure whatever the network. For a dipole, the weights are the charges that move along each bond.
    """

    def __init__(self, feature_size: int, cutoff: float) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.ends = nn.Linear(feature_size, 2 * HIDDEN)
        self.radial = nn.Linear(BASIS_SIZE, HIDDEN)
        self.out = nn.Linear(HIDDEN, 1, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, features: Tensor, graph: AtomGraph, is_vector: bool) -> Tensor:
        own, other = self.ends(features).chunk(2, dim=1)
        lengths = graph.lengths()[:, None] / self.cutoff
        basis = torch.cos(lengths * math.pi * torch.arange(1, BASIS_SIZE + 1, device=lengths.device))
        pairs = functional.silu(own[graph.target] + other[graph.source]) * self.radial(basis) * envelope(lengths)
        if is_vector:
            return graph.sum_at_targets(self.out(pairs) * graph.vectors)
        neighbours = 1 + graph.sum_at_targets(envelope(lengths))
        return self.out(functional.silu(own) + graph.sum_at_targets(pairs) / neighbours)[:, 0]


class Offsets(Float64Buffers):
    """What the elements alone say of a scalar: a value per element, and one per structure."""

    per_element: Tensor
    per_structure: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("per_element", torch.zeros(ELEMENTS, dtype=torch.float64))
        self.register_buffer("per_structure", torch.zeros((), dtype=torch.float64))


class ExtraTarget(nn.Module):
    """Reads one label from samples, and predicts it as `baseline + scale * raw output`."""

    def __init__(self, name: str, network: AtomisticNetwork, pooling: str) -> None:
        super().__init__()
        self.name = name
        self.pooling = pooling
        self.layout: Layout | None = None  # until the training set is seen
        self.averaged = False  # whether a structure's value is the mean of its atoms', and not their sum
        self.scale = 1.0
        self.atom_share = 1.0  # keeps a sum over atoms of order one
        self.offsets = Offsets()
        self.readout = None if network.feature_size is None else Readout(network.feature_size, network.cutoff)

    def read(self, sample: Any) -> tuple[np.ndarray | None, float]:
        """Return the label and its weight, or None and 0 if it is missing or does not count."""
        weight = 1.0
        for key in ("config_weight", f"config_{self.name}_weight"):
            if (given := field_of(sample, key)) is not None:
                if given.size != 1 or not 0 <= given.item() < math.inf:
                    raise UserError(f"{origin_of(sample)}: {key} must be one finite number, 0 or more. Correct it.")
                weight *= given.item()
        values = field_of(sample, self.name) if weight else None
        if values is None:
            return None, 0.0
        finite(values, self.name, sample)
        if self.layout is not None:
            values = self.layout.fitted(values, self.name, len(sample.pos), origin_of(sample))
        return values, weight

    def weights_in(self, batch: AtomBatch) -> Tensor:
        """Return the weight of each row of the label."""
        weights = batch.field_weights[self.name]
        return weights[batch.graph.structure] if self.known_layout().per_atom else weights

    def take_statistics(self, examples: Sequence[Example]) -> None:
        """Find the layout, and fit the offsets and the scale."""
        self.layout, arrays = in_one_layout(examples, self.name)
        values = np.concatenate(arrays)
        compositions = np.array([np.bincount(each.numbers, minlength=ELEMENTS) for each in examples])
        baseline: Any = 0.0
        if self.layout.per_atom and not self.layout.shape:
            numbers = np.concatenate([each.numbers for each in examples])
            means = np.bincount(numbers, values, ELEMENTS) / np.maximum(compositions.sum(axis=0), 1)
            self.offsets.per_element.copy_(torch.from_numpy(means))
            baseline = means[numbers]
        elif not self.layout.per_atom:
            self._choose_pooling(compositions, values)
            if not self.layout.shape:
                baseline = self._fit_offsets(compositions, values)
        self.scale = max(robust_rms((values - baseline).ravel()), SMALLEST_SCALE * float(values.std())) or 1.0

    def _choose_pooling(self, compositions: np.ndarray, values: np.ndarray) -> None:
        sizes = compositions.sum(axis=1)
        self.averaged = self.pooling == "mean"
        if self.pooling == "auto" and values.ndim == 1:
            self.averaged = not grows_with_size(compositions, values)
            if not np.ptp(sizes):
                message = "all structures with '%s' have one size. If it grows with size, pass pooling=sum."
                log.warning(message, self.name)
        self.atom_share = 1.0 if self.averaged else float(sizes.mean()) ** -0.5

    def _fit_offsets(self, compositions: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self.averaged:
            self.offsets.per_structure.fill_(values.mean())
            return np.full_like(values, values.mean())
        references = fit_references(compositions, values)[0]
        self.offsets.per_element.copy_(torch.from_numpy(references))
        return np.asarray(compositions @ references)

    def describe(self) -> str:
        assert self.layout is not None
        pooled = "" if self.layout.per_atom else f", a {'mean' if self.averaged else 'sum'} over atoms"
        return f"{self.layout}{pooled}, of scale {self.scale:.3g}"

    def baseline(self, graph: AtomGraph) -> Tensor:
        """Return the trivial prediction: an element's mean, the mean or a sum over elements, or a zero vector."""
        layout = self.known_layout()
        values = self.offsets.per_element[graph.atomic_numbers]
        if not layout.per_atom:
            values = graph.sum_per_structure(values) + self.offsets.per_structure
        return values.new_zeros(len(values), *layout.shape) if layout.shape else values

    def forward(self, outputs: AtomOutputs, graph: AtomGraph, network: AtomisticNetwork) -> Tensor:
        layout = self.known_layout()
        source = f"{type(network).__name__}.forward"
        if self.name in outputs.fields:
            raw = outputs.fields[self.name]
            shape = (graph.atoms if layout.per_atom else graph.structures, *layout.shape)
            check_shape(raw, shape, f"{source} returned '{self.name}'", str(layout))
        elif self.readout is None or layout.shape not in ((), (3,)):
            other_way = "" if self.readout else ", or set its feature_size and return AtomOutputs(..., features=)"
            raise UserError(
                f"'{self.name}' is {layout}, which nnet cannot read from this network. "
                f"Have {source} return AtomOutputs(..., fields={{'{self.name}': ...}}){other_way}."
            )
        else:
            with full_precision(graph.vectors):
                raw = self.readout(features_of(outputs, graph, network), graph, is_vector=bool(layout.shape)).double()
            if not layout.per_atom:
                raw = graph.sum_per_structure(raw) * self.atom_share
                if self.averaged:
                    raw = raw / graph.sizes().reshape(-1, *[1] * len(layout.shape))
        return raw.double() * self.scale + self.baseline(graph)

    def known_layout(self) -> Layout:
        if self.layout is None:
            raise UserError(f"this model has not seen the label '{self.name}', and cannot predict it. Train it.")
        return self.layout

    def get_extra_state(self) -> Tensor:
        return pack_state(self.layout, self.averaged, self.scale, self.atom_share)

    def set_extra_state(self, state: Tensor) -> None:
        self.layout, (averaged, self.scale, self.atom_share) = unpack_state(state)
        self.averaged = bool(averaged)
        trained = "mean" if averaged else "sum"
        if self.layout is not None and not self.layout.per_atom and self.pooling not in ("auto", trained):
            message = "pooling=%s is not used for '%s', which these weights have learnt as a %s over atoms."
            log.warning(message, self.pooling, self.name, trained)


class ExtraTargets(ByName[ExtraTarget]):
    """All extra targets of a model."""

    def labels(self, sample: Any) -> dict[str, np.ndarray]:
        """Return those labels of a sample that count."""
        return {each.name: values for each in self if (values := each.read(sample)[0]) is not None}

    def take_statistics(self, statistics: DatasetStatistics, dataset: Dataset) -> None:
        """Fit the targets that are new. A pretrained one keeps its scale."""
        for target in self:
            if not (examples := statistics.examples_of(target.name)):
                raise UserError(
                    f"no structure of {describe(dataset)} has the label '{target.name}'."
                    f"{other_names(first_sample(dataset), target.name)} Check extra_targets."
                )
            if target.layout is None:
                target.take_statistics(examples)
            counted = f"{len(examples):,} of {len(statistics.energies):,}"
            log.info("%s structures have '%s' to learn: %s.", counted, target.name, target.describe())

    def with_labels(self, structure: Structure) -> Structure:
        """Add each label with its weight. Zeros of weight 0 stand in for one that is missing."""
        if not self.names:
            return structure
        fields = dict(structure.fields)
        weights = {}
        is_moved = structure.noise is not None and structure.noise.any()
        for target in self:
            layout = target.known_layout()
            values, weight = (None, 0.0) if is_moved else target.read(structure.sample)
            placeholder = np.zeros((layout.rows(len(structure.numbers)), *layout.shape))
            fields[target.name] = placeholder if values is None else values
            weights[target.name] = np.array([weight])
        return structure._replace(fields=fields, field_weights=weights)

    def counts(self, batch: AtomBatch) -> dict[str, Tensor]:
        return {each.name: each.weights_in(batch).count_nonzero() for each in self}

    def losses(self, loss: Loss, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        """Return each target's summed error, in units of its scale."""
        losses = {}
        for target in self:
            weights = target.weights_in(batch)
            pair = predicted.fields[target.name], batch.fields[target.name]
            losses[target.name] = (errors(loss, *pair, weights > 0, target.scale) * weights).sum()
        return losses

    def metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        metrics: dict[str, SumAndCount] = {}
        for target in self:
            error = predicted.fields[target.name] - batch.fields[target.name]
            metrics[f"{target.name}_mae"] = masked_mae(error, target.weights_in(batch) > 0)
        return metrics
