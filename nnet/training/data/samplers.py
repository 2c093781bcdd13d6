"""Which samples each process takes. Unlike torch's `DistributedSampler`, these never pad."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from nnet.arithmetic import ceil_div
from nnet.training.distributed.context import DistributedContext
from nnet.training.seeding import derive_seed

FEISTEL_ROUNDS = 8
SHUFFLED_AT_ONCE = 4096


class Shard(NamedTuple):
    """One process's part of a batch. With an index, `seed` and `epoch` fix the random numbers of that sample."""

    indices: list[int]
    seed: int
    epoch: int


class ShardSampler(DistributedSampler[Shard]):
    """Yields this process's shard of batches `start` to `stop`."""

    def __init__(
        self,
        size: int,
        distributed: DistributedContext,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(range(size), distributed.world_size, distributed.rank, shuffle, seed)  # type: ignore[arg-type]
        self.size = size
        self.batch_size = batch_size
        self.steps_per_pass = size // batch_size if drop_last else ceil_div(size, batch_size)
        self.start = 0
        self.stop = self.steps_per_pass

    def __len__(self) -> int:
        return max(self.stop - self.start, 0)


class TrainingSampler(ShardSampler):
    """Global batches are cut from one order per pass over the data, whatever the number of processes."""

    def __iter__(self) -> Iterator[Shard]:
        step = self.start
        batches_at_once = ceil_div(SHUFFLED_AT_ONCE, self.batch_size)
        while step < self.stop:
            epoch, batch = divmod(step, self.steps_per_pass)
            end = min(batch + min(batches_at_once, self.stop - step), self.steps_per_pass)
            order = np.arange(batch * self.batch_size, min(end * self.batch_size, self.size))
            if self.shuffle:
                order = shuffled(order, self.size, derive_seed(self.seed, "order", epoch))
            for first in range(0, len(order), self.batch_size):
                mine = order[first : first + self.batch_size][self.rank :: self.num_replicas]
                yield Shard(mine.tolist(), derive_seed(self.seed, "training"), epoch)
                step += 1


class EvaluationSampler(ShardSampler):
    """Yields each of `indices` once over all processes."""

    def __init__(self, indices: torch.Tensor, distributed: DistributedContext, batch_size: int) -> None:
        super().__init__(len(indices), distributed, batch_size)
        self.indices = indices

    def __iter__(self) -> Iterator[Shard]:
        for number in range(self.start, self.stop):
            batch = self.indices[number * self.batch_size : (number + 1) * self.batch_size]
            # Ranks take turns at the larger shard.
            yield Shard(batch[(self.rank + number) % self.num_replicas :: self.num_replicas].tolist(), 0, 0)


def shuffled(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return the values at `places` of a random permutation of range(size), without making the rest of it.

    A Feistel network permutes the numbers of so many bits. A value past the end goes through it again until it is
    inside (cycle walking: Black and Rogaway 2002).
    """
    half = np.uint64(max(ceil_div(size.bit_length(), 2), 3))  # narrower halves give visibly uneven orders
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, number)) << np.uint64(32) for number in range(FEISTEL_ROUNDS)]
    values = places.astype(np.uint64)
    outside = np.ones(len(places), dtype=bool)
    while outside.any():
        left = values[outside] >> half
        right = values[outside] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
