"""Optimisers, as a config describes them before the model is on its device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nnet.errors import UserError
from nnet.training.muon import MuonWithAdamW


@dataclass(frozen=True)
class AdamW:
    """AdamW. Only matrices decay: biases, norm gains and other vectors or scalars do not."""

    lr: float = 1e-3
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        if not (self.lr >= 0 and self.weight_decay >= 0 and all(0 <= beta < 1 for beta in self.betas)):
            raise UserError(f"{self}: lr and weight_decay must not be negative, and betas must be in [0, 1).")

    def build(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if not trained:
            raise UserError("the model has no parameters to train. Assign its layers as attributes in __init__.")
        fused = all(parameter.is_floating_point() for parameter in trained)
        return self._create(trained, lr=self.lr, betas=self.betas, eps=self.eps, fused=fused)

    def _create(self, parameters: list[nn.Parameter], **arguments: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self._groups(parameters), **arguments)

    def _groups(self, parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        return [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]


@dataclass(frozen=True)
class Muon(AdamW):
    """Muon, with momentum `betas[0]`, for matrices of at least 8 x 8 and stacks of them; AdamW for the rest."""

    betas: tuple[float, float] = (0.9, 0.99)

    def _create(self, parameters: list[nn.Parameter], **arguments: Any) -> torch.optim.Optimizer:
        real = [p for p in parameters if p.is_floating_point()]
        matrices = dict.fromkeys(p for p in real if p.ndim in (2, 3) and min(p.shape[-2:]) >= 8)
        orthogonal = {"params": list(matrices), "weight_decay": self.weight_decay, "orthogonal": True}
        return MuonWithAdamW([orthogonal, *self._groups([p for p in parameters if p not in matrices])], **arguments)
