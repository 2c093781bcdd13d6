"""The gradient all-reduce. Gradients live in one flat tensor per dtype, so that it and clipping are one call each."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnet.training.distributed.context import DistributedContext

LONGEST_SUM = 2**18


class FlatGradient:
    """An unused parameter gets zeros, so it fares the same whichever rank had which samples.

    With `unused_stay_none`, one that no rank used has no gradient, as in a plain loop. Optimisers then pass it over.
    """

    def __init__(self, trained: Sequence[nn.Parameter], unused_stay_none: bool = False) -> None:
        self.unused_stay_none = unused_stay_none
        self._buckets: list[Tensor] = []  # one number for the loss, then the gradient
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in trained):
            alike = [parameter for parameter in trained if parameter.dtype == dtype]
            sizes = [parameter.numel() for parameter in alike]
            self._buckets.append(alike[0].new_zeros(1 + sum(sizes)))
            for parameter, part in zip(alike, self._buckets[-1][1:].split(sizes), strict=True):
                strides = torch.empty_like(parameter, device="meta").stride()
                self._views.append((parameter, part.as_strided(parameter.shape, strides)))
        self._tensors = [bucket[1:] for bucket in self._buckets]

    def clear(self) -> None:
        torch._foreach_zero_(self._buckets)
        for parameter, view in self._views:
            start = None if self.unused_stay_none else view
            if parameter.grad is not start:
                parameter.grad = start

    def _collect(self, distributed: DistributedContext) -> None:
        """Move the gradients that autograd made into the buckets."""
        used = distributed.all_reduce_max(*(parameter.grad is not None for parameter, _ in self._views))
        for (parameter, view), is_used in zip(self._views, used, strict=True):
            if parameter.grad is not None:
                view.add_(parameter.grad)  # which also takes a sparse one
            parameter.grad = view if is_used else None

    def all_reduce_(self, distributed: DistributedContext, loss: Tensor | float) -> Tensor:
        """Sum the gradient over the ranks, and return the sum of their losses, which travels in the same bucket."""
        if self.unused_stay_none:
            self._collect(distributed)
        self._buckets[0][0] = loss
        for bucket in self._buckets:
            distributed.all_reduce_sum_(bucket)
        return self._buckets[0][0].real

    def scale(self, factor: float) -> None:
        torch._foreach_mul_(self._tensors, factor)

    def norm(self) -> Tensor:
        # One sum over all would lose digits on a CPU.
        parts = [part for tensor in self._tensors for part in tensor.split(LONGEST_SUM)]
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))
