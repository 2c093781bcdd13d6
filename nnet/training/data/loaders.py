"""Loading batches, in worker processes where that helps."""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from nnet.arithmetic import ceil_div
from nnet.errors import UserError
from nnet.training.collate import map_tensors, pickle_for_parent
from nnet.training.data.load_balancing import balance
from nnet.training.data.micro_batches import MicroBatchBudget, SampleCost, pack
from nnet.training.data.samplers import EvaluationSampler, Shard, ShardSampler, TrainingSampler
from nnet.training.data.sources import Source, Subset, open_source
from nnet.training.data.workers import WorkerDied, Workers, forking_loader, worker_count
from nnet.training.distributed.context import DistributedContext, SharedError
from nnet.training.protocol import SAMPLES, Dataset, TrainableModel, device_of
from nnet.training.seeding import derive_seed, seed_host
from nnet.training.settings import Settings

log = logging.getLogger(__name__)

# For samples that are kept between epochs, in the model's units of cost. For atoms, that is about 100 MB of edges.
MAX_KEPT_COST = 2_000_000
OVERHEAD_OF_A_SAMPLE = 200


class BadSample(UserError):
    """The model refused one sample. The rest of the data may well be sound."""


class Sample(NamedTuple):
    data: Any  # as the model's `preprocess` left it
    sample_cost: SampleCost
    seed: int  # for a collate function that draws random numbers


class MicroBatch(NamedTuple):
    """What goes through the model at once."""

    batch: Any
    counts: dict[str, float]
    sample_costs: list[SampleCost]


@dataclass
class LocalBatch:
    """One process's shard of a global batch, loaded."""

    samples: list[Sample] = field(default_factory=list)  # not yet collated
    micro_batches: list[MicroBatch] = field(default_factory=list)
    error: UserError | None = None  # sent as a value: a worker's exception would arrive wrapped in its traceback

    def pin_memory(self) -> "LocalBatch":
        return replace(self, micro_batches=map_tensors(torch.Tensor.pin_memory, self.micro_batches))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_local_batch, (pickle_for_parent((self.samples, self.micro_batches, self.error)),)


def _unpickle_local_batch(data: bytes) -> LocalBatch:
    return LocalBatch(*pickle.loads(data))


class _ShardDataset(torch.utils.data.Dataset[LocalBatch]):
    """The work of a loader worker."""

    def __init__(
        self, source: Source, model: TrainableModel, budget: MicroBatchBudget, min_micro_batches: int, collates: bool
    ) -> None:
        self.source = source
        self.model = model
        self.budget = budget
        self.min_micro_batches = min_micro_batches
        self.collates = collates
        self.room = 0  # the cost of the further samples that may be kept
        self.kept: dict[int, tuple[Any, SampleCost]] = {}

    def __getitem__(self, shard: Shard) -> LocalBatch:
        try:
            samples = [self._sample(shard, index) for index in shard.indices]
        except UserError as error:
            return LocalBatch(error=error)
        return self.collate(samples) if self.collates else LocalBatch(samples)

    def _sample(self, shard: Shard, index: int) -> Sample:
        data, sample_cost = self.kept.get(index) or self._preprocessed(shard, index)
        return Sample(data, sample_cost, derive_seed(shard.seed, shard.epoch, index, "collate"))

    def _preprocessed(self, shard: Shard, index: int) -> tuple[Any, SampleCost]:
        sample = self.source.read(index, shard.seed, shard.epoch)
        try:
            data = self.model.preprocess(sample)
        except UserError as error:
            raise BadSample(str(error)) from None
        sample_cost = SampleCost(str(getattr(sample, "origin", f"sample {index}")), max(int(self.model.cost(data)), 1))
        if sample_cost.cost + OVERHEAD_OF_A_SAMPLE <= self.room and get_worker_info() is None:
            self.room -= sample_cost.cost + OVERHEAD_OF_A_SAMPLE
            self.kept[index] = data, sample_cost
        return data, sample_cost

    def collate(self, samples: list[Sample]) -> LocalBatch:
        local_batch = LocalBatch()
        collate_fn = self.source.attributes.collate_fn
        for positions in pack(
            [sample.sample_cost.cost for sample in samples], self.budget.limit, self.min_micro_batches
        ):
            group = [samples[position] for position in positions]
            seed_host(group[0].seed)
            try:
                batch = self.model.collate([sample.data for sample in group], collate_fn)
                counts = {name: float(count) for name, count in self.model.counts(batch).items()}
            except UserError as error:
                return LocalBatch(error=error)
            local_batch.micro_batches.append(
                MicroBatch(batch, counts | {SAMPLES: len(group)}, [sample.sample_cost for sample in group])
            )
        return local_batch


