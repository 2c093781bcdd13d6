"""Muon (Jordan et al. 2024): momentum, with each matrix's update orthogonalised.

torch's own rounds to bfloat16, which would make the result depend on the number of processes,
and takes one matrix at a time.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from nnet.training.optim.matrices import MatricesAndAdamW

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al.'s quintic, which takes singular values to about 1
ITERATIONS = 5
ADAMW_RMS = 0.2  # of a typical AdamW update; matching it lets one learning rate serve both (Liu et al. 2025)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Approximate U Vᵀ for each U S Vᵀ in [matrices, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class MuonWithAdamW(MatricesAndAdamW):
    def _step_matrices(self, group: dict[str, Any]) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for parameter in group["params"]:
            if not self.state[parameter]:
                self.state[parameter].update(momentum=torch.zeros_like(parameter), step=torch.zeros(()))
            by_shape[parameter.shape[-2:]].append(parameter)
        momentum = group["betas"][0]
        torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
        for shape, parameters in by_shape.items():
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            averages = [self.state[parameter]["momentum"] for parameter in parameters]
            torch._foreach_lerp_(averages, gradients, 1 - momentum)
            nesterov = _one_stack(gradients).lerp_(_one_stack(averages), momentum)
            stacks = orthogonalise(nesterov).split([parameter.shape[:-2].numel() for parameter in parameters])
            updates = [stack.view_as(parameter) for stack, parameter in zip(stacks, parameters, strict=True)]
            torch._foreach_add_(parameters, updates, alpha=-group["lr"] * ADAMW_RMS * max(shape) ** 0.5)


def _one_stack(tensors: list[Tensor]) -> Tensor:
    """Join matrices and stacks of matrices, all with the same rows and columns."""
    return torch.cat([tensor.reshape(-1, *tensor.shape[-2:]) for tensor in tensors])
