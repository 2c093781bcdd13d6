"""Reading samples and preparing them for the model, in loader workers where that helps."""

import pickle
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from nnet import signals
from nnet.errors import UserError
from nnet.training.collate import pickle_for_parent
from nnet.training.data.sources import Source
from nnet.training.data.workers import WorkerDied, Workers, forking_loader, worker_count
from nnet.training.seeding import derive_seed, seed_host
from nnet.training.settings import Settings

Prepare = Callable[[int, Any], Any]  # takes a sample's number and the sample


class _Chunks(torch.utils.data.Dataset[bytes]):
    """The work of a loader worker: a batch's worth of samples, up to the first that is refused."""

    def __init__(self, read: Callable[[int], Any], indices: np.ndarray) -> None:
        self.read = read
        self.indices = indices

    def __getitem__(self, places: slice) -> bytes:
        samples = []
        try:
            for index in self.indices[places].tolist():
                samples.append(self.read(index))
        except UserError as error:  # sent as a value: a worker's exception would arrive wrapped in its traceback
            samples.append(error)
        return pickle_for_parent(samples)


def numbered_samples(
    source: Source, indices: np.ndarray, first: int, prepare: Prepare, settings: Settings, on_gpu: bool
) -> Generator[tuple[int, Any], None, None]:
    """Yield the prepared samples in order, each with `first` plus its index. After a signal they end early."""

    def read(index: int) -> Any:
        return prepare(first + index, source.read(index))

    samples: Iterator[Any] = map(read, map(int, indices))
    if workers := worker_count(source, settings, on_gpu):
        source.rewind()
        chunks = [slice(start, start + source.batch_size) for start in range(0, len(indices), source.batch_size)]
        loader = forking_loader(_Chunks(read, indices), chunks, min(workers, len(chunks)), settings.worker_init_fn)
        samples = chain.from_iterable(_received(loader, len(chunks)))
    for index in map(int, indices):
        if signals.received():
            return
        sample = next(samples)
        if isinstance(sample, UserError):
            raise sample
        seed_host(derive_seed(0, 0, index))  # a model that draws numbers gets the same with any number of workers
        yield first + index, sample


def _received(loader: Any, count: int) -> Iterator[list[Any]]:
    workers = Workers()
    chunks = workers.start(loader)
    try:
        for _ in range(count):
            yield pickle.loads(workers.next_batch(chunks))
    except WorkerDied as death:
        raise UserError(death.explained("give the same command to continue")) from None
