"""Learning-rate schedules. Each gives a factor on the optimiser's rate from the position in the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nnet.errors import UserError
from nnet.training.position import Position


@dataclass(kw_only=True)
class Schedule:
    """A linear warm-up from `warmup_factor`, then a constant rate."""

    warmup_epochs: float = 0.0
    warmup_factor: float = 0.2

    def __post_init__(self) -> None:
        if any(isinstance(value, int | float) and value < 0 for value in vars(self).values()):
            raise UserError(f"{self}: no argument of a schedule may be negative.")

    def factor(self, position: Position) -> float:
        epoch = position.step / position.steps_per_epoch
        if epoch < self.warmup_epochs:
            return self.warmup_factor + (1 - self.warmup_factor) * epoch / self.warmup_epochs
        return self.after_warmup(epoch, position.epochs)

    def after_warmup(self, epoch: float, epochs: int) -> float:
        return 1.0

    def observe(self, metric: float) -> None:
        """Take the main metric of a validation, negated if higher is better."""

    def forget_best(self) -> None:
        """Called when the validation changes, so that earlier values no longer compare."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `observe` learned. An empty state starts afresh."""


@dataclass(kw_only=True)
class WarmupCosine(Schedule):
    """A linear warm-up, then cosine annealing. As in Equiformer's recipes, the cosine counts from step 0.

    Args:
        warmup_epochs: The length of the linear warm-up, in epochs. It may be a fraction.
        warmup_factor: The share of the peak learning rate at which the warm-up starts.
        final_factor: The share of the peak learning rate at the end of the run.
    """

    final_factor: float = 0.01

    def after_warmup(self, epoch: float, epochs: int) -> float:
        return self.final_factor + (1 - self.final_factor) * 0.5 * (1 + math.cos(math.pi * min(epoch / epochs, 1)))


@dataclass(kw_only=True)
class WarmupLinear(Schedule):
    """A linear warm-up, then a linear decay to zero. It takes its shape from the run, whatever that one's length.

    Args:
        warmup_epochs: The length of the linear warm-up, in epochs. With 0 it is a fiftieth of the run.
        warmup_factor: The share of the peak learning rate at which the warm-up starts.
    """

    def factor(self, position: Position) -> float:
        warmup = self.warmup_epochs * position.steps_per_epoch or position.total_steps / 50
        if position.step < warmup:
            return self.warmup_factor + (1 - self.warmup_factor) * position.step / warmup
        return max(position.total_steps - position.step, 0) / max(position.total_steps - warmup, 1)


@dataclass(kw_only=True)
class WarmupSteps(Schedule):
    """A linear warm-up, then a learning rate that drops at fixed epochs, like torch's `MultiStepLR`.

    Args:
        warmup_epochs: The length of the linear warm-up, in epochs. It may be a fraction.
        warmup_factor: The share of the peak learning rate at which the warm-up starts.
        milestones: The epochs after which the rate drops. They may be fractions.
        decay: What the rate is multiplied by at each milestone; torch's `gamma`.
    """

    milestones: Sequence[float]
    decay: float = 0.1

    def after_warmup(self, epoch: float, epochs: int) -> float:
        return self.decay ** sum(epoch >= milestone for milestone in self.milestones)


@dataclass(kw_only=True)
class WarmupExponential(Schedule):
    """A linear warm-up, then a learning rate that decays exponentially at every step.

    Args:
        warmup_epochs: The length of the linear warm-up, in epochs. It may be a fraction.
        warmup_factor: The share of the peak learning rate at which the warm-up starts.
        decay: What the rate is multiplied by over one epoch; torch's `gamma`.
    """

    decay: float

    def after_warmup(self, epoch: float, epochs: int) -> float:
        return float(self.decay ** (epoch - self.warmup_epochs))


@dataclass(kw_only=True)
class Plateau(Schedule):
    """Lowers the learning rate when the main validation metric stalls, like torch's `ReduceLROnPlateau`.

    Args:
        warmup_epochs: The length of the linear warm-up, in epochs. It may be a fraction.
        warmup_factor: The share of the peak learning rate at which the warm-up starts.
        decay: What the rate is multiplied by each time; torch's `factor`.
        patience: The rate drops when more than this many validations in a row bring no new best.
        final_factor: The rate never falls below this share of the peak learning rate.
    """

    decay: float = 0.5
    patience: int = 3
    final_factor: float = 0.0
    _best: float = field(default=math.inf, init=False, repr=False)
    _waited: int = field(default=0, init=False, repr=False)
    _factor: float = field(default=1.0, init=False, repr=False)

    def after_warmup(self, epoch: float, epochs: int) -> float:
        return max(self._factor, self.final_factor)

    def observe(self, metric: float) -> None:
        self._best, self._waited = (metric, 0) if metric < self._best else (self._best, self._waited + 1)
        if self._waited > self.patience:
            self._factor = self._factor * self.decay
            self._waited = 0

    def forget_best(self) -> None:
        self._best = math.inf
        self._waited = 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited, "factor": float(self._factor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state.get("best", math.inf)
        self._waited = state.get("waited", 0)
        self._factor = state.get("factor", 1.0)
