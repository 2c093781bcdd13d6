"""Scoring a model: sums and counts over every sample, divided once at the end."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nnet.console import Progress, table
from nnet.errors import UserError
from nnet.training import compilation
from nnet.training.batches import to_device
from nnet.training.gradients import checked_losses
from nnet.training.loaders import SAMPLES, Loader, describe, device_of, evaluation_loader, is_generated
from nnet.training.processes import Processes, add_into
from nnet.training.randomness import derive_seed, seed_everything
from nnet.training.settings import Settings
from nnet.training.task import Dataset, Ratio, Task

BASELINE = "baseline_"  # the prefix of the trivial baseline's value of a metric


@dataclass(frozen=True)
class Scores:
    samples: int
    metrics: dict[str, float]
    source: str
    generated: bool

    def as_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, **self.metrics, **({"generated": True} if self.generated else {})}


def name_datasets(datasets: Any, prefix: str) -> dict[str, Dataset]:
    """Name one dataset, or a list or dict of them. A list of samples is itself a dataset."""
    if datasets is None:
        return {}
    if isinstance(datasets, Mapping):
        return {str(name): dataset for name, dataset in datasets.items()}
    several = isinstance(datasets, list | tuple) and all(
        isinstance(each, torch.utils.data.Dataset) or hasattr(each, "batch_size") for each in datasets
    )
    datasets = datasets if several else [datasets]
    return {prefix if len(datasets) == 1 else f"{prefix}_{number}": each for number, each in enumerate(datasets)}


@contextmanager
def evaluating(model: Task) -> Iterator[None]:
    """Use the averaged weights, without dropout or gradients."""
    was_training = model.training
    model.train(False)
    try:
        # Not inference_mode: a model may need gradients of its own, as forces do.
        with model.ema.applied(model.named_parameters()) if model.ema else nullcontext(), torch.no_grad():
            yield
    finally:
        model.train(was_training)


def score(model: Task, name: str, loader: Loader, processes: Processes) -> Scores:
    device = device_of(model)
    totals: dict[str, Any] = {}
    samples = 0
    with evaluating(model), Progress(f"evaluating {name}", len(loader), "batch") as progress:
        for number, loaded in enumerate(loader):
            seed_everything(derive_seed(0, "evaluation", number))
            for batch, counts in zip(loaded.pieces, loaded.counts, strict=True):
                ratios = _ratios(model, to_device(batch, device), counts)
                add_into(totals, {key: np.array([float(part) for part in ratio]) for key, ratio in ratios.items()})
                samples += int(counts[SAMPLES])
            progress.update()
    metrics = {key: float(total / count) for key, (total, count) in processes.add_up(totals).items() if count}
    losses = {key: metrics.pop(key) for key in list(metrics) if key.startswith("loss_")}
    return Scores(
        sum(processes.gather(samples)),
        metrics | with_total(losses),
        describe(loader.dataset),
        is_generated(loader.dataset),
    )


def with_total(losses: Mapping[str, float]) -> dict[str, float]:
    """Return "loss", and its terms if there are several."""
    return {"loss": sum(losses.values()), **(losses if len(losses) > 1 else {})}


def _ratios(model: Task, batch: Any, counts: Mapping[str, float]) -> dict[str, Ratio]:
    ratios = dict(model.metrics(batch))
    for name, ratio in ratios.items():
        if not (isinstance(ratio, tuple) and len(ratio) == 2):
            raise UserError(f"{type(model).__name__}.metrics: '{name}' must be a pair, (sum over the batch, count).")
    if not any(name.startswith("loss_") for name in ratios):
        for name, total in checked_losses(model, batch).items():
            ratios[f"loss_{name}"] = (total, counts.get(name, counts[SAMPLES]))
    return ratios


def evaluate(model: Task, datasets: Mapping[str, Dataset], settings: Settings) -> dict[str, Scores]:
    processes = Processes.current()
    loaders = {name: evaluation_loader(name, each, model, settings, processes) for name, each in datasets.items()}
    for loader in loaders.values():
        model.check(loader.samples)
    worthwhile = compilation.decide(settings.compile, model, sum(map(len, loaders.values())))
    with compilation.compiled(model, worthwhile, strict=settings.compile == "on"):
        return {name: score(model, name, loader, processes) for name, loader in loaders.items()}


def scores_table(model: Task, results: Mapping[str, Scores], weights: str) -> str:
    parts = []
    for name, scores in results.items():
        has_baseline = any(key.startswith(BASELINE) for key in scores.metrics)
        rows: list[Sequence[str]] = [["metric", "model", "baseline" * has_baseline, ""]]
        for key, value in scores.metrics.items():
            if not key.startswith((BASELINE, "loss_")):
                trivial = scores.metrics.get(BASELINE + key)
                rows.append(
                    [key, f"{value:.4g}", "" if trivial is None else f"{trivial:.4g}", model.units.get(key, "")]
                )
        heading = f"{name}: {scores.samples:,} samples from {scores.source}; {weights}"
        parts.append("\n".join(["", heading, table(rows), *[f"baseline: {model.baseline}"] * has_baseline]))
    return "\n".join(parts)
