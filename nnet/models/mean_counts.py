"""What a user's function averages over, found from the targets alone, before the module has run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def count_of_mean(function: Callable[[Any, Any], Any], target: Any, samples: int) -> float:
    """Return the number that `function(output, target)` divides by, up to a factor that all batches share.

    That is the number of target values. Cross-entropy and NLL instead add up the class weights of the targets that
    they do not ignore. They may be hidden inside a function, so it is called with a stand-in for the output.
    """
    with suppress(Exception):  # any other function may fail on the stand-in, in any way
        if isinstance(mean := function(_Output(), target), _Mean):
            return mean.count
    return target.numel() if isinstance(target, Tensor) else samples


class _Mean:
    """Stands for the result of a cross-entropy, which may still be scaled, or added to a plain number or penalty."""

    def __init__(self, count: float) -> None:
        self.count = count

    def _scaled(self, other: Any) -> "_Mean":
        if isinstance(other, _Output) or (isinstance(other, _Mean) and other.count != self.count):
            raise TypeError("means over different things")
        return self

    __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = _scaled


class _Output:
    """Stands for an output. Indexing it, reshaping it or passing it to a function of torch's gives itself."""

    def __getattr__(self, name: str) -> "_Output":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def _same(self, *arguments: Any, **named: Any) -> "_Output":
        return self

    __call__ = __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = _same
    __iter__ = None  # `__getitem__` would make it endless

    def __bool__(self) -> bool:
        raise TypeError("the output has no value yet")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.cross_entropy, functional.nll_loss):
            return _class_mean(*args[1:], **(kwargs or {}))
        return cls()


def _class_mean(target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, **_: Any) -> _Mean:
    if reduction != "mean" or target.is_floating_point():  # with probabilities, torch divides by the rows
        raise TypeError("not a mean over class indices")
    kept = target[target != ignore_index].long()
    return _Mean(len(kept) if weight is None else float(weight.cpu()[kept].sum(dtype=torch.float64)))
