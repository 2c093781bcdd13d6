"""Setting the learning rates of an optimiser's groups, by one of nnet's schedules or by a torch scheduler."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau

from nnet.errors import UserError, first_line
from nnet.training.optim.schedules import Plateau, Schedule
from nnet.training.position import Position

log = logging.getLogger(__name__)


class ScheduledRates:
    """One of nnet's schedules: a factor on each group's rate, which follows from the position in the run."""

    def __init__(self, schedule: Schedule, optimizer: torch.optim.Optimizer) -> None:
        self.schedule = schedule
        self.optimizer = optimizer
        self.name = None if schedule == Schedule() else type(schedule).__name__
        self.follows_validation = isinstance(schedule, Plateau)
        for group in optimizer.param_groups if self.name else ():
            if group.get("lr") is None:
                raise UserError(f"{type(optimizer).__name__} has no lr for {self.name} to scale. Remove the schedule.")
            group["lr"] = group.setdefault("initial_lr", float(group["lr"]))

    def before_update(self, position: Position) -> None:
        if self.name:  # with no schedule, a callback may set the rates
            factor = self.schedule.factor(position)
            for group in self.optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", float(group["lr"])) * factor

    def after_update(self) -> None:
        pass

    def observe(self, metric: float, higher_is_better: bool) -> None:
        self.schedule.observe(-metric if higher_is_better else metric)

    def forget_best(self) -> None:
        self.schedule.forget_best()


class TorchRates:
    """A torch scheduler. It steps after each update, or a `ReduceLROnPlateau` after each validation."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.name: str | None = type(scheduler).__name__
        self.follows_validation = isinstance(scheduler, ReduceLROnPlateau)
        self.observed: list[float | None] = []  # None where the validation set changed

    def before_update(self, position: Position) -> None:
        pass

    def after_update(self) -> None:
        if self.follows_validation:
            return
        try:
            self.scheduler.step()
        except ValueError as error:
            raise UserError(
                f"{self.name} failed: {first_line(error)}. It steps after each update, over all groups of the "
                "optimiser. Build it with schedule=lambda optimizer, total_steps: ..., and add no groups later."
            ) from error

    def observe(self, metric: float, higher_is_better: bool) -> None:
        if self.follows_validation:
            self.observed.append(metric)
            self.scheduler.step(metric)

    def forget_best(self) -> None:
        if self.follows_validation:
            self.observed.append(None)
            self.scheduler.load_state_dict({"best": self.scheduler.mode_worse, "num_bad_epochs": 0})

    def replay(self, updates: int) -> None:
        """Bring a new scheduler to where it would be had the run begun with it."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(updates):
                self.after_update()
        observed = self.observed
        self.observed = []
        for metric in observed:
            if metric is None:
                self.forget_best()
            else:
                self.observe(metric, higher_is_better=False)

    def point_at(self, main_metric: str, higher_is_better: bool) -> str | None:
        """Give a `ReduceLROnPlateau` the direction of the main metric. Return a warning if it had the other one."""
        mode = "max" if higher_is_better else "min"
        if not self.follows_validation or self.scheduler.mode == mode:
            return None
        self.scheduler.load_state_dict({"mode": mode, "best": -self.scheduler.mode_worse})
        return f"{self.name} follows the main metric, {main_metric}, so nnet gives it mode='{mode}'."

    def check_length(self, position: Position, updates: int) -> None:
        """Catch a scheduler that was laid out in epochs, as other trainers step it, or for a shorter run."""
        scheduler = self.scheduler
        cure = f"Use schedule=lambda optimizer, total_steps: {self.name}(optimizer, ...)."
        if isinstance(scheduler, OneCycleLR) and scheduler.total_steps < updates:
            raise UserError(f"{self.name} has total_steps={scheduler.total_steps}, and the run has {updates:,}. {cure}")
        if isinstance(scheduler, CosineAnnealingLR) and scheduler.T_max < position.total_steps - 1:
            log.warning(
                "%s steps after each update, not each epoch. With T_max=%d, the rate rises again before step %s. %s",
                *(self.name, scheduler.T_max, f"{position.total_steps:,}", cure),
            )


@contextmanager
def multiplied(optimizer: torch.optim.Optimizer, ratios: Mapping[str, float]) -> Iterator[None]:
    """Apply `lr_ratios` for one update only, since a scheduler may set every group to one rate."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("part") in ratios]
    for group, rate in rates:
        group["lr"] = rate * ratios[group["part"]]
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate
