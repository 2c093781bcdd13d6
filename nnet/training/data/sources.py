"""Any dataset, indexed or iterable, as numbered samples."""

import logging
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from nnet.errors import UserError, whole_number
from nnet.training.data.attributes import attributes_of, own_batch_size
from nnet.training.data.torch_loader import attributes_of_loader
from nnet.training.protocol import Dataset
from nnet.training.seeding import derive_seed, seed_host

log = logging.getLogger(__name__)

ENDLESS = 2**62  # the size of a stream whose end is not looked for
MAX_COUNTED = 1_000_000
MAX_SKIPPED_SILENTLY = 10_000
_END = object()


class Source:
    """A dataset with `__len__` and `__getitem__`. Making one opens its files."""

    max_workers = ENDLESS

    def __init__(self, dataset: Dataset, size: int, **overrides: Any) -> None:
        self.dataset = dataset
        self.size = size
        self.attributes = attributes_of(dataset, **overrides)
        self.shuffle = bool(self.attributes.shuffle)

    @property
    def batch_size(self) -> int:
        return whole_number("batch_size", self.attributes.batch_size, 1)

    def read(self, index: int, seed: int = 0, epoch: int = 0) -> Any:
        """Return a sample. Whatever it draws from the global generators depends on these arguments alone."""
        seed_host(derive_seed(seed, epoch, index))
        return self.dataset[index]

    def subset(self, max_samples: int | None) -> torch.Tensor:
        """Return at most `max_samples` sorted indices, always the same."""
        return fixed_subset(self.size, max_samples)

    def rewind(self) -> None:
        """Forget the place that reading has reached, so that no open file is shared with a forked worker."""

    def __str__(self) -> str:
        return f"{format_size(self.size)} samples from {describe(self.dataset)}"


class Stream(Source):
    """An iterable dataset. A sample is reached by reading those before it, so indices should come in order."""

    max_workers = 1  # a dataset that divides itself among workers then gives this one everything

    def __init__(self, dataset: Dataset, size: int, **overrides: Any) -> None:
        super().__init__(dataset, size, **overrides)
        self.shuffle = False
        self.rewind()

    def rewind(self) -> None:
        self._samples: Iterator[Any] = iter(())
        self._next = ENDLESS
        self._draws = (0, 0)

    def read(self, index: int, seed: int = 0, epoch: int = 0) -> Any:
        if index < self._next or (seed, epoch) != self._draws:
            first = index if attributes_of(self.dataset).iter_from else 0
            self._samples = self._passes(seed, epoch, first)
            self._next = first
            self._draws = (seed, epoch)
        skipped = index - self._next
        self._next = index + 1
        if skipped >= MAX_SKIPPED_SILENTLY:
            log.info("Reading past %s samples of %s, which has no iter_from.", f"{skipped:,}", describe(self.dataset))
        return next(islice(self._samples, skipped, None))

    def subset(self, max_samples: int | None) -> torch.Tensor:
        size = count_samples(self.dataset, max_samples or MAX_COUNTED) if self.size == ENDLESS else self.size
        return torch.arange(min(size, max_samples or size))

    def _passes(self, seed: int, epoch: int, first: int) -> Iterator[Any]:
        """Yield one pass, or one after another if the size is unknown."""
        while True:
            count = first
            for sample in _one_pass(self.dataset, seed, epoch, first):
                count += 1
                yield sample
            if self.size == ENDLESS and attributes_of(self.dataset).iter_from:
                raise UserError(f"{describe(self.dataset)} has iter_from and came to an end. Give it __len__ too.")
            if self.size != ENDLESS or not count:
                raise UserError(
                    f"{describe(self.dataset)} ended after {count:,} samples, sooner than expected. Its __iter__ must "
                    "start afresh at each call, and give as many samples each time (__len__, if it has that)."
                )
            epoch += 1


