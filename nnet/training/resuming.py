"""What may differ between a checkpoint and the run that resumes it. A change is printed or refused, never ignored."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnet.blueprint import all_settings
from nnet.errors import UserError
from nnet.training.checkpoints import Checkpoint
from nnet.training.loaders import Loader, TrainingLoader, describe, read_sample
from nnet.training.samplers import fixed_subset
from nnet.training.settings import Settings
from nnet.training.task import Dataset, Task

log = logging.getLogger(__name__)

FINGERPRINT_SAMPLES = 256


def identify_run(
    model: Task, training: TrainingLoader, validation: Loader | None, settings: Settings
) -> dict[str, Any]:
    """Return what a checkpoint keeps so that a resume can be compared with it."""
    return {
        "data": _identify_data(training.dataset) | {"batch_size": training.sampler.batch_size},
        "validation": None if validation is None else _identify_data(validation.samples),
        "recipe": _recipe(model, training, settings),
    }


def _recipe(model: Task, loader: TrainingLoader, settings: Settings) -> dict[str, Any]:
    """List what shapes the result and may still change on a resume."""
    return {
        "optimizer": repr(model.optimizer),
        "schedule": repr(model.schedule),
        "clip_norm": model.clip_norm and float(model.clip_norm),
        "ema_tau": model.ema and model.ema.decay,
        "epochs": settings.epochs,
        "seed": settings.seed,
        "shuffle": loader.sampler.shuffle,
        "steps_per_epoch": settings.steps_per_epoch,
        "accumulated_steps": settings.accumulated_steps,
        **all_settings(model.blueprint()),
    }


def _identify_data(dataset: Dataset) -> dict[str, Any]:
    """Identify data by content, so that they may move or be converted again."""
    indices = fixed_subset(len(dataset), FINGERPRINT_SAMPLES).tolist()
    sums = [_sums(read_sample(dataset, index, seed=0)) for index in indices]
    again = [_sums(read_sample(dataset, index, seed=0)) for index in indices[:4]]
    # A dataset that draws from a generator of its own is known by its size alone.
    fingerprint = torch.tensor(np.array(sums)) if np.array_equal(sums[:4], again) else None
    return {"name": describe(dataset), "size": len(dataset), "fingerprint": fingerprint}


def _sums(value: Any) -> np.ndarray:
    """Reduce the numbers in a sample to two. Unlike a hash, they survive another machine's rounding."""
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True) if not value.is_floating_point() else value.double().numpy(force=True)
    if isinstance(value, np.ndarray | np.number | int | float) and np.asarray(value).dtype.kind in "biuf":
        numbers = np.nan_to_num(np.asarray(value, dtype=float), posinf=0, neginf=0)
        return np.log1p([np.abs(numbers).sum(), np.abs(numbers + 1).sum()])
    if hasattr(value, "to_dict") or dataclasses.is_dataclass(value):
        value = value.to_dict() if hasattr(value, "to_dict") else vars(value)
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return sum(map(_sums, parts), np.zeros(2))


def same_data(saved: Mapping[str, Any] | None, current: Mapping[str, Any] | None) -> bool:
    if saved is None or current is None or saved["size"] != current["size"]:
        return False
    before, now = saved["fingerprint"], current["fingerprint"]
    return before is None or now is None or torch.allclose(before, now, rtol=0, atol=1e-5)


def check_same_data(checkpoint: Checkpoint, path: Path, data: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    saved = checkpoint["training"]["data"]
    cure = "Resume with the earlier value, or start a new run without --load_last or -i."
    if saved["batch_size"] != data["batch_size"]:
        raise UserError(f"{path} was trained with batch_size={saved['batch_size']}, not {data['batch_size']}. {cure}")
    if same_data(saved, data):
        return
    changed = "; ".join(changes(checkpoint["options"], options))
    raise UserError(
        f"{path} was trained on other training data: {saved['size']:,} samples from {saved['name']}, and this run has "
        f"{data['size']:,} different ones from {data['name']}{f' ({changed})' if changed else ''}. {cure}"
    )


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{name}: {before[name]} -> {value}" for name, value in now.items() if before.get(name, value) != value]


def announce_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for change in changes(before, now):
        log.info("Changed since the checkpoint: %s", change)
