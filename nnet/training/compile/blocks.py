"""Deciding whether to compile, and compiling a model's hot blocks."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from nnet.errors import UserError, first_line
from nnet.training.protocol import TrainableModel, device_of

log = logging.getLogger(__name__)

# Compiling takes minutes. It saves less per step on a CPU, where the matrix products dominate.
STEPS_THAT_REPAY = {"cuda": 2_000, "cpu": 20_000}
STEPS_THAT_REPAY_WHOLE = {"cuda": 2_000, "cpu": 5_000}
INDUCTOR_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # with torch's own random numbers, dropout is the same as in an eager run
    "triton.mix_order_reduction": False,  # it is chosen by size, so another size would compile again
    "pattern_matcher": False,  # its patterns are for other networks, and take a tenth of the time to compile
}

Replacement = tuple[Any, str, Callable[..., Any]]  # an object, the name of its method, and the compiled method


def cause_of(error: Exception) -> str:
    """Say in a line why compiling failed. torch wraps a backend's error in its own."""
    return first_line(getattr(error, "inner_exception", error))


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
    if compiled and (obstacle := missing_compiler(device_of(model))):
        if choice == "on":
            raise UserError(f"cannot compile: {obstacle}. Pass --compile off.")
        compiled = False
        reason = f"auto: {obstacle}"
    if compiled:
        log.info("Compilation is on (%s). The first step takes minutes.", reason)
    else:
        log.info("Compilation is off (%s).", reason)
    return compiled


def missing_compiler(device: torch.device) -> str | None:
    """Try a small function: compiling needs a C++ compiler and Python's headers, and on a GPU a working triton."""
    try:
        with torch_adjusted(strict=False):
            torch.compile(lambda x: x.sin() + 1, backend=_Backend(device, twice=False))(torch.zeros(16, device=device))
    except Exception as error:
        return f"torch.compile does not work here ({cause_of(error)})"
    return None


@contextmanager
def compiled(model: TrainableModel, enabled: bool = True, strict: bool = True) -> Iterator[None]:
    """Run the model's hot blocks compiled, or its `losses` if it names none. Names of weights do not change.

    With `strict`, code that fails to compile or keeps recompiling is an error; otherwise it runs eagerly.
    """
    if not enabled:
        yield
        return
    with installed(compiled_methods(model, strict), strict):
        yield


@contextmanager
def installed(methods: Sequence[Replacement], strict: bool) -> Iterator[None]:
    """Put the results of `compiled_methods` in place for a while."""
    with torch_adjusted(strict), ExitStack() as stack:
        for owner, name, method in methods:
            stack.enter_context(replaced(owner, name, method))
        yield


def compiled_methods(model: TrainableModel, strict: bool) -> list[Replacement]:
    targets: list[tuple[Any, str]] = [(block, "forward") for block in model.hot_blocks()] or [(model, "losses")]
    compiler = _Compiler(model, strict)
    return [(owner, name, compiler.wrap(getattr(owner, name))) for owner, name in targets]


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


@contextmanager
def plain_sums(device: torch.device) -> Iterator[None]:
    """One thread adds in one order anyway, so its kernels need not leave scatters to torch's slower, ordered ones."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(
        was_on and not (device.type == "cpu" and torch.get_num_threads() == 1), warn_only=warn_only
    )
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warn_only)


@dataclass(frozen=True)
class _Backend:
    """A backend for torch.compile. Equal backends share their compiled code."""

    device: torch.device
    twice: bool

    def __call__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        # These lean on torch's internals. Imported here, they can fail only as compiling does.
        from torch._functorch import config as autograd
        from torch._inductor.compile_fx import compile_fx, compile_fx_inner

        from nnet.training.compile.double_backward import twice_differentiable

        lower = plain_sums(self.device)(compile_fx_inner)
        inductor: Any = partial(compile_fx, inner_compile=lower, config_patches=INDUCTOR_OPTIONS)
        # The backward pass is compiled at once: when it is called, it is too late to fall back.
        with autograd.patch(force_non_lazy_backward_lowering=True), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of torch about its own use of its own classes
            return twice_differentiable(graph, examples, inductor) if self.twice else inductor(graph, examples)


class _Compiler:
    """Compiles the blocks of one model. After a failure it tries no further block, since each try takes minutes."""

    def __init__(self, model: TrainableModel, strict: bool) -> None:
        self.model = model
        self.strict = strict
        self.has_failed = False

    def wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        from torch._dynamo.exc import TorchDynamoException

        model = self.model
        once, twice = (
            torch.compile(method, dynamic=True, backend=_Backend(device_of(model), each)) for each in (False, True)
        )
        # By `model.training`. What has run compiled stays so: activation checkpointing must repeat the same pass.
        works: dict[bool, bool] = {}

        def call(*given: Any, **named: Any) -> Any:
            if not works.setdefault(model.training, not self.has_failed):
                return method(*given, **named)
            try:
                return (twice if model.differentiates_twice and model.training else once)(*given, **named)
            except TorchDynamoException as error:
                if self.strict:
                    raise
                reason = cause_of(error)
            result = method(*given, **named)  # if the fault is the block's own, this raises it plainly
            works[model.training] = False
            if not self.has_failed:
                log.warning("compiling failed (%s), so the blocks that are not yet compiled run eagerly.", reason)
            self.has_failed = True
            return result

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
