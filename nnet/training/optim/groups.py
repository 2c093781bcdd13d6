"""Which parameters a torch optimiser holds, while the model gains, replaces and releases some."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.training.optim.moments import held_by

log = logging.getLogger(__name__)

MAX_NAMED = 4

NamedParameters = Sequence[tuple[str, nn.Parameter]]


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def follow_replacements(optimizer: torch.optim.Optimizer, before: NamedParameters, now: NamedParameters) -> None:
    """Put each parameter in the place of the one that had its name. One of a new shape starts without moments."""
    current = dict(now)
    present = set(current.values())
    gone = {parameter: current.get(name) for name, parameter in before if parameter not in present}
    for group in optimizer.param_groups if gone else ():
        members = [gone.get(parameter, parameter) for parameter in group["params"]]
        _set_members(group, [member for member in members if member is not None], now)
    for old, new in gone.items():
        state = optimizer.state.pop(old, None)
        if state and new is not None and new.shape == old.shape:
            optimizer.state[new] = state


def refuse_strangers(optimizer: torch.optim.Optimizer, parameters: NamedParameters) -> None:
    own = {parameter for _, parameter in parameters}
    if shapes := [str(list(each.shape)) for each in held_by(optimizer) if each not in own]:
        raise UserError(
            f"the {type(optimizer).__name__} holds tensors that are not parameters of the model, of shape "
            f"{listed(shapes)}. nnet could not save them or keep them equal on all processes. Make them "
            "parameters of the model, or give optimizer=lambda model: ... to build it from the model."
        )


def adopt(optimizer: torch.optim.Optimizer, names: Collection[str], parameters: NamedParameters) -> None:
    """Add those of `names` that no group holds to the first. A scheduler could not cope with a further group."""
    held = set(held_by(optimizer))
    if new := {name: parameter for name, parameter in parameters if name in names and parameter not in held}:
        _join(optimizer, 0, list(new.values()), parameters)
        log.info("The optimiser was made without %s, so its first group now takes them.", listed(new))


def group_numbers(optimizer: torch.optim.Optimizer) -> dict[Tensor, int]:
    return {member: number for number, group in enumerate(optimizer.param_groups) for member in group["params"]}


def _join(optimizer: torch.optim.Optimizer, number: int, new: Sequence[Tensor], parameters: NamedParameters) -> None:
    group = optimizer.param_groups[number]
    _set_members(group, [*group["params"], *new], parameters)
    _start_state(optimizer, new)


def put_back(optimizer: torch.optim.Optimizer, numbers: Mapping[str, int | None], parameters: NamedParameters) -> None:
    """Put parameters into the groups that held them before a resume."""
    for name, parameter in parameters:
        if (number := numbers.get(name)) is not None and number < len(optimizer.param_groups):
            _join(optimizer, number, [parameter], parameters)


def add_group(
    optimizer: torch.optim.Optimizer, names: Collection[str], settings: dict[str, Any], parameters: NamedParameters
) -> None:
    """Add a group again that a callback added before a checkpoint or a rebuild."""
    members = [parameter for name, parameter in parameters if name in names]
    moved = set(members)
    for group in optimizer.param_groups:
        _set_members(group, [parameter for parameter in group["params"] if parameter not in moved], parameters)
    optimizer.param_groups.append(dict(settings))
    _set_members(optimizer.param_groups[-1], members, parameters)


def _set_members(group: dict[str, Any], members: Sequence[Tensor], parameters: NamedParameters) -> None:
    group["params"] = list(members)
    if "param_names" in group:
        names = {id(parameter): name for name, parameter in parameters}
        group["param_names"] = [names.get(id(member), "") for member in members]


def _start_state(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> None:
    """Adagrad makes its state in the constructor, where other optimisers make it at a parameter's first step."""
    if type(optimizer) is torch.optim.Adagrad:
        optimizer.state.update(torch.optim.Adagrad(parameters, **optimizer.defaults).state)
