"""Knowing a dataset by its content, so that it may move or be converted again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nnet.training.data.sources import Source, describe

FINGERPRINT_SAMPLES = 256


def identify(source: Source) -> dict[str, Any]:
    indices = source.subset(FINGERPRINT_SAMPLES).tolist()
    sums = np.array([_sums_by_age(source.read(index)) for index in indices])
    again = [_sums_by_age(source.read(index)) for index in indices[:4]]
    # A dataset that draws from a generator of its own is known by its size alone.
    old, new = (torch.tensor(sums[:, 0]), torch.tensor(sums[:, 1])) if np.array_equal(sums[:4], again) else (None, None)
    return {"name": describe(source.dataset), "size": source.size, "fingerprint": old, "newer_fields": new}


def _sums_by_age(sample: Any) -> list[np.ndarray]:
    """Keep apart the fields that samples have gained since the first release, which its checkpoints know nothing of."""
    newer = getattr(type(sample), "FIELDS_SINCE_FIRST_RELEASE", ())
    if hasattr(sample, "todict"):  # as ASE's objects have. The first release saw no numbers in them
        return [_sums(sample), _sums([sample.todict(), getattr(getattr(sample, "calc", None), "results", None)])]
    if not newer:
        return [_sums(sample), np.zeros(2)]
    fields = sample.to_dict()
    added = [fields.pop(name, None) for name in newer]
    return [_sums(fields), _sums(added)]


def _sums(value: Any) -> np.ndarray:
    """Reduce the numbers in a sample to two. Unlike a hash, they survive another machine's rounding."""
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True) if not value.is_floating_point() else value.double().numpy(force=True)
    if isinstance(value, np.ndarray | np.number | int | float) and np.asarray(value).dtype.kind in "biuf":
        numbers = np.nan_to_num(np.asarray(value, dtype=float), posinf=0, neginf=0)
        return np.log1p([np.abs(numbers).sum(), np.abs(numbers + 1).sum()])
    if hasattr(value, "todict"):  # ASE's objects
        value = value.todict()
    if hasattr(value, "to_dict") or dataclasses.is_dataclass(value):
        value = value.to_dict() if hasattr(value, "to_dict") else vars(value)
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return sum(map(_sums, parts), np.zeros(2))


def same_data(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    if first is None or second is None or first["size"] != second["size"]:
        return False
    return all(_agree(first.get(name), second.get(name)) for name in ("fingerprint", "newer_fields"))


def _agree(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is None or other is None or (one.shape == other.shape and torch.allclose(one, other, 0, 1e-5))
