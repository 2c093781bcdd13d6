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
from nnet.models.atom_batch import AtomBatch
from nnet.models.atom_model import AtomModel, Prediction
from nnet.models.statistics import Survey, fit_references
from nnet.networks.atomistic import AtomisticNetwork, AtomOutputs
from nnet.training.task import Dataset, Ratio

log = logging.getLogger(__name__)

BASELINES = {
    True: "a fitted value per element",
    False: "the mean of the training set",
    "auto": "the mean of the training set, or for a sum over atoms a fitted value per element",
}


class Property(AtomModel):
    """Learns a sample's `energy` field, whatever it holds, and calls it `target`. Further arguments are `Model`'s.

    The network learns what is left by a fitted value per element if the property is `extensive`, or else by the mean.
    With "auto" the training set decides, and for a property that is not extensive the atoms' outputs are averaged.
    """

    NAME = "property"
    averaged: Tensor

    def __init__(
        self,
        network: AtomisticNetwork,
        *,
        target: str,
        unit: str = "",
        extensive: bool | Literal["auto"] = False,
        missing: Literal["error", "mask"] = "error",
        **training: Any,
    ) -> None:
        super().__init__(network, **training)
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", target):  # it becomes a key of extxyz
            raise UserError(f"target is {target!r}. Give a name of letters, digits and underscores.")
        one_of("missing", missing, ("error", "mask"))
        one_of("extensive", extensive, (True, False, "auto"))
        self.target, self.unit, self.missing = target, unit, missing
        self.extensive = extensive if extensive == "auto" else bool(extensive)
        if extensive == "auto":
            self.register_buffer("averaged", torch.tensor(False))
        self.main_metric = f"{target}_mae"
        self.units = {self.main_metric: unit}
        self.baseline = BASELINES[self.extensive]

    def _energy(self, outputs: AtomOutputs, graph: AtomGraph) -> Tensor:
        if self.extensive == "auto" and self.network.extensive:
            outputs = outputs._replace(energy=outputs.energy / torch.where(self.averaged, graph.sizes(), 1))
        return super()._energy(outputs, graph)

    def counts(self, batch: AtomBatch) -> dict[str, float]:
        return {"property": int(batch.has_energy.sum())}

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        return {"property": batch.energy_errors(predicted.energy).abs().sum() / self.normaliser.energy_scale}

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Ratio]:
        return {self.main_metric: (batch.energy_errors(predicted.energy).abs().sum(), batch.has_energy.sum())}

    def _take_statistics(self, survey: Survey) -> str:
        if self.extensive == "auto":
            self.averaged.fill_(not _grows_with_size(*survey.with_energy))
            log.info("The %s is taken as a %s over atoms.", self.target, "mean" if self.averaged else "sum")
        return f"scale of {self.target} {self._fit_energies(survey, self._per_element):.3g} {self.unit}".rstrip()

    @property
    def _per_element(self) -> bool:
        return not self.averaged if self.extensive == "auto" else bool(self.extensive)

    def _refit(self, dataset: Dataset, survey: Survey, elements: Sequence[int]) -> None:
        if self._per_element:
            super()._refit(dataset, survey, elements)
        elif list(elements) == survey.elements:
            self.normaliser.energy_shift += self._errors(dataset, survey)[1].mean()

    def _arguments(self) -> dict[str, Any]:
        return {"target": self.target, "extensive": self.extensive}

    def _settings(self) -> dict[str, Any]:
        return {"unit": self.unit, "missing": self.missing}


def _grows_with_size(compositions: np.ndarray, values: np.ndarray) -> bool:
    """Return whether the numbers of atoms explain the values clearly better than their proportions do."""
    by_number, by_share = (
        np.abs(values - features @ fit_references(features, values)[0]).mean()
        for features in (compositions, compositions / compositions.sum(axis=1, keepdims=True))
    )
    return len(values) > compositions.any(axis=0).sum() and bool(by_number < 0.7 * by_share)
