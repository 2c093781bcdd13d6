"""Optimisers, as a config describes them before the model is on its device."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nnet.errors import UserError
from nnet.training.optim.muon import MuonWithAdamW
from nnet.training.optim.soap import MAX_SIDE, SoapWithAdamW

Groups = list[dict[str, Any]]


class Optimizer:
    lr: float

    def build(
        self, parameters: Iterable[tuple[str, nn.Parameter]], ratios: Mapping[str, float]
    ) -> torch.optim.Optimizer:
        """Each group's "part" is the module among `ratios` that its parameters are in, or empty."""
        parts: dict[str, list[nn.Parameter]] = {}
        named = list(parameters)
        for part in ratios:
            if not any(f"{name}.".startswith(f"{part}.") for name, _ in named):
                raise UserError(
                    f"lr_ratios names '{part}', where the model has no parameters. Name one of its modules."
                )
        for name, parameter in named:
            if parameter.requires_grad:
                part = max((part for part in ratios if f"{name}.".startswith(f"{part}.")), key=len, default="")
                parts.setdefault(part, []).append(parameter)
        if not parts:
            raise UserError("the model has no parameters to train. Assign its layers as attributes in __init__.")
        groups = [group | {"part": part} for part, members in parts.items() for group in self._groups(members)]
        return self._create(groups, fused=all(p.is_floating_point() for members in parts.values() for p in members))

    def _groups(self, parameters: list[nn.Parameter]) -> Groups:
        return [{"params": parameters}]

    def _create(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD` has it.

    Args:
        lr: The peak learning rate, which the schedule multiplies.
        momentum: The momentum factor, from 0 to just below 1.
        weight_decay: The L2 penalty, which is added to the gradient of every parameter.
    """

    lr: float = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if not (self.lr >= 0 and self.weight_decay >= 0 and 0 <= self.momentum < 1):
            raise UserError(f"{self}: lr and weight_decay must not be negative, and momentum must be in [0, 1).")

    def _create(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, lr=self.lr, momentum=self.momentum, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class AdamW(Optimizer):
    """`torch.optim.AdamW`, with weight decay on matrices only.

    Args:
        lr: The peak learning rate, which the schedule multiplies.
        weight_decay: The decoupled weight decay. Biases, norm gains and other vectors or scalars do not decay.
        betas: The decay rates of the gradient's first and second moments.
        eps: Added to the denominator of the update.
    """

    lr: float = 1e-3
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        if not (self.lr >= 0 and self.weight_decay >= 0 and all(0 <= beta < 1 for beta in self.betas)):
            raise UserError(f"{self}: lr and weight_decay must not be negative, and betas must be in [0, 1).")

    def _groups(self, parameters: list[nn.Parameter]) -> Groups:
        return [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]

    def _create(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, lr=self.lr, betas=self.betas, eps=self.eps, fused=fused)


@dataclass(frozen=True)
class Muon(AdamW):
    """Muon (Jordan et al. 2024) for matrices of at least 8 x 8 and stacks of them, and AdamW for the other parameters.

    Muon orthogonalises each matrix's momentum. Its update is scaled so that AdamW's learning rates suit it.

    Args:
        lr: The peak learning rate, which the schedule multiplies.
        weight_decay: The decoupled weight decay. Biases, norm gains and other vectors or scalars do not decay.
        betas: AdamW's decay rates. The first is also Muon's momentum.
        eps: Added to the denominator of AdamW's update.
    """

    betas: tuple[float, float] = (0.9, 0.99)

    def _groups(self, parameters: list[nn.Parameter]) -> Groups:
        return _with_matrices(self, parameters, [each for each in parameters if _is_matrix(each)])

    def _create(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        return MuonWithAdamW(groups, lr=self.lr, betas=self.betas, eps=self.eps, fused=fused)


@dataclass(frozen=True)
class SOAP(AdamW):
    """SOAP (Vyas et al. 2024) for matrices with 8 to 1,024 rows and columns, and AdamW for the other parameters.

    SOAP is Adam along the principal axes of each matrix's gradients. It needs fewer steps and fewer labels than Muon
    on potentials. For a matrix of m x n it keeps 2 (m² + n²) numbers more than AdamW does.

    Args:
        lr: The peak learning rate, which the schedule multiplies.
        weight_decay: The decoupled weight decay. Biases, norm gains and other vectors or scalars do not decay.
        betas: The decay rates of the first and second moments. The second is also that of the covariances.
        eps: Added to the denominator of the update.
    """

    betas: tuple[float, float] = (0.95, 0.98)

    def _groups(self, parameters: list[nn.Parameter]) -> Groups:
        matrices = [each for each in parameters if _is_matrix(each) and max(each.shape[-2:]) <= MAX_SIDE]
        return _with_matrices(self, parameters, matrices)

    def _create(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        return SoapWithAdamW(groups, lr=self.lr, betas=self.betas, eps=self.eps, fused=fused)


def _is_matrix(parameter: nn.Parameter) -> bool:
    """A stack of matrices counts too."""
    return parameter.is_floating_point() and parameter.ndim in (2, 3) and min(parameter.shape[-2:]) >= 8


def _with_matrices(optimizer: AdamW, parameters: list[nn.Parameter], matrices: list[nn.Parameter]) -> Groups:
    chosen = set(matrices)
    others = AdamW._groups(optimizer, [each for each in parameters if each not in chosen])
    return [{"params": matrices, "weight_decay": optimizer.weight_decay, "matrices": True}, *others]