def _one_pass(dataset: Dataset, seed: int, epoch: int, first: int = 0) -> Iterator[Any]:
    seed_host(derive_seed(seed, epoch, "start"))
    attributes = attributes_of(dataset)
    if attributes.set_epoch:
        attributes.set_epoch(epoch)
    samples = iter(attributes.iter_from(first) if first and attributes.iter_from else dataset)
    for index in range(first, ENDLESS):
        seed_host(derive_seed(seed, epoch, index))
        if (sample := next(samples, _END)) is _END:
            return
        yield sample


def count_samples(dataset: Dataset, max_samples: int) -> int:
    return sum(1 for _ in islice(_one_pass(dataset, 0, 0), max_samples))


def is_stream(dataset: Dataset) -> bool:
    return isinstance(dataset, IterableDataset)


def is_dict_of_sets(value: Any) -> bool:
    """A dict whose keys are numbers is itself a dataset."""
    return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)


def open_source(dataset: Dataset, name: str, needs_size: bool = True, batch_size: int | None = None) -> Source:
    """Open a dataset, or the one inside a `DataLoader`. `batch_size` serves a dataset that carries none.

    Without `needs_size`, a stream that does not state its length is not counted.
    """
    if is_dict_of_sets(dataset):
        raise UserError(
            f"{name} is a dict, where one dataset is due. Give one of its sets, or nnet.Mixture(that dict)."
        )
    overrides: dict[str, Any] = {}
    if isinstance(dataset, DataLoader):
        overrides = attributes_of_loader(dataset, name)
        dataset = cast(Dataset, dataset.dataset)
    elif batch_size and own_batch_size(dataset) is None:
        if with_batch_size := attributes_of(dataset).with_batch_size:
            dataset = with_batch_size(batch_size)
        else:
            overrides = {"batch_size": batch_size}
    if is_stream(dataset) and not hasattr(dataset, "__len__"):
        size = _count(dataset, name) if needs_size else ENDLESS
    elif hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, str):
        size = len(dataset)
    else:
        raise UserError(
            f"{name} is a {type(dataset).__name__}. Give a dataset with __len__ and __getitem__, or an IterableDataset."
        )
    if not size:
        raise UserError(f"{name} is empty. Give it at least one sample.")
    return (Stream if is_stream(dataset) else Source)(dataset, size, **overrides)


def _count(dataset: Dataset, name: str) -> int:
    log.info("Counting the samples of %s, which has no __len__.", name)
    size = count_samples(dataset, MAX_COUNTED + 1)
    if size > MAX_COUNTED:
        raise UserError(
            f"{name} has no __len__, and did not end within {MAX_COUNTED:,} samples. "
            "Give it __len__, or set steps_per_epoch for a training set and eval_steps for others."
        )
    return size


def fixed_subset(size: int, max_samples: int | None) -> torch.Tensor:
    """Return at most `max_samples` sorted indices, always the same: one from each of as many equal stretches."""
    if max_samples is None or max_samples >= size:
        return torch.arange(size)
    bounds = torch.arange(max_samples + 1) * size // max_samples
    offsets = torch.randint(2**62, (max_samples,), generator=torch.Generator().manual_seed(0))
    return bounds[:-1] + offsets % bounds.diff()


class Subset(torch.utils.data.Dataset[Any]):
    """Some samples of a source, as a dataset."""

    def __init__(self, source: Source, indices: torch.Tensor) -> None:
        self.source = source
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.source.read(int(self.indices[index]))

    def __repr__(self) -> str:
        return describe(self.source.dataset)


def format_size(size: int) -> str:
    return "a stream of" if size == ENDLESS else f"{size:,}"


def describe(dataset: Dataset) -> str:
    """Name a dataset by its own short `repr` if it has one, or else by its class."""
    own_repr = type(dataset).__repr__ is not object.__repr__ and not isinstance(dataset, list | tuple)
    text = repr(dataset) if own_repr else type(dataset).__name__
    return f"{text} (generated)" if is_generated(dataset) and "generated" not in text else text


def is_generated(dataset: Dataset) -> bool:
    return bool(attributes_of(dataset).generated)
