"""Which samples each process takes. Unlike torch's `DistributedSampler`, these never pad or drop any."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.utils.data import DistributedSampler

from nnet.training.processes import Processes
from nnet.training.randomness import derive_seed
from nnet.training.task import Dataset


class Share(NamedTuple):
    """One process's part of a batch."""

    pieces: list[list[int]]  # indices, a list for each pass through the model; no list is empty
    seed: int  # with an index, fixes the random numbers that the dataset draws for that sample


def _divide(indices: list[int], parts: int) -> list[list[int]]:
    return [piece for part in range(parts) if (piece := indices[part::parts])]


class TrainingSampler(DistributedSampler[Share]):
    """Yields this process's share of steps `start` to `stop`.

    Global batches are cut from one order per pass over the data, whatever the number of processes,
    so any step's batch is found without replaying the earlier ones.
    """

    def __init__(
        self, dataset: Dataset, processes: Processes, *, batch_size: int, pieces: int, shuffle: bool, seed: int
    ) -> None:
        super().__init__(dataset, processes.size, processes.rank, shuffle, seed)
        self.size, self.batch_size, self.pieces = len(dataset), batch_size, pieces
        self.steps_per_pass = -(-self.size // batch_size)
        self.start, self.stop = 0, self.steps_per_pass

    def __len__(self) -> int:
        return max(self.stop - self.start, 0)

    def __iter__(self) -> Iterator[Share]:
        order = None
        for step in range(self.start, self.stop):
            epoch, batch = divmod(step, self.steps_per_pass)
            if order is None or batch == 0:
                self.set_epoch(epoch)
                order = self._order()
            indices = order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()
            pieces = _divide(indices[self.rank :: self.num_replicas], self.pieces)
            yield Share(pieces, derive_seed(self.seed, "training", epoch))

    def _order(self) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(self.size)
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", self.epoch))
        return torch.randperm(self.size, generator=generator)


class EvaluationSampler(DistributedSampler[Share]):
    """Yields each sample once over all processes. With `most` set, it yields a subset that never changes."""

    def __init__(
        self, dataset: Dataset, processes: Processes, *, batch_size: int, pieces: int, most: int | None
    ) -> None:
        super().__init__(dataset, processes.size, processes.rank, shuffle=False)
        self.indices = fixed_subset(len(dataset), most)
        self.batch_size, self.pieces = batch_size, pieces

    def __len__(self) -> int:
        return -(-len(self.indices) // self.batch_size)

    def __iter__(self) -> Iterator[Share]:
        for number, batch in enumerate(self.indices.split(self.batch_size)):
            # Ranks take turns at the larger share, since nothing makes them wait for each other here.
            mine = batch[(self.rank + number) % self.num_replicas :: self.num_replicas]
            yield Share(_divide(mine.tolist(), self.pieces), derive_seed(0, "evaluation"))


def fixed_subset(size: int, most: int | None) -> torch.Tensor:
    """Return at most `most` sorted indices, always the same: one at random from each of as many equal stretches."""
    if most is None or most >= size:
        return torch.arange(size)
    bounds = torch.arange(most + 1) * size // most
    offsets = torch.randint(2**62, (most,), generator=torch.Generator().manual_seed(0))
    return bounds[:-1] + offsets % bounds.diff()
