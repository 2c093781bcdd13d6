"""The gradient of one global batch, the same however it is divided among processes and passes."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nnet.errors import UserError
from nnet.training.batches import to_device
from nnet.training.loaders import SAMPLES, Loaded, device_of
from nnet.training.processes import Processes, add_into
from nnet.training.randomness import derive_seed, seed_everything
from nnet.training.task import Task


def checked_losses(model: Task, batch: Any) -> Mapping[str, Tensor]:
    losses = model.losses(batch)
    if not isinstance(losses, Mapping) or not all(
        isinstance(loss, Tensor) and loss.ndim == 0 for loss in losses.values()
    ):
        raise UserError(
            f"{type(model).__name__}.losses must return a dict of single numbers, each a sum over the batch: "
            "{'error': (prediction - label).abs().sum()}, say."
        )
    return losses


class _Objective(nn.Module):
    """Computes the loss inside `forward`, because DDP only synchronises what passes through there."""

    def __init__(self, model: Task) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any, counts: Mapping[str, float], factor: int) -> tuple[Tensor, dict[str, Tensor]]:
        sums = {} if batch is None else checked_losses(self.model, batch)
        terms = {name: total / (counts.get(name, counts[SAMPLES]) or 1) for name, total in sums.items()}
        loss: Any = sum(terms.values())
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            # With nothing to learn from, a rank still has to join the others' reduction.
            loss = sum(parameter.flatten()[:0].sum() for parameter in self.parameters())
        return loss * factor, {name: term.detach() for name, term in terms.items()}


class Gradients:
    def __init__(self, model: Task, processes: Processes, seed: int) -> None:
        self.processes, self.seed, self.device = processes, seed, device_of(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.objective: nn.Module = _Objective(model)
        if processes.size > 1:
            self.objective = DistributedDataParallel(self.objective, find_unused_parameters=True)
            self.objective.broadcast_buffers = False

    def accumulate(self, loaded: Loaded, step: int) -> dict[str, Tensor]:
        """Leave the batch's gradient on the parameters, and return this process's part of each loss."""
        counts = self.processes.add_up(loaded.total_counts())
        pieces = loaded.pieces or [None]
        losses: dict[str, Tensor] = {}
        for parameter in self.parameters:
            parameter.grad = None
        for number, batch in enumerate(pieces, start=1):
            seed_everything(derive_seed(self.seed, "step", step, self.processes.rank, number))
            hold = isinstance(self.objective, DistributedDataParallel) and number < len(pieces)
            with self.objective.no_sync() if hold else nullcontext():  # type: ignore[operator]
                # DDP averages over ranks, and the terms are already divided by global counts.
                loss, terms = self.objective(to_device(batch, self.device), counts, self.processes.size)
                loss.backward()
            add_into(losses, terms)
        # An unused parameter must fare the same whether or not an idle rank gave it a gradient of zero.
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return losses
