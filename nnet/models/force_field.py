"""Energies and forces of structures."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from torch import Tensor

from nnet.datasets.frame import voigt
from nnet.errors import UserError
from nnet.models import s2ef_metrics
from nnet.models.atom_batch import AtomBatch, Structure, to_structure
from nnet.models.atom_model import AtomModel, Prediction, per_structure
from nnet.models.denoising import DeNS
from nnet.models.derivatives import differentiate, frozen_unless_training
from nnet.models.statistics import Survey, robust_rms
from nnet.networks.atomistic import AtomisticNetwork
from nnet.training.sources import describe
from nnet.training.task import Dataset, Ratio

log = logging.getLogger(__name__)


class ForceField(AtomModel):
    """Predicts energy and forces: "direct" from the network's force head, "gradient" of the energy, or None.

    The loss is `energy_weight` times the mean absolute energy error, plus `force_weight` times the mean length of the
    free atoms' force error, plus `stress_weight` times the mean absolute stress error of labelled crystals, all in
    units of the spread of the training energies. Further arguments are `Model`'s.
    """

    NAME = "force_field"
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
        super().__init__(network, **training)
        if forces not in ("direct", "gradient", None):
            raise UserError(f"forces must be 'direct', 'gradient' or None, not {forces!r}.")
        if forces == "direct" and not network.has_force_head:
            raise UserError("direct forces need a network with force_head=True. Add that, or use forces='gradient'.")
        self.denoising = DeNS(**denoising) if isinstance(denoising, dict) else denoising  # as a checkpoint holds it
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
    def leaderboard_tasks(self) -> tuple[str, ...]:
        return ("s2ef",) if self.forces else ()

    @property
    def labels(self) -> tuple[str, ...]:
        return "energy", *["forces"] * bool(self.forces), *["stress"] * bool(self.stress_weight)

    def forward(self, batch: AtomBatch) -> Prediction:
        if self.forces != "gradient":
            return super().forward(batch)
        graph, unit = self._graph(batch), self.normaliser.energy_scale * self.network.atom_share()
        with frozen_unless_training(self.network):
            energy, forces, by_strain = differentiate(lambda at: self._energy(self.network(at), at), graph, unit)
        return Prediction(energy, forces, by_strain * batch.per_volume.to(forces.dtype)[:, None, None])

    def preprocess(self, sample: Any) -> Structure:
        return to_structure(sample, self.network, self.labels, self.denoising if self.training else None)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        return dict.fromkeys(("forces", "denoising"), int(batch.free.sum())) | {"stress": int(batch.has_stress.sum())}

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

    def _trivial(self, batch: AtomBatch) -> Prediction:
        zeros = (None if label is None else 0 * label for label in (batch.forces, batch.stress))
        return Prediction(self.normaliser.baseline(batch.graph), *zeros)

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Ratio]:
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

    def prepare(self, dataset: Dataset) -> None:
        self._check_loss()  # a config may have changed that of a loaded model
        super().prepare(dataset)

    def _take_statistics(self, survey: Survey) -> str:
        force_scale = robust_rms(survey.force_sizes)
        # If the references fit the energies exactly, the work of a typical force over 1 Å still gives a scale.
        # A network that averages over atoms feels each one that much less.
        least = force_scale * (1 if self.network.extensive else survey.mean_atoms)
        energy_scale = self._fit_energies(survey, per_element=True, least_scale=least)
        self.normaliser.vector_scale.fill_(force_scale or 1.0)
        self.normaliser.stress_scale.fill_(robust_rms(survey.stress_sizes) or 1.0)
        return f"energy scale {energy_scale:.3g} eV" + f", force scale {force_scale:.3g} eV/Å" * bool(self.forces)

    def _survey_for_training(self, dataset: Dataset, most: int) -> Survey:
        survey = super()._survey_for_training(dataset, most)
        if self.stress_weight and not len(survey.stress_sizes):
            raise UserError(f"{describe(dataset)} has no fully periodic structure with a stress. Set stress_weight=0.")
        if self.stress_weight:
            log.info("%d of %d structures have a stress to learn.", len(survey.stress_sizes), len(survey.energies))
        return survey

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        outputs = super()._outputs(predicted, structures)
        if self.forces and predicted.vectors is not None:
            outputs["forces"] = per_structure(predicted.vectors, structures)
        if predicted.stress is not None:
            pairs = zip(predicted.stress.numpy(force=True), structures, strict=True)
            outputs["stress"] = [voigt(stress) if each.per_volume else None for stress, each in pairs]
        return outputs

    def _arguments(self) -> dict[str, Any]:
        return {"forces": self.forces}

    def _settings(self) -> dict[str, Any]:
        weights = {name: float(getattr(self, name)) for name in ("energy_weight", "force_weight", "stress_weight")}
        return weights | {"denoising": self.denoising and asdict(self.denoising)}


def _stress_error(predicted: Prediction, batch: AtomBatch) -> Tensor:
    """Sum the mean absolute error of the nine components over the structures that have a label."""
    assert predicted.stress is not None and batch.stress is not None
    return ((predicted.stress - batch.stress).abs().mean(dim=(1, 2)) * batch.has_stress).sum()
