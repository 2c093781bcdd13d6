"""The callbacks that validate and save."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from nnet.errors import UserError
from nnet.training.callback import Callback
from nnet.training.checkpoints import checkpoint_of, write_checkpoint
from nnet.training.evaluation import score
from nnet.training.loaders import Loader
from nnet.training.provenance import Provenance
from nnet.training.run_folder import RunFolder
from nnet.training.trainer import Trainer


class Validation(Callback):
    """Scores every evaluation set. The first one decides what is best, and drives a plateau schedule."""

    def __init__(self, loaders: Mapping[str, Loader]) -> None:
        self.loaders = loaders

    def after_step(self, run: Trainer) -> None:
        if not self.loaders or not run.position.is_due(run.settings.eval_period_step, run.settings.eval_period_epoch):
            return
        run.processes.merge_buffers(run.model.buffers())
        run.scores = {name: score(run.model, name, loader, run.processes) for name, loader in self.loaders.items()}
        for name, scores in run.scores.items():
            run.log(name, scores.as_dict())
        metrics, main = next(iter(run.scores.values())).metrics, run.model.main_metric
        if main not in metrics:
            raise UserError(
                f"the validation set gave no '{main}'. Set the model's main_metric to one of {list(metrics)}."
            )
        run.model.schedule.observe(metrics[main])
        if math.isfinite(metrics[main]) and (run.best is None or metrics[main] < run.best["value"]):
            run.best = {"step": run.step, "metric": main, "value": metrics[main]}


class Checkpointing(Callback):
    """Runs last, so that a checkpoint holds everything that its step did."""

    def __init__(self, folder: RunFolder, provenance: Provenance, identity: Mapping[str, Any]) -> None:
        self.folder, self.provenance, self.identity = folder, provenance, identity

    def after_step(self, run: Trainer) -> None:
        periods = run.settings.saving_period_step, run.settings.saving_period_epoch
        due = run.step == run.last_step or run.position.is_due(*periods)
        is_best = run.best is not None and run.best["step"] == run.step
        if due or is_best:
            self.save(run, periodic=due, best=is_best)

    def save(self, run: Trainer, periodic: bool = True, best: bool = False) -> None:
        if not all(torch.isfinite(parameter).all() for parameter in run.model.parameters()):
            raise run.diverged("the weights are")
        run.processes.merge_buffers(run.model.buffers())
        if not run.is_main:
            return
        checkpoint = checkpoint_of(run.model) | {
            "step": run.step,
            "epoch": run.epoch,
            "options": self.provenance.options,
            "remembered": self.provenance.remembered,
            "training": {**run.state_dict(), **self.identity},
        }
        if best:
            write_checkpoint(self.folder.best, checkpoint)
        if periodic:
            write_checkpoint(self.folder.checkpoint_path(run.epoch, run.step), checkpoint)
            self.folder.prune()
