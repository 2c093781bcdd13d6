"""TensorFloat-32 for matrix products, and the exception for those that must stay exact.

torch has one switch for the whole process, which it reads when a product runs. Turning it off around a piece of code
would reach neither that code's backward pass nor a compiled graph. So an exact product is an operator of its own: it
turns the switch off while it runs, and its derivatives are made of the same operator.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_enabled = False


def is_enabled() -> bool:
    return _enabled


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_tf32_supported()


@contextmanager
def enabled() -> Iterator[None]:
    """Let a GPU round the inputs of float32 matrix products to 10 bits of mantissa, except under `ExactProducts`."""
    global _enabled
    before = _enabled
    _enabled = True
    try:
        with _switched(True):
            yield
    finally:
        _enabled = before


@contextmanager
def _switched(on: bool) -> Iterator[None]:
    # torch has an old and a new setting, and raises where it reads the old one while they disagree.
    # Writing `allow_tf32` sets both, and reading `fp32_precision` is always safe.
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.allow_tf32 = on
    try:
        yield
    finally:
        matmul.allow_tf32 = before == "tf32"
        matmul.fp32_precision = before


@torch.library.custom_op("nnet::exact_product", mutates_args=())
def _exact_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices whose leading axes are equal."""
    with _switched(False):
        return torch.matmul(left, right).contiguous()


@_exact_product.register_fake
def _(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


def _save_factors(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    by_left = _exact_product(gradient, right.mT) if ctx.needs_input_grad[0] else None
    by_right = _exact_product(left.mT, gradient) if ctx.needs_input_grad[1] else None
    return by_left, by_right


_exact_product.register_autograd(_backward, setup_context=_save_factors)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if right.ndim == 1:
        return _matmul(left, right[:, None]).squeeze(-1)
    if left.ndim == 1:
        return _matmul(left[None], right).squeeze(-2)
    if right.ndim == 2:
        return torch.unflatten(_exact_product(left.flatten(0, -2), right), 0, left.shape[:-1])
    leading = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return _exact_product(left.expand(*leading, -1, -1), right.expand(*leading, -1, -1))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _matmul(x, weight.t())
    return product if bias is None else product + bias


def _addmm(start: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return start + _matmul(left, right)


_MATMULS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm)
_ADDMMS = (torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm)
_CONTRACTIONS = (torch.einsum, torch.tensordot)


class ExactProducts(TorchFunctionMode):
    """Keeps the float32 matrix products inside it exact, with all their derivatives."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.unflatten:  # inside a mode, torch.compile cannot trace this method's call of super()
            function = torch.unflatten
        is_product = function in (*_MATMULS, *_ADDMMS, *_CONTRACTIONS, functional.linear)
        if not (is_product and any(map(_is_float32, args))):
            return function(*args, **kwargs)
        if kwargs or function in _CONTRACTIONS:  # rare and small, and TF32 leaves float64 alone
            named = {name: _widened(each) for name, each in kwargs.items()}
            return function(*map(_widened, args), **named).float()
        if function in _MATMULS:
            return _matmul(*args)
        return _addmm(*args) if function in _ADDMMS else _linear(*args)


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _widened(value: Any) -> Any:
    return value.double() if _is_float32(value) else value
