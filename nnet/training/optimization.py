"""The optimiser and schedule of a run, nnet's or torch's: building them, stepping them, and following the model."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nnet.errors import UserError
from nnet.training.optim import groups
from nnet.training.optim.arguments import (
    CLOSURE_REFUSED,
    is_torch_optimizer,
    is_torch_scheduler,
    torch_optimizer,
    torch_scheduler,
)
from nnet.training.optim.history import GroupHistory, note_or_rewind
from nnet.training.optim.modes import OptimizerModes
from nnet.training.optim.moments import held_by, load_state, split_state
from nnet.training.optim.optimizers import Optimizer
from nnet.training.optim.plain_state import StateEncoder, from_plain
from nnet.training.optim.rates import ScheduledRates, TorchRates, multiplied
from nnet.training.optim.schedules import Schedule
from nnet.training.position import Position
from nnet.training.protocol import TrainableModel

log = logging.getLogger(__name__)


class Optimization:
    """Made with the model as its config left it. `build` or `load_state_dict` follows, once it has all its parameters.

    When parameters are added, replaced, frozen or released, the optimiser is built again and takes over the state,
    just as on a resume. Only a user's instance cannot be built again, and is changed in place.
    """

    optimizer: torch.optim.Optimizer
    rates: ScheduledRates | TorchRates
    _history: GroupHistory

    def __init__(self, model: TrainableModel, position: Position, encoder: StateEncoder) -> None:
        self.model = model
        self.position = position
        self.encoder = encoder
        self.parameters = list(model.named_parameters())  # walking the modules takes a millisecond
        self.updates = 0
        self.is_built = False
        self.ours = model.optimizer if isinstance(model.optimizer, Optimizer) else None
        self._is_instance = is_torch_optimizer(model.optimizer)
        self._trainable_at_first = {name: parameter.requires_grad for name, parameter in self.parameters}
        self._shelved: dict[str, Any] = {}  # the moments of parameters that the optimiser has let go, until released
        self._layout: object = None
        self._said: set[str] = set()
        if isinstance(model.schedule, Schedule):
            model.schedule.load_state_dict({})

    @property
    def trained(self) -> list[nn.Parameter]:
        held = set(held_by(self.optimizer))
        return [parameter for _, parameter in self.parameters if parameter.requires_grad and parameter in held]

    @property
    def _names(self) -> dict[torch.Tensor, str]:
        return {parameter: name for name, parameter in self.parameters}

    @property
    def _all_ours(self) -> bool:
        return self.ours is not None and isinstance(self.rates, ScheduledRates)

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    # Building, and following the parameters.

    def build(self) -> None:
        self._create(resuming=False)
        self._settle()

    def _create(self, resuming: bool) -> None:
        model = self.model
        before = self.parameters
        self.parameters = list(model.named_parameters())
        if lazy := [name for name, parameter in self.parameters if nn.parameter.is_lazy(parameter)]:
            raise UserError(f"{lazy[0]} is a lazy parameter, with no shape yet. Call the module once in the config.")
        if self.ours is not None:
            self.optimizer = self.ours.build(self.parameters, model.lr_ratios)
        else:
            self.optimizer = torch_optimizer(model.optimizer, model)
            groups.follow_replacements(self.optimizer, before, self.parameters)
            groups.refuse_strangers(self.optimizer, self.parameters)
            scheduler = model.schedule if is_torch_scheduler(model.schedule) else None
            note_or_rewind(self.optimizer, scheduler, resuming, self.encoder)
            if any(self.optimizer.state.values()):  # it may date from before the model moved to its device
                load_state(self.optimizer, self._names, *split_state(self.optimizer, self._names))
        model._optimizer_modes = OptimizerModes(self.optimizer) if OptimizerModes.exist_in(self.optimizer) else None
        if isinstance(model.schedule, Schedule):
            self.rates = ScheduledRates(model.schedule, self.optimizer)
        else:
            self.rates = TorchRates(torch_scheduler(model.schedule, self.optimizer, self.position.total_steps))
            if warning := self.rates.point_at(model.main_metric, model.higher_is_better):
                self._warn_once(warning)
        self._history = GroupHistory(self.optimizer, self.rates, self.position.total_steps, self.encoder)
        self.is_built = True

    def _settle(self, with_moments: Mapping[str, Any] | None = None) -> None:
        """Give an instance the parameters that it could not know of, and drop the gradients of earlier steps."""
        if self._is_instance:
            newcomers = [
                name
                for name, parameter in self.parameters
                if (parameter.requires_grad or name in (with_moments or ())) and not self._trainable_at_first.get(name)
            ]
            groups.adopt(self.optimizer, set(newcomers), self.parameters)
        if not self.trained:
            raise UserError("every parameter that the optimiser holds is frozen. Leave some with requires_grad.")
        for _, parameter in self.parameters:
            parameter.grad = None
        self._layout = self._current_layout(self.parameters)

    def _current_layout(self, parameters: groups.NamedParameters) -> object:
        flags = [(id(parameter), parameter.requires_grad) for _, parameter in parameters]
        return flags, [len(group["params"]) for group in self.optimizer.param_groups]

    def is_outdated(self, maybe_replaced: bool) -> bool:
        parameters = list(self.model.named_parameters()) if maybe_replaced else self.parameters
        return self._current_layout(parameters) != self._layout

    def has_other_parameters(self) -> bool:
        return [id(each) for _, each in self.parameters] != [id(each) for each in self.model.parameters()]

    def follow_parameters(self) -> None:
        """Train the parameters that the model has now. One of a new shape starts without the optimiser's moments."""
        before = self.parameters
        now = list(self.model.named_parameters())
        if self._is_instance:
            self.parameters = now
            groups.follow_replacements(self.optimizer, before, now)
            groups.refuse_strangers(self.optimizer, now)
            self._settle()
            return
        self.parameters = [*before, *now]  # a callback may have given the optimiser a new one already
        state = self._optimizer_state()
        shapes = {name: parameter.shape for name, parameter in now}
        kept = {name for name, parameter in before if shapes.get(name) == parameter.shape}
        state["optimizer"] = {name: moments for name, moments in state["optimizer"].items() if name in kept}
        self._create(resuming=True)
        self._restore(state)

    def warn_of_untrained(self) -> None:
        trained = set(self.trained)
        if left := [name for name, each in self.parameters if each.requires_grad and each not in trained]:
            self._warn_once(
                f"no group of the optimiser holds {groups.listed(left)}, which will not be trained. If that is meant, "
                "freeze them with requires_grad_(False). Otherwise build the optimiser from model.parameters()."
            )

    def close(self) -> None:
        """Leave the model with the weights to evaluate."""
        if modes := self.model._optimizer_modes:
            modes.optimizer.eval()
            self.model._optimizer_modes = None

    # Stepping.

    def set_rates(self) -> dict[str, float]:
        """Set the rates of the coming step, and return them as they are logged."""
        param_groups = self.optimizer.param_groups
        if self.ours is None:
            self.rates.before_update(self.position)
            rates = {
                f"lr_{group.get('name', number)}": float(group["lr"])
                for number, group in enumerate(param_groups)
                if group.get("lr") is not None
            }
            return {"lr": next(iter(rates.values()), math.nan), **(rates if len(rates) > 1 else {})}
        ratios = self.model.lr_ratios
        if isinstance(self.rates, TorchRates):
            rate = float(param_groups[0]["lr"])
        else:
            rate = self.ours.lr * self.rates.schedule.factor(self.position)
            for group in param_groups:
                group["lr"] = rate * ratios.get(group.get("part", ""), 1)
        return {
            "lr": rate,
            **{f"lr_{part}": rate * ratios[part] for each in param_groups if (part := each.get("part"))},
        }

    def step(self) -> None:
        if self._all_ours:
            self.optimizer.step()
        else:
            with multiplied(self.optimizer, self.model.lr_ratios if self.ours else {}):
                self._step_torch_optimizer()
            self.rates.after_update()
        self.updates += 1

    def _step_torch_optimizer(self) -> None:
        if isinstance(self.optimizer, torch.optim.SparseAdam):  # gradients are all-reduced as dense ones
            for parameter in held_by(self.optimizer):
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_sparse(1)
        try:
            self.optimizer.step()
        except Exception as error:
            if "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error):
                raise UserError(CLOSURE_REFUSED.format(type(self.optimizer).__name__)) from error
            raise

    # In words.

    @property
    def name(self) -> str:
        """Checkpoints hold this."""
        return type(self.ours).__name__ if self.ours else f"{type(self.optimizer).__name__} (a torch optimiser)"

    def peak_rates(self) -> list[float]:
        """Return each group's learning rate as a user states it: before any warm-up or decay."""
        if self.ours is not None and self._all_ours:
            return [self.ours.lr]
        beginning = self._history.beginning
        cyclic = (beginning["scheduler"] or {}).get("max_lrs")
        stated = [group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in beginning["groups"]]
        return [rate for rate in cyclic or stated if rate is not None]

    def describe(self) -> str:
        peaks = self.peak_rates()
        rates = ", ".join(f"{rate:g}" for rate in (dict.fromkeys(peaks) if self.ours else peaks)) or "its own"
        optimizer = f"nnet.{self.name}" if self.ours else self.name
        count = len(self.optimizer.param_groups)
        if not self.ours and count > 1:
            optimizer += f" with {count} groups"
        schedule = self.rates.name or "none"
        if isinstance(self.rates, TorchRates):
            when = f"validation, by {self.model.main_metric}" if self.rates.follows_validation else "update"
            schedule += f", which steps after each {when}"
        return f"Optimiser: {optimizer}, learning rate {rates}. Schedule: {schedule}."

    # Saving and resuming.

    def _optimizer_state(self) -> dict[str, Any]:
        moments, rest = split_state(self.optimizer, self._names)
        if self._all_ours:
            return {"optimizer": self._shelved | moments}
        return {
            "optimizer": self._shelved | self.encoder.to_plain(moments, "the optimiser's state"),
            "optimizer_rest": self.encoder.to_plain(rest, "the optimiser's state"),
            "groups": self._history.state_dict(self._names),
        }

    def _restore(self, state: Mapping[str, Any]) -> list[str]:
        changes = []
        if not self._all_ours:
            changes = self._history.load_state_dict(state.get("groups"), self.updates, self.parameters)
        self._settle(state["optimizer"])
        names = self._names
        moments, rest = split_state(self.optimizer, names)
        saved_moments = from_plain(state["optimizer"], lambda: moments)
        load_state(self.optimizer, names, saved_moments, from_plain(state.get("optimizer_rest", {}), lambda: rest))
        held = {names[parameter] for parameter in held_by(self.optimizer)}
        self._shelved = {name: each for name, each in state["optimizer"].items() if name not in held}
        return changes

    def state_dict(self) -> dict[str, Any]:
        schedule = self.model.schedule
        parameters = dict(self.parameters)
        numbers = groups.group_numbers(self.optimizer) if self._is_instance else {}
        state = self._optimizer_state() | {
            "optimizer_name": self.name,
            "schedule": schedule.state_dict() if isinstance(schedule, Schedule) else {},
            # Only what the run changed, so that a change in the config still applies.
            "requires_grad": {
                name: parameter.requires_grad
                for name, parameter in parameters.items()
                if parameter.requires_grad != self._trainable_at_first.get(name, True)
            },
            "as_configured": {
                name: {"trainable": trainable, "group": numbers.get(parameters[name])}
                for name, trainable in self._trainable_at_first.items()
                if name in parameters
            },
        }
        if self.model._optimizer_modes:  # the checkpoint's own weights are those to evaluate
            state["training_weights"] = {name: parameter.detach() for name, parameter in parameters.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any], updates: int) -> list[str]:
        """Return what the config has changed in a torch optimiser or scheduler."""
        self.updates = updates
        parameters = dict(self.model.named_parameters())
        # A fine-tuning has its source's heads when the config first runs. On a resume they come later, so the config
        # has neither frozen them nor put them in a group.
        unseen = parameters.keys() - self._trainable_at_first.keys()
        late = {name: each for name, each in state.get("as_configured", {}).items() if name in unseen}
        for name, each in late.items():
            parameters[name].requires_grad_(each["trainable"])
            self._trainable_at_first[name] = each["trainable"]
        for name, trainable in state.get("requires_grad", {}).items():
            parameters[name].requires_grad_(trainable)
            self._trainable_at_first[name] = not trainable
        self._create(resuming=True)
        if state["optimizer_name"] != self.name:
            raise UserError(
                f"the checkpoint was trained with {state['optimizer_name']}, and this run has {self.name}. "
                "Resume with the same optimiser, or call model.load(checkpoint) in the config and start a new run."
            )
        if isinstance(self.model.schedule, Schedule):
            self.model.schedule.load_state_dict(state["schedule"])
        if self._is_instance:
            groups.put_back(self.optimizer, {name: each["group"] for name, each in late.items()}, self.parameters)
        changes = self._restore(state)
        with torch.no_grad():
            for name, weights in state.get("training_weights", {}).items():
                parameters[name].copy_(weights)
        return changes
