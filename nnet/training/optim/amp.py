"""Mixed precision."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from nnet import tf32

log = logging.getLogger(__name__)

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

FIRST_SCALE = 2.0**16
STEPS_BEFORE_DOUBLING = 2000


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Run a forward pass in this precision."""
    if precision in _HALF_TYPES:
        return torch.autocast(device.type, _HALF_TYPES[precision])
    return matmul_precision(precision)


def matmul_precision(precision: str) -> AbstractContextManager[Any]:
    """Run a backward pass or compiled code in this precision. They inherit the forward pass's types, but not TF32."""
    return tf32.enabled() if precision == "tf32" else nullcontext()


def warn_of_unsupported(device: torch.device, precision: str) -> None:
    if precision == "tf32" and not tf32.is_supported(device):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        log.warning("precision tf32 has no effect on %s: matrix products stay in float32.", name)


class LossScale:
    """Keeps small float16 gradients from vanishing (Micikevicius et al. 2018).

    torch's `GradScaler` drops the batch whose gradient overflows. Here that step is taken again at half the scale.
    """

    def __init__(self, precision: str) -> None:
        self.enabled = precision == "fp16"
        self.value = FIRST_SCALE if self.enabled else 1.0
        self._good_steps = 0

    def update(self, value: float) -> None:
        """Take the scale at which a step gave a finite gradient."""
        self.value, self._good_steps = value, self._good_steps + 1 if value == self.value else 0
        if self.enabled and self._good_steps >= STEPS_BEFORE_DOUBLING:
            self.value = 2 * value
            self._good_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.value, "good_steps": self._good_steps} if self.enabled else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.enabled and state:
            self.value = state["scale"]
            self._good_steps = state["good_steps"]