class Loader:
    def __init__(
        self,
        source: Source,
        sampler: ShardSampler,
        model: TrainableModel,
        settings: Settings,
        balanced_among: DistributedContext | None = None,
    ) -> None:
        self.source = source
        self.sampler = sampler
        self._settings = settings
        self._balanced_among = balanced_among
        self.budget = MicroBatchBudget(
            settings.micro_batch_budget, model.cost_unit, divisible=not model.samples_interact
        )
        min_micro_batches = 1 if model.samples_interact else settings.accumulated_steps
        self.largest_micro_batch = ceil_div(sampler.batch_size, sampler.num_replicas * min_micro_batches)  # in samples
        self._shards = _ShardDataset(source, model, self.budget, min_micro_batches, collates=balanced_among is None)
        self._on_gpu = device_of(model).type == "cuda"
        self._loader: DataLoader[LocalBatch] | None = None
        self._batches: Iterator[LocalBatch] = iter(())
        self._workers = Workers()
        self._next = -1
        self._limit = self.budget.limit
        self._prepared: dict[int, LocalBatch] = {}

    def keep_samples(self) -> None:
        """Preprocess a sample only once, if the dataset always gives the same. The caller vouches for the model."""
        if getattr(self.source.dataset, "_is_constant", False) and not self.source.attributes.collate_fn:
            self._shards.room = MAX_KEPT_COST

    def kept_share(self) -> float:
        """Estimate the share of all samples that will be kept, from those that are so far."""
        kept = len(self._shards.kept)
        room_for = kept and kept * MAX_KEPT_COST / (MAX_KEPT_COST - self._shards.room)
        return min(room_for / self.sampler.size, 1.0)

    def prepare(self, number: int) -> None:
        """Do ahead of `load` what workers cannot: balance a batch among the ranks, and collate it."""
        if self._balanced_among is not None and number < self.sampler.stop:
            self._prepared = {number: self.load(number)}

    def load(self, number: int) -> LocalBatch:
        """Return this process's shard of a batch, divided under the budget. Workers read the next ones meanwhile."""
        if self._limit != self.budget.limit:  # the workers have the old one
            self.close()
        if number in self._prepared:
            return self._prepared.pop(number)
        if number != self._next:
            self._start(number)
        try:
            local_batch = self._workers.next_batch(self._batches)
            self._next = number + 1
        except WorkerDied as death:
            self.close()
            local_batch = LocalBatch(error=_worker_error(death))
        if self._balanced_among is None:
            return local_batch
        samples = balance(
            local_batch.samples, [sample.sample_cost.cost for sample in local_batch.samples], self._balanced_among
        )
        local_batch = local_batch if local_batch.error else self._shards.collate(samples)
        return local_batch.pin_memory() if self._on_gpu else local_batch

    def _start(self, number: int) -> None:
        self.source.rewind()
        self.sampler.start = number
        self._limit = self.budget.limit
        self._loader = self._loader or self._make_loader()
        self._batches = self._workers.start(self._loader)

    def _make_loader(self) -> DataLoader[LocalBatch]:
        workers = worker_count(self.source, self._settings, self._on_gpu)
        return forking_loader(
            self._shards,
            self.sampler,
            workers,
            self._settings.worker_init_fn,
            persistent_workers=bool(workers and self.source.attributes.persistent_workers),
            pin_memory=self._on_gpu,
        )

    def pause(self) -> None:
        """End the workers, unless they are persistent."""
        self._batches = iter(())
        self._next = -1
        self._prepared = {}

    def close(self) -> None:
        self.pause()
        self._loader = None
        self._workers = Workers()


def _worker_error(death: WorkerDied) -> UserError:
    # Without other ranks, nothing stands in the way of saving, wherever the error is raised.
    kind = SharedError if DistributedContext.current().world_size == 1 else UserError
    return kind(death.explained("continue with --load_last"))


def _with_worker_init(settings: Settings, dataset: Dataset) -> Settings:
    if isinstance(dataset, DataLoader) and dataset.worker_init_fn:
        return replace(settings, worker_init_fn=dataset.worker_init_fn)
    return settings


def training_loader(
    dataset: Dataset, model: TrainableModel, settings: Settings, distributed: DistributedContext
) -> Loader:
    if model.samples_interact and (settings.accumulated_steps > 1 or settings.micro_batch_budget):
        raise UserError(
            "this model's samples interact, as with batch norm, so its batches cannot be divided. "
            "Remove accumulated_steps and micro_batch_budget."
        )
    source = open_source(dataset, "training_dataset", not settings.steps_per_epoch, settings.batch_size)
    drop_last = isinstance(dataset, DataLoader) and dataset.drop_last
    if drop_last and source.size < source.batch_size:
        raise UserError(f"training_dataset has only {source.size} samples, so drop_last leaves no batch. Remove it.")
    if isinstance(dataset, DataLoader):
        log.info("training_dataset is a DataLoader. nnet takes its dataset and settings, and does the shuffling.")
    sampler = TrainingSampler(source.size, distributed, source.batch_size, source.shuffle, settings.seed, drop_last)
    uneven = distributed.world_size > 1 and model.cost_unit != SAMPLES
    return Loader(source, sampler, model, _with_worker_init(settings, dataset), distributed if uneven else None)


class EvaluationLoader(Loader):
    def __init__(
        self, name: str, dataset: Dataset, model: TrainableModel, settings: Settings, distributed: DistributedContext
    ) -> None:
        source = open_source(dataset, f"the dataset '{name}'", not settings.eval_steps, settings.batch_size)
        if isinstance(dataset, DataLoader) and dataset.drop_last:
            log.warning("the DataLoader '%s' has drop_last, but evaluation counts every sample.", name)
        settings = _with_worker_init(settings, dataset)
        indices = source.subset(settings.eval_steps and settings.eval_steps * source.batch_size)
        super().__init__(source, EvaluationSampler(indices, distributed, source.batch_size), model, settings)
        self.scored: Dataset = source.dataset if len(indices) == source.size else Subset(source, indices)
