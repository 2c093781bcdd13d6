"""The gradient all-reduce, in buckets that start while the backward pass goes on.

Under `DistributedDataParallel`, a rank that ran out of memory in the backward pass could never rejoin the others. Here
every rank starts the same buckets in the same order whatever befalls it: one that fails, or has no samples, starts
those that are left at once. Only then do the ranks tell each other how they fared.

Earlier steps only suggest when a bucket is complete. So it travels as a copy, and is sent again if it changed later.
The sums are thus the same, bit for bit, with any overlap or none, and a checkpoint needs nothing from here.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from torch import Tensor

from nnet.training.distributed.context import DistributedContext
from nnet.training.distributed.flat_gradient import Bucket, FlatGradient

# A bucket's bytes are a fraction of the gradient's, between the sizes of DistributedDataParallel's first and others.
BUCKETS = 8
SMALLEST_BUCKET = 2**20
LARGEST_BUCKET = 25 * 2**20


@dataclass(eq=False)
class _Transfer:
    """A bucket that may start early. Gradients are counted in a step's last backward pass."""

    bucket: Bucket
    copy: Bucket
    expected: int = 0  # the most gradients that any rank has counted since memory last ran out
    arrived: int = 0
    last_arrival: int = 0  # its place among the gradients of all buckets
    is_irregular: bool = False  # once it had fewer than expected, it goes last, so as to hold up no other
    wait: Callable[[], None] | None = None  # set once it has started
    copied: list[tuple[Tensor | None, int]] = field(default_factory=list)  # the gradients as they were then
    is_outdated: bool = False

    def gradients(self) -> list[tuple[Tensor | None, int]]:
        """Return each gradient, with the number of writes to it."""
        gradients = (parameter.grad for parameter, _ in self.bucket.views)
        return [(each, 0 if each is None else each._version) for each in gradients]

    def has_changed(self) -> bool:
        pairs = zip(self.copied, self.gradients(), strict=True)
        return any(then is not now or writes_then != writes_now for (then, writes_then), (now, writes_now) in pairs)


class GradientReducer:
    """Each attempt at a step calls `watching` at most once, then `agree_on_shortage`, then `all_reduce_` if none."""

    def __init__(self, flat: FlatGradient, distributed: DistributedContext, overlaps: bool) -> None:
        self.flat = flat
        self.distributed = distributed
        self._buckets = flat.by_dtype
        self._transfers: list[_Transfer] = []
        if overlaps and distributed.world_size > 1:
            total = sum(bucket.values.nbytes for bucket in flat.by_dtype)
            size = min(max(total // BUCKETS, SMALLEST_BUCKET), LARGEST_BUCKET)
            self._buckets = [part for bucket in flat.by_dtype for part in bucket.split(size)]
            # The first carries the loss, and the first layers, whose gradients come last.
            self._transfers = [_Transfer(bucket, bucket.zeros_like()) for bucket in self._buckets[1:]]
        self._queue: list[_Transfer] = []  # those yet to start, in the order that the ranks agreed on
        self._arrivals = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Start the buckets as they fill. The hooks last no longer than the pass, so nothing else ever meets them."""
        with ExitStack() as hooks:
            for transfer in self._transfers:
                hook = partial(self._note_gradient, transfer)
                for parameter, _ in transfer.bucket.views:
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield
        for transfer in self._transfers:
            transfer.is_irregular |= transfer.arrived < transfer.expected

    def _note_gradient(self, transfer: _Transfer, _: Tensor) -> None:
        self._arrivals += 1
        transfer.arrived += 1
        transfer.last_arrival = self._arrivals
        while self._queue and self._queue[0].arrived >= self._queue[0].expected:
            self._start_next(is_wanted=True)

    def _start_next(self, is_wanted: bool) -> None:
        transfer = self._queue[0]
        if is_wanted and self.flat.unused_stay_none:
            transfer.copy.values.zero_()
            transfer.copy.collect()
        elif is_wanted:
            transfer.copy.values.copy_(transfer.bucket.values)
        transfer.copied = transfer.gradients()
        transfer.wait = self.distributed.start_all_reduce_sum_(transfer.copy.values)
        del self._queue[0]

    def agree_on_shortage(self, ran_out: bool) -> bool:
        """Return whether any rank ran out of memory. If so, nothing overlaps until an attempt has succeeded."""
        for transfer in self._transfers:
            transfer.is_outdated = transfer.wait is not None and transfer.has_changed()
        while self._queue:
            self._start_next(is_wanted=not ran_out)
        own = [(each.arrived, each.last_arrival, each.is_irregular, each.is_outdated) for each in self._transfers]
        any_ran_out, *highest = self.distributed.all_reduce_max(ran_out, *chain.from_iterable(own))
        for place, transfer in enumerate(self._transfers):
            arrived, transfer.last_arrival, is_irregular, is_outdated = highest[4 * place : 4 * place + 4]
            transfer.is_irregular = bool(is_irregular)
            transfer.is_outdated = bool(is_outdated)
            transfer.expected = 0 if any_ran_out else max(transfer.expected, arrived)
            if transfer.wait is not None:
                transfer.wait()
        if any_ran_out:
            self._plan_next_attempt()
        return bool(any_ran_out)

    def all_reduce_(self, loss: Tensor | float) -> Tensor:
        """Finish summing the gradient over the ranks, and return the sum of their losses."""
        if self.flat.unused_stay_none:
            self._collect()
        first = self._buckets[0].values
        first[0] = loss
        sums = {id(each.bucket): each.copy for each in self._transfers if each.wait and not each.is_outdated}
        waits = []
        for bucket in self._buckets:
            if id(bucket) in sums:
                bucket.values.copy_(sums[id(bucket)].values)
            else:
                waits.append(self.distributed.start_all_reduce_sum_(bucket.values))
        for wait in waits:
            wait()
        self._plan_next_attempt()
        return first[0].real

    def _collect(self) -> None:
        """Give a gradient to each parameter that any rank used, and to no other."""
        for bucket in self.flat.by_dtype:
            bucket.collect()
        used = self.distributed.all_reduce_max(*(parameter.grad is not None for parameter, _ in self.flat.views))
        for (parameter, view), is_used in zip(self.flat.views, used, strict=True):
            parameter.grad = view if is_used else None

    def _plan_next_attempt(self) -> None:
        self._queue = [each for each in self._transfers if each.expected]
        self._queue.sort(key=lambda each: (each.is_irregular, each.last_arrival))
        self._arrivals = 0
        for transfer in self._transfers:
            transfer.arrived = transfer.last_arrival = 0
            transfer.wait = None
            transfer.copied = []
