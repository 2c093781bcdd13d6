"""Several datasets as one training set."""

import copy
import logging
import math
import random
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from numbers import Real
from typing import Any

import torch
from torch.utils.data import DataLoader

from nnet.errors import UserError
from nnet.training.data.attributes import attributes_of, own_batch_size
from nnet.training.data.sources import Source, Subset, describe, is_dict_of_sets, is_generated, is_stream, open_source
from nnet.training.data.torch_loader import attributes_of_loader
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)

# A batch mixes the sets, so it has one value of each of these.
_OF_THE_FIRST = ("batch_size", "num_workers", "collate_fn", "persistent_workers", "inputs_at", "labelled")
MAX_REPEATS = 10_000  # times the size of all sets together, for one epoch


class Mixture(torch.utils.data.Dataset[Any]):
    """Several datasets as one training set. A dict as `training_dataset` is short for `Mixture(that dict)`.

    Without weights, an epoch has each sample of each set once. With weights, it has each sample of the first set once,
    and as many of the others as give every set its share. A set that is larger than its share gives other samples in
    each epoch. A run on a mixture resumes as exactly as any other.

    The mixture has the first set's `batch_size` and other loader settings.

    Args:
        datasets: A list of datasets, or a dict of them. A dict's key becomes each sample's `head`, so that a
            `ForceField` gives each set its own references and readout.
        weights: Each set's share of the samples, in any unit, as a list or a dict like `datasets`.

    Example:
        ```python
        pbe = nnet.datasets.Structures("pbe.extxyz", batch_size=16)
        ccsd = nnet.datasets.Structures("ccsd.extxyz")
        training_dataset = nnet.Mixture({"pbe": pbe, "ccsd": ccsd}, weights={"pbe": 3, "ccsd": 1})
        ```
    """

    def __init__(
        self,
        datasets: Mapping[str, Dataset] | Sequence[Dataset],
        weights: Mapping[str, float] | Sequence[float] | None = None,
    ) -> None:
        if not isinstance(datasets, Mapping | list | tuple) or not datasets:
            raise UserError("a mixture needs a list or a dict of at least one dataset.")
        self._names = [str(name) for name in datasets] if isinstance(datasets, Mapping) else None
        self._given = list(datasets.values() if isinstance(datasets, Mapping) else datasets)
        self._datasets: list[Any] = [each.dataset if isinstance(each, DataLoader) else each for each in self._given]
        if streams := [describe(each) for each in self._datasets if is_stream(each)]:
            raise UserError(f"{streams[0]} is an IterableDataset. A mixture needs sets with __len__ and __getitem__.")
        if isinstance(weights, Mapping):
            if not isinstance(datasets, Mapping) or set(weights) != set(datasets):
                raise UserError(f"weights names {', '.join(map(str, weights))}. Give one for each set, by its key.")
            weights = [weights[name] for name in datasets]
        if weights is not None and not (
            len(weights) == len(datasets) and all(isinstance(x, Real) and 0 < float(x) < math.inf for x in weights)
        ):
            raise UserError(f"weights is {list(weights)}. Give a positive number for each of the {len(datasets)} sets.")
        self._weights = weights

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        place = index - self._starts[part]
        count = self._starts[part + 1] - self._starts[part]
        size = self._sources[part].size
        if count != size:  # one from each of `count` equal stretches. The loader seeds this by epoch and index
            place = (place * size + random.randrange(size)) // count
        sample = self._sources[part].dataset[place]
        return sample if self._names is None else _with_head(sample, self._names[part])

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_FIRST:
            first = self._given[0]
            overrides = attributes_of_loader(first, "a mixture's first set") if isinstance(first, DataLoader) else {}
            return overrides[name] if name in overrides else getattr(self._datasets[0], name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        parts = [describe(each) for each in self._datasets]
        if self._names is not None:
            parts = [f"{part} as {name}" for name, part in zip(self._names, parts, strict=True)]
        shares = "" if self._weights is None else f", mixed {':'.join(f'{weight:g}' for weight in self._weights)}"
        return " and ".join(parts) + shares

    @cached_property
    def _sources(self) -> list[Source]:
        names = self._names or range(len(self._given))
        sources = [open_source(each, f"the set {name!r}") for name, each in zip(names, self._given, strict=True)]
        first = sources[0].attributes
        for name, given, source in zip(names, self._given, sources, strict=True):
            subject = describe(source.dataset)
            if own_batch_size(given) not in (None, first.batch_size):
                log.warning("a mixture has its first set's batch size, so that of %s is not used.", subject)
            if source.attributes.collate_fn not in (None, first.collate_fn):
                log.warning("a mixture has its first set's collate_fn, so that of %s is not used.", subject)
            if isinstance(given, DataLoader) and (given.drop_last or given.worker_init_fn):
                log.warning("a mixture uses neither drop_last nor worker_init_fn of the DataLoader of %s.", subject)
            if self._names and (head := getattr(source.dataset, "_head", None)) not in (None, name):
                log.warning("the key '%s' is the head of %s, in place of its head='%s'.", name, subject, head)
        return sources

    @cached_property
    def _starts(self) -> list[int]:
        """Where each set's samples begin within an epoch, followed by the epoch's size."""
        counts = sizes = [source.size for source in self._sources]
        if self._weights is not None:
            counts = [max(1, round(sizes[0] * weight / self._weights[0])) for weight in self._weights]
            if sum(counts) > MAX_REPEATS * sum(sizes):
                raise UserError(f"the weights of {self} make an epoch of {sum(counts):,} samples. Raise the first.")
        return [0, *accumulate(counts)]

    @property
    def shuffle(self) -> bool:
        """Whether training takes the samples in a random order. Several sets are always shuffled together."""
        return len(self._datasets) > 1 or self._sources[0].shuffle

    @property
    def generated(self) -> bool:
        """Whether any of the sets is generated."""
        return any(map(is_generated, self._datasets))

    @property
    def stamp(self) -> list[object]:
        """Changes when a file of any set does."""
        return [attributes_of(each).stamp for each in self._datasets]

    @property
    def stored_split(self) -> dict[str, Any] | None:
        """The held-out samples of each set that has some, for the checkpoint."""
        splits = [split for each in self._datasets if (split := attributes_of(each).stored_split)]
        return {"parts": splits} if len(splits) > 1 else next(map(dict, splits), None)

    def check_data(self, required: Collection[str]) -> None:
        """Run each set's data check.

        Args:
            required: The labels and inputs that every sample should have.
        """
        for dataset in self._datasets:
            if check_data := attributes_of(dataset).check_data:
                check_data(required)

    def _survey(self, max_samples: int) -> "Mixture":
        """Return a fixed subset of each set, whatever the weights, so that statistics cover the small ones too."""
        subsets = [Subset(source, source.subset(max_samples // len(self._sources))) for source in self._sources]
        return Mixture(subsets if self._names is None else dict(zip(self._names, subsets, strict=True)))


def _with_head(sample: Any, name: str) -> Any:
    """Return a copy of the sample with the attribute `head`, if it can take one. A tuple, say, cannot."""
    if isinstance(sample, torch.Tensor) or not hasattr(sample, "__dict__"):
        return sample
    sample = copy.copy(sample)
    with suppress(AttributeError):
        sample.head = name
    return sample


def as_training_set(training: Any) -> Dataset:
    return Mixture(training) if is_dict_of_sets(training) else training


def with_heads(datasets: Mapping[str, Dataset], training: Any) -> dict[str, Dataset]:
    """Give each evaluation set that is named like a part of the training set that part's head."""
    names = (training._names or ()) if isinstance(training, Mixture) else ()
    return {name: Mixture({name: each}) if name in names else each for name, each in datasets.items()}
