"""What the tasks on atomic structures share: a network with a normaliser, graphs, statistics and predictions."""

import copy
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ase
import numpy as np
import torch
from torch import Tensor, nn

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.sample import after_collation, as_sample, origin_of
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.models.atoms.batch import (
    MASKED,
    UNWEIGHTED,
    AtomBatch,
    Structure,
    make_batch,
    symbols,
    tags_of,
    to_structure,
)
from nnet.models.atoms.checks import (
    check_statistics,
    refuse_unseen_elements,
    warn_of_energy_offset,
    warn_of_mixed_levels,
    warn_of_no_tags,
)
from nnet.models.atoms.fields.values import Layout
from nnet.models.atoms.heads import DEFAULT
from nnet.models.atoms.normaliser import Normaliser, of_head
from nnet.models.atoms.prediction import Prediction, checked_outputs
from nnet.models.atoms.statistics import MAX_STRUCTURES, DatasetStatistics, fit_references, has_weights
from nnet.models.model import Model
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs
from nnet.training.collate import to_device
from nnet.training.data.attributes import DEFAULT_BATCH_SIZE, attributes_of
from nnet.training.data.micro_batches import MicroBatchBudget, SampleCost
from nnet.training.data.mixture import Mixture
from nnet.training.data.sources import describe, fixed_subset, open_source
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Collate, Dataset, SumAndCount, device_of

log = logging.getLogger(__name__)

MAX_CHECKED = 20_000  # structures, of a set that gives no statistics
MAX_PREDICTED = 500  # structures, to refit a pretrained model's references
MAX_PROBED = 10  # structures, to confirm that a set's energies are offset


class Adaptation(NamedTuple):
    """Marks pretrained weights that have yet to meet their new training set."""

    source: str
    refit: bool
    not_loaded: Sequence[str]


def _left_out(weights: Iterable[str], taken: Collection[str]) -> list[str]:
    """Name the weights that are not taken. An extra target or input stands for all of its own."""
    names = [re.sub(r"^(\w+\.of_[^.]+)\..*", r"\1", name) for name in weights if name not in taken]
    return list(dict.fromkeys(names))


def per_structure(values: Tensor, structures: Sequence[Structure]) -> list[np.ndarray]:
    """Cut [atoms, ...] into one array per structure."""
    return np.split(values.numpy(force=True), np.cumsum([len(each.numbers) for each in structures[:-1]], dtype=int))


