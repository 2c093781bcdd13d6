"""The callback that saves checkpoints, and stops the run after a signal."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import torch

from nnet import signals
from nnet.files import sync
from nnet.training.callback import Callback
from nnet.training.checkpointing.checkpoints import checkpoint_of, write_checkpoint
from nnet.training.checkpointing.provenance import Provenance
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)


def stop_if_signalled(run: Trainer, number: int | None = None) -> None:
    """Stop every rank if any has had a signal. `number` is that signal, if the ranks have just compared notes."""
    if number is None:
        (number,) = run.distributed.all_reduce_max(signals.received())
    if number:
        stopped = signals.Stopped(number)
        log.info("%s: stopping after step %d. Continue with --load_last.", stopped.signal.name, run.step)
        raise stopped


class CheckpointCallback(Callback):
    """Runs last, so that a checkpoint holds everything that its step did."""

    def __init__(self, folder: RunFolder, provenance: Provenance, identity: Mapping[str, Any]) -> None:
        self.folder = folder
        self.provenance = provenance
        self.identity = identity

    def on_start(self, run: Trainer) -> None:
        self._note_saved(run)

    def _is_due(self, run: Trainer) -> bool:
        settings = run.settings
        overdue = 0 < settings.saving_period_minutes * 60 <= time.monotonic() - self._saved_at
        return overdue or run.position.is_due(settings.saving_period_step, settings.saving_period_epoch)

    def before_validation(self, run: Trainer) -> None:
        """A save that is due does not wait for the validation, which may take long or fail."""
        if any(run.distributed.all_reduce_max(self._is_due(run))) and self._saved[0] != run.step:
            self.save(run)

    def after_step(self, run: Trainer) -> None:
        signal, due = run.distributed.all_reduce_max(
            signals.received(), self._is_due(run) or self._saved[0] == run.step
        )
        is_best = run.best is not None and run.best["step"] == run.step
        if due or is_best:
            self.save(run, periodic=bool(due), best=is_best)
        stop_if_signalled(run, signal)

    def on_end(self, run: Trainer) -> None:
        if self._saved != (run.step, run.validating):
            self.save(run)

    def _note_saved(self, run: Trainer) -> None:
        self._saved = (run.step, run.validating)
        self._saved_at = time.monotonic()

    def save(self, run: Trainer, periodic: bool = True, best: bool = False) -> None:
        if not torch.nn.utils.get_total_norm(run.model.parameters(), math.inf).isfinite():
            raise run.diverged(f"the weights are not finite at step {run.step}.")
        run.distributed.synchronize_(run.model.buffers())
        mean_losses = run.mean_losses.gathered()
        if run.is_main:
            self._write(run, {**run.state_dict(), "mean_losses": mean_losses}, periodic, best)
        if periodic:
            self._note_saved(run)

    def _write(self, run: Trainer, state: Mapping[str, Any], periodic: bool, best: bool) -> None:
        checkpoint = checkpoint_of(run.model) | {
            "step": run.step,
            "epoch": run.epoch,
            "options": self.provenance.options,
            "remembered": self.provenance.remembered,
            "training": {**state, **self.identity},
        }
        sync(self.folder.metrics)  # no resume logs these steps again
        if best:  # first: a resume from the other file would never write this one
            write_checkpoint(self.folder.best, checkpoint)
        if periodic:
            write_checkpoint(self.folder.checkpoint_path(run.epoch, run.step), checkpoint)
            self.folder.prune()
