"""An exponential moving average of the weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nnet.errors import UserError

NamedTensors = Iterable[tuple[str, Tensor]]


class EMA:
    def __init__(self, decay: float) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise UserError(f"ema_tau is the decay of the average, from 0 to just below 1 (0.999, say), not {decay!r}.")
        self.decay = float(decay)
        self.updates = 0
        self.weights: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self, parameters: NamedTensors) -> None:
        current, averages = self._pair(parameters)
        # The warm-up keeps the average to about the latest tenth of the run, so initial weights soon leave it.
        decay = min(self.decay, self.updates / (self.updates + 9))
        torch._foreach_lerp_(averages, current, 1 - decay)
        self.updates += 1

    @contextmanager
    def applied(self, parameters: NamedTensors) -> Iterator[None]:
        """Put the averages in place of the parameters, and the parameters back afterwards."""
        if not self.updates:
            yield
            return
        current, averages = self._pair(parameters)
        with torch.no_grad():
            raw = [tensor.clone() for tensor in current]
            torch._foreach_copy_(current, averages)
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(current, raw)

    def follow(self, parameters: NamedTensors) -> None:
        """Forget the averages of parameters that are gone or have another shape, so that those start again."""
        shapes = {name: parameter.shape for name, parameter in parameters}
        self.weights = {name: average for name, average in self.weights.items() if shapes.get(name) == average.shape}

    def _pair(self, parameters: NamedTensors) -> tuple[list[Tensor], list[Tensor]]:
        """List the parameters and their averages, which follow them to other devices and types."""
        current = dict(parameters)
        for name, parameter in current.items():
            average = self.weights.get(name)
            if average is None:
                self.weights[name] = parameter.detach().clone()
            elif average.dtype != parameter.dtype or average.device != parameter.device:
                self.weights[name] = average.to(parameter)
        return list(current.values()), [self.weights[name] for name in current]

    def state_dict(self) -> dict[str, Any]:
        return {"decay": self.decay, "updates": self.updates, "weights": self.weights}
