"""One number per structure."""

import re
from typing import Any

from torch import Tensor

from nnet.errors import UserError
from nnet.models.atom_batch import AtomBatch
from nnet.models.atom_model import AtomModel, Prediction
from nnet.models.statistics import Survey
from nnet.networks.atomistic import AtomisticNetwork
from nnet.training.task import Ratio


class Property(AtomModel):
    """Learns a sample's `energy` field, whatever it holds, and calls it `target`. Further arguments are `Model`'s.

    The network learns what is left by a fitted value per element if the property is `extensive`, or else by the mean.
    """

    NAME = "property"

    def __init__(
        self, network: AtomisticNetwork, *, target: str, unit: str = "", extensive: bool = False, **training: Any
    ) -> None:
        super().__init__(network, **training)
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", target):  # it becomes a key of extxyz
            raise UserError(f"target is {target!r}. Give a name of letters, digits and underscores.")
        self.target, self.unit, self.extensive = target, unit, extensive
        self.main_metric = f"{target}_mae"
        self.units = {self.main_metric: unit}
        self.baseline = "a fitted value per element" if extensive else "the mean of the training set"

    def _losses(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Tensor]:
        assert batch.energy is not None
        return {"property": (predicted.energy - batch.energy).abs().sum() / self.normaliser.energy_scale}

    def _metrics(self, predicted: Prediction, batch: AtomBatch) -> dict[str, Ratio]:
        assert batch.energy is not None
        return {self.main_metric: ((predicted.energy - batch.energy).abs().sum(), batch.graph.structures)}

    def _take_statistics(self, survey: Survey) -> str:
        return f"scale of {self.target} {self._fit_energies(survey, self.extensive):.3g} {self.unit}".rstrip()

    def _arguments(self) -> dict[str, Any]:
        return {"target": self.target, "extensive": bool(self.extensive)}

    def _settings(self) -> dict[str, Any]:
        return {"unit": self.unit}
