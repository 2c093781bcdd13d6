"""One number per structure."""

import logging
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nnet.errors import UserError, one_of
from nnet.geometry.graph import AtomGraph
from nnet.models.atoms.base import AtomModel
from nnet.models.atoms.batch import AtomBatch
from nnet.models.atoms.prediction import Prediction
from nnet.models.atoms.references import fit_energies
from nnet.models.atoms.statistics import DatasetStatistics, grows_with_size
from nnet.networks.atoms.base import AtomisticNetwork, AtomOutputs
from nnet.training.protocol import Dataset, SumAndCount

log = logging.getLogger(__name__)


class Property(AtomModel):
    """Predicts one number per structure, such as a band gap. It learns whatever a sample's `energy` field holds.

    The loss is the mean absolute error, divided by the spread of the training values.

    Args:
        network: A network on atoms.
        target: The number's name in predictions, and in the metric `<target>_mae`.
        unit: Its unit, for tables and plots.
        extensive: Subtract a fitted value per element before learning. Otherwise the training mean is subtracted.
        averaged: Pool the atoms' outputs by their mean, not their sum. With "auto", the training set decides.
        missing: "error" refuses a structure that lacks the number. "mask" leaves it out of the loss.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "property"
    target_may_be_anything = True
    takes_mean: Tensor

    def __init__(
        self,
        network: AtomisticNetwork,
        *,
        target: str,
        unit: str = "",
        extensive: bool = False,
        averaged: bool | Literal["auto"] = False,
        missing: Literal["error", "mask"] = "error",
        **training: Any,
    ) -> None:
        super().__init__(network, **training)
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", target):  # it becomes a key of extxyz
            raise UserError(f"target is {target!r}. Give a name of letters, digits and underscores.")
        one_of("missing", missing, ("error", "mask"))
        one_of("averaged", averaged, (True, False, "auto"))
        self.target = target
        self.unit = unit
        self.extensive = bool(extensive)
        self.missing = missing
        self.averaged = averaged
        if averaged:
            self.register_buffer("takes_mean", torch.tensor(True))
        self.main_metric = f"{target}_mae"
        self.units = {self.main_metric: unit}
        self.baseline = "a fitted value per element" if extensive else "the mean of the training set"
        if extensive and averaged:
            self.baseline += ", or the training set's mean for a mean over atoms"

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        if self.averaged and self.network.extensive:
            outputs = outputs._replace(energy=outputs.energy / torch.where(self.takes_mean, graph.sizes(), 1))
        return super()._energy(outputs, graph)

    def _counts(self, batch: AtomBatch) -> dict[str, Tensor]:
        return {"property": batch.has_energy.sum()}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        errors = batch.energy_errors(predicted.energy).abs()
        return {"property": batch.weighted_sum(errors, "energy") / self.normaliser.energy_scale}

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, SumAndCount]:
        return {self.main_metric: (batch.energy_errors(predicted.energy).abs().sum(), batch.has_energy.sum())}

    def _take_statistics(self, statistics: DatasetStatistics) -> str:
        if self.averaged == "auto":
            compositions, values = statistics.with_energy
            self.takes_mean.fill_(not grows_with_size(compositions, values))
            log.info("The %s is taken as a %s over atoms.", self.target, "mean" if self.takes_mean else "sum")
            if not np.ptp(compositions.sum(axis=1)):
                log.warning(
                    "all structures have one size, so that is a guess. If it grows with size, pass pooling=sum."
                )
        scale = fit_energies(self.normaliser, statistics, self._per_element)
        if self._per_element and self.network.extensive and self.network.atom_share() == 1:
            self.normaliser.energy_scale /= statistics.mean_atoms  # so that outputs of order one add up to that spread
        return f"scale of {self.target} {scale:.3g} {self.unit}".rstrip()

    @property
    def _per_element(self) -> bool:
        return self.extensive and not (self.averaged and self.takes_mean)

    def _refit(self, dataset: Dataset, statistics: DatasetStatistics, elements: Sequence[int]) -> None:
        if self._per_element:
            super()._refit(dataset, statistics, elements)

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arguments = {"target": self.target, "extensive": self.extensive, "averaged": self.averaged}
        return arguments, {"unit": self.unit, "missing": self.missing}
