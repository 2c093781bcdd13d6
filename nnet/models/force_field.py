"""Energies and forces of structures."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple

import ase
import torch
from torch import Tensor, nn

from nnet.blueprint import Blueprint
from nnet.datasets.frame import voigt
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.models import s2ef_metrics
from nnet.models.atom_batch import (
    AtomBatch,
    Structure,
    as_sample,
    make_batch,
    origin_of,
    periodicity,
    tags_of,
    to_structure,
)
from nnet.models.coverage import check_survey, refuse_unseen_elements, warn_of_no_tags
from nnet.models.denoising import DeNS
from nnet.models.derivatives import differentiate, frozen_unless_training
from nnet.models.model import Model
from nnet.models.normaliser import Normaliser
from nnet.models.statistics import MOST_STRUCTURES, Survey, robust_rms
from nnet.networks.atomistic import AtomisticNetwork, AtomOutputs
from nnet.training.batches import to_device
from nnet.training.evaluation import BASELINE
from nnet.training.sources import DEFAULT_BATCH_SIZE, describe
from nnet.training.task import Collate, Dataset, Ratio, device_of

log = logging.getLogger(__name__)

MOST_CHECKED = 20_000  # structures, of a set that gives no statistics


class Prediction(NamedTuple):
    energy: Tensor  # [structures], float64, in eV
    vectors: Tensor | None  # [atoms, 3]: forces in eV/Å, or displacements in Å from a model without forces
    stress: Tensor | None = None  # [structures, 3, 3], in eV/Å³; it means nothing unless all three axes are periodic


class ForceField(Model):
    """Predicts energy and forces: "direct" from the network's force head, "gradient" of the energy, or None.

    The loss is `energy_weight` times the mean absolute energy error, plus `force_weight` times the mean length of the
    free atoms' force error, plus `stress_weight` times the mean absolute stress error of labelled crystals, all in
    units of the spread of the training energies. Further arguments are `Model`'s.
    """

    NAME = "force_field"
    cost_unit = "edges"
    units: Mapping[str, str] = {**s2ef_metrics.UNITS, "stress_mae": "eV/Å³"}
    baseline = "zero forces, and a fitted energy per element"

    def __init__(
        self,
        network: AtomisticNetwork,
        *,
        forces: Literal["direct", "gradient"] | None = "gradient",
        energy_weight: float = 1.0,
        force_weight: float = 50.0,
        stress_weight: float = 0.0,
        denoising: DeNS | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        if not isinstance(network, AtomisticNetwork):
            raise UserError(f"the network is a {type(network).__name__}. Subclass nnet.networks.AtomisticNetwork.")
        if forces not in ("direct", "gradient", None):
            raise UserError(f"forces must be 'direct', 'gradient' or None, not {forces!r}.")
        if forces == "direct" and not network.has_force_head:
            raise UserError("direct forces need a network with force_head=True. Add that, or use forces='gradient'.")
        self.denoising = DeNS(**denoising) if isinstance(denoising, dict) else denoising  # as a checkpoint holds it
        self.network, self.normaliser = network, Normaliser()
        self.forces, self.energy_weight, self.force_weight = forces, energy_weight, force_weight
        self.stress_weight = stress_weight
        self.differentiates_twice = forces == "gradient"
        self.main_metric = "forces_mae" if forces else "energy_mae"
        self._check_loss()

    def _check_loss(self) -> None:
        if self.stress_weight and not (self.forces == "gradient" or self.network.has_stress_head):
            raise UserError("a stress_weight needs forces='gradient', or an EquiformerV3 with stress_head=True.")
        if self.denoising is not None and not (self.forces == "direct" and self.network.has_denoising_head):
            raise UserError("denoising needs forces='direct', and an EquiformerV2 or V3 with denoising_head=True.")

    @property
    def labels(self) -> tuple[str, ...]:
        return "energy", *["forces"] * bool(self.forces), *["stress"] * bool(self.stress_weight)

    def forward(self, batch: AtomBatch) -> Prediction:
        dtype, normaliser = next(self.parameters()).dtype, self.normaliser
        graph = replace(batch.graph, vectors=batch.graph.vectors.to(dtype))
        if self.forces == "gradient":
            with frozen_unless_training(self.network):
                unit = normaliser.energy_scale * self.network.atom_share()
                energy, forces, by_strain = differentiate(lambda at: self._energy(self.network(at), at), graph, unit)
            return Prediction(energy, forces, by_strain * batch.per_volume.to(dtype)[:, None, None])
        outputs = self.network(graph)
        return Prediction(
            self._energy(outputs, graph),
            None if outputs.vectors is None else outputs.vectors.to(dtype) * normaliser.vector_scale,
            None if outputs.stress is None else outputs.stress * normaliser.stress_scale,
        )

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        return outputs.energy.double() * self.normaliser.energy_scale + self.normaliser.baseline(graph)

    def preprocess(self, sample: Any) -> Structure:
        return to_structure(sample, self.network, self.labels, self.denoising if self.training else None)

    def cost(self, sample: Structure) -> int:
        return len(sample.neighbours.source)

    def collate(self, samples: list[Structure], collate_fn: Collate | None) -> AtomBatch:
        if collate_fn is not None:  # it may move atoms, so the edges are found again
            collated = collate_fn([structure.sample for structure in samples])
            samples = list(
                map(self.preprocess, collated.to_data_list() if hasattr(collated, "to_data_list") else collated)
            )
        return make_batch(samples)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        return dict.fromkeys(("forces", "denoising"), int(batch.free.sum())) | {"stress": int(batch.has_stress.sum())}

    def losses(self, batch: AtomBatch) -> dict[str, Tensor]:
        if self.training:  # a rare element may have escaped the survey of a large training set
            self.normaliser.seen.index_fill_(0, batch.graph.atomic_numbers, True)
        return self._losses(self(batch), batch)

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        assert batch.energy is not None
        losses = {"energy": self.energy_weight * (predicted.energy - batch.energy).abs().sum()}
        noised = batch.graph.noised
        if predicted.vectors is not None and batch.forces is not None:
            scored = batch.free if noised is None else batch.free & ~noised.atoms
            losses["forces"] = self.force_weight * ((predicted.vectors - batch.forces).norm(dim=1) * scored).sum()
        if batch.stress is not None:
            losses["stress"] = self.stress_weight * _stress_error(predicted, batch)
        losses = {name: loss / self.normaliser.energy_scale for name, loss in losses.items()}
        if noised is not None and self.denoising is not None:
            assert predicted.vectors is not None and batch.noise is not None
            errors = (predicted.vectors / self.normaliser.vector_scale - batch.noise).norm(dim=1)
            losses["denoising"] = self.denoising.weight * (errors * noised.atoms).sum()
        return losses

    def metrics(self, batch: AtomBatch) -> dict[str, Ratio]:
        refuse_unseen_elements(self.normaliser, batch)
        predicted = self(batch)
        zeros = (None if label is None else 0 * label for label in (batch.forces, batch.stress))
        trivial = Prediction(self.normaliser.baseline(batch.graph), *zeros)
        counts = {"energy": batch.graph.structures} | self.counts(batch)
        return {
            **_metrics(predicted, batch),
            **{BASELINE + name: ratio for name, ratio in _metrics(trivial, batch).items()},
            **{f"loss_{name}": (loss, counts[name]) for name, loss in self._losses(predicted, batch).items()},
        }

    def prepare(self, dataset: Dataset) -> None:
        self._check_loss()  # a config may have changed that of a loaded model
        if self.normaliser.seen.any():  # loaded weights only make sense with their own normalisers
            self._survey_for_training(dataset, MOST_CHECKED)  # refuses bad frames
            return
        survey = self._survey_for_training(dataset, MOST_STRUCTURES)
        references, rank = survey.fit_references()
        force_scale = robust_rms(survey.force_sizes)
        # If the references fit the energies exactly, the work of a typical force over 1 Å still gives a scale.
        energy_scale = max(robust_rms(survey.energies - survey.compositions @ references), force_scale, 1e-3)
        self.normaliser.references.copy_(torch.from_numpy(references))
        self.normaliser.energy_scale.fill_(energy_scale)
        self.normaliser.vector_scale.fill_(force_scale or 1.0)
        self.normaliser.stress_scale.fill_(robust_rms(survey.stress_sizes) or 1.0)
        self.normaliser.seen[list(survey.first_with)] = True
        self.normaliser.tagged.fill_(survey.tagged)
        self.network.calibrate(survey.mean_degree, survey.mean_atoms)
        log.info(
            "Statistics of %s structures: %d elements, %.1f atoms, %.1f edges per atom, energy scale %.3g eV%s.",
            *(f"{len(survey.energies):,}", len(survey.first_with), survey.mean_atoms, survey.mean_degree, energy_scale),
            f", force scale {force_scale:.3g} eV/Å" if self.forces else "",
        )
        if rank < len(survey.first_with):
            log.info("These compositions do not fix an energy per element, so energies will not transfer to others.")

    def _survey_for_training(self, dataset: Dataset, most: int) -> Survey:
        survey = Survey.of(dataset, self.network, self.labels, most)
        if self.stress_weight and not len(survey.stress_sizes):
            raise UserError(f"{describe(dataset)} has no fully periodic structure with a stress. Set stress_weight=0.")
        if self.stress_weight:
            log.info("%d of %d structures have a stress to learn.", len(survey.stress_sizes), len(survey.energies))
        return survey

    def check(self, dataset: Dataset) -> None:
        check_survey(self.normaliser, Survey.of(dataset, self.network, self.labels, MOST_CHECKED), describe(dataset))

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Return `energy` and `forces` per `ase.Atoms` or sample, and a crystal's `stress` if the model has one."""
        structures = [inputs] if isinstance(inputs, ase.Atoms) else inputs
        samples = [as_sample(each, f"input {number}") for number, each in enumerate(structures)]
        untagged = [sample for sample in samples if not tags_of(sample, self.network).any()]
        if untagged:
            warn_of_no_tags(self.normaliser, origin_of(untagged[0]))
        return super().predict(samples, batch_size)

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        batch = to_device(make_batch([to_structure(each, self.network, labels=()) for each in inputs]), device_of(self))
        refuse_unseen_elements(self.normaliser, batch)
        predicted = self(batch)
        rows: list[dict[str, Any]] = [{"energy": energy} for energy in predicted.energy.numpy(force=True)]
        if predicted.vectors is not None:
            sizes = [len(sample.pos) for sample in inputs]
            for row, vectors in zip(rows, predicted.vectors.cpu().split(sizes), strict=True):
                row["forces" if self.forces else "displacement"] = vectors.numpy(force=True)
        if predicted.stress is not None:
            for row, sample, stress in zip(rows, inputs, predicted.stress.numpy(force=True), strict=True):
                if periodicity(sample)[1].all():
                    row["stress"] = voigt(stress)
        return rows

    def hot_blocks(self) -> Sequence[nn.Module]:
        return self.network.hot_blocks()

    def blueprint(self) -> Blueprint:
        built_in = type(self) is ForceField
        return Blueprint(
            name=self.NAME if built_in else type(self).__name__,
            built_in=built_in,
            arguments={"forces": self.forces},
            settings={
                "energy_weight": float(self.energy_weight),
                "force_weight": float(self.force_weight),
                "stress_weight": float(self.stress_weight),
                "denoising": self.denoising and asdict(self.denoising),
            },
            parts={"network": self.network.blueprint()},
        )


def _metrics(predicted: Prediction, batch: AtomBatch) -> dict[str, Ratio]:
    assert batch.energy is not None
    metrics = s2ef_metrics.energy_metrics(predicted.energy, batch.energy)
    if predicted.vectors is not None and batch.forces is not None:
        forces = predicted.vectors[batch.free].double(), batch.forces[batch.free]
        metrics |= s2ef_metrics.force_metrics(
            *forces, batch.graph.structure[batch.free], predicted.energy - batch.energy
        )
    if batch.stress is not None:
        metrics["stress_mae"] = _stress_error(predicted, batch), batch.has_stress.sum()
    return metrics


def _stress_error(predicted: Prediction, batch: AtomBatch) -> Tensor:
    """Sum the mean absolute error of the nine components over the structures that have a label."""
    assert predicted.stress is not None and batch.stress is not None
    return ((predicted.stress - batch.stress).abs().mean(dim=(1, 2)) * batch.has_stress).sum()
