"""The training loop."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnet.errors import UserError
from nnet.signals import Stopped
from nnet.training.backward import BackwardResult, GradientAccumulator
from nnet.training.callback import Callback
from nnet.training.callback_states import CallbackStates
from nnet.training.data.loaders import Loader
from nnet.training.data.sources import is_generated
from nnet.training.distributed.context import DistributedContext, SharedError
from nnet.training.evaluation import EvaluationResult, with_total
from nnet.training.legacy import warn_of_kept
from nnet.training.length import TimePlan, number_of_epochs
from nnet.training.mean_losses import MeanLosses
from nnet.training.optim.modes import evaluation_weights
from nnet.training.optim.plain_state import StateEncoder
from nnet.training.optimization import Optimization
from nnet.training.position import Position
from nnet.training.protocol import TrainableModel
from nnet.training.seeding import derive_seed, seed_everything
from nnet.training.settings import Settings

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 5


class Trainer:
    def __init__(
        self,
        model: TrainableModel,
        loader: Loader,
        settings: Settings,
        distributed: DistributedContext,
        legacy: bool,
        own_callbacks: Sequence[Callback],
    ) -> None:
        self.legacy = legacy  # see legacy.py
        self.model = model
        self.loader = loader
        self.settings = settings
        self.distributed = distributed
        steps_per_epoch = settings.steps_per_epoch or loader.sampler.steps_per_pass
        self.position = Position(steps_per_epoch, number_of_epochs(settings.epochs, steps_per_epoch))
        self.time_plan: TimePlan | None = None
        self.mean_losses = MeanLosses(distributed)
        encoder = StateEncoder()
        self.optimization = Optimization(model, self.position, encoder)
        self.callback_states = CallbackStates(own_callbacks, encoder)
        self.gradients = GradientAccumulator(model, loader, settings, distributed)
        self.callbacks: Sequence[Callback] = ()
        self.best: dict[str, Any] | None = None  # the step and main metric of the best validation so far
        self.validations_since_best = 0
        self.scores: dict[str, EvaluationResult] = {}  # of the latest validation
        self.validating = False  # true in a checkpoint if a signal cut that step's validation short
        self.skipped = self.skipped_in_a_row = 0
        self.compiled: bool | None = None
        self._noticed_freezing = False

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.optimization.optimizer

    @property
    def scheduler(self) -> Any:
        return getattr(self.optimization.rates, "scheduler", None)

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
        self._follow_parameters(maybe_replaced=True)
        self.optimization.warn_of_untrained()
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
        self._follow_parameters(maybe_replaced=self.model.before_step())
        gradient = self.gradients.compute(self.step)
        rates = self.optimization.set_rates()
        self.position.step += 1
        if gradient.fault:
            for buffer, before in buffers:
                buffer.copy_(before)
            self._skip(gradient.fault)
            return self._labelled({"loss": math.nan, "lr": rates["lr"], "skipped": True})
        self._update(gradient)
        if self.legacy:  # its lines have the loss of one step
            self.mean_losses.clear()
        self.mean_losses.add(gradient.losses)
        if self.step > 1 and not self.position.is_due(self.settings.step_log_period):
            return None
        losses = {f"loss_{name}": loss for name, loss in self.mean_losses.take().items()}
        return self._labelled(with_total(losses) | {**rates, "grad_norm": gradient.norm})

    def follow_plan(self, plan: TimePlan) -> None:
        self.time_plan = plan
        self.position.epochs, self.position.steps_per_epoch = plan.epochs_and_steps(self.position.steps_per_epoch)

    def build_optimizer(self) -> None:
        self.optimization.build()
        self._follow_optimizer()

    def _follow_parameters(self, maybe_replaced: bool) -> None:
        """Notice parameters that were replaced, frozen or released since the last step."""
        if not self.optimization.is_outdated(maybe_replaced):
            return
        if self.legacy and not (maybe_replaced and self.optimization.has_other_parameters()):
            if not self._noticed_freezing:
                warn_of_kept("the optimiser does not follow parameters that are frozen or released")
            self._noticed_freezing = True
            return
        self.optimization.follow_parameters()
        self._follow_optimizer()
        count = sum(parameter.numel() for parameter in self.optimization.trained)
        log.info("From step %d on, %s parameters are trained.", self.step + 1, f"{count:,}")
        self.optimization.warn_of_untrained()

    def _follow_optimizer(self) -> None:
        self.gradients.follow(self.optimization.trained, unused_stay_none=self.optimization.ours is None)
        if self.model.ema is not None:
            self.model.ema.follow(self.optimization.parameters)

    def _update(self, gradient: BackwardResult) -> None:
        if self.model.clip_norm and gradient.norm > self.model.clip_norm:
            self.gradients.flat.scale(self.model.clip_norm / gradient.norm)
        if self.optimization.ours is None:  # it may draw noise, which must be the same on every rank
            seed_everything(derive_seed(self.settings.seed, "update", self.step))
        self.optimization.step()
        if self.model.ema is not None:
            with evaluation_weights(self.model._optimizer_modes):
                self.model.ema.update(self.optimization.parameters)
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

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs besides the weights and the step."""
        return {
            **self.optimization.state_dict(),
            **({"requires_grad": {}} if self.legacy else {}),
            "callbacks": self.callback_states.state_dict() if self.step else {},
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
            "time_plan": self.time_plan and self.time_plan.state_dict(),
            "finished": self.finished,
            "legacy": self.legacy,
        }

    def load_state_dict(self, step: int, state: Mapping[str, Any]) -> None:
        if isinstance(self.settings.epochs, timedelta):
            self.follow_plan(TimePlan.resumed(state.get("time_plan"), self.settings.epochs))
        if "mean_losses" in state:
            self.mean_losses.load_state_dict(state["mean_losses"])
        self.position.step = step
        self.position.seconds = state["seconds"]
        self.best = state["best"]
        self.validations_since_best = state["waited"]
        self.validating = state["validating"]
        self.skipped = state["skipped"]
        self.skipped_in_a_row = state["skipped_in_a_row"]
        self.compiled = state["compiled"]
        self.gradients.scale.load_state_dict(state["scaler"])
        self.loader.budget.load_state_dict(state["budget"])
        if not step:  # the model has yet to be prepared, and the optimiser is built after that
            return
        for change in self.optimization.load_state_dict(state, updates=step - self.skipped):
            log.info("Changed since the checkpoint: %s", change)
        self._follow_optimizer()
        self.callback_states.load_state_dict(state.get("callbacks", {}))
