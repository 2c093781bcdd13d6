"""The energy that a structure will have once it is relaxed (IS2RE)."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.errors import UserError
from nnet.models.atoms import relaxed_metrics
from nnet.models.atoms.base import AtomModel, Prediction, per_structure
from nnet.models.atoms.batch import AtomBatch, Structure, free_atoms, to_structure, way_to_relaxed
from nnet.models.atoms.noisy_nodes import NoisyNodes
from nnet.models.atoms.statistics import DatasetStatistics, robust_rms
from nnet.networks.atoms.base import AtomisticNetwork
from nnet.training.protocol import SumAndCount


class RelaxedEnergy(AtomModel):
    """Learns the mean absolute error of the standardised energy. Further arguments are `Model`'s.

    With `noisy_nodes`, the network's force head also learns each free atom's `displacement` to its relaxed position.
    """

    NAME = "relaxed_energy"
    main_metric = "energy_mae"
    units: Mapping[str, str] = relaxed_metrics.UNITS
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

    @property
    def leaderboard_tasks(self) -> tuple[str, ...]:
        return ("is2re", "is2rs") if self.network.has_force_head else ("is2re",)

    def preprocess(self, sample: Any) -> Structure:
        if not (self.training and self.noisy_nodes):
            return super().preprocess(sample)
        moves = self.noisy_nodes.draw(free_atoms(sample), way_to_relaxed(sample))
        return to_structure(sample, self.network, self.labels, displacement=moves)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        return {"positions": 3 * int(batch.free.sum())}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        assert batch.energy is not None
        losses = {"energy": (predicted.energy - batch.energy).abs().sum() / self.normaliser.energy_scale}
        if self.noisy_nodes and self.training:
            assert predicted.vectors is not None and batch.to_relaxed is not None
            error = ((predicted.vectors - batch.to_relaxed).abs() * batch.free[:, None]).sum()
            losses["positions"] = self.noisy_nodes.weight_at(self.progress) * error / self.normaliser.vector_scale
        return losses

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        assert batch.energy is not None
        metrics = relaxed_metrics.energy_metrics(predicted.energy - batch.energy)
        if batch.to_relaxed is not None and predicted.vectors is not None:
            metrics |= relaxed_metrics.displacement_metrics(predicted.vectors, batch)
        return metrics

    def _take_statistics(self, survey: DatasetStatistics) -> str:
        self.normaliser.vector_scale.fill_(robust_rms(survey.move_sizes) or 1.0)
        return f"energy scale {self._fit_energies(survey, per_element=False):.3g} eV"

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        outputs = super()._outputs(predicted, structures)
        if predicted.vectors is not None:
            pairs = zip(per_structure(predicted.vectors, structures), structures, strict=True)
            outputs["displacement"] = [vectors * each.free[:, None] for vectors, each in pairs]
        return outputs

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"noisy_nodes": self.noisy_nodes and asdict(self.noisy_nodes)}
