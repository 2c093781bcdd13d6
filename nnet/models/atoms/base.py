"""What the tasks on atomic structures share: a network with a normaliser, graphs, statistics and predictions."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ase
import numpy as np
import torch
from torch import Tensor, nn

from nnet.datasets.atoms.calculations import CalculationSplit
from nnet.datasets.atoms.structures import Structures
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.inference.runner import InferenceRunner, in_batches
from nnet.models.atoms import statistics_report, writer
from nnet.models.atoms.batch import (
    MASKED,
    AtomBatch,
    Structure,
    as_sample,
    make_batch,
    origin_of,
    symbols,
    tags_of,
    to_structure,
)
from nnet.models.atoms.checks import check_survey, refuse_unseen_elements, warn_of_energy_offset, warn_of_no_tags
from nnet.models.atoms.normaliser import Normaliser
from nnet.models.atoms.statistics import MAX_STRUCTURES, DatasetStatistics, fit_references, robust_rms
from nnet.models.model import Model
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs
from nnet.training.collate import to_device
from nnet.training.data.micro_batches import MicroBatchBudget, SampleCost
from nnet.training.data.sources import DEFAULT_BATCH_SIZE, describe, fixed_subset, open_source
from nnet.training.evaluation import BASELINE, evaluating
from nnet.training.optim.amp import autocast
from nnet.training.protocol import Collate, Dataset, SumAndCount, device_of

log = logging.getLogger(__name__)

MAX_CHECKED = 20_000  # structures, of a set that gives no statistics
MAX_PREDICTED = 500  # structures, to refit a pretrained model's references
SMALLEST_SCALE = 1e-3


class Adaptation(NamedTuple):
    """Marks pretrained weights that have yet to meet their new training set."""

    source: str
    refit: bool
    not_loaded: Sequence[str]


class Prediction(NamedTuple):
    energy: Tensor  # [structures], float64, in eV
    vectors: Tensor | None = None  # [atoms, 3]: forces in eV/Å, or displacements in Å from a model without forces
    stress: Tensor | None = None  # [structures, 3, 3], in eV/Å³; it means nothing unless all three axes are periodic


def per_structure(values: Tensor, structures: Sequence[Structure]) -> list[np.ndarray]:
    """Cut [atoms, ...] into one array per structure."""
    return np.split(values.numpy(force=True), np.cumsum([len(each.numbers) for each in structures[:-1]], dtype=int))


class AtomModel(Model):
    _spec_parts = ("network",)
    cost_unit = "edges"
    target = "energy"  # what the number per structure is called in predictions
    target_may_be_anything = False  # so that two of one name may be different quantities
    learns_positions = False
    missing = "error"  # with "mask", a structure may lack a label

    def __init__(self, network: AtomisticNetwork, **training: Any) -> None:
        super().__init__(**training)
        if not isinstance(network, AtomisticNetwork):
            raise UserError(
                f"the network is a {type(network).__name__}, which is not for atoms. "
                "Give one that is, or subclass nnet.networks.AtomisticNetwork."
            )
        if network.predicts_positions and not self.learns_positions:
            raise UserError(f"{type(network).__name__} predicts no energy. Train it with nnet.models.RelaxedPositions.")
        self.network, self.normaliser = network, Normaliser()
        self.samples_interact = network.samples_interact
        self.adaptation: Adaptation | None = None

    # What a task defines.

    @property
    def labels(self) -> tuple[str, ...]:
        """The fields that a sample needs for a loss."""
        return "energy", *[MASKED] * (self.missing == "mask")

    @property
    def leaderboard_tasks(self) -> tuple[str, ...]:
        return ()

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        raise NotImplementedError

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        raise NotImplementedError

    def _baseline(self, batch: AtomBatch) -> Prediction:
        return Prediction(self.normaliser.baseline(batch.graph), batch.cell.new_zeros(batch.graph.atoms, 3))

    def _take_statistics(self, survey: DatasetStatistics) -> str:
        """Set the normaliser's scales, and return them in words."""
        raise NotImplementedError

    def _refit(self, dataset: Dataset, survey: DatasetStatistics, elements: Sequence[int]) -> None:
        """Move the references of these elements so that the predictions meet a new set's labels on average."""
        references, free = self.normaliser.references, np.isin(np.arange(ELEMENTS), elements)
        compositions, energies = survey.with_energy  # first without the network, so that every element is covered
        left = energies - compositions @ references.numpy(force=True) - float(self.normaliser.energy_shift)
        references += torch.from_numpy(fit_references(compositions * free, left)[0]).to(references)
        compositions, errors = self._errors(dataset, survey)
        references += torch.from_numpy(fit_references(compositions * free, errors)[0]).to(references)

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        """Return a value, or None, per structure under each name."""
        return {self.target: list(predicted.energy.numpy(force=True))}

    # Training.

    def forward(self, batch: AtomBatch) -> Prediction:
        graph, normaliser = self._graph(batch), self.normaliser
        outputs = self.network(graph)
        return Prediction(
            self._energy(outputs, graph),
            None if outputs.vectors is None else outputs.vectors.to(graph.vectors.dtype) * normaliser.vector_scale,
            None if outputs.stress is None else outputs.stress * normaliser.stress_scale,
        )

    def _graph(self, batch: AtomBatch) -> AtomGraph:
        return replace(batch.graph, vectors=batch.graph.vectors.to(next(self.parameters()).dtype))

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        return outputs.energy.double() * self.normaliser.energy_scale + self.normaliser.baseline(graph)

    def preprocess(self, sample: Any) -> Structure:
        return to_structure(sample, self.network, self.labels)

    def cost(self, sample: Structure) -> int:
        return len(sample.neighbours.source)

    def collate(self, samples: list[Structure], collate_fn: Collate | None) -> AtomBatch:
        if collate_fn is not None:  # it may move atoms, so the edges are found again
            collated = collate_fn([structure.sample for structure in samples])
            samples = list(
                map(self.preprocess, collated.to_data_list() if hasattr(collated, "to_data_list") else collated)
            )
        return make_batch(samples)

    def losses(self, batch: AtomBatch) -> dict[str, Tensor]:
        if self.training:  # a rare element may have escaped the survey of a large training set
            self.normaliser.seen.index_fill_(0, batch.graph.atomic_numbers[batch.graph.target], True)
        return self._losses(self(batch), batch)

    def metrics(self, batch: AtomBatch) -> dict[str, SumAndCount]:
        refuse_unseen_elements(self.normaliser, batch)
        predicted, counts, structures = self(batch), self.counts(batch), batch.graph.structures
        losses = self._losses(predicted, batch)
        return {
            **self._metrics(predicted, batch),
            **{BASELINE + name: ratio for name, ratio in self._metrics(self._baseline(batch), batch).items()},
            **{f"loss_{name}": (loss, counts.get(name, structures)) for name, loss in losses.items()},
        }

    def hot_blocks(self) -> Sequence[nn.Module]:
        return self.network.hot_blocks()

    # Statistics.

    def start_from(self, trained: Model, weights: Mapping[str, Tensor], source: str, refit: bool) -> None:
        # The references and scales of one quantity say nothing about another.
        same = isinstance(trained, AtomModel) and type(self) is type(trained) and self.target == trained.target
        same = same and not (refit and self.target_may_be_anything)
        taken = {
            name: weights[name]
            for name in self.state_dict()
            if name in weights and (same or name.startswith("network."))
        }
        self.load_state_dict(taken, strict=False)
        self.adaptation = Adaptation(source, refit, [name for name in weights if name not in taken])

    def prepare(self, dataset: Dataset) -> None:
        if isinstance(dataset, CalculationSplit):
            dataset.whole.check(
                [name for name in ("energy", "forces") if name in self.labels and self.missing != "mask"]
            )
        adaptation, self.adaptation = self.adaptation, None
        if adaptation:
            left = ", ".join([*adaptation.not_loaded, "the optimiser's state"])
            log.info("Starting from %s. Not loaded: %s.", adaptation.source, left)
        if self.normaliser.seen.any():  # loaded weights only make sense with their own normalisers
            survey = self._survey_for_training(dataset, MAX_STRUCTURES if adaptation else MAX_CHECKED)
            if adaptation:
                self._adapt(dataset, survey, adaptation.refit)
            return
        survey = self._survey_for_training(dataset, MAX_STRUCTURES)
        self.normaliser.seen[survey.elements] = True
        self.normaliser.tagged.fill_(survey.tagged)
        if not adaptation:
            self.network.calibrate(survey.mean_degree, survey.mean_atoms)
        log.info(
            "Statistics of %s structures: %d elements, %.1f atoms, %.1f edges per atom, %s.",
            *(f"{len(survey.energies):,}", len(survey.elements), survey.mean_atoms, survey.mean_degree),
            self._take_statistics(survey),
        )

    def _survey_for_training(self, dataset: Dataset, most: int) -> DatasetStatistics:
        survey = DatasetStatistics.of(dataset, self.network, self.labels, most)
        if "energy" in self.labels and (lacking := int(np.isnan(survey.energies).sum())):
            if not len(survey.with_energy[1]):
                raise UserError(f"no structure of {describe(dataset)} has the label '{self.target}'. Check its name.")
            log.info("%d of %d structures have no %s, which is masked.", lacking, len(survey.energies), self.target)
        return survey

    def _adapt(self, dataset: Dataset, survey: DatasetStatistics, refit: bool) -> None:
        """Fit a pretrained model to a new training set. Its scales stay, and a new element needs a reference anyway."""
        new = [number for number in survey.elements if not self.normaliser.seen[number]]
        self.normaliser.seen[new] = True
        if new:
            log.info("New elements, whose weights are untrained: %s.", symbols(new))
        if refitted := survey.elements if refit else new:
            self._refit(dataset, survey, refitted)
            log.info("Refitted the references of %s to this training set.", symbols(refitted))

    def _errors(self, dataset: Dataset, survey: DatasetStatistics) -> tuple[np.ndarray, np.ndarray]:
        """Return compositions, and labels minus predictions, for a fixed subset of the surveyed structures."""
        source, rows = open_source(dataset, "the dataset", needs_size=False), np.isfinite(survey.energies)
        rows = np.flatnonzero(rows & survey.bonded)
        rows = rows[fixed_subset(len(rows), MAX_PREDICTED).numpy()]
        samples = map(source.read, source.subset(MAX_STRUCTURES)[rows].tolist())
        predicted = [row[self.target] for row in Model.predict(self, samples, batch_size=1)]
        return survey.compositions[rows], survey.energies[rows] - np.array(predicted)

    def _fit_energies(self, survey: DatasetStatistics, per_element: bool, least_scale: float = 0.0) -> float:
        """Subtract an energy per element, or the mean, and return the spread of what is left."""
        compositions, energies = survey.with_energy
        if per_element:
            isolated = np.nan_to_num(survey.isolated_energies)  # what compositions leave open stays near these
            binding, rank = fit_references(compositions, energies - compositions @ isolated)
            self.normaliser.references.copy_(torch.from_numpy(isolated + binding))
            trivial = compositions @ (isolated + binding)
            if rank < len(survey.elements):
                log.info("These compositions do not fix a value per element, so the model will not transfer to others.")
        else:
            trivial = energies.mean()
            self.normaliser.energy_shift.fill_(trivial)
        scale = max(robust_rms(energies - trivial), least_scale, SMALLEST_SCALE)
        self.normaliser.energy_scale.fill_(scale)
        return scale

    def check(self, dataset: Dataset) -> None:
        survey = DatasetStatistics.of(dataset, self.network, self.labels, MAX_CHECKED)
        check_survey(self.normaliser, survey, describe(dataset))
        if self.target == "energy" and "energy" in self.labels:
            warn_of_energy_offset(self.normaliser, survey, describe(dataset))

    def write_statistics(self, datasets: Mapping[str, Dataset], folder: Path) -> None:
        unit = self.units.get(f"{self.target}_mae", "")
        statistics_report.report(datasets, self.network, self.target, unit, folder)

    # Predicting.

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Return a dict of the model's outputs per `ase.Atoms` or sample."""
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
            outputs = self._outputs(self(batch), group)
            return [{name: x[row] for name, x in outputs.items() if x[row] is not None} for row in range(len(group))]

        return budget.map(
            rows, structures, [SampleCost(origin_of(each.sample), self.cost(each)) for each in structures]
        )

    def inputs_at(self, path: str | Path) -> Mapping[str, Dataset]:
        return Structures(path).inputs_at(path)

    def checking_tags(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Pass numbered samples on, with a warning at the first that has no tags."""
        warned = False
        for number, sample in samples:
            if not (warned or tags_of(sample, self.network).any()):
                warn_of_no_tags(self.normaliser, origin_of(sample))
                warned = True
            yield number, sample

    def write_predictions(self, work: InferenceRunner) -> None:
        budget = MicroBatchBudget(work.settings.micro_batch_budget, self.cost_unit)
        tasks = writer.submitted_tasks(work.datasets, self.leaderboard_tasks)

        def predict(numbered: Iterator[tuple[int, Any]], batch_size: int) -> Iterator[tuple[int, Any]]:
            for numbers, samples in in_batches(self.checking_tags(numbered), batch_size):
                with autocast(device_of(self), work.settings.precision):
                    rows = self.predict_structures([to_structure(each, self.network) for each in samples], budget)
                for number, sample, row in zip(numbers, samples, rows, strict=True):
                    yield number, writer.record_of(sample, row, tasks, self.target)

        with evaluating(self), work.run("prediction", predict, writer.outputs("predictions")) as finished:
            if finished:
                writer.write(finished, work.datasets, tasks, "predictions")
