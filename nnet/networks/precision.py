"""Choosing the precision of part of a computation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from nnet import tf32


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast and TF32 off, for geometry and sums. Inputs that are already halved need a cast."""
    return _without_tf32(like) if tf32.is_enabled() else without_autocast(like)


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Let each operation on a tensor's device keep the type of its inputs."""
    device = like.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


@contextmanager
def _without_tf32(like: Tensor) -> Iterator[None]:
    with without_autocast(like), tf32.ExactProducts():
        yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Give this type to the tensors that a user's network creates without naming one."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
