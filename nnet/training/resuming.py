"""What may differ between a checkpoint and the run that resumes it. A change is printed or refused, never ignored."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnet.blueprint import all_settings
from nnet.errors import UserError
from nnet.training.batches import map_tensors
from nnet.training.checkpoints import Checkpoint
from nnet.training.loaders import TrainingLoader, describe, read_sample
from nnet.training.samplers import fixed_subset
from nnet.training.settings import Settings
from nnet.training.task import Dataset, Task

log = logging.getLogger(__name__)

FINGERPRINT_SAMPLES = 256


def recipe_of(model: Task, loader: TrainingLoader, settings: Settings) -> dict[str, Any]:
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


def identify_data(loader: TrainingLoader) -> dict[str, Any]:
    """Identify the training data by content, so that it may move or be converted again."""
    indices = fixed_subset(len(loader.dataset), FINGERPRINT_SAMPLES).tolist()
    sums = [_sums(loader.dataset, index) for index in indices]
    repeatable = all(_sums(loader.dataset, index) == each for index, each in zip(indices[:4], sums, strict=False))
    return {
        "name": describe(loader.dataset),
        "size": len(loader.dataset),
        "batch_size": loader.sampler.batch_size,
        # A dataset that draws from a generator of its own is known by its size alone.
        "fingerprint": torch.tensor(sums, dtype=torch.float64) if repeatable else None,
    }


def _sums(dataset: Dataset, index: int) -> list[float]:
    """Reduce a sample to two numbers. Unlike a hash, they survive another machine's rounding."""
    totals = np.zeros(2)

    def add(tensor: torch.Tensor) -> torch.Tensor:
        values = np.nan_to_num(tensor.detach().double().numpy(force=True), posinf=0, neginf=0)
        totals[:] += np.log1p(np.abs(values).sum()), np.log1p(np.abs(values + 1).sum())
        return tensor

    map_tensors(add, read_sample(dataset, index, seed=0))
    return totals.tolist()


def check_same_data(checkpoint: Checkpoint, path: Path, data: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    saved = checkpoint["training"]["data"]
    cure = "Resume with the earlier value, or start a new run without --load_last or -i."
    if saved["batch_size"] != data["batch_size"]:
        raise UserError(f"{path} was trained with batch_size={saved['batch_size']}, not {data['batch_size']}. {cure}")
    before, now = saved["fingerprint"], data["fingerprint"]
    if saved["size"] == data["size"] and (before is None or now is None or torch.allclose(before, now, 0, 1e-5)):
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