class AtomModel(Model):
    _domain = "atoms"
    _spec_parts = ("network",)
    cost_unit = "edges"
    target = "energy"  # what the number per structure is called in predictions
    target_may_be_anything = False  # so that two of one name may be different quantities
    learns_positions = False
    missing = "error"  # with "mask", a structure may lack a label
    _uses_label_weights = True
    _changed_defaults: Mapping[str, Any] = {"uses_label_weights": False}
    _training_only = (
        *("losses", "_losses", "counts", "labels", "prepare", "before_step", "lr_ratios", "samples_interact"),
        *("metrics", "_metrics", "metrics_of_rows", "check", "pictures", "main_metric", "higher_is_better"),
        *("units", "baseline", "cost", "cost_unit", "hot_blocks", "fit", "summary"),
    )

    def __init__(self, network: AtomisticNetwork, **training: Any) -> None:
        super().__init__(**training)
        if not isinstance(network, AtomisticNetwork):
            raise UserError(
                f"the network is a {type(network).__name__}, which is not for atoms. "
                "Give one that is, or subclass nnet.networks.AtomisticNetwork."
            )
        if network.predicts_positions and not self.learns_positions:
            raise UserError(f"{type(network).__name__} predicts no energy. Train it with nnet.models.RelaxedPositions.")
        self.network = network
        self.normaliser = Normaliser()
        self.samples_interact = network.samples_interact
        self.adaptation: Adaptation | None = None

    # What a task defines.

    @property
    def labels(self) -> tuple[str, ...]:
        """The fields that a sample needs for a loss."""
        return ("energy", MASKED) if self.missing == "mask" else ("energy",)

    @property
    def _input_layouts(self) -> dict[str, Layout]:
        """The shape of each extra input."""
        return {}

    @property
    def _target_layouts(self) -> dict[str, Layout]:
        """The shape of each extra target."""
        return {}

    def _read_fields(self, sample: Any) -> dict[str, np.ndarray]:
        """Return the further fields that statistics are taken of."""
        return {}

    def _take_fields(self, dataset: Dataset, statistics: DatasetStatistics) -> Sequence[int]:
        """Take the statistics of those fields, and the heads that the data name. Return the heads that are new."""
        if len(names := list(filter(None, statistics.first_in_head))) > 1:
            log.warning("only a ForceField has heads, so the structures of %s are pooled.", " and ".join(names))
        return ()

    def _by_head(self, statistics: DatasetStatistics) -> list[DatasetStatistics]:
        return [statistics]

    def _with_inputs(self, structure: Structure) -> Structure:
        """Add what the model must be told of a structure besides its atoms."""
        return structure

    def _counts(self, batch: AtomBatch) -> dict[str, Tensor]:
        """Return `counts` as tensors, which validation leaves on the device."""
        return {}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        raise NotImplementedError

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        raise NotImplementedError

    def _baseline(self, batch: AtomBatch) -> Prediction:
        return Prediction(self.normaliser.baseline(batch.graph), batch.cell.new_zeros(batch.graph.atoms, 3))

    def _take_statistics(self, statistics: DatasetStatistics) -> str:
        """Set the normaliser's scales, and return them in words."""
        raise NotImplementedError

    def _refit(self, dataset: Dataset, statistics: DatasetStatistics, elements: Sequence[int]) -> None:
        """Move the references of these elements so that the predictions meet a new set's labels on average."""
        references = of_head(self.normaliser.references, statistics.head)
        free = np.isin(np.arange(ELEMENTS), elements)
        compositions, energies = statistics.with_energy  # first without the network, so that every element is covered
        left = energies - compositions @ references.numpy(force=True) - float(self.normaliser.energy_shift)
        references += torch.from_numpy(fit_references(compositions * free, left)[0]).to(references)
        compositions, errors = self._errors(dataset, statistics)
        references += torch.from_numpy(fit_references(compositions * free, errors)[0]).to(references)

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        """Return a value, or None, per structure under each name."""
        return {self.target: list(predicted.energy.numpy(force=True))}

    # Training.

    @property
    def _labels_to_read(self) -> tuple[str, ...]:
        return self.labels if self._uses_label_weights else (*self.labels, UNWEIGHTED)

    def _effects_of_kept_defaults(self, dataset: Dataset) -> list[str]:
        effects = super()._effects_of_kept_defaults(dataset)
        if not self._uses_label_weights and has_weights(dataset, MAX_CHECKED):
            effects.append(
                f"the per-frame weights of {describe(dataset)} are not used, so even labels of weight 0 count"
            )
        return effects

    def forward(self, batch: AtomBatch) -> Prediction:
        graph = self._graph(batch.graph)
        return self._in_physical_units(checked_outputs(self.network, graph), graph)

    def _in_physical_units(self, outputs: AtomOutputs, graph: AtomGraph) -> Prediction:
        energy = self._energy(outputs, graph)
        _, vectors, stress = outputs
        if vectors is not None:
            vectors = vectors.to(graph.vectors.dtype) * self.normaliser.vector_scale
        if stress is not None:
            stress = stress * self.normaliser.stress_scale
        return Prediction(energy, vectors, stress)

    def _graph(self, graph: AtomGraph) -> AtomGraph:
        """Return the graph as the network takes it, in the type of the weights."""
        dtype = next(self.parameters()).dtype
        return replace(
            graph,
            vectors=graph.vectors.to(dtype),
            pos=None if graph.pos is None else graph.pos.to(dtype),
            cell=None if graph.cell is None else graph.cell.to(dtype),
            fields={name: value.to(dtype) for name, value in graph.fields.items()},
        )

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        return outputs.energy.double() * self.normaliser.energy_scale + self.normaliser.baseline(graph)

    def preprocess(self, sample: Any) -> Structure:
        return to_structure(as_sample(sample, labelled=True), self.network, self._labels_to_read)

    def cost(self, sample: Structure) -> int:
        return len(sample.neighbours.source)

    def collate(self, samples: list[Structure], collate_fn: Collate | None) -> AtomBatch:
        if collate_fn is not None:  # it may move atoms, so the edges are found again
            samples = [self.preprocess(each) for each in after_collation(collate_fn, [x.sample for x in samples])]
        return make_batch(samples)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        return {name: int(count) for name, count in self._counts(batch).items()}

    def losses(self, batch: AtomBatch) -> dict[str, Tensor]:
        if self.training:  # a rare element may have escaped the statistics of a large training set
            self.normaliser.seen.index_fill_(0, batch.graph.atomic_numbers[batch.graph.target], True)
        return self._losses(self(batch), batch)

    def metrics(self, batch: AtomBatch) -> dict[str, SumAndCount]:
        refuse_unseen_elements(self.normaliser, batch)
        predicted = self(batch)
        has_own_counts = getattr(self.counts, "__func__", None) is not AtomModel.counts
        counts: Mapping[str, Any] = self.counts(batch) if has_own_counts else self._counts(batch)
        structures = batch.graph.structures
        losses = self._losses(predicted, batch)
        return {
            **self._metrics(predicted, batch),
            **{BASELINE + name: ratio for name, ratio in self._metrics(self._baseline(batch), batch).items()},
            **{f"loss_{name}": (loss, counts.get(name, structures)) for name, loss in losses.items()},
        }

    def hot_blocks(self) -> Sequence[nn.Module]:
        return self.network.hot_blocks()

    # Statistics.

    def _start_from(self, trained: Model, weights: Mapping[str, Tensor], source: str, refit: bool) -> None:
        # The references and scales of one quantity say nothing about another.
        same = isinstance(trained, AtomModel) and self.target == trained.target
        same = same and self._built_in_class() is trained._built_in_class()
        same = same and not (refit and self.target_may_be_anything)
        if same:
            self.take_shapes(weights)
        taken = {
            name: weights[name]
            for name in self.state_dict()
            if name in weights and (same or name.startswith("network."))
        }
        self.load_state_dict(taken, strict=False)
        self.adaptation = Adaptation(source, refit, _left_out(weights, taken))

    def prepare(self, dataset: Dataset) -> None:
        if check_data := attributes_of(dataset).check_data:
            labels = [name for name in ("energy", "forces") if name in self.labels and self.missing != "mask"]
            check_data([*labels, *self._input_layouts])
        adaptation = self.adaptation
        self.adaptation = None
        if adaptation:
            left = ", ".join([*adaptation.not_loaded, "the optimiser's state"])
            log.info("Starting from %s. Not loaded: %s.", adaptation.source, left)
        is_loaded = bool(self.normaliser.seen.any())
        max_samples = MAX_CHECKED if is_loaded and not adaptation else MAX_STRUCTURES
        dataset = dataset._survey(max_samples) if isinstance(dataset, Mixture) else dataset
        statistics = self._training_statistics(dataset, max_samples)
        new_heads = self._take_fields(dataset, statistics)
        if isinstance(dataset, Mixture) and self.target == "energy":
            for part in self._by_head(statistics):
                warn_of_mixed_levels(part, dataset._starts, describe(dataset))
        if is_loaded:  # loaded weights only make sense with their own normalisers
            if adaptation or new_heads:
                self._adapt(dataset, statistics, bool(adaptation and adaptation.refit), new_heads)
            return
        self.normaliser.seen[statistics.elements] = True
        self.normaliser.tagged.fill_(statistics.tagged)
        if not adaptation:
            self.network.calibrate(statistics.mean_degree, statistics.mean_atoms)
        log.info(
            "Statistics of %s structures: %d elements, %.1f atoms, %.1f edges per atom, %s.",
            f"{len(statistics.energies):,}",
            len(statistics.elements),
            statistics.mean_atoms,
            statistics.mean_degree,
            self._take_statistics(statistics),
        )

    def _training_statistics(self, dataset: Dataset, max_samples: int) -> DatasetStatistics:
        statistics = DatasetStatistics.of(dataset, self.network, self._labels_to_read, max_samples, self._read_fields)
        if (statistics.weights != 1).any():
            self._announce_weights(statistics, describe(dataset))
        lacking = int((np.isnan(statistics.energies) & (statistics.weights[:, 0] > 0)).sum())
        if "energy" in self.labels and lacking:
            if not len(statistics.with_energy[1]):
                raise UserError(f"no structure of {describe(dataset)} has the label '{self.target}'. Check its name.")
            log.info("%d of %d structures have no %s, which is masked.", lacking, len(statistics.energies), self.target)
        return statistics

    def _announce_weights(self, statistics: DatasetStatistics, subject: str) -> None:
        """Say how many labels count, and refuse a set in which none does."""
        found = {
            "energy": ("energies" if self.target == "energy" else "targets", np.isfinite(statistics.energies).sum()),
            "forces": ("sets of forces", len(statistics.force_sizes)),
            "stress": ("stresses", len(statistics.stress_sizes)),
            RELAXED_POSITIONS: ("sets of relaxed positions", len(statistics.move_sizes)),
        }
        found = {label: each for label, each in found.items() if label in self.labels}
        counts = [f"{count:,} of {len(statistics.energies):,} {plural}" for plural, count in found.values()]
        log.info("Per-frame weights multiply the loss. In training, these labels count: %s.", ", ".join(counts))
        if not any(count for _, count in found.values()):
            raise UserError(f"no label of {subject} has a weight above 0, so nothing can be learnt. Check the weights.")
        if "energy" in self.labels and not len(statistics.with_energy[1]):
            log.warning("no energy counts, so the predicted energies will have an arbitrary offset.")

    def _adapt(self, dataset: Dataset, statistics: DatasetStatistics, refit: bool, new_heads: Sequence[int]) -> None:
        """Fit a pretrained model to a new training set. A new element needs a reference even without `refit`."""
        new = [number for number in statistics.elements if not self.normaliser.seen[number]]
        self.normaliser.seen[new] = True
        if new:
            self.network._start_elements(new)
            log.info("New elements, whose weights are untrained: %s.", symbols(new))
        if refit and self.network._rescaled_for_new_elements and len(new) == len(statistics.elements):
            self.network.calibrate(statistics.mean_degree, statistics.mean_atoms)
            log.info("No element is known, so the scales are fitted anew: %s.", self._take_statistics(statistics))
            log.info("The model will no longer serve its earlier elements. replay= would keep them.")
        parts = self._by_head(statistics)
        for part in parts:
            if refitted := [each for each in part.elements if refit or part.head in new_heads or each in new]:
                self._refit(dataset, part, refitted)
                subject = f"the head '{part.heads[0] or DEFAULT}'" if len(parts) > 1 else "this training set"
                log.info("Refitted the references of %s to %s.", symbols(refitted), subject)

    def _errors(
        self, dataset: Dataset, statistics: DatasetStatistics, max_samples: int = MAX_PREDICTED
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return compositions, and labels minus predictions, for a fixed subset of the structures in `statistics`."""
        source = open_source(dataset, "the dataset", needs_size=False)
        rows = np.isfinite(statistics.energies)
        rows = np.flatnonzero(rows & statistics.bonded)
        rows = rows[fixed_subset(len(rows), max_samples).numpy()]
        samples = map(source.read, statistics.indices[rows].tolist())
        predicted = [row[self.target] for row in Model.predict(self, map(as_sample, samples), batch_size=1)]
        return statistics.compositions[rows], statistics.energies[rows] - np.array(predicted)

    def check(self, dataset: Dataset) -> None:
        statistics = DatasetStatistics.of(dataset, self.network, self._labels_to_read, MAX_CHECKED, self._read_fields)
        check_statistics(self.normaliser, statistics, describe(dataset))
        if not self._uses_label_weights and has_weights(dataset, MAX_CHECKED):
            log.warning("this run's metrics count every label of %s, whatever its weight.", describe(dataset))
        for part in self._by_head(statistics):
            if self.target == "energy" and "energy" in self.labels:
                errors = partial(self._errors, dataset, part, MAX_PROBED)
                warn_of_energy_offset(self.normaliser, part, errors, describe(dataset))

    # Predicting.

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Return one dict of the task's outputs per structure, as NumPy values in eV and Å.

        Args:
            inputs: `ase.Atoms`, or samples of a dataset.
            batch_size: The number of inputs that go through the model at once.
        """
        structures = [inputs] if isinstance(inputs, ase.Atoms) else inputs
        samples = [as_sample(each, f"input {number}") for number, each in enumerate(structures)]
        return super().predict([sample for _, sample in self.checking_tags(enumerate(samples))], batch_size)

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        return self.predict_structures(
            [to_structure(each, self.network) for each in inputs], MicroBatchBudget(None, "edges")
        )

    def predict_structures(self, structures: Sequence[Structure], budget: MicroBatchBudget) -> list[dict[str, Any]]:
        def rows(group: Sequence[Structure]) -> list[dict[str, Any]]:
            batch = to_device(make_batch(group), device_of(self))
            refuse_unseen_elements(self.normaliser, batch)
            outputs = self._outputs(model(batch), group)
            return [{name: x[row] for name, x in outputs.items() if x[row] is not None} for row in range(len(group))]

        structures = list(map(self._with_inputs, structures))
        costs = [SampleCost(origin_of(each.sample), self.cost(each)) for each in structures]
        # Forces need autograd, which takes no tensor that was made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            model = copy.deepcopy(self) if next(self.parameters()).is_inference() else self
            return budget.map(rows, structures, costs)

    def _numbered_structure(self, number: int, sample: Any) -> Structure:
        return to_structure(as_sample(sample, f"input {number}"), self.network)

    def checking_tags(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Pass numbered samples or `Structure`s on, with a warning at the first that has no tags."""
        warned = False
        for number, given in samples:
            sample = given.sample if isinstance(given, Structure) else given
            if not (warned or tags_of(sample, self.network).any()):
                warn_of_no_tags(self.normaliser, origin_of(sample))
                warned = True
            yield number, given
