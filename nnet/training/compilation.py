"""Deciding whether to compile, and compiling a model's hot blocks."""

import importlib.util
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nnet.errors import UserError
from nnet.training.loaders import device_of
from nnet.training.task import Task

log = logging.getLogger(__name__)

# Compiling takes minutes. It saves less per step on a CPU, where the matrix products dominate.
STEPS_THAT_REPAY = {"cuda": 2_000, "cpu": 20_000}


def decide(choice: str, model: Task, planned_steps: int, earlier: bool | None = None) -> bool:
    """Resolve "auto", "on" or "off", and say why. `earlier` is what the run being resumed chose."""
    device = device_of(model).type
    obstacle = model.why_not_compilable() or _missing_compiler(device)
    if choice == "on" and obstacle:
        raise UserError(f"cannot compile: {obstacle}. Pass --compile off.")
    if choice != "auto":
        compiled, reason = choice == "on", "as asked"
    elif obstacle:
        compiled, reason = False, f"auto: {obstacle}"
    elif earlier is not None:
        compiled, reason = earlier, "auto: as before the resume"
    else:
        compiled = planned_steps >= STEPS_THAT_REPAY[device]
        reason = f"auto: {planned_steps:,} steps on {device} {'repay' if compiled else 'would not repay'} it"
    log.info(
        "Compilation is %s (%s).%s", "on" if compiled else "off", reason, " The first step takes minutes." * compiled
    )
    return compiled


def _missing_compiler(device: str) -> str | None:
    if device == "cuda":
        return None if importlib.util.find_spec("triton") else "triton is not installed"
    if device != "cpu":
        return f"the device is {device}"
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return None if any(map(shutil.which, compilers)) else f"no C++ compiler was found ({' or '.join(compilers)})"


@contextmanager
def compiled(model: Task, enabled: bool = True) -> Iterator[None]:
    """Run the model's hot blocks compiled, or its `losses` if it names none. Names of weights do not change."""
    if not enabled:
        yield
        return
    import torch._dynamo
    import torch.fx.experimental._config as shapes

    blocks = model.hot_blocks()
    targets: list[tuple[Any, str]] = [(block, "forward") for block in blocks] or [(model, "losses")]
    with ExitStack() as stack:
        # Sizes that happen to be equal in the first batch must not be taken as equal for good.
        stack.enter_context(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        stack.enter_context(torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=32))
        for owner, name in targets:
            # With torch's own random numbers, dropout is the same as in an eager run.
            setattr(owner, name, torch.compile(getattr(owner, name), dynamic=True, options={"fallback_random": True}))
            stack.callback(delattr, owner, name)
        yield
