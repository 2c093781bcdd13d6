"""Gradients live in one flat tensor per dtype, so that clipping is one call, and a bucket of them is a slice."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

LONGEST_SUM = 2**18


class Bucket(NamedTuple):
    """Consecutive parameters, whose gradients are all-reduced together."""

    values: Tensor
    views: list[tuple[nn.Parameter, Tensor]]  # each parameter's part of the values

    @classmethod
    def of_zeros(cls, parameters: Sequence[nn.Parameter], spare: int) -> "Bucket":
        """Leave `spare` numbers before the first parameter's."""
        sizes = [parameter.numel() for parameter in parameters]
        bucket = cls(parameters[0].new_zeros(spare + sum(sizes)), [])
        for parameter, part in zip(parameters, bucket.values[spare:].split(sizes), strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            # With `data`, each view counts only its own writes.
            bucket.views.append((parameter, part.as_strided(parameter.shape, strides).data))
        return bucket

    @property
    def spare(self) -> int:
        return len(self.values) - sum(view.numel() for _, view in self.views)

    def zeros_like(self) -> "Bucket":
        return Bucket.of_zeros([parameter for parameter, _ in self.views], self.spare)

    def collect(self) -> None:
        """Take the values of gradients that autograd put elsewhere. The bucket must hold zeros."""
        for parameter, view in self.views:
            if parameter.grad is not None:
                view.add_(parameter.grad)  # which also takes a sparse one

    def split(self, size: int) -> list["Bucket"]:
        """Cut after each parameter that brings a part to `size` bytes."""
        parts = []
        start = first = 0
        end = self.spare
        for count, (_, view) in enumerate(self.views, 1):
            end += view.numel()
            if (end - start) * view.element_size() >= size or count == len(self.views):
                parts.append(Bucket(self.values[start:end], self.views[first:count]))
                start = end
                first = count
        return parts


class FlatGradient:
    """An unused parameter gets zeros, so it fares the same whichever rank had which samples.

    With `unused_stay_none`, one that no rank used has no gradient, as in a plain loop. Optimisers then pass it over.
    """

    def __init__(self, trained: Sequence[nn.Parameter], unused_stay_none: bool = False) -> None:
        self.unused_stay_none = unused_stay_none
        self.by_dtype = [  # each has one number for the loss, then the gradient
            Bucket.of_zeros([parameter for parameter in trained if parameter.dtype == dtype], spare=1)
            for dtype in dict.fromkeys(parameter.dtype for parameter in trained)
        ]
        self.views = [each for bucket in self.by_dtype for each in bucket.views]
        self._tensors = [bucket.values[1:] for bucket in self.by_dtype]

    def clear(self) -> None:
        torch._foreach_zero_([bucket.values for bucket in self.by_dtype])
        for parameter, view in self.views:
            start = None if self.unused_stay_none else view
            if parameter.grad is not start:
                parameter.grad = start

    def scale(self, factor: float) -> None:
        torch._foreach_mul_(self._tensors, factor)

    def norm(self) -> Tensor:
        # One sum over all would lose digits on a CPU.
        parts = [part for tensor in self._tensors for part in tensor.split(LONGEST_SUM)]
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))
