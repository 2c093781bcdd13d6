"""Activation checkpointing: the hot blocks keep only their inputs, and run again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from nnet.training.compile.blocks import replaced
from nnet.training.protocol import TrainableModel


def _recomputing(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **named)
    return checkpoint(partial(forward, **named), *arguments, use_reentrant=False)


@contextmanager
def recomputed(model: TrainableModel, enabled: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        for block in model.hot_blocks() if enabled else ():
            stack.enter_context(replaced(block, "forward", partial(_recomputing, block.forward)))
        yield
