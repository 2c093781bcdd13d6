"""Energies and forces of structures."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nnet.datasets.atoms.labels import voigt
from nnet.errors import UserError, one_of
from nnet.geometry.graph import AtomGraph
from nnet.models.atoms import metrics as s2ef_metrics
from nnet.models.atoms.base import AtomModel, Prediction, per_structure
from nnet.models.atoms.batch import AtomBatch, Structure, symbols, to_structure
from nnet.models.atoms.denoising import DeNS
from nnet.models.atoms.derivatives import differentiate, frozen_unless_training
from nnet.models.atoms.priors import PhysicalLimits
from nnet.models.atoms.statistics import DatasetStatistics, robust_rms
from nnet.models.model import Model
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs
from nnet.training.protocol import Dataset, SumAndCount

log = logging.getLogger(__name__)

STRONGEST_BINDING, WEAKEST_BINDING = -14.0, 1.0  # eV per atom; tungsten has about -9


class ForceField(AtomModel):
    """Predicts energy and forces: "direct" from the network's force head, "gradient" of the energy, or None.

    The loss is `energy_weight` times the mean absolute energy error, plus `force_weight` times the mean length of the
    free atoms' force error, plus `stress_weight` times the mean absolute stress error of labelled crystals, all in
    units of the spread of the training energies. With `per_atom`, the energy error is divided by the number of atoms.
    `physical_limits` adds `PhysicalLimits` to the energy. Further arguments are `Model`'s.
    """

    NAME = "force_field"
    units: Mapping[str, str] = {**s2ef_metrics.UNITS, "energy_per_atom_mae": "eV", "stress_mae": "eV/Å³"}
    baseline = "zero forces, and a fitted energy per element"

    def __init__(
        self,
        network: AtomisticNetwork,
        *,
        forces: Literal["direct", "gradient"] | None = "gradient",
        energy_weight: float = 1.0,
        force_weight: float = 50.0,
        stress_weight: float = 0.0,
        per_atom: bool = False,
        physical_limits: bool = False,
        missing: Literal["error", "mask"] = "error",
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
        one_of("missing", missing, ("error", "mask"))
        if physical_limits and forces != "gradient":
            raise UserError("physical_limits are terms of the energy, so they need forces='gradient'.")
        self.stress_weight, self.per_atom, self.missing = stress_weight, per_atom, missing
        self.physical_limits = bool(physical_limits)
        self.limits = PhysicalLimits(network.cutoff) if physical_limits else None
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
        return *super().labels, *["forces"] * bool(self.forces), *["stress"] * bool(self.stress_weight)

    def forward(self, batch: AtomBatch) -> Prediction:
        if self.forces != "gradient":
            return super().forward(batch)
        graph, unit = self._graph(batch), self.normaliser.energy_scale * self.network.atom_share()
        with frozen_unless_training(self.network):
            energy, forces, by_strain = differentiate(lambda at: self._energy(self.network(at), at), graph, unit)
        return Prediction(energy, forces, by_strain * batch.per_volume.to(forces.dtype)[:, None, None])

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        energy = super()._energy(outputs, graph)
        return energy if self.limits is None else energy + self.limits(graph)

    def preprocess(self, sample: Any) -> Structure:
        return to_structure(sample, self.network, self.labels, self.denoising if self.training else None)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        labelled = {"energy": batch.has_energy, "stress": batch.has_stress}
        labelled |= dict.fromkeys(("forces", "denoising"), batch.has_forces)
        return {name: int(mask.sum()) for name, mask in labelled.items()}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        errors = batch.energy_errors(predicted.energy).abs()
        losses = {"energy": self.energy_weight * (errors / batch.graph.sizes() if self.per_atom else errors).sum()}
        noised = batch.graph.noised
        if predicted.vectors is not None and batch.forces is not None:
            scored = batch.has_forces if noised is None else batch.has_forces & ~noised.atoms
            losses["forces"] = self.force_weight * ((predicted.vectors - batch.forces).norm(dim=1) * scored).sum()
        if batch.stress is not None:
            losses["stress"] = self.stress_weight * _stress_error(predicted, batch)
        losses = {name: loss / self.normaliser.energy_scale for name, loss in losses.items()}
        if noised is not None and self.denoising is not None:
            assert predicted.vectors is not None and batch.noise is not None
            errors = (predicted.vectors / self.normaliser.vector_scale - batch.noise).norm(dim=1)
            losses["denoising"] = self.denoising.weight * (errors * noised.atoms).sum()
        return losses

    def _baseline(self, batch: AtomBatch) -> Prediction:
        zeros = (None if label is None else 0 * label for label in (batch.forces, batch.stress))
        return Prediction(self.normaliser.baseline(batch.graph), *zeros)

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        errors, scored = batch.energy_errors(predicted.energy), batch.has_forces
        metrics: dict[str, SumAndCount] = {"energy_mae": (errors.abs().sum(), batch.has_energy.sum())}
        if predicted.vectors is not None and batch.forces is not None:
            forces = predicted.vectors[scored].double(), batch.forces[scored]
            metrics |= s2ef_metrics.force_metrics(*forces, batch.graph.structure[scored], errors)
            if self.missing == "mask":  # a label that is absent would count as met
                del metrics["efwt"]
        if self.per_atom:
            metrics["energy_per_atom_mae"] = (errors.abs() / batch.graph.sizes()).sum(), batch.has_energy.sum()
        if batch.stress is not None:
            metrics["stress_mae"] = _stress_error(predicted, batch), batch.has_stress.sum()
        return metrics

    def prepare(self, dataset: Dataset) -> None:
        self._check_loss()  # a config may have changed that of a loaded model
        super().prepare(dataset)

    def _take_statistics(self, survey: DatasetStatistics) -> str:
        force_scale = robust_rms(survey.force_sizes)
        # If the references fit the energies exactly, the work of a typical force over 1 Å still gives a scale.
        # A network that averages over atoms feels each one that much less.
        least = force_scale * (1 if self.network.extensive else survey.mean_atoms)
        energy_scale = self._fit_energies(survey, per_element=True, least_scale=least)
        self._take_isolated_atoms(survey)
        self.normaliser.vector_scale.fill_(force_scale or 1.0)
        self.normaliser.stress_scale.fill_(robust_rms(survey.stress_sizes) or 1.0)
        return f"energy scale {energy_scale:.3g} eV" + f", force scale {force_scale:.3g} eV/Å" * bool(self.forces)

    def _refit(self, dataset: Dataset, survey: DatasetStatistics, elements: Sequence[int]) -> None:
        references, isolated = self.normaliser.references, survey.isolated_energies
        for number in elements:
            if np.isfinite(isolated[number]):  # what compositions leave open follows the isolated atom
                references[number] = isolated[number] - (0 if self.limits is None else self.limits.lone_offsets[number])
        super()._refit(dataset, survey, elements)
        self._take_isolated_atoms(survey, elements)

    def _take_isolated_atoms(self, survey: DatasetStatistics, elements: Sequence[int] = range(ELEMENTS)) -> None:
        isolated, (compositions, energies) = survey.isolated_energies, survey.with_energy
        known = [number for number in elements if np.isfinite(isolated[number])]
        if self.limits is not None:
            offsets = self.limits.lone_offsets
            offsets[known] = torch.from_numpy(isolated[known]).to(offsets) - self.normaliser.references[known]
        if known:
            log.info("Isolated atoms give the reference energies of %s.", symbols(known))
        binding = (energies - compositions @ np.nan_to_num(isolated)) / compositions.sum(axis=1)
        binding = binding[~compositions[:, np.isnan(isolated)].any(axis=1)]
        if known and len(binding):
            typical = float(np.median(binding))
            plausible = STRONGEST_BINDING < typical < WEAKEST_BINDING
            cure = " Check that both are in one unit, and from one method." * (not plausible)
            log.log(
                logging.INFO if plausible else logging.WARNING,
                "The frames lie %+.2f eV per atom from their isolated atoms.%s",
                typical,
                cure,
            )

    def _survey_for_training(self, dataset: Dataset, most: int) -> DatasetStatistics:
        survey = super()._survey_for_training(dataset, most)
        if self.forces and self.missing == "mask":
            log.info("%d of %d structures have forces to learn.", len(survey.force_sizes), len(survey.energies))
        if self.stress_weight and survey.has_crystals:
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

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arguments = {"forces": self.forces, "physical_limits": self.physical_limits}
        settings = {
            "energy_weight": float(self.energy_weight),
            "force_weight": float(self.force_weight),
            "stress_weight": float(self.stress_weight),
            "per_atom": bool(self.per_atom),
            "missing": self.missing,
            "denoising": self.denoising and asdict(self.denoising),
        }
        return arguments, settings


def force_field(model: Model, purpose: str) -> ForceField:
    if not (isinstance(model, ForceField) and model.forces):
        raise UserError(
            f"{purpose} needs forces, and this {type(model).__name__} predicts none. "
            "Use a ForceField with direct or gradient forces, such as that of configs/custom/potential.py."
        )
    return model


def _stress_error(predicted: Prediction, batch: AtomBatch) -> Tensor:
    """Sum the mean absolute error of the nine components over the structures that have a label."""
    assert predicted.stress is not None and batch.stress is not None
    return ((predicted.stress - batch.stress).abs().mean(dim=(1, 2)) * batch.has_stress).sum()
