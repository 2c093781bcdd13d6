"""Loading batches, in worker processes where that helps."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nnet.children import available_cores
from nnet.errors import UserError
from nnet.training.batches import map_tensors, pickle_for_parent
from nnet.training.processes import Processes, add_into
from nnet.training.randomness import derive_seed, seed_host
from nnet.training.samplers import EvaluationSampler, Share, TrainingSampler
from nnet.training.settings import Settings, whole_number
from nnet.training.task import Dataset, Task

DEFAULT_BATCH_SIZE = 8
SAMPLES = "samples"  # the count that a loss is divided by unless the model gives it another


@dataclass
class Loaded:
    """One process's share of a batch, ready for the model."""

    pieces: list[Any] = field(default_factory=list)
    counts: list[dict[str, float]] = field(default_factory=list)  # per piece
    error: UserError | None = None  # sent as a value: a worker's exception would arrive wrapped in its traceback

    def total_counts(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for counts in self.counts:
            add_into(totals, counts)
        return totals

    def pin_memory(self) -> "Loaded":
        return Loaded(map_tensors(torch.Tensor.pin_memory, self.pieces), self.counts, self.error)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_loaded, (pickle_for_parent((self.pieces, self.counts, self.error)),)


def _unpickle_loaded(data: bytes) -> Loaded:
    return Loaded(*pickle.loads(data))


class _Shares(torch.utils.data.Dataset[Loaded]):
    def __init__(self, dataset: Dataset, model: Task) -> None:
        self.dataset, self.model = dataset, model

    def __getitem__(self, share: Share) -> Loaded:
        loaded = Loaded()
        try:
            for indices in share.pieces:
                samples = [read_sample(self.dataset, index, share.seed) for index in indices]
                batch = self.model.collate(samples, getattr(self.dataset, "collate_fn", None))
                counts = {name: float(count) for name, count in self.model.counts(batch).items()}
                loaded.pieces.append(batch)
                loaded.counts.append({**counts, SAMPLES: len(samples)})
        except UserError as error:
            return Loaded(error=error)
        return loaded


def read_sample(dataset: Dataset, index: int, seed: int) -> Any:
    seed_host(derive_seed(seed, index))
    return dataset[index]


def size_of(dataset: Dataset, name: str) -> int:
    """Open a dataset and return its length."""
    if (
        isinstance(dataset, IterableDataset | str)
        or not hasattr(dataset, "__len__")
        or not hasattr(dataset, "__getitem__")
    ):
        raise UserError(f"{name} is a {type(dataset).__name__}. Give a dataset with __len__ and __getitem__.")
    if not len(dataset):
        raise UserError(f"{name} is empty. Give it at least one sample.")
    return len(dataset)


def batch_size_of(dataset: Dataset) -> int:
    return whole_number("batch_size", getattr(dataset, "batch_size", DEFAULT_BATCH_SIZE), 1)


def describe(dataset: Dataset) -> str:
    """Name a dataset by its own short `repr` if it has one, or else by its class."""
    own_repr = type(dataset).__repr__ is not object.__repr__ and not isinstance(dataset, list | tuple)
    text = repr(dataset) if own_repr else type(dataset).__name__
    return text + " (generated)" * (is_generated(dataset) and "generated" not in text)


def is_generated(dataset: Dataset) -> bool:
    return bool(getattr(dataset, "generated", False))


def device_of(model: Task) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


class _Subset(torch.utils.data.Subset[Any]):
    def __repr__(self) -> str:
        return describe(self.dataset)


class Loader:
    def __init__(
        self, dataset: Dataset, sampler: TrainingSampler | EvaluationSampler, model: Task, settings: Settings
    ) -> None:
        self.dataset = self.samples = dataset  # `samples` are those that the loader gives
        on_gpu = device_of(model).type == "cuda"
        workers = settings.num_workers if settings.num_workers is not None else getattr(dataset, "num_workers", None)
        if workers is None:  # on a CPU, workers would only take cores from the model
            workers = max(1, min(4, available_cores() // torch.cuda.device_count() - 1)) if on_gpu else 0
        self._loader = DataLoader(
            _Shares(dataset, model),
            batch_size=None,
            sampler=sampler,
            num_workers=whole_number("num_workers", workers, 0),
            # Forked workers have the config's classes without importing anything.
            multiprocessing_context="fork" if workers else None,
            persistent_workers=bool(workers and getattr(dataset, "persistent_workers", False)),
            worker_init_fn=settings.worker_init_fn,
            pin_memory=on_gpu,
            generator=torch.Generator(),
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Loaded]:
        for loaded in self._loader:
            if loaded.error is not None:
                raise loaded.error
            yield loaded


class TrainingLoader(Loader):
    def __init__(self, dataset: Dataset, model: Task, settings: Settings, processes: Processes) -> None:
        size_of(dataset, "training_dataset")
        if model.samples_interact and settings.accumulated_steps > 1:
            raise UserError("this model's samples interact, so its batches cannot be divided. Set accumulated_steps=1.")
        self.sampler = TrainingSampler(
            dataset,
            processes,
            batch_size=batch_size_of(dataset),
            pieces=settings.accumulated_steps,
            shuffle=bool(getattr(dataset, "shuffle", True)),
            seed=settings.seed,
        )
        super().__init__(dataset, self.sampler, model, settings)

    def steps(self, start: int, stop: int) -> Iterator[Loaded]:
        self.sampler.start, self.sampler.stop = start, stop
        return iter(self)


def evaluation_loader(name: str, dataset: Dataset, model: Task, settings: Settings, processes: Processes) -> Loader:
    size_of(dataset, f"the dataset '{name}'")
    batch_size = batch_size_of(dataset)
    most = settings.eval_steps * batch_size if settings.eval_steps else None
    pieces = 1 if model.samples_interact else settings.accumulated_steps
    sampler = EvaluationSampler(dataset, processes, batch_size=batch_size, pieces=pieces, most=most)
    loader = Loader(dataset, sampler, model, settings)
    if len(sampler.indices) < len(dataset):
        loader.samples = _Subset(dataset, sampler.indices.tolist())
    return loader
