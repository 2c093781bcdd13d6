"""Batches of any structure: making them, and moving them to a device."""

import dataclasses
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

LARGEST_COPIED = 2**22  # bytes


def default_collate(samples: list[Any]) -> Any:
    """Batch graphs as torch-geometric does, and everything else as torch does."""
    graphs = sys.modules.get("torch_geometric.data")  # a sample can only be a graph if this is imported
    if graphs is not None and isinstance(samples[0], graphs.Data):
        return graphs.Batch.from_data_list(samples)
    return torch.utils.data.default_collate(samples)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor inside nested containers, dataclasses and torch-geometric objects."""
    if isinstance(value, Tensor):
        return function(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: map_tensors(function, getattr(value, name)) for name in fields})
    if hasattr(value, "stores") and hasattr(value, "apply"):
        return value.apply(function)
    if isinstance(value, Mapping):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def to_numpy(tensor: Tensor) -> Any:
    """NumPy has no bfloat16."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


class _SmallTensorsByValue(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and value.nbytes < LARGEST_COPIED:
            with suppress(TypeError, RuntimeError):  # NumPy lacks some of torch's types
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def pickle_for_parent(value: Any) -> bytes:
    """Pickle in a loader worker. torch would put every tensor in shared memory, at a round trip each."""
    return bytes(_SmallTensorsByValue.dumps(value, pickle.HIGHEST_PROTOCOL))
