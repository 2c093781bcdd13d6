"""The state of a user's optimiser, scheduler or callback, as the tensors and plain data that a checkpoint may hold."""

import inspect
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)

KIND = "__kind__"  # marks a dict that stands for something else. Its "content" is plain
_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype)
_COLLECTIONS = {"set": set, "frozenset": frozenset}
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict}
_FACTORIES = {each.__name__: each for each in (int, float, list, dict, set)}


class StateEncoder:
    """What is neither data nor has a `state_dict` is left out, and named once. A resume takes it from the config."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def to_plain(self, value: Any, place: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            if kind == "scalar" and isinstance(value, float | str):
                return value.item()
            content = value.tolist() if value.dtype.kind == "U" else torch.from_numpy(np.array(value, order="C"))
            return _tagged(kind, content)
        if value is None or type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return value.detach()
        if isinstance(value, Mapping) and all(map(_is_plain_key, value)):
            items = {_plain_key(key): self.to_plain(item, f"{place}[{key!r}]") for key, item in value.items()}
            if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
                return _tagged("defaultdict", (value.default_factory.__name__, items))  # type: ignore[union-attr]
            return _tagged(type(value).__name__, items) if type(value) in _MAPPINGS.values() else items
        if isinstance(value, list | tuple | set | frozenset | deque):
            members = [self.to_plain(item, f"an item of {place}") for item in value]
            if isinstance(value, deque):
                return _tagged("deque", (members, value.maxlen))
            if isinstance(value, set | frozenset):
                return _tagged("set" if isinstance(value, set) else "frozenset", members)
            return members if isinstance(value, list) else tuple(members)
        if isinstance(value, PurePath):
            return _tagged("path", str(value))
        if inspect.isroutine(value) or isinstance(value, partial | type | torch.optim.Optimizer):
            return _tagged("left out", None)  # code, or a scheduler's own optimiser
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return _tagged("stateful", self.to_plain(value.state_dict(), place))
        if place not in self._named:
            self._named.add(place)
            log.warning(
                "%s is a %s, which a checkpoint cannot hold, so a resume does not restore it. "
                "Keep state in tensors, numbers, strings, lists and dicts.",
                place,
                type(value).__name__,
            )
        return _tagged("left out", None)


def from_plain(saved: Any, current: Callable[[], Any]) -> Any:
    """Undo `to_plain`. `current` returns the same state as it is now, which supplies what was left out."""
    if isinstance(saved, list | tuple):
        return type(saved)(from_plain(item, partial(_item, current, index)) for index, item in enumerate(saved))
    if not isinstance(saved, dict):
        return saved
    if KIND not in saved:
        return {key: from_plain(item, partial(_item, current, key)) for key, item in saved.items()}
    kind = saved[KIND]
    content = saved["content"]
    if kind in ("array", "scalar"):
        array = np.asarray(content)
        return array if kind == "array" else array[()]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](from_plain(content, current))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](from_plain(content, current))
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[content[0]], from_plain(content[1], current))
    if kind == "deque":
        return deque(from_plain(content[0], current), content[1])
    if kind == "path":
        return Path(content)
    value = current()
    if kind == "stateful" and value is not None:
        value.load_state_dict(from_plain(content, value.state_dict))
    return value


def _tagged(kind: str, content: Any) -> dict[str, Any]:
    return {KIND: kind, "content": content}


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else key is None or type(_plain_key(key)) in _PLAIN


def _plain_key(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _item(container: Callable[[], Any], key: Any) -> Any:
    try:
        return container()[key]
    except (LookupError, TypeError):
        return None
