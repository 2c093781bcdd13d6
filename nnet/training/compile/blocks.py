"""Deciding whether to compile, and compiling a model's hot blocks."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from nnet.errors import UserError, first_line
from nnet.training.protocol import TrainableModel, device_of

log = logging.getLogger(__name__)

# Compiling takes minutes. It saves less per step on a CPU, where the matrix products dominate.
STEPS_THAT_REPAY = {"cuda": 2_000, "cpu": 20_000}
STEPS_THAT_REPAY_WHOLE = {"cuda": 2_000, "cpu": 5_000}
INDUCTOR_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # with torch's own random numbers, dropout is the same as in an eager run
    "triton.mix_order_reduction": False,  # it is chosen by size, so another size would compile again
}


def should_compile(
    choice: str, model: TrainableModel, planned_steps: int, earlier: bool | None = None, is_whole: bool = False
) -> bool:
    """Resolve "auto", "on" or "off", and say why. `earlier` is what the run being resumed chose.

    `is_whole` says that the whole step would be compiled, and not its blocks.
    """
    device = device_of(model).type
    if choice != "auto":
        compiled = choice == "on"
        reason = "as asked"
    elif earlier is not None:
        compiled = earlier
        reason = "auto: as before the resume"
    else:
        compiled = planned_steps >= (STEPS_THAT_REPAY_WHOLE if is_whole else STEPS_THAT_REPAY).get(device, math.inf)
        steps = "1 step" if planned_steps == 1 else f"{planned_steps:,} steps"
        reason = f"auto: {steps} on {device} {'repay' if compiled else 'would not repay'} it"
    if compiled and (obstacle := _missing_compiler(device_of(model))):
        if choice == "on":
            raise UserError(f"cannot compile: {obstacle}. Pass --compile off.")
        compiled = False
        reason = f"auto: {obstacle}"
    if compiled:
        log.info("Compilation is on (%s). The first step takes minutes.", reason)
    else:
        log.info("Compilation is off (%s).", reason)
    return compiled


def _missing_compiler(device: torch.device) -> str | None:
    """Try a small function: compiling needs a C++ compiler and Python's headers, and on a GPU a working triton."""
    try:
        with torch_adjusted(strict=False):
            torch.compile(lambda x: x.sin() + 1, options=INDUCTOR_OPTIONS)(torch.zeros(16, device=device))
    except Exception as error:
        return f"torch.compile does not work here ({first_line(getattr(error, 'inner_exception', error))})"
    return None


@contextmanager
def compiled(model: TrainableModel, enabled: bool = True, strict: bool = True) -> Iterator[None]:
    """Run the model's hot blocks compiled, or its `losses` if it names none. Names of weights do not change.

    With `strict`, code that keeps recompiling is an error; otherwise torch falls back to running it eagerly.
    """
    if not enabled:
        yield
        return
    blocks = model.hot_blocks()
    targets: list[tuple[Any, str]] = [(block, "forward") for block in blocks] or [(model, "losses")]
    with torch_adjusted(strict), ExitStack() as stack:
        for owner, name in targets:
            stack.enter_context(replaced(owner, name, _compile(getattr(owner, name), model)))
        yield


@contextmanager
def torch_adjusted(strict: bool) -> Iterator[None]:
    """Change what must be changed inside torch. These names are private, so the trial of `auto` runs this too."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor.codegen.cpp import CppKernel
    from torch.fx.experimental import _config as shapes

    with ExitStack() as stack:
        # Sizes that happen to be equal in the first batch must not be taken as equal for good.
        stack.enter_context(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        stack.enter_context(dynamo.patch(recompile_limit=32, fail_on_recompile_limit_hit=strict, specialize_float=True))
        stack.enter_context(autograd.patch(backward_pass_autocast="off"))  # as in `GradientAccumulator`
        # Otherwise torch compiles again when a sum, such as one over the edges, crosses 4,096 terms.
        stack.enter_context(replaced(CppKernel, "need_use_acc_helper", lambda _, kind, *__: kind == "welford_reduce"))
        yield


def _compile(method: Callable[..., Any], model: TrainableModel) -> Callable[..., Any]:
    from nnet.training.compile.double_backward import twice_differentiable

    build: Any = partial(torch.compile, method, dynamic=True, options=INDUCTOR_OPTIONS)
    once = build()
    twice = build(backend=twice_differentiable)

    def call(*given: Any, **named: Any) -> Any:
        return (twice if model.differentiates_twice and model.training else once)(*given, **named)

    call.eager = method  # type: ignore[attr-defined]
    return call


@contextmanager
def replaced(owner: Any, name: str, method: Any) -> Iterator[None]:
    """Give one object another method for a while."""
    earlier = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
