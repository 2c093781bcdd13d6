"""How long a run is. `epochs` may be a number, a function of the steps in an epoch, or a time to fill."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from nnet.arithmetic import ceil_div
from nnet.errors import UserError, whole_number

Epochs = int | Callable[[int], int] | timedelta

MARGIN = 0.05  # of the time, for checkpoints, plots, and a machine that slows down
MANY_EPOCHS = 20  # a plan with fewer shortens them, since leaving one out would waste too much


def checked_epochs(epochs: Any) -> Epochs:
    if isinstance(epochs, timedelta) and epochs <= timedelta(0):
        raise UserError(f"the time to train for is {epochs.total_seconds() / 60:g} minutes. Give a positive one.")
    return epochs if isinstance(epochs, timedelta) or callable(epochs) else whole_number("epochs", epochs, 1)


def number_of_epochs(epochs: Epochs, steps_per_epoch: int) -> int:
    """A time counts as one epoch until it has a `TimePlan`."""
    if isinstance(epochs, timedelta):
        return 1
    return whole_number("what `epochs` returns", epochs(steps_per_epoch), 1) if callable(epochs) else epochs


@dataclass(frozen=True)
class Pace:
    """Seconds, as measured before the first step."""

    first_step: float  # in the first pass over the data, whose samples may be kept for later ones
    later_step: float
    validation_per_step: float


@dataclass(frozen=True)
class TimePlan:
    """The number of steps that was found to fill a time. Checkpoints keep it, so that a resume does not plan again."""

    minutes: float
    steps: int

    @classmethod
    def filling(cls, budget: timedelta, spent: float, pace: Pace, steps_per_pass: int) -> "TimePlan":
        """`spent` is the seconds of the budget that preparing took."""
        left = budget.total_seconds() * (1 - MARGIN) - spent
        if left <= 0:
            raise UserError(
                f"preparing took {spent:.0f} s, which leaves none of the {budget.total_seconds():.0f} s to train in. "
                "Give more time, or pass --compile off."
            )
        first, later = (each + pace.validation_per_step for each in (pace.first_step, pace.later_step))
        steps = min(left / first, steps_per_pass) + max(left - first * steps_per_pass, 0) / later
        return cls(budget / timedelta(minutes=1), max(int(steps), 1))

    @classmethod
    def resumed(cls, saved: Mapping[str, Any] | None, budget: timedelta) -> "TimePlan":
        """Another time changes the length in proportion."""
        if saved is None:
            raise UserError("this run was planned in epochs, and not by time. Resume it so, or start a new run.")
        minutes = budget / timedelta(minutes=1)
        return cls(minutes, max(round(saved["steps"] * (minutes / saved["minutes"])), 1))

    def epochs_and_steps(self, steps_per_epoch: int) -> tuple[int, int]:
        """Return the number of epochs, and the steps in each."""
        if self.steps >= MANY_EPOCHS * steps_per_epoch:
            return self.steps // steps_per_epoch, steps_per_epoch
        epochs = ceil_div(self.steps, steps_per_epoch)
        return epochs, self.steps // epochs

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)
