"""All gradients in one tensor per type, so that clearing, adding over ranks and clipping are one operation each."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from nnet.training.distributed.context import DistributedContext

LONGEST_SUM = 2**18


class FlatGradient:
    """An unused parameter gets zeros, so it fares the same whichever rank had which samples."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._messages: list[Tensor] = []  # a spare number, then the gradient
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in trained):
            alike = [parameter for parameter in trained if parameter.dtype == dtype]
            sizes = [parameter.numel() for parameter in alike]
            self._messages.append(alike[0].new_zeros(1 + sum(sizes)))
            for parameter, part in zip(alike, self._messages[-1][1:].split(sizes), strict=True):
                strides = torch.empty_like(parameter, device="meta").stride()
                self._views.append((parameter, part.as_strided(parameter.shape, strides)))
        self._tensors = [message[1:] for message in self._messages]

    def clear(self) -> None:
        torch._foreach_zero_(self._messages)
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view

    def add_over(self, processes: DistributedContext, loss: Tensor | float) -> Tensor:
        """Add the gradient over the ranks, and return the sum of their losses, which travels with it."""
        self._messages[0][0] = loss
        for message in self._messages:
            processes.all_reduce_sum_(message)
        return self._messages[0][0].real

    def scale(self, factor: float) -> None:
        torch._foreach_mul_(self._tensors, factor)

    def norm(self) -> Tensor:
        # One sum over all would lose digits on a CPU.
        parts = [part for tensor in self._tensors for part in tensor.split(LONGEST_SUM)]
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))
