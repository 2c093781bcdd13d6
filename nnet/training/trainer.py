"""The training loop."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnet.errors import UserError
from nnet.signals import Stopped
from nnet.training.backward import BackwardResult, GradientAccumulator
from nnet.training.callback import Callback
from nnet.training.data.loaders import Loader
from nnet.training.data.sources import is_generated
from nnet.training.distributed.context import DistributedContext, SharedError
from nnet.training.distributed.flat_gradient import FlatGradient
from nnet.training.evaluation import EvaluationResult, with_total
from nnet.training.position import Position
from nnet.training.protocol import TrainableModel
from nnet.training.settings import Settings

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 5


class Trainer:
    def __init__(
        self, model: TrainableModel, loader: Loader, settings: Settings, distributed: DistributedContext, legacy: bool
    ) -> None:
        self.legacy = legacy  # see legacy.py
        self.model = model
        self.loader = loader
        self.settings = settings
        self.distributed = distributed
        self.position = Position(settings.steps_per_epoch or loader.sampler.steps_per_pass, settings.epochs)
        self.parameters = list(model.named_parameters())  # walking the modules takes a millisecond
        self.optimizer = model.optimizer.build(self.parameters, model.lr_ratios)
        self.gradients = GradientAccumulator(model, loader, settings, distributed)
        self.callbacks: Sequence[Callback] = ()
        self.best: dict[str, Any] | None = None  # the step and main metric of the best validation so far
        self.validations_since_best = 0
        self.scores: dict[str, EvaluationResult] = {}  # of the latest validation
        self.validating = False  # true in a checkpoint if a signal cut that step's validation short
        self.skipped = self.skipped_in_a_row = 0
        self.compiled: bool | None = None
        model.schedule.load_state_dict({})

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def path(self) -> Path | None:
        return None if self.settings.callback_path is None else Path(self.settings.callback_path)

    @property
    def is_main(self) -> bool:
        return self.distributed.is_main

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.settings.patience <= self.validations_since_best

    @property
    def finished(self) -> bool:
        return (self.position.finished or self.out_of_patience) and not self.validating

    @property
    def last_step(self) -> int:
        """The step after which this start stops."""
        limit = self.step if self.out_of_patience else self.settings.max_steps
        return self.position.total_steps if limit is None else min(limit, self.position.total_steps)

    def run(self) -> None:
        self.distributed.synchronize_([*self.model.parameters(), *self.model.buffers()])
        self.loader.sampler.stop = self.last_step
        self.model.train()
        for callback in self.callbacks:
            callback.on_start(self)
        start = time.monotonic() - self.position.seconds
        try:
            if self.validating:
                self._after_step()
            while self.step < self.last_step:
                values = self._take_step()
                self.position.seconds = time.monotonic() - start
                if values:
                    self.log("train", values)
                self._after_step()
        except (Stopped, SharedError):  # all ranks raise these together
            self._end()
            raise
        self._end()

    def _take_step(self) -> dict[str, Any] | None:
        """Update the weights, and return the values to log if that is due."""
        # Statistics such as batch norm's must not keep what a bad batch did to them.
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()] if self.model.samples_interact else []
        self.model.progress = self.step / self.position.total_steps
        if self.model.before_step():
            self.follow_parameters()
        gradient = self.gradients.compute(self.step)
        rate = self.model.optimizer.lr * self.model.schedule.factor(self.position)
        self.position.step += 1
        if gradient.fault:
            for buffer, before in buffers:
                buffer.copy_(before)
            self._skip(gradient.fault)
            return self._labelled({"loss": math.nan, "lr": rate, "skipped": True})
        self._update(gradient, rate)
        if self.step > 1 and not self.position.is_due(self.settings.step_log_period):
            return None
        losses = self.distributed.all_reduce_dict(
            {f"loss_{name}": float(loss) for name, loss in gradient.losses.items()}
        )
        rates = {f"lr_{group['part']}": group["lr"] for group in self.optimizer.param_groups if group["part"]}
        return self._labelled(with_total(losses) | {"lr": rate, **rates, "grad_norm": gradient.norm})

    def follow_parameters(self) -> None:
        """Train the parameters that the model has now. One of a new shape starts without the optimiser's moments."""
        before = dict(self.parameters)
        self.parameters = list(self.model.named_parameters())
        if [id(parameter) for parameter in before.values()] == [id(parameter) for _, parameter in self.parameters]:
            return
        kept = [name for name, parameter in self.parameters if name in before and before[name].shape == parameter.shape]
        moments = {name: state for name in kept if (state := self.optimizer.state.get(before[name]))}
        self.optimizer = self.model.optimizer.build(self.parameters, self.model.lr_ratios)
        self._load_moments(moments)
        self.gradients.flat = FlatGradient(self.model.parameters())
        if self.model.ema is not None:
            self.model.ema.follow(self.parameters)

    def _update(self, gradient: BackwardResult, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate * self.model.lr_ratios.get(group["part"], 1)
        if self.model.clip_norm and gradient.norm > self.model.clip_norm:
            self.gradients.flat.scale(self.model.clip_norm / gradient.norm)
        self.optimizer.step()
        if self.model.ema is not None:
            self.model.ema.update(self.parameters)
        self.skipped_in_a_row = 0

    def _skip(self, fault: str) -> None:
        self.skipped = self.skipped + 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise self.diverged(f"{self.skipped_in_a_row} steps in a row failed. At step {self.step}, {fault}")
        log.warning("step %d makes no update: %s", self.step, fault)

    def _labelled(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | ({"generated": True} if is_generated(self.loader.source.dataset) else {})

    def _after_step(self) -> None:
        for callback in self.callbacks:  # validation, the config's own, checkpoints
            callback.after_step(self)

    def _end(self) -> None:
        for callback in reversed(self.callbacks):  # the checkpoint first: a scheduler's kill may be seconds away
            callback.on_end(self)
        self.distributed.barrier()  # a launcher ends all ranks when one exits

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        """Add a line to `metrics.jsonl` and TensorBoard."""
        record = {"step": self.step, "epoch": self.epoch, "split": split, "seconds": round(self.position.seconds, 3)}
        record |= {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
        for callback in self.callbacks:
            callback.on_log(self, record)

    def show(self, name: str, picture: np.ndarray) -> None:
        """Put [height, width, 3] bytes into TensorBoard and `results/pictures/`."""
        for callback in self.callbacks:
            callback.on_picture(self, name, picture)

    def diverged(self, symptom: str) -> UserError:
        return UserError(
            f"{symptom} Nothing is saved from this point. Check the data, resume with --load_last and a lower lr=, "
            "or find the operation with --detect_anomaly."
        )

    def _parameter_names(self) -> dict[torch.Tensor, str]:
        return {parameter: name for name, parameter in self.parameters}

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs besides the weights and the step."""
        names = self._parameter_names()
        return {
            "optimizer": {names[parameter]: state for parameter, state in self.optimizer.state.items()},
            "optimizer_name": type(self.model.optimizer).__name__,
            "schedule": self.model.schedule.state_dict(),
            "scaler": self.gradients.scale.state_dict(),
            "budget": self.loader.budget.state_dict(),
            "best": self.best,
            "waited": self.validations_since_best,
            "validating": self.validating,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            "seconds": self.position.seconds,
            "compiled": self.compiled,
            "total_steps": self.position.total_steps,
            "finished": self.finished,
            "legacy": self.legacy,
        }

    def load_state_dict(self, step: int, state: Mapping[str, Any]) -> None:
        if state["optimizer_name"] != type(self.model.optimizer).__name__:
            raise UserError(
                f"the checkpoint was trained with {state['optimizer_name']}, and this run has {self.model.optimizer}. "
                "Resume with the same optimiser, or call model.load(checkpoint) in the config and start a new run."
            )
        self.position.step = step
        self.position.seconds = state["seconds"]
        self.best = state["best"]
        self.validations_since_best = state["waited"]
        self.validating = state["validating"]
        self.skipped = state["skipped"]
        self.skipped_in_a_row = state["skipped_in_a_row"]
        self.compiled = state["compiled"]
        self.model.schedule.load_state_dict(state["schedule"])
        self.gradients.scale.load_state_dict(state["scaler"])
        self.loader.budget.load_state_dict(state["budget"])
        self.follow_parameters()
        self._load_moments(state["optimizer"])

    def _load_moments(self, moments: Mapping[str, Any]) -> None:
        """Rates and decays stay as the config has them now."""
        names = self._parameter_names()
        ordered = [names[parameter] for group in self.optimizer.param_groups for parameter in group["params"]]
        numbered = {number: moments[name] for number, name in enumerate(ordered) if name in moments}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": numbered})
