"""The energy that a structure will have once it is relaxed (IS2RE)."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.sample import as_sample
from nnet.errors import UserError
from nnet.models.atoms.base import AtomModel, per_structure
from nnet.models.atoms.batch import AtomBatch, Structure, displacement_to_relaxed, free_atoms, is_wanted, to_structure
from nnet.models.atoms.denoising import NoisyNodes
from nnet.models.atoms.metrics import (
    RELAXED_UNITS,
    displacement_metrics,
    energy_metrics,
)
from nnet.models.atoms.prediction import Prediction
from nnet.models.atoms.references import fit_energies
from nnet.models.atoms.statistics import DatasetStatistics, robust_rms
from nnet.networks.atoms.base import AtomisticNetwork
from nnet.training.protocol import SumAndCount


class RelaxedEnergy(AtomModel):
    """Predicts the energy that a structure will have once it is relaxed: OC20's IS2RE task.

    The loss is the mean absolute error, divided by the spread of the training energies. `predict` returns `energy`, and
    with a force head each atom's `displacement` to its relaxed position.

    Args:
        network: A network on atoms.
        noisy_nodes: A `NoisyNodes`, to have the network's force head learn the displacements as an auxiliary task.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "relaxed_energy"
    main_metric = "energy_mae"
    units: Mapping[str, str] = RELAXED_UNITS
    baseline = "the mean training energy, and atoms that do not move"

    def __init__(self, network: AtomisticNetwork, *, noisy_nodes: NoisyNodes | None = None, **training: Any) -> None:
        super().__init__(network, **training)
        if noisy_nodes is not None and not network.has_force_head:
            raise UserError("noisy nodes need a vector per atom. Give the network force_head=True.")
        # A checkpoint holds it as a dict.
        self.noisy_nodes = NoisyNodes(**noisy_nodes) if isinstance(noisy_nodes, dict) else noisy_nodes

    @property
    def labels(self) -> tuple[str, ...]:
        return ("energy", RELAXED_POSITIONS) if self.noisy_nodes else ("energy",)

    def preprocess(self, sample: Any) -> Structure:
        sample = as_sample(sample, labelled=True)
        labels = self._labels_to_read
        if not (self.training and self.noisy_nodes and is_wanted(sample, RELAXED_POSITIONS, labels)):
            return super().preprocess(sample)
        moves = self.noisy_nodes.draw(free_atoms(sample), displacement_to_relaxed(sample))
        return to_structure(sample, self.network, labels, displacement=moves)

    def _counts(self, batch: AtomBatch) -> dict[str, Tensor]:
        return {"energy": batch.has_energy.sum(), "positions": 3 * batch.has_relaxed.sum()}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        errors = batch.energy_errors(predicted.energy).abs()
        losses = {"energy": batch.weighted_sum(errors, "energy") / self.normaliser.energy_scale}
        if self.noisy_nodes and self.training:
            assert predicted.vectors is not None and batch.to_relaxed is not None
            errors = (predicted.vectors - batch.to_relaxed).abs() * batch.has_relaxed[:, None]
            error = batch.weighted_sum(errors, RELAXED_POSITIONS)
            losses["positions"] = self.noisy_nodes.weight_at(self.progress) * error / self.normaliser.vector_scale
        return losses

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        metrics = energy_metrics(batch.energy_errors(predicted.energy), batch.has_energy)
        if batch.to_relaxed is not None and predicted.vectors is not None:
            metrics |= displacement_metrics(predicted.vectors, batch)
        return metrics

    def _take_statistics(self, statistics: DatasetStatistics) -> str:
        self.normaliser.vector_scale.fill_(robust_rms(statistics.move_sizes) or 1.0)
        return f"energy scale {fit_energies(self.normaliser, statistics, per_element=False):.3g} eV"

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        outputs = super()._outputs(predicted, structures)
        if predicted.vectors is not None:
            pairs = zip(per_structure(predicted.vectors, structures), structures, strict=True)
            outputs["displacement"] = [moves * each.free[:, None] for moves, each in pairs]
        return outputs

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"noisy_nodes": self.noisy_nodes and asdict(self.noisy_nodes)}
