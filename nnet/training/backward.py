"""The gradient of one global batch, the same however it is divided among processes and micro-batches."""

import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.training.collate import to_device
from nnet.training.compile.whole_step import WholeStep
from nnet.training.data.loaders import BadSample, Loader, LocalBatch, MicroBatch
from nnet.training.data.micro_batches import SampleCost, free_memory, is_out_of_memory
from nnet.training.distributed.context import DistributedContext, SharedError, sum_by_key
from nnet.training.distributed.flat_gradient import FlatGradient
from nnet.training.distributed.reducer import GradientReducer
from nnet.training.optim.amp import LossScale, autocast, matmul_precision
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
    """Raised on every rank, with the samples of each micro-batch that failed."""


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
        self, model: TrainableModel, loader: Loader, settings: Settings, distributed: DistributedContext
    ) -> None:
        self.model = model
        self.loader = loader
        self.settings = settings
        self.distributed = distributed
        self.flat = FlatGradient([])
        self._untrained: list[nn.Parameter] = []
        self._layout = 0
        self.device = device_of(model)
        self.scale = LossScale(settings.precision)
        self.whole_step: WholeStep | None = None

    def follow(self, trained: Sequence[nn.Parameter], unused_stay_none: bool) -> None:
        """Compute the gradient of these parameters from now on."""
        self.flat = FlatGradient(trained, unused_stay_none)
        vars(self).pop("_reducer", None)
        chosen = set(trained)
        self._untrained = [each for each in self.model.parameters() if each.requires_grad and each not in chosen]
        self._layout = zlib.crc32(bytes(each in chosen for each in self.model.parameters()))

    @cached_property
    def _reducer(self) -> GradientReducer:
        # A whole step gives all gradients at once. Where samples interact, the backward pass may have collectives of
        # its own, and the ranks would not agree on where the buckets come between them.
        overlaps = self.whole_step is None and not self.model.samples_interact
        return GradientReducer(self.flat, self.distributed, overlaps)

    def compute(self, step: int) -> BackwardResult:
        """Compute the gradient of a step, counted from 0. Every rank gets the same norm and the same fault."""
        while True:
            try:
                return self._accumulate(self.loader.load(step), step)
            except _OutOfMemory as shortage:
                failed = shortage.args
            free_memory()
            try:
                self.loader.budget.lower(failed, f"at step {step + 1}")
            except UserError as error:
                raise SharedError(str(error)) from None

    def _accumulate(self, local_batch: LocalBatch, step: int) -> BackwardResult:
        micro_batches = local_batch.micro_batches
        budget = self.loader.budget
        too_large = budget.exceeded_by(
            sample_cost for micro_batch in micro_batches for sample_cost in micro_batch.sample_costs
        )
        own_counts = sum_by_key(micro_batch.counts for micro_batch in micro_batches)
        reports = self.distributed.all_gather((local_batch.error, own_counts, too_large, self._layout))
        if any(layout != self._layout for *_, layout in reports):
            raise UserError(
                f"at step {step + 1}, the processes train different parameters. "
                "Freeze and release them on every process, not only where run.is_main."
            )
        for error, _, too_large, _ in reports:
            if isinstance(error, BadSample):
                return BackwardResult(fault=str(error))
            if error:
                raise SharedError(str(error))
            budget.warn_of_oversized(too_large)
        counts = sum_by_key(counts for _, counts, _, _ in reports)

        scale = self.scale.value
        while True:
            terms = self._backward(micro_batches, counts, step, scale)
            totals = self._all_reduce(terms, scale)
            self.loader.prepare(step + 1)  # while a GPU is still at work
            loss, norm = totals.tolist()  # the one point of a step that waits for the device
            if math.isfinite(loss) and math.isfinite(norm):
                self.scale.update(scale)
                return BackwardResult(sum_by_key(terms), norm)
            if scale <= 1 or not math.isfinite(loss):
                return BackwardResult(
                    fault=self._describe_non_finite(micro_batches, terms, "gradient" if math.isfinite(loss) else "loss")
                )
            scale /= 2

    def _backward(
        self, micro_batches: Sequence[MicroBatch], counts: Mapping[str, float], step: int, scale: float
    ) -> list[Terms]:
        """Leave this process's part of the gradient on the parameters, and return each micro-batch's losses."""
        reducer = self._reducer  # its memory is taken before the activations'
        self.flat.clear()
        for parameter in self._untrained:
            parameter.grad = None
        terms: list[Terms] = []
        failed: list[SampleCost] = []
        for number, micro_batch in enumerate(micro_batches):
            seed_everything(derive_seed(self.settings.seed, "step", step, self.distributed.rank, number))
            is_last = number == len(micro_batches) - 1
            try:
                with matmul_precision(self.settings.precision):
                    terms.append(self._backward_micro_batch(micro_batch.batch, counts, scale, is_last))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failed = micro_batch.sample_costs
                break
        if reducer.agree_on_shortage(bool(failed)):
            raise _OutOfMemory(*filter(None, self.distributed.all_gather(failed)))
        self.loader.budget.note_success()
        return terms

    def _backward_micro_batch(self, batch: Any, counts: Mapping[str, float], scale: float, is_last: bool) -> Terms:
        batch = to_device(batch, self.device)
        if self.whole_step is not None and (traced := self.whole_step.backward(batch, counts, scale)) is not None:
            return traced
        with autocast(self.device, self.settings.precision):
            sums = checked_losses(self.model, batch)
        terms = {name: total / (counts.get(name, counts[SAMPLES]) or 1) for name, total in sums.items()}
        loss: Any = sum(terms.values())
        if isinstance(loss, Tensor) and loss.requires_grad:
            with self._reducer.watching() if is_last else nullcontext():
                (loss * scale).backward()
        return {name: term.detach() for name, term in terms.items()}

    def _all_reduce(self, terms: Sequence[Terms], scale: float) -> Tensor:
        """Sum the gradient over the ranks, and return the loss and the gradient's norm."""
        loss = self._reducer.all_reduce_(sum(sum_by_key(terms).values()))
        if scale != 1:
            self.flat.scale(1 / scale)
        return torch.stack([loss, self.flat.norm()])

    def _describe_non_finite(self, micro_batches: Sequence[MicroBatch], terms: Sequence[Terms], subject: str) -> str:
        """Name the samples of the micro-batches whose loss is not finite, or else all."""
        suspects = [
            sample_cost.name
            for micro_batch, losses in zip(micro_batches, terms, strict=True)
            if subject == "gradient" or not all(map(math.isfinite, losses.values()))
            for sample_cost in micro_batch.sample_costs
        ]
        names = [name for each in self.distributed.all_gather(suspects) for name in each]
        more = f"; and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
        return f"the {subject} is not finite on {'; '.join(names[:MAX_NAMED]) or 'this batch'}{more}."
