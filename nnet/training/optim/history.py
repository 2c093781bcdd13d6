"""Saving and resuming what a run changes in an optimiser's groups and in a torch scheduler.

The groups mix the user's settings, such as `weight_decay`, with state, such as a scheduled rate or a count of steps.
A checkpoint therefore also holds them as they began. Where the config now begins otherwise, the config wins.
"""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nnet.training.collate import map_tensors
from nnet.training.optim.groups import NamedParameters, add_group, settings_of
from nnet.training.optim.plain_state import StateEncoder, from_plain
from nnet.training.optim.rates import ScheduledRates, TorchRates

SCHEDULED = ("lr", "momentum", "betas")  # what torch's schedulers change

# The state in which each of the user's instances began its latest run, so that `fit` can resume with the same objects.
_BEGINNINGS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def note_or_rewind(optimizer: Any, scheduler: Any | None, resuming: bool, encoder: StateEncoder) -> None:
    """Note the state of a user's instances, or for a resume put used ones back as they were."""
    if resuming and optimizer in _BEGINNINGS:
        optimizer.param_groups[:] = [
            {key: value for key, value in group.items() if key in ("params", "param_names")}
            | from_plain(deepcopy(settings), group.copy)
            for group, settings in zip(optimizer.param_groups, _BEGINNINGS[optimizer], strict=False)
        ]
    else:
        _BEGINNINGS[optimizer] = deepcopy(_groups(optimizer, encoder))
    if scheduler is None:
        return
    if resuming and scheduler in _BEGINNINGS:
        scheduler.load_state_dict(from_plain(deepcopy(_BEGINNINGS[scheduler]), scheduler.state_dict))
    else:
        _BEGINNINGS[scheduler] = deepcopy(encoder.to_plain(scheduler.state_dict(), "the scheduler's state"))


def _groups(optimizer: torch.optim.Optimizer, encoder: StateEncoder) -> list[dict[str, Any]]:
    return [encoder.to_plain(settings_of(group), "the optimiser's group") for group in optimizer.param_groups]


class GroupHistory:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        rates: ScheduledRates | TorchRates,
        total_steps: int,
        encoder: StateEncoder,
    ) -> None:
        self.optimizer = optimizer
        self.rates = rates
        self.encoder = encoder
        beginning = {
            "groups": _groups(optimizer, encoder),
            "schedule": rates.name,
            "scheduler": self._scheduler_state(),
            "total_steps": total_steps if isinstance(rates, TorchRates) else None,
        }
        self.beginning = map_tensors(Tensor.tolist, beginning)
        self._numbers_at_first = self._numbers()

    def _numbers(self) -> dict[str, Any]:
        """An optimiser may count in attributes of its own, which its `state_dict` leaves out."""
        return {name: value for name, value in vars(self.optimizer).items() if type(value) in (bool, int, float)}

    def _scheduler_state(self) -> Any:
        if isinstance(self.rates, TorchRates):
            return self.encoder.to_plain(self.rates.scheduler.state_dict(), "the scheduler's state")
        return None

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        added = self.optimizer.param_groups[len(self.beginning["groups"]) :]
        return {
            "beginning": self.beginning,
            "groups": _groups(self.optimizer, self.encoder),
            "added": [[names[parameter] for parameter in group["params"]] for group in added],
            "attributes": dict(self._numbers().items() - self._numbers_at_first.items()),
            "scheduler": self._scheduler_state(),
            "observed": self.rates.observed if isinstance(self.rates, TorchRates) else [],
        }

    def load_state_dict(self, saved: Mapping[str, Any] | None, updates: int, parameters: NamedParameters) -> list[str]:
        """Return what the config has changed. `saved` is None if the run had nnet's optimiser and schedule so far."""
        unchanged = saved is not None and saved["beginning"] == self.beginning
        if isinstance(self.rates, TorchRates):
            scheduler = self.rates.scheduler
            self.rates.observed = list(saved["observed"]) if saved else []
            if saved and unchanged:
                scheduler.load_state_dict(from_plain(saved["scheduler"], scheduler.state_dict))
            else:
                self.rates.replay(updates)
        if saved is None:
            return []
        vars(self.optimizer).update(saved.get("attributes", {}))
        began = saved["beginning"]
        rescheduled = SCHEDULED if not unchanged and (began["schedule"] or self.rates.name) else ()
        groups = zip(
            self.optimizer.param_groups, saved["groups"], began["groups"], self.beginning["groups"], strict=False
        )
        for group, reached, then, now in groups:
            for key, value in reached.items():
                if then.get(key) == now.get(key) and key not in rescheduled:
                    group[key] = from_plain(value, partial(group.get, key))
        for names, settings in zip(saved["added"], saved["groups"][len(began["groups"]) :], strict=True):
            add_group(self.optimizer, names, from_plain(settings, self.optimizer.param_groups[0].copy), parameters)
        return [] if unchanged else self._changes(began)

    def _changes(self, began: Mapping[str, Any]) -> list[str]:
        then = began["groups"]
        now = self.beginning["groups"]
        changes = [f"the optimiser's groups: {len(then)} -> {len(now)}"] if len(then) != len(now) else []
        for number, (old, new) in enumerate(zip(then, now, strict=False)):
            place = f" of group {number}" if len(now) > 1 else ""
            changes += [f"{key}{place}: {old[key]} -> {new[key]}" for key in old if new.get(key, old[key]) != old[key]]
        if isinstance(self.rates, TorchRates):
            changes.append(f"{self.rates.name} goes on as if the run had begun with today's settings")
        return changes
