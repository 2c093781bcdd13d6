"""Loading batches, in worker processes where that helps."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from nnet import signals
from nnet.errors import UserError, whole_number
from nnet.subprocesses import available_cores, obey_only_parent
from nnet.training.collate import map_tensors, pickle_for_parent
from nnet.training.data.load_balancing import balance
from nnet.training.data.micro_batches import MicroBatchBudget, SampleCost, pack
from nnet.training.data.samplers import EvaluationSampler, Shard, ShardSampler, TrainingSampler
from nnet.training.data.sources import Source, Subset, open_source
from nnet.training.distributed.context import DistributedContext
from nnet.training.protocol import SAMPLES, Dataset, TrainableModel, device_of
from nnet.training.seeding import derive_seed, seed_host
from nnet.training.settings import Settings


class BadSample(UserError):
    """The model refused one sample. The rest of the data may well be sound."""


class Sample(NamedTuple):
    data: Any  # as the model's `preprocess` left it
    weight: SampleCost
    seed: int  # for a collate function that draws random numbers


class MicroBatch(NamedTuple):
    """What goes through the model at once."""

    batch: Any
    counts: dict[str, float]
    weights: list[SampleCost]


@dataclass
class LocalBatch:
    """One process's share of a batch."""

    samples: list[Sample] = field(default_factory=list)  # not yet collated
    pieces: list[MicroBatch] = field(default_factory=list)
    error: UserError | None = None  # sent as a value: a worker's exception would arrive wrapped in its traceback

    def pin_memory(self) -> "LocalBatch":
        return replace(self, pieces=map_tensors(torch.Tensor.pin_memory, self.pieces))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_loaded, (pickle_for_parent((self.samples, self.pieces, self.error)),)


def _unpickle_loaded(data: bytes) -> LocalBatch:
    return LocalBatch(*pickle.loads(data))


class _ShardDataset(torch.utils.data.Dataset[LocalBatch]):
    """The work of a loader worker."""

    def __init__(
        self, source: Source, model: TrainableModel, budget: MicroBatchBudget, passes: int, collates: bool
    ) -> None:
        self.source, self.model, self.budget, self.passes, self.collates = source, model, budget, passes, collates

    def __getitem__(self, share: Shard) -> LocalBatch:
        try:
            samples = [self._sample(share, index) for index in share.indices]
        except UserError as error:
            return LocalBatch(error=error)
        return self.collate(samples) if self.collates else LocalBatch(samples)

    def _sample(self, share: Shard, index: int) -> Sample:
        sample = self.source.read(index, share.seed, share.epoch)
        try:
            data = self.model.preprocess(sample)
        except UserError as error:
            raise BadSample(str(error)) from None
        weight = SampleCost(str(getattr(sample, "origin", f"sample {index}")), max(int(self.model.cost(data)), 1))
        return Sample(data, weight, derive_seed(share.seed, share.epoch, index, "collate"))

    def collate(self, samples: list[Sample]) -> LocalBatch:
        loaded, collate_fn = LocalBatch(), getattr(self.source.dataset, "collate_fn", None)
        for positions in pack([sample.weight.cost for sample in samples], self.budget.limit, self.passes):
            group = [samples[position] for position in positions]
            seed_host(group[0].seed)
            try:
                batch = self.model.collate([sample.data for sample in group], collate_fn)
                counts = {name: float(count) for name, count in self.model.counts(batch).items()}
            except UserError as error:
                return LocalBatch(error=error)
            loaded.pieces.append(MicroBatch(batch, counts | {SAMPLES: len(group)}, [sample.weight for sample in group]))
        return loaded


