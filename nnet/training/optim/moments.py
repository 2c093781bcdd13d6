"""An optimiser's state by the names of the parameters, so that it survives a change of their order or groups."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Names = Mapping[Tensor, str]


def held_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def split_state(optimizer: torch.optim.Optimizer, names: Names) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return each parameter's state, and whatever else the state dict has besides the groups."""
    whole = dict(optimizer.state_dict())
    numbered = _numbered(optimizer, whole.pop("param_groups"))
    state = whole.get("state", {})
    moments = {names[numbered[key]]: value for key, value in state.items() if key in numbered and value}
    return moments, whole | {"state": {key: value for key, value in state.items() if key not in numbered}}


def load_state(
    optimizer: torch.optim.Optimizer, names: Names, moments: Mapping[str, Any], rest: Mapping[str, Any]
) -> None:
    """Undo `split_state`. The groups stay as they are, and so does the state of a parameter that `moments` lacks."""
    fresh = optimizer.state_dict()
    numbered = _numbered(optimizer, fresh["param_groups"])
    saved = {number: moments[names[each]] for number, each in numbered.items() if names[each] in moments}
    optimizer.load_state_dict({**fresh, **rest, "state": {**fresh.get("state", {}), **rest.get("state", {}), **saved}})
    for number, state in saved.items():
        _undo_casts(optimizer.state[numbered[number]], state, numbered[number])


def _numbered(optimizer: torch.optim.Optimizer, packed_groups: list[dict[str, Any]]) -> dict[int, Tensor]:
    numbers = [number for group in packed_groups for number in group["params"]]
    return dict(zip(numbers, held_by(optimizer), strict=True))


def _undo_casts(loaded: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor) -> None:
    """torch casts all state to the parameter's type. That suits moments, but not counters, flags or text."""
    for key, value in saved.items():
        if isinstance(value, str):
            loaded[key] = value
        elif isinstance(value, Tensor) and key != "step":
            is_moment = value.is_floating_point() and value.shape == parameter.shape
            if not is_moment:
                loaded[key] = value.to(parameter.device)
