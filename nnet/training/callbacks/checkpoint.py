"""The callbacks that validate and save."""

import logging
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from nnet import signals
from nnet.errors import UserError
from nnet.files import sync
from nnet.training.callback import Callback
from nnet.training.checkpointing.checkpoints import checkpoint_of, write_checkpoint
from nnet.training.checkpointing.provenance import Provenance
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.data.loaders import EvaluationLoader
from nnet.training.evaluation import evaluating, score
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)


def _stop_if_signalled(run: Trainer, number: int | None = None) -> None:
    """Stop every rank if any has had a signal. `number` is that signal, if the ranks have just compared notes."""
    if number is None:
        (number,) = run.processes.all_reduce_max(signals.received())
    if number:
        stopped = signals.Stopped(number)
        log.info("%s: stopping after step %d. Continue with --load_last.", stopped.signal.name, run.step)
        raise stopped


class Checkpointing(Callback):
    """Runs last, so that a checkpoint holds everything that its step did."""

    def __init__(self, folder: RunFolder, provenance: Provenance, identity: Mapping[str, Any]) -> None:
        self.folder, self.provenance, self.identity = folder, provenance, identity

    def on_start(self, run: Trainer) -> None:
        self._note_saved(run)

    def _is_due(self, run: Trainer) -> bool:
        settings = run.settings
        overdue = 0 < settings.saving_period_minutes * 60 <= time.monotonic() - self._saved_at
        return overdue or run.position.is_due(settings.saving_period_step, settings.saving_period_epoch)

    def before_validation(self, run: Trainer) -> None:
        """A save that is due does not wait for the validation, which may take long or fail."""
        if any(run.processes.all_reduce_max(self._is_due(run))) and self._saved[0] != run.step:
            self.save(run)

    def after_step(self, run: Trainer) -> None:
        signal, due = run.processes.all_reduce_max(signals.received(), self._is_due(run) or self._saved[0] == run.step)
        is_best = run.best is not None and run.best["step"] == run.step
        if due or is_best:
            self.save(run, periodic=bool(due), best=is_best)
        _stop_if_signalled(run, signal)

    def on_end(self, run: Trainer) -> None:
        if self._saved != (run.step, run.validating):
            self.save(run)

    def _note_saved(self, run: Trainer) -> None:
        self._saved, self._saved_at = (run.step, run.validating), time.monotonic()

    def save(self, run: Trainer, periodic: bool = True, best: bool = False) -> None:
        if not torch.nn.utils.get_total_norm(run.model.parameters(), math.inf).isfinite():
            raise run.diverged(f"the weights are not finite at step {run.step}.")
        run.processes.synchronize_(run.model.buffers())
        if run.is_main:
            self._write(run, periodic, best)
        if periodic:
            self._note_saved(run)

    def _write(self, run: Trainer, periodic: bool, best: bool) -> None:
        checkpoint = checkpoint_of(run.model) | {
            "step": run.step,
            "epoch": run.epoch,
            "options": self.provenance.options,
            "remembered": self.provenance.remembered,
            "training": {**run.state_dict(), **self.identity},
        }
        sync(self.folder.metrics)  # no resume logs these steps again
        if best:  # first: a resume from the other file would never write this one
            write_checkpoint(self.folder.best, checkpoint)
        if periodic:
            write_checkpoint(self.folder.checkpoint_path(run.epoch, run.step), checkpoint)
            self.folder.prune()


class Validation(Callback):
    """Scores every evaluation set. The first one decides what is best, a plateau schedule, and early stopping."""

    def __init__(self, loaders: Mapping[str, EvaluationLoader], saving: Checkpointing | None = None) -> None:
        self.loaders, self.saving = loaders, saving

    def after_step(self, run: Trainer) -> None:
        run.validating |= run.position.is_due(run.settings.eval_period_step, run.settings.eval_period_epoch)
        if run.validating and self.loaders:
            if self.saving:
                self.saving.before_validation(run)
            self._validate(run)
        run.validating = False

    def _validate(self, run: Trainer) -> None:
        run.processes.synchronize_(run.model.buffers())
        check = partial(_stop_if_signalled, run)
        run.scores = {
            name: score(run.model, name, loader, run.settings.precision, check) for name, loader in self.loaders.items()
        }
        for name, scores in run.scores.items():
            run.log(name, scores.as_dict())
            if run.is_main:
                with evaluating(run.model):
                    pictures = run.model.pictures(self.loaders[name].scored)
                for title, picture in pictures.items():
                    run.show(f"{name}{'_generated' * scores.generated}/{title}", picture)
        metrics, main = next(iter(run.scores.values())).metrics, run.model.main_metric
        if main not in metrics:
            raise UserError(
                f"the validation set gave no '{main}'. Set the model's main_metric to one of {list(metrics)}."
            )
        value, sign = metrics[main], -1 if run.model.higher_is_better else 1
        run.model.schedule.observe(sign * value)
        run.waited += 1
        if math.isfinite(value) and (run.best is None or sign * value < sign * run.best["value"]):
            run.best = {"step": run.step, "metric": main, "value": value, "higher_is_better": sign < 0}
            run.waited = 0