class Loader:
    def __init__(
        self,
        source: Source,
        sampler: ShardSampler,
        model: TrainableModel,
        settings: Settings,
        balanced_among: DistributedContext | None = None,
    ) -> None:
        self.source, self.sampler, self._settings, self._peers = source, sampler, settings, balanced_among
        self.budget = MicroBatchBudget(
            settings.micro_batch_budget, model.cost_unit, divisible=not model.samples_interact
        )
        passes = 1 if model.samples_interact else settings.accumulated_steps
        self._shares = _ShardDataset(source, model, self.budget, passes, collates=balanced_among is None)
        self._on_gpu = device_of(model).type == "cuda"
        self._loader: DataLoader[LocalBatch] | None = None
        self._batches: Iterator[LocalBatch] = iter(())
        self._next, self._limit = -1, self.budget.limit
        self._prepared: dict[int, LocalBatch] = {}

    def prepare(self, number: int) -> None:
        """Do ahead of `load` what workers cannot: balance a batch among the ranks, and collate it."""
        if self._peers is not None and number < self.sampler.stop:
            self._prepared = {number: self.load(number)}

    def load(self, number: int) -> LocalBatch:
        """Return this process's share of a batch, divided under the budget. Workers read the next ones meanwhile."""
        if self._limit != self.budget.limit:  # the workers have the old one
            self.close()
        if number in self._prepared:
            return self._prepared.pop(number)
        if number != self._next:
            self._start(number)
        loaded, self._next = next(self._batches), number + 1
        if self._peers is None:
            return loaded
        samples = balance(loaded.samples, [sample.weight.cost for sample in loaded.samples], self._peers)
        loaded = loaded if loaded.error else self._shares.collate(samples)
        return loaded.pin_memory() if self._on_gpu else loaded

    def _start(self, number: int) -> None:
        self.source.rewind()
        self.sampler.start, self._limit = number, self.budget.limit
        self._loader = self._loader or self._make_loader()
        with signals.blocked():
            self._batches = iter(self._loader)

    def _make_loader(self) -> DataLoader[LocalBatch]:
        dataset, workers = self.source.dataset, self._settings.num_workers
        if workers is None:
            workers = getattr(dataset, "num_workers", None)
        if workers is None:  # on a CPU, workers would only take cores from the model
            workers = max(1, min(4, available_cores() // torch.cuda.device_count() - 1)) if self._on_gpu else 0
        workers = min(whole_number("num_workers", workers, 0), self.source.most_workers)
        own_init = self._settings.worker_init_fn

        def start_worker(number: int) -> None:
            obey_only_parent()
            if own_init is not None:
                own_init(number)

        return DataLoader(
            self._shares,
            batch_size=None,
            sampler=self.sampler,
            num_workers=workers,
            # Forked workers have the config's classes without importing anything.
            multiprocessing_context="fork" if workers else None,
            persistent_workers=bool(workers and getattr(dataset, "persistent_workers", False)),
            worker_init_fn=start_worker,
            pin_memory=self._on_gpu,
            generator=torch.Generator(),
        )

    def pause(self) -> None:
        """End the workers, unless they are persistent."""
        self._batches, self._next, self._prepared = iter(()), -1, {}

    def close(self) -> None:
        self.pause()
        self._loader = None


def training_loader(
    dataset: Dataset, model: TrainableModel, settings: Settings, processes: DistributedContext
) -> Loader:
    if model.samples_interact and (settings.accumulated_steps > 1 or settings.micro_batch_budget):
        raise UserError(
            "this model's samples interact, so its batches cannot be divided. "
            "Remove accumulated_steps and micro_batch_budget."
        )
    source = open_source(dataset, "training_dataset", needs_size=not settings.steps_per_epoch)
    sampler = TrainingSampler(source.size, processes, source.batch_size, source.shuffle, settings.seed)
    uneven = processes.world_size > 1 and model.cost_unit != SAMPLES
    return Loader(source, sampler, model, settings, processes if uneven else None)


class EvaluationLoader(Loader):
    def __init__(
        self, name: str, dataset: Dataset, model: TrainableModel, settings: Settings, processes: DistributedContext
    ) -> None:
        source = open_source(dataset, f"the dataset '{name}'", needs_size=not settings.eval_steps)
        indices = source.subset(settings.eval_steps and settings.eval_steps * source.batch_size)
        super().__init__(source, EvaluationSampler(indices, processes, source.batch_size), model, settings)
        self.scored: Dataset = dataset if len(indices) == source.size else Subset(source, indices)
