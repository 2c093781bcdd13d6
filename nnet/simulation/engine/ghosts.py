"""Ghosts: sources that another process owns. Their features are fetched after each block, also in compiled code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor


class Ghosts(Protocol):
    """Features are [components, atoms, channels]. All processes call these together."""

    owned: int  # the atoms before the ghosts

    def fetch(self, x: Tensor) -> Tensor:
        """Return the ghosts' features, given those of the owned atoms."""

    def hand_back(self, of_ghosts: Tensor, of_owned: Tensor) -> None:
        """Send the gradients by the ghosts' features to their owners, and add what arrives to `of_owned`."""


# Compiled code passes only tensors to an operator, and a GPU's backward pass has a thread of its own.
_current: list[Ghosts | None] = [None]


@contextmanager
def exchanging(ghosts: Ghosts | None) -> Iterator[None]:
    _current[0] = ghosts
    try:
        yield
    finally:
        _current[0] = None


def has_ghosts() -> bool:
    return _current[0] is not None


def _extend(x: Tensor, sources: int) -> Tensor:
    if (ghosts := _current[0]) is None:
        return x.clone(memory_format=torch.contiguous_format)
    own = x[:, : ghosts.owned]
    fetched = ghosts.fetch(own)
    padding = x.new_zeros(len(x), sources - ghosts.owned - fetched.shape[1], x.shape[2])
    return torch.cat([own, fetched, padding], dim=1)


def without_ghosts(gradient: Tensor, targets: int) -> Tensor:
    """Turn a gradient by the sources' features into one by the targets'."""
    result = gradient[:, :targets].clone(memory_format=torch.contiguous_format)
    if (ghosts := _current[0]) is not None:
        result[:, ghosts.owned :] = 0
        ghosts.hand_back(gradient[:, ghosts.owned :], result)
    return result


# `torch.library.custom_op` would add a tenth of a millisecond to each call.
for _name, _function in (("nnet::with_ghosts", _extend), ("nnet::without_ghosts", without_ghosts)):
    torch.library.define(_name, "(Tensor x, SymInt atoms) -> Tensor")
    torch.library.impl(_name, "default", _function)
    torch.library.register_fake(_name, lambda x, atoms: x.new_empty(x.shape[0], atoms, x.shape[2]))


class _WithGhosts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, sources: int) -> Tensor:
        context.targets = x.shape[1]
        return torch.ops.nnet.with_ghosts(x, sources)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.nnet.without_ghosts(gradient, context.targets), None


def with_ghosts(x: Tensor, sources: int) -> Tensor:
    """Extend the targets' features to all sources."""
    return _WithGhosts.apply(x, sources)
