"""The attributes that a dataset may carry. All are optional, so that a plain list is a dataset too."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, cast

from nnet.batch_size import DEFAULT_BATCH_SIZE, DefaultBatchSize
from nnet.training.protocol import Collate, Dataset


class DatasetAttributes:
    """Each attribute's type, and the value that it has for a dataset without it."""

    batch_size: int = DEFAULT_BATCH_SIZE  # of the global batch
    shuffle: bool = True
    num_workers: int | None = None
    collate_fn: Collate | None = None
    persistent_workers: bool = False
    labelled: bool = True  # a test set without labels is predicted, but not scored
    generated: bool = False  # its figures are marked as coming from generated data

    # Of an iterable dataset.
    set_epoch: Callable[[int], None] | None = None
    iter_from: Callable[[int], Iterable[Any]] | None = None

    # Of the built-in datasets.
    with_batch_size: Callable[[int], Dataset] | None = None  # of a set whose batch size does not count samples
    batch_unit: tuple[int, str] | None = None  # of such a set: how many of what a sample holds, for the log
    content_key: Hashable = None  # two evaluation sets with the same one are scored once
    stamp: object = None  # changes when a file does, so that an interrupted prediction starts afresh
    stored_split: Mapping[str, Any] | None = None  # the held-out samples, for the checkpoint
    inputs_at: Callable[..., Mapping[str, Dataset]] | None = None  # opens `--input` with this dataset's settings
    check_data: Callable[[Collection[str]], None] | None = None  # the data check; it takes the required labels


class _WithDefaults:
    def __init__(self, dataset: Dataset | None, overrides: Mapping[str, Any]) -> None:
        self._dataset = dataset
        vars(self).update(overrides)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name, getattr(DatasetAttributes, name))


def attributes_of(dataset: Dataset | None, **overrides: Any) -> DatasetAttributes:
    """Return a view that reads each attribute only when asked, since reading some of them opens the files."""
    return cast(DatasetAttributes, _WithDefaults(dataset, overrides))


def own_batch_size(dataset: Dataset) -> int | None:
    """Return the batch size that the user gave this dataset, if any."""
    size = attributes_of(dataset).batch_size
    return None if isinstance(size, DefaultBatchSize) else size
