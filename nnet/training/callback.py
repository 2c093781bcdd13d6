"""Hooks into a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from nnet.training.trainer import Trainer


class Callback:
    """Override any of these. They run on every process; `run.is_main` is true on the one that writes files.

    `run` has `model`, `step`, `epoch`, `path` (the run folder, or None), `is_main` and `log(split, values)`.
    """

    def on_start(self, run: Trainer) -> None:
        """Called before the first step, also of a resumed run."""

    def after_step(self, run: Trainer) -> None:
        """Called after each step, and after its validation if it has one."""

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        """Called with each line of `metrics.jsonl`: a logged step or a validation."""

    def on_picture(self, run: Trainer, name: str, picture: np.ndarray) -> None:
        """Called with each picture of a validation, on the main process."""

    def on_end(self, run: Trainer) -> None:
        """Called after the last step of this start, also when a signal stops it."""
