"""The gradient of one global batch, the same however it is divided among processes and passes.

Gradients are added over the ranks once, after all have finished their passes. `DistributedDataParallel` would start
during the last pass, and a rank that ran out of memory there could never rejoin the others.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nnet.errors import UserError
from nnet.training.collate import to_device
from nnet.training.data.loaders import BadSample, Loader, LocalBatch, MicroBatch
from nnet.training.data.micro_batches import SampleCost, free_memory, is_out_of_memory
from nnet.training.distributed.context import DistributedContext, SharedError, added
from nnet.training.distributed.flat_gradient import FlatGradient
from nnet.training.optim.amp import LossScale, autocast
from nnet.training.protocol import SAMPLES, TrainableModel, device_of
from nnet.training.seeding import derive_seed, seed_everything
from nnet.training.settings import Settings

MAX_NAMED = 64  # samples, in the message about a skipped step

Terms = dict[str, Tensor]


@dataclass(frozen=True)
class BackwardResult:
    """The gradient itself is on the parameters. It must not be used if there is a `fault`."""

    losses: Terms = field(default_factory=dict)  # this process's part of each
    norm: float = math.nan
    fault: str | None = None


class _OutOfMemory(Exception):
    """Raised on every rank, with the samples of each pass that failed."""


def checked_losses(model: TrainableModel, batch: Any) -> Mapping[str, Tensor]:
    losses = model.losses(batch)
    if not isinstance(losses, Mapping) or not all(
        isinstance(loss, Tensor) and loss.ndim == 0 for loss in losses.values()
    ):
        raise UserError(
            f"{type(model).__name__}.losses must return a dict of single numbers, each a sum over the batch: "
            "{'error': (prediction - label).abs().sum()}, say."
        )
    return losses


class GradientAccumulator:
    def __init__(
        self, model: TrainableModel, loader: Loader, settings: Settings, processes: DistributedContext
    ) -> None:
        self.model, self.loader, self.settings, self.processes = model, loader, settings, processes
        self.flat = FlatGradient(model.parameters())
        self.device, self.scale = device_of(model), LossScale(settings.precision)

    def compute(self, step: int) -> BackwardResult:
        """Compute the gradient of a step, counted from 0. Every rank gets the same norm and the same fault."""
        while True:
            try:
                return self._of(self.loader.load(step), step)
            except _OutOfMemory as shortage:
                failed = shortage.args
            free_memory()
            try:
                self.loader.budget.lower(failed, f"at step {step + 1}")
            except UserError as error:
                raise SharedError(str(error)) from None

    def _of(self, loaded: LocalBatch, step: int) -> BackwardResult:
        pieces, budget = loaded.pieces, self.loader.budget
        too_large = budget.exceeded_by(weight for piece in pieces for weight in piece.weights)
        reports = self.processes.all_gather((loaded.error, added(piece.counts for piece in pieces), too_large))
        for error, _, too_large in reports:
            if isinstance(error, BadSample):
                return BackwardResult(fault=str(error))
            if error:
                raise SharedError(str(error))
            budget.name_too_large(too_large)
        counts = added(counts for _, counts, _ in reports)

        scale = self.scale.value
        while True:
            terms = self._backward(pieces, counts, step, scale)
            totals = self._combine(terms, scale)
            self.loader.prepare(step + 1)  # while a GPU is still at work
            loss, norm = totals.tolist()  # the one point of a step that waits for the device
            if math.isfinite(loss) and math.isfinite(norm):
                self.scale.worked(scale)
                return BackwardResult(added(terms), norm)
            if scale <= 1 or not math.isfinite(loss):
                return BackwardResult(fault=self._blame(pieces, terms, "gradient" if math.isfinite(loss) else "loss"))
            scale /= 2

    def _backward(
        self, pieces: Sequence[MicroBatch], counts: Mapping[str, float], step: int, scale: float
    ) -> list[Terms]:
        """Leave this process's part of the gradient on the parameters, and return each piece's part of the losses."""
        self.flat.clear()
        terms: list[Terms] = []
        failed: list[SampleCost] = []
        for number, piece in enumerate(pieces):
            seed_everything(derive_seed(self.settings.seed, "step", step, self.processes.rank, number))
            try:
                terms.append(self._one_pass(piece.batch, counts, scale))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failed = piece.weights
                break
        if any(self.processes.all_reduce_max(bool(failed))):
            raise _OutOfMemory(*filter(None, self.processes.all_gather(failed)))
        self.loader.budget.sufficed()
        return terms

    def _one_pass(self, batch: Any, counts: Mapping[str, float], scale: float) -> Terms:
        with autocast(self.device, self.settings.precision):
            sums = checked_losses(self.model, to_device(batch, self.device))
        terms = {name: total / (counts.get(name, counts[SAMPLES]) or 1) for name, total in sums.items()}
        loss: Any = sum(terms.values())
        if isinstance(loss, Tensor) and loss.requires_grad:
            (loss * scale).backward()
        return {name: term.detach() for name, term in terms.items()}

    def _combine(self, terms: Sequence[Terms], scale: float) -> Tensor:
        """Add the gradient over the ranks, and return the loss and the gradient's norm."""
        loss = self.flat.add_over(self.processes, sum(added(terms).values()))
        if scale != 1:
            self.flat.scale(1 / scale)
        return torch.stack([loss, self.flat.norm()])

    def _blame(self, pieces: Sequence[MicroBatch], terms: Sequence[Terms], subject: str) -> str:
        """Name the samples of the passes whose loss is not finite, or else all."""
        suspects = [
            weight.name
            for piece, losses in zip(pieces, terms, strict=True)
            if subject == "gradient" or not all(map(math.isfinite, losses.values()))
            for weight in piece.weights
        ]
        names = [name for each in self.processes.all_gather(suspects) for name in each]
        more = f"; and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
        return f"the {subject} is not finite on {'; '.join(names[:MAX_NAMED]) or 'this batch'}{more}."
