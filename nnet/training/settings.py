"""The settings of a run that are not part of its model or its data."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from nnet.errors import UserError, one_of, whole_number

COMPILE_CHOICES = ("auto", "on", "off")
PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_SMALLEST = {
    "epochs": 1,
    "seed": 0,
    "accumulated_steps": 1,
    "micro_batch_budget": 0,
    "patience": 0,
    "max_steps": 0,
    "steps_per_epoch": 1,
    "eval_steps": 1,
    "eval_period_step": 0,
    "eval_period_epoch": 0,
    "saving_period_step": 0,
    "saving_period_epoch": 0,
    "step_log_period": 0,
    "num_workers": 0,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the flag or config name of the same spelling; docs/command-line.md explains them."""

    epochs: int = 1
    seed: int = 0
    accumulated_steps: int = 1
    micro_batch_budget: int | None = None
    activation_checkpointing: bool = False
    precision: str = "fp32"
    patience: int = 0
    max_steps: int | None = None
    steps_per_epoch: int | None = None
    eval_steps: int | None = None
    # A period of 0 means never. The last step is always logged, evaluated and saved.
    eval_period_step: int = 0
    eval_period_epoch: int = 1
    saving_period_step: int = 0
    saving_period_epoch: int = 1
    saving_period_minutes: float = 15.0
    step_log_period: int = 10
    num_workers: int | None = None
    worker_init_fn: Callable[[int], None] | None = None
    compile: str = "auto"
    detect_anomaly: bool = False
    callback_path: str | Path | None = None
    load_last: bool = False
    checkpoint: str | Path | None = None
    no_strict: bool = False
    wandb: bool = False

    def __post_init__(self) -> None:
        for name, smallest in _SMALLEST.items():
            value = getattr(self, name)
            if value is not None or getattr(Settings, name) is not None:
                object.__setattr__(self, name, whole_number(name, value, smallest))
        one_of("compile", self.compile, COMPILE_CHOICES)
        if not (isinstance(self.saving_period_minutes, Real) and self.saving_period_minutes >= 0):
            raise UserError(
                f"saving_period_minutes must be a number of at least 0, not {self.saving_period_minutes!r}."
            )
        object.__setattr__(self, "precision", _precision(self.precision))
        object.__setattr__(self, "micro_batch_budget", self.micro_batch_budget or None)


def _precision(value: object) -> str:
    """Accept "bf16", "bfloat16" and `torch.bfloat16` alike."""
    for name, dtype in PRECISIONS.items():
        if str(value).lower().removeprefix("torch.") in (name, dtype):
            return name
    raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {value!r}.")
