"""Numbers from the host, as tensors beside others."""

from typing import Any

import torch
from torch import Tensor


def constant(values: Any, like: Tensor) -> Tensor:
    """As `like.new_tensor(values)`, which on a GPU waits for every kernel that is queued. This does not."""
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)
