"""SOAP (Vyas et al. 2024): Adam in the eigenvectors of the covariances of a matrix gradient's rows and columns.

Eigenvectors are arbitrary where a gradient has less than full rank, and Adam would make full steps of the rounding
errors there. So the axes start as the matrix's own and only ever turn smoothly, and Adam's denominator has a floor.
"""

from typing import Any

import torch
from torch import Tensor

from nnet.training.optim.matrices import MatricesAndAdamW

MAX_SIDE = 1024  # of a matrix: its covariances grow with the square of this, and their QR with the cube
EARLY_STEPS = 100  # during which the axes are updated more often
COVARIANCE_PERIOD = 2  # steps
AXES_PERIOD = 20  # steps
DAMPING = 1e-5  # of a covariance's trace: axes that have less of it stay as they are
FLOOR = 1e-3  # of the gradient's RMS


class SoapWithAdamW(MatricesAndAdamW):
    """Both of Adam's moments are kept along the axes. The covariances decay as the second moment does."""

    def _step_matrices(self, group: dict[str, Any]) -> None:
        parameters = group["params"]
        states = [self.state[each] or self._start(each) for each in parameters]
        gradients = [_stack(each.grad) for each in parameters]
        first, second = group["betas"]
        for state in states:
            state["updates"] += 1  # a plain number, since `step` may be on the device
        steps = [state["updates"] for state in states]
        for state, gradient, step in zip(states, gradients, steps, strict=True):
            if step <= EARLY_STEPS or step % COVARIANCE_PERIOD == 0:
                state["row_covariance"].baddbmm_(gradient, gradient.mT, beta=second, alpha=1 - second)
                state["column_covariance"].baddbmm_(gradient.mT, gradient, beta=second, alpha=1 - second)

        rotated = [_onto_axes(gradient, state) for gradient, state in zip(gradients, states, strict=True)]
        means = [state["mean"] for state in states]
        squares = [state["square"] for state in states]
        torch._foreach_lerp_(means, rotated, 1 - first)
        torch._foreach_mul_(rotated, rotated)
        torch._foreach_lerp_(squares, rotated, 1 - second)
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        for parameter, state, step in zip(parameters, states, steps, strict=True):
            square = state["square"]
            spread = square.add(square.mean(), alpha=FLOOR**2).sqrt_().add_(group["eps"])
            rate = group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step)
            update = torch.bmm(state["row_axes"], state["mean"] / spread)
            _stack(parameter).baddbmm_(update, state["column_axes"].mT, alpha=-rate)
            if step % (AXES_PERIOD if step > EARLY_STEPS else 2) == 0:
                _turn_axes(state)

    def _start(self, parameter: Tensor) -> dict[str, Any]:
        like = _stack(parameter)
        state = self.state[parameter]
        state.update(step=torch.zeros(()), updates=0, mean=torch.zeros_like(like), square=torch.zeros_like(like))
        for side, size in zip(("row", "column"), like.shape[1:], strict=True):
            state[f"{side}_covariance"] = like.new_zeros(len(like), size, size)
            state[f"{side}_axes"] = torch.eye(size, dtype=like.dtype, device=like.device).repeat(len(like), 1, 1)
        return state


def _stack(matrices: Tensor) -> Tensor:
    return matrices if matrices.ndim == 3 else matrices[None]


def _onto_axes(matrices: Tensor, state: dict[str, Any]) -> Tensor:
    return torch.bmm(torch.bmm(state["row_axes"].mT, matrices), state["column_axes"])


def _turn_axes(state: dict[str, Any]) -> None:
    """Take one step of orthogonal iteration towards the eigenvectors, and carry the moments along."""
    turns = []
    for side in ("row", "column"):
        covariance, axes = state[f"{side}_covariance"], state[f"{side}_axes"]
        trace = covariance.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]
        scaled = covariance / trace.clamp(min=torch.finfo(trace.dtype).tiny)
        turned = torch.linalg.qr(torch.baddbmm(axes, scaled, axes, beta=DAMPING)).Q.contiguous()
        turns.append(torch.bmm(axes.mT, turned))
        state[f"{side}_axes"] = turned
    rows, columns = turns
    state["mean"] = rows.mT @ state["mean"] @ columns
    state["square"] = rows.mT.square() @ state["square"] @ columns.square()
