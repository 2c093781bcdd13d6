"""What `optimizer=` and `schedule=` may be, and how the functions among those are called."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nnet.errors import UserError, first_line
from nnet.training.optim.optimizers import Optimizer
from nnet.training.optim.schedules import Schedule

AnyOptimizer = Optimizer | torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer]
AnySchedule = Schedule | LRScheduler | Callable[..., LRScheduler]

CLOSURE_REFUSED = (
    "{} needs a closure, to evaluate the loss several times in a step, and nnet computes one gradient a step. "
    "Choose an optimiser whose step() takes no argument."
)


def is_torch_optimizer(value: Any) -> bool:
    """Wrappers such as Lookahead need not inherit from torch's class."""
    return _has(value, "param_groups", "step", "state_dict", "load_state_dict")


def is_torch_scheduler(value: Any) -> bool:
    return _has(value, "optimizer", "step", "state_dict", "load_state_dict") and not is_torch_optimizer(value)


def _has(value: Any, *names: str) -> bool:
    return not isinstance(value, type) and all(hasattr(value, name) for name in names)


def is_function(value: Any) -> bool:
    is_our_class = isinstance(value, type) and issubclass(value, Optimizer | Schedule)
    return callable(value) and not is_our_class and not isinstance(value, torch.nn.Module)


def name_of(value: Any) -> str:
    """Describe an optimiser or a schedule in words that are the same in every process."""
    if isinstance(value, Optimizer | Schedule):
        return repr(value)
    return "a function" if is_function(value) else type(value).__name__


def check_kinds(optimizer: Any, schedule: Any) -> None:
    if not (isinstance(optimizer, Optimizer) or is_torch_optimizer(optimizer) or is_function(optimizer)):
        raise UserError(
            f"optimizer is {_described(optimizer)}. Give one optimiser: nnet.AdamW(lr=1e-3), a torch optimiser, or a "
            "function such as lambda model: torch.optim.Adam(model.parameters())."
        )
    if not (isinstance(schedule, Schedule) or is_torch_scheduler(schedule) or is_function(schedule)):
        raise UserError(
            f"schedule is {_described(schedule)}. Give one schedule: nnet.WarmupCosine(), a torch scheduler, or a "
            "function such as lambda optimizer, total_steps: CosineAnnealingLR(optimizer, total_steps)."
        )


def _described(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"


def torch_optimizer(argument: Any, model: Any) -> torch.optim.Optimizer:
    """Take an instance, or call a function with the model. A torch class, or its `partial`, gets the parameters."""
    optimizer = argument
    if not is_torch_optimizer(argument):
        inner = argument.func if isinstance(argument, partial) else argument
        is_class = isinstance(inner, type) and issubclass(inner, torch.optim.Optimizer)
        try:
            optimizer = argument(model.parameters() if is_class else model)
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"the function given as optimizer failed: {first_line(error)}. "
                "It is called with the model, as in lambda model: torch.optim.Adam(model.parameters())."
            ) from error
    if not is_torch_optimizer(optimizer):
        raise UserError(f"the function given as optimizer returned {_described(optimizer)}. Return a torch optimiser.")
    if _required_arguments(type(optimizer).step):
        raise UserError(CLOSURE_REFUSED.format(type(optimizer).__name__))
    return optimizer


def torch_scheduler(argument: Any, optimizer: torch.optim.Optimizer, total_steps: int) -> LRScheduler:
    """Take an instance, or call a function with the optimiser, and with `total_steps` if it asks for them."""
    scheduler = argument
    if not is_torch_scheduler(argument):
        parameters = inspect.signature(argument).parameters
        try:
            if "total_steps" in parameters and "total_steps" not in getattr(argument, "keywords", {}):
                scheduler = argument(optimizer, total_steps=total_steps)
            elif len(_required(parameters.values())) == 2:
                scheduler = argument(optimizer, total_steps)
            else:
                scheduler = argument(optimizer)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"the function given as schedule failed: {first_line(error)}. "
                "It is called with the optimiser, and with total_steps if it takes two arguments."
            ) from error
    if not is_torch_scheduler(scheduler):
        raise UserError(f"the function given as schedule returned {_described(scheduler)}. Return a torch scheduler.")
    name = type(scheduler).__name__
    if scheduler.optimizer.param_groups[0] is not optimizer.param_groups[0]:
        raise UserError(
            f"the {name} belongs to another optimiser than the one that trains the model. "
            f"Give the model that optimiser too, or schedule=lambda optimizer: {name}(optimizer, ...)."
        )
    if not isinstance(scheduler, ReduceLROnPlateau) and (needed := _required_arguments(type(scheduler).step)):
        raise UserError(f"{name}.step needs `{needed[0]}`, and nnet calls it without arguments. Use a LambdaLR.")
    return scheduler


def _required_arguments(method: Callable[..., Any]) -> list[str]:
    """Of a method that is taken from its class, so without `self`."""
    return _required(inspect.signature(method).parameters.values())[1:]


def _required(parameters: Any) -> list[str]:
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [each.name for each in parameters if each.kind in positional and each.default is each.empty]
