"""Noticing an output that broadcasts against its target, as [n, 1] does against [n], which gives n x n errors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENTWISE = {"sub", "rsub", "subtract", "add", "mul", "div", "eq", "ne", "gt", "lt", "ge", "le", "isclose"}
_LOSSES = {"mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "kl_div", "poisson_nll_loss", "gaussian_nll_loss"}


class BroadcastWatch(TorchFunctionMode):
    """Notes the shapes in the first operation that pairs every row of an output with every row of a target.

    `is_output` tells the two apart. An operation between two outputs or two targets is taken to be meant.
    """

    def __init__(self, is_output: Callable[[Tensor], bool] = lambda tensor: tensor.requires_grad) -> None:
        super().__init__()
        self.is_output = is_output
        self.found: str | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if self.found is None and len(args) >= 2 and all(isinstance(each, Tensor) for each in args[:2]):
            first, second = args[:2]
            if name in _LOSSES and first.shape != second.shape and _enlarges(first, second):
                self._note(first, second)
            elif name in _ELEMENTWISE and self.is_output(first) != self.is_output(second) and _crosses(first, second):
                self._note(*((first, second) if self.is_output(first) else (second, first)))
        return function(*args, **(kwargs or {}))

    def _note(self, output: Tensor, target: Tensor) -> None:
        self.found = (
            f"an output of shape {list(output.shape)} meets a target of shape {list(target.shape)}, "
            f"and they broadcast to {list(torch.broadcast_shapes(output.shape, target.shape))}"
        )


def _broadcast_size(first: Tensor, second: Tensor) -> int:
    try:
        return torch.broadcast_shapes(first.shape, second.shape).numel()
    except RuntimeError:  # the operation itself will say so
        return 0


def _enlarges(output: Tensor, target: Tensor) -> bool:
    """A target that is one number for all may be meant. Otherwise the two must have a value for each other's."""
    return target.numel() > 1 and _broadcast_size(output, target) > min(output.numel(), target.numel())


def _crosses(first: Tensor, second: Tensor) -> bool:
    sizes = [[size for size in each.shape if size != 1] for each in (first, second)]
    return first.ndim != second.ndim and sizes[0] == sizes[1] and _broadcast_size(first, second) > first.numel()
