"""Optimisers with `train()` and `eval()`, such as the schedule-free ones. They evaluate other weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


class OptimizerModes:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._evaluating = False
        optimizer.train()

    @staticmethod
    def exist_in(optimizer: Any) -> bool:
        return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """`train()` undoes `eval()` only to rounding. The bits are put back, so that validating changes no result."""
        if self._evaluating:
            yield
            return
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        trained = [parameter.detach().clone() for parameter in parameters]
        self.optimizer.eval()
        self._evaluating = True
        try:
            yield
        finally:
            self._evaluating = False
            self.optimizer.train()
            with torch.no_grad():
                torch._foreach_copy_(parameters, trained)


def evaluation_weights(modes: OptimizerModes | None) -> AbstractContextManager[None]:
    return nullcontext() if modes is None else modes.evaluating()
