"""The training loop."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from nnet.errors import UserError
from nnet.training.callback import Callback
from nnet.training.evaluation import Scores, with_total
from nnet.training.gradients import Gradients
from nnet.training.loaders import TrainingLoader, is_generated
from nnet.training.position import Position
from nnet.training.processes import Processes
from nnet.training.settings import Settings
from nnet.training.task import Task


class Trainer:
    def __init__(self, model: Task, loader: TrainingLoader, settings: Settings, processes: Processes) -> None:
        self.model, self.loader, self.settings, self.processes = model, loader, settings, processes
        self.position = Position(settings.steps_per_epoch or loader.sampler.steps_per_pass, settings.epochs)
        self.optimizer = model.optimizer.build(model.parameters())
        self.callbacks: Sequence[Callback] = ()
        self.best: dict[str, Any] | None = None  # the step and main metric of the best validation so far
        self.scores: dict[str, Scores] = {}  # of the latest validation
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
        return self.processes.is_main

    @property
    def last_step(self) -> int:
        """The step after which this start stops."""
        limit = self.settings.max_steps
        return self.position.total_steps if limit is None else min(limit, self.position.total_steps)

    def run(self) -> None:
        gradients = Gradients(self.model, self.processes, self.settings.seed)
        self.model.train()
        for callback in self.callbacks:
            callback.on_start(self)
        start = time.monotonic() - self.position.seconds
        for batch in self.loader.steps(self.step, self.last_step):
            losses = gradients.accumulate(batch, self.step)
            statistics = self._update(gradients.parameters)
            self.position.step += 1
            self.position.seconds = time.monotonic() - start
            if self.step == 1 or self.position.is_due(self.settings.step_log_period):
                self._log_step(losses, statistics)
            for callback in self.callbacks:  # validation, the config's own, checkpoints
                callback.after_step(self)
        for callback in self.callbacks:
            callback.on_end(self)

    def _update(self, parameters: Sequence[torch.Tensor]) -> dict[str, Any]:
        statistics: dict[str, Any] = {"lr": self.model.optimizer.lr * self.model.schedule.factor(self.position)}
        for group in self.optimizer.param_groups:
            group["lr"] = statistics["lr"]
        if self.model.clip_norm:
            statistics["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, self.model.clip_norm, foreach=True)
        self.optimizer.step()
        if self.model.ema is not None:
            self.model.ema.update(self.model.named_parameters())
        return statistics

    def _log_step(self, losses: Mapping[str, torch.Tensor], statistics: Mapping[str, Any]) -> None:
        # Values leave the device only here, so the steps between never wait for it.
        values = with_total(self.processes.add_up({f"loss_{name}": float(loss) for name, loss in losses.items()}))
        if not math.isfinite(values["loss"]):
            raise self.diverged("the loss is")
        values |= {name: float(value) for name, value in statistics.items()}
        self.log("train", values | ({"generated": True} if is_generated(self.loader.dataset) else {}))

    def log(self, split: str, values: Mapping[str, Any]) -> None:
        """Add a line to `metrics.jsonl` and TensorBoard."""
        record = {"step": self.step, "epoch": self.epoch, "split": split, "seconds": round(self.position.seconds, 3)}
        record |= {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
        for callback in self.callbacks:
            callback.on_log(self, record)

    def diverged(self, subject: str) -> UserError:
        return UserError(
            f"{subject} not finite at step {self.step}. No checkpoint holds these weights. "
            "Resume with --load_last and a lower lr=, or find the cause with --detect_anomaly."
        )

    def _parameter_names(self) -> dict[torch.Tensor, str]:
        return {parameter: name for name, parameter in self.model.named_parameters()}

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs besides the weights and the step."""
        names = self._parameter_names()
        return {
            "optimizer": {names[parameter]: state for parameter, state in self.optimizer.state.items()},
            "optimizer_name": type(self.model.optimizer).__name__,
            "schedule": self.model.schedule.state_dict(),
            "best": self.best,
            "seconds": self.position.seconds,
            "compiled": self.compiled,
        }

    def load_state_dict(self, step: int, state: Mapping[str, Any]) -> None:
        if state["optimizer_name"] != type(self.model.optimizer).__name__:
            raise UserError(
                f"the checkpoint was trained with {state['optimizer_name']}, and this run has {self.model.optimizer}. "
                "Resume with the same optimiser, or call model.load(checkpoint) in the config and start a new run."
            )
        self.position.step, self.position.seconds = step, state["seconds"]
        self.best, self.compiled = state["best"], state["compiled"]
        self.model.schedule.load_state_dict(state["schedule"])
        # Only the moments are restored. Rates and decays stay as the config has them now.
        names = self._parameter_names()
        ordered = [names[parameter] for group in self.optimizer.param_groups for parameter in group["params"]]
        moments = {
            number: state["optimizer"][name] for number, name in enumerate(ordered) if name in state["optimizer"]
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
