"""The settings of a run that are not part of its model or its data."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from numbers import Real
from pathlib import Path
from typing import Any

from nnet.errors import UserError, one_of, suggestion, whole_number
from nnet.training.length import Epochs, checked_epochs

COMPILE_CHOICES = ("auto", "on", "off")
PRECISIONS = {"fp32": "float32", "tf32": "tensorfloat32", "bf16": "bfloat16", "fp16": "float16"}


class Trait(Flag):
    """Who may give a setting, and whether a later command must know of it."""

    IN_CONFIG = auto()  # a config may set it; a typed flag wins
    IN_RECIPE = auto()  # checkpoints record it, and a resume prints a change
    REMEMBERED = auto()  # it changes the result, so later commands reapply the typed flag
    OF_VALIDATION = auto()  # only a resume reapplies it: other modes score whole sets


IN_CONFIG = Trait.IN_CONFIG
IN_RECIPE = Trait.IN_RECIPE
REMEMBERED = Trait.REMEMBERED
# Validation changes the result through the best checkpoint, patience and a plateau schedule.
REMEMBERED_FOR_RESUME = Trait.REMEMBERED | Trait.OF_VALIDATION


def _setting(default: Any, traits: Trait | None = None, minimum: int | None = None) -> Any:
    """A setting with a `minimum` is a whole number."""
    return field(default=default, metadata={"traits": traits, "minimum": minimum})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the flag or config name of the same spelling. docs/reference/command-line.md explains them."""

    epochs: Epochs = field(default=1, metadata={"traits": IN_CONFIG | IN_RECIPE})
    batch_size: int | None = _setting(None, IN_CONFIG, minimum=1)  # for datasets that carry none
    seed: int = _setting(0, IN_RECIPE | REMEMBERED, minimum=0)
    steps_per_epoch: int | None = _setting(None, IN_CONFIG | IN_RECIPE | REMEMBERED, minimum=1)
    max_steps: int | None = _setting(None, minimum=0)
    accumulated_steps: int = _setting(1, IN_CONFIG | IN_RECIPE, minimum=1)
    precision: str = _setting("fp32", IN_CONFIG | IN_RECIPE | REMEMBERED)
    micro_batch_budget: int | None = _setting(None, IN_CONFIG | IN_RECIPE | REMEMBERED, minimum=0)
    activation_checkpointing: bool = _setting(False, IN_CONFIG | IN_RECIPE)
    eval_steps: int | None = _setting(None, IN_CONFIG | REMEMBERED_FOR_RESUME, minimum=1)
    # A period of 0 means never. The last step is always logged, evaluated and saved.
    eval_period_step: int = _setting(0, IN_CONFIG | IN_RECIPE | REMEMBERED_FOR_RESUME, minimum=0)
    eval_period_epoch: int = _setting(1, IN_CONFIG | IN_RECIPE | REMEMBERED_FOR_RESUME, minimum=0)
    patience: int = _setting(0, IN_CONFIG | IN_RECIPE | REMEMBERED_FOR_RESUME, minimum=0)
    saving_period_step: int = _setting(0, IN_CONFIG, minimum=0)
    saving_period_epoch: int = _setting(1, IN_CONFIG, minimum=0)
    saving_period_minutes: float = _setting(15.0, IN_CONFIG)
    step_log_period: int = _setting(10, IN_CONFIG, minimum=0)
    num_workers: int | None = _setting(None, minimum=0)
    worker_init_fn: Callable[[int], None] | None = field(default=None, metadata={"traits": IN_CONFIG})
    compile: str = "auto"
    detect_anomaly: bool = False
    callback_path: str | Path | None = None
    load_last: bool = False
    checkpoint: str | Path | None = None
    no_strict: bool = False
    wandb: bool = False

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            minimum = setting.metadata.get("minimum")
            is_left_out = value is None and setting.default is None
            if minimum is not None and not is_left_out:
                object.__setattr__(self, setting.name, whole_number(setting.name, value, minimum))
        object.__setattr__(self, "epochs", checked_epochs(self.epochs))
        one_of("compile", self.compile, COMPILE_CHOICES)
        if not (isinstance(self.saving_period_minutes, Real) and self.saving_period_minutes >= 0):
            raise UserError(
                f"saving_period_minutes must be a number of at least 0, not {self.saving_period_minutes!r}."
            )
        object.__setattr__(self, "precision", _precision(self.precision))
        object.__setattr__(self, "micro_batch_budget", self.micro_batch_budget or None)


def settings_of(arguments: dict[str, Any]) -> Settings:
    """Take the keywords of `fit` or `evaluate`."""
    known = [each.name for each in fields(Settings)]
    for name in sorted(arguments.keys() - known):
        of_model = name in ("optimizer", "schedule", "scheduler", "lr", "clip_norm")
        cure = " Give the model optimizer=, schedule= and clip_norm=." if of_model else suggestion(name, known)
        raise UserError(f"there is no setting '{name}'.{cure}")
    return Settings(**arguments)


def settings_with(trait: Trait) -> list[str]:
    return [each.name for each in fields(Settings) if each.metadata.get("traits") and trait in each.metadata["traits"]]


def _precision(value: object) -> str:
    """Accept "bf16", "bfloat16" and `torch.bfloat16` alike."""
    for name, dtype in PRECISIONS.items():
        if str(value).lower().removeprefix("torch.") in (name, dtype):
            return name
    raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {value!r}.")
