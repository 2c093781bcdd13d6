"""Where a run stands."""

from dataclasses import dataclass

from nnet.arithmetic import ceil_div


@dataclass
class Position:
    """The number of steps taken fixes everything else: the epoch, the next batch, and its random numbers."""

    steps_per_epoch: int
    epochs: int
    step: int = 0
    seconds: float = 0.0

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.epochs

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return ceil_div(self.step, self.steps_per_epoch)

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps

    def is_due(self, period_step: int, period_epoch: int = 0) -> bool:
        periods = (period_step, period_epoch * self.steps_per_epoch)
        return self.finished or any(period and self.step % period == 0 for period in periods)
