"""Where the atoms of a structure will be once it is relaxed (IS2RS)."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.errors import UserError
from nnet.models.atoms.base import AtomModel, per_structure
from nnet.models.atoms.batch import AtomBatch, Structure
from nnet.models.atoms.metrics import (
    displacement_metrics,
)
from nnet.models.atoms.prediction import Prediction
from nnet.models.atoms.statistics import DatasetStatistics, robust_rms
from nnet.networks.atoms.base import AtomisticNetwork
from nnet.training.protocol import SumAndCount


class RelaxedPositions(AtomModel):
    """Predicts where the atoms will be once a structure is relaxed: OC20's IS2RS task.

    The loss is the free atoms' mean distance from a sample's `pos_relaxed`. `predict` returns each atom's
    `displacement`.

    Args:
        network: `nnet.networks.DOGSS`, or a network with a force head.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "relaxed_positions"
    main_metric = "positions_error"
    units: Mapping[str, str] = {"positions_error": "Å"}
    baseline = "the initial positions"
    learns_positions = True

    def __init__(self, network: AtomisticNetwork, **training: Any) -> None:
        super().__init__(network, **training)
        if not (network.predicts_positions or network.has_force_head):
            raise UserError("positions need a vector per atom. Use DOGSS, or a network with force_head=True.")

    @property
    def labels(self) -> tuple[str, ...]:
        return (RELAXED_POSITIONS,)

    def _counts(self, batch: AtomBatch) -> dict[str, Tensor]:
        return {"positions": batch.has_relaxed.sum()}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        assert predicted.vectors is not None and batch.to_relaxed is not None
        errors = (predicted.vectors - batch.to_relaxed).norm(dim=1) * batch.has_relaxed
        return {"positions": batch.weighted_sum(errors, RELAXED_POSITIONS)}

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        assert predicted.vectors is not None
        return displacement_metrics(predicted.vectors, batch)

    def _take_statistics(self, statistics: DatasetStatistics) -> str:
        scale = robust_rms(statistics.move_sizes)
        if not self.network.predicts_positions:
            self.normaliser.vector_scale.fill_(scale or 1.0)
        return f"displacement scale {scale:.3g} Å"

    def _outputs(self, predicted: Prediction, structures: Sequence[Structure]) -> dict[str, Sequence[Any]]:
        assert predicted.vectors is not None
        pairs = zip(per_structure(predicted.vectors, structures), structures, strict=True)
        return {"displacement": [moves * each.free[:, None] for moves, each in pairs]}
