"""Interatomic potentials: the energy, force and stress losses, with their metrics."""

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
from nnet.models.atoms.base import AtomModel, per_structure
from nnet.models.atoms.batch import AtomBatch, Structure, symbols, to_structure
from nnet.models.atoms.denoising import DeNS
from nnet.models.atoms.derivatives import differentiate, frozen_unless_training
from nnet.models.atoms.metrics import (
    FORCE_UNITS,
    force_metrics,
)
from nnet.models.atoms.prediction import Prediction, checked_outputs
from nnet.models.atoms.priors import PhysicalLimits
from nnet.models.atoms.statistics import DatasetStatistics, robust_rms
from nnet.models.model import Model
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs
from nnet.training.protocol import Dataset, SumAndCount

log = logging.getLogger(__name__)

STRONGEST_BINDING = -14.0  # eV per atom; tungsten has about -9
WEAKEST_BINDING = 1.0


class ForceField(AtomModel):
    """An interatomic potential: it learns energies, forces and stress.

    The loss is a weighted sum of three mean errors, divided by the spread of the training energies: the absolute error
    of the energy, the length of the force error on free atoms, and the absolute error of the nine stress components.
    A sample's `label_weights` multiply its three errors.
    `predict` returns `energy` and `forces`. With gradient forces or a stress head, it adds ASE's six `stress`
    components for a structure that is periodic along all three axes.

    Args:
        network: A network on atoms, such as `nnet.networks.GauntNet()`.
        forces: "gradient" takes minus the gradient of the energy, which conserves energy. "direct" takes the
            network's force head, which is faster. None learns energies only.
        energy_weight: The weight of the energy error in the loss.
        force_weight: The weight of the force error in the loss.
        stress_weight: The weight of the stress error in the loss. It counts on periodic structures that have a
            stress, and needs gradient forces or a stress head.
        per_atom: Divide each energy error by the number of atoms, and add the metric `energy_per_atom_mae`.
        physical_limits: Add two priors to the energy: the ZBL repulsion of nuclei at short range, and the energy of
            an isolated atom as it loses its neighbours. It needs gradient forces.
        missing: "error" refuses a structure that lacks its energy or forces. "mask" leaves it out of that term.
        denoising: A `DeNS`, to learn denoising as an auxiliary task.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.

    Example:
        ```python
        model = nnet.models.ForceField(nnet.networks.GauntNet(), optimizer=nnet.Muon(lr=5e-3))
        ```
    """

    NAME = "force_field"
    units: Mapping[str, str] = {**FORCE_UNITS, "energy_per_atom_mae": "eV", "stress_mae": "eV/Å³"}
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
        self.forces = forces
        self.energy_weight = energy_weight
        self.force_weight = force_weight
        one_of("missing", missing, ("error", "mask"))
        if physical_limits and forces != "gradient":
            raise UserError("physical_limits are terms of the energy, so they need forces='gradient'.")
        self.stress_weight = stress_weight
        self.per_atom = per_atom
        self.missing = missing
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
    def labels(self) -> tuple[str, ...]:
        labels = super().labels
        if self.forces:
            labels += ("forces",)
        if self.stress_weight:
            labels += ("stress",)
        return labels

    def forward(self, batch: AtomBatch) -> Prediction:
        if self.forces != "gradient":
            return super().forward(batch)
        graph = self._graph(batch)
        unit = self.normaliser.energy_scale * self.network.atom_share()
        with frozen_unless_training(self.network):
            energy, forces, by_strain = differentiate(
                lambda at: self._energy(checked_outputs(self.network, at), at), graph, unit
            )
        return Prediction(energy, forces, by_strain * batch.per_volume.to(forces.dtype)[:, None, None])

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        energy = super()._energy(outputs, graph)
        return energy if self.limits is None else energy + self.limits(graph)

    def preprocess(self, sample: Any) -> Structure:
        return to_structure(sample, self.network, self._labels_to_read, self.denoising if self.training else None)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        labelled = {"energy": batch.has_energy, "stress": batch.has_stress}
        labelled |= dict.fromkeys(("forces", "denoising"), batch.has_forces)
        return {name: int(mask.sum()) for name, mask in labelled.items()}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        errors = batch.energy_errors(predicted.energy).abs()
        errors = errors / batch.graph.sizes() if self.per_atom else errors
        losses = {"energy": self.energy_weight * batch.weighted_sum(errors, "energy")}
        noised = batch.graph.noised
        if predicted.forces is not None and batch.forces is not None:
            scored = batch.has_forces if noised is None else batch.has_forces & ~noised.atoms
            errors = (predicted.forces - batch.forces).norm(dim=1) * scored
            losses["forces"] = self.force_weight * batch.weighted_sum(errors, "forces")
        if batch.stress is not None:
            losses["stress"] = self.stress_weight * batch.weighted_sum(_stress_errors(predicted, batch), "stress")
        losses = {name: loss / self.normaliser.energy_scale for name, loss in losses.items()}
        if noised is not None and self.denoising is not None:
            assert predicted.forces is not None and batch.noise is not None
            predicted_noise = predicted.forces / self.normaliser.vector_scale  # on the noised atoms
            errors = (predicted_noise - batch.noise).norm(dim=1)
            losses["denoising"] = self.denoising.weight * batch.weighted_sum(errors * noised.atoms, "forces")
        return losses

    def _baseline(self, batch: AtomBatch) -> Prediction:
        forces, stress = (None if label is None else 0 * label for label in (batch.forces, batch.stress))
        return Prediction(self.normaliser.baseline(batch.graph), forces, stress)

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        errors = batch.energy_errors(predicted.energy)
        scored = batch.has_forces
        metrics: dict[str, SumAndCount] = {"energy_mae": (errors.abs().sum(), batch.has_energy.sum())}
        if predicted.forces is not None and batch.forces is not None:
            forces = predicted.forces[scored].double(), batch.forces[scored]
            metrics |= force_metrics(*forces, batch.graph.structure[scored], errors, batch.weights[:, :2].all(dim=1))
            if self.missing == "mask":  # a label that is absent would count as met
                del metrics["efwt"]
        if self.per_atom:
            metrics["energy_per_atom_mae"] = (errors.abs() / batch.graph.sizes()).sum(), batch.has_energy.sum()
        if batch.stress is not None:
            metrics["stress_mae"] = _stress_errors(predicted, batch).sum(), batch.has_stress.sum()
        return metrics

    def prepare(self, dataset: Dataset) -> None:
        self._check_loss()  # a config may have changed that of a loaded model
        super().prepare(dataset)

    def _take_statistics(self, statistics: DatasetStatistics) -> str:
        force_scale = robust_rms(statistics.force_sizes)
        # If the references fit the energies exactly, the work of a typical force over 1 Å still gives a scale.
        # A network that averages over atoms feels each one that much less.
        least = force_scale * (1 if self.network.extensive else statistics.mean_atoms)
        energy_scale = self._fit_energies(statistics, per_element=True, least_scale=least)
        self._take_isolated_atoms(statistics)
        self.normaliser.vector_scale.fill_(force_scale or 1.0)
        self.normaliser.stress_scale.fill_(robust_rms(statistics.stress_sizes) or 1.0)
        scales = f"energy scale {energy_scale:.3g} eV"
        return f"{scales}, force scale {force_scale:.3g} eV/Å" if self.forces else scales

    def _refit(self, dataset: Dataset, statistics: DatasetStatistics, elements: Sequence[int]) -> None:
        references = self.normaliser.references
        isolated = statistics.isolated_energies
        for number in elements:
            if np.isfinite(isolated[number]):  # what compositions leave open follows the isolated atom
                references[number] = isolated[number] - (0 if self.limits is None else self.limits.lone_offsets[number])
        super()._refit(dataset, statistics, elements)
        self._take_isolated_atoms(statistics, elements)

    def _take_isolated_atoms(self, statistics: DatasetStatistics, elements: Sequence[int] = range(ELEMENTS)) -> None:
        isolated = statistics.isolated_energies
        (compositions, energies) = statistics.with_energy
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
            cure = "" if plausible else " Check that both are in one unit, and from one method."
            log.log(
                logging.INFO if plausible else logging.WARNING,
                "The frames lie %+.2f eV per atom from their isolated atoms.%s",
                typical,
                cure,
            )

    def _training_statistics(self, dataset: Dataset, max_samples: int) -> DatasetStatistics:
        statistics = super()._training_statistics(dataset, max_samples)
        if self.forces and self.missing == "mask":
            log.info("%d of %d structures have forces to learn.", len(statistics.force_sizes), len(statistics.energies))
        if self.stress_weight and statistics.has_crystals:
            log.info(
                "%d of %d structures have a stress to learn.", len(statistics.stress_sizes), len(statistics.energies)
            )
        return statistics

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        outputs = super()._outputs(predicted, structures)
        if self.forces and predicted.forces is not None:
            outputs["forces"] = per_structure(predicted.forces, structures)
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


def require_force_field(model: Model, purpose: str) -> ForceField:
    if not (isinstance(model, ForceField) and model.forces):
        raise UserError(
            f"{purpose} needs forces, and this {type(model).__name__} predicts none. "
            "Use a ForceField with direct or gradient forces, such as that of configs/custom/potential.py."
        )
    return model


def _stress_errors(predicted: Prediction, batch: AtomBatch) -> Tensor:
    """Return the mean absolute error of the nine components, [structures], zero where there is no label."""
    assert predicted.stress is not None and batch.stress is not None
    return (predicted.stress - batch.stress).abs().mean(dim=(1, 2)) * batch.has_stress
