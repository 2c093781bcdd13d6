"""Scoring a model: sums and counts over every sample, divided once at the end, and metrics of whole sets."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnet.console import Progress, table
from nnet.errors import UserError
from nnet.training.backward import checked_losses
from nnet.training.collate import map_tensors, to_device, to_numpy
from nnet.training.compile.blocks import compiled, should_compile
from nnet.training.data.loaders import EvaluationLoader, Loader
from nnet.training.data.micro_batches import free_memory, is_out_of_memory
from nnet.training.data.sources import describe, is_generated
from nnet.training.display import Display
from nnet.training.distributed.context import DistributedContext, sum_by_key
from nnet.training.optim.amp import autocast, warn_of_unsupported
from nnet.training.optim.modes import evaluation_weights
from nnet.training.protocol import SAMPLES, Dataset, Rows, SumAndCount, TrainableModel, device_of
from nnet.training.seeding import derive_seed, seed_everything
from nnet.training.settings import Settings

log = logging.getLogger(__name__)

BASELINE = "baseline_"  # the prefix of the trivial baseline's value of a metric


@dataclass(frozen=True)
class EvaluationResult:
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
def evaluating(model: TrainableModel) -> Iterator[None]:
    """Use the averaged weights, without dropout or gradients."""
    was_training = model.training
    model.train(False)
    try:
        # Not inference_mode: a model may need gradients of its own, as forces do.
        with (
            evaluation_weights(model._optimizer_modes),
            model.ema.applied(model.named_parameters()) if model.ema else nullcontext(),
            torch.no_grad(),
        ):
            yield
    finally:
        model.train(was_training)


def score(
    model: TrainableModel, name: str, loader: Loader, precision: str, before_batch: Callable[[], None] = lambda: None
) -> EvaluationResult:
    totals: dict[str, Any] = {}
    batches = loader.sampler.steps_per_pass
    with evaluating(model), Progress(f"evaluating {name}", batches, "batch") as progress:
        for number in range(batches):
            before_batch()
            totals = sum_by_key([totals, sums_of_batch(model, loader, number, precision)])
            progress.update()
    loader.pause()
    totals = DistributedContext.current().all_reduce_dict(_on_host(totals))
    samples = int(totals.pop(SAMPLES)[0])
    rows = {key: totals.pop(key) for key in list(totals) if isinstance(totals[key], list)}
    metrics = _with_roots(means(totals), model._root_mean_squares)
    metrics |= {key: float(x) for key, x in (model.metrics_of_rows(rows) if rows else {}).items()}
    losses = {key: metrics.pop(key) for key in list(metrics) if key.startswith("loss_")}
    if not model._absent_training_code:
        metrics |= with_total(losses)
    dataset = loader.source.dataset
    return EvaluationResult(samples, metrics, describe(dataset), is_generated(dataset))


def absent_code_and_cure(model: TrainableModel) -> tuple[str, str]:
    names = ", ".join(f"`{name}`" for name in model._absent_training_code)
    return (
        f"these weights were trained with their config's own {names}, which this model lacks",
        "To keep that code, use the config: -c CONFIG, or config= in Python.",
    )


def means(totals: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(total / count) for key, (total, count) in totals.items() if count}


def _with_roots(metrics: Mapping[str, float], names: Mapping[str, str]) -> dict[str, float]:
    """Put the roots in place of the mean squares that `names` has. A user's own metric of such a name stays."""
    names = {prefix + square: prefix + root for square, root in names.items() for prefix in ("", BASELINE)}
    return {
        names.get(key, key): value**0.5 if key in names else value
        for key, value in metrics.items()
        if names.get(key) not in metrics
    }


def means_of_parts(results: Mapping[str, EvaluationResult]) -> dict[str, EvaluationResult]:
    """Average sets such as val_id and val_ood_ads into "val", each with the same weight, as OC20 reports them."""
    averaged = {}
    for split in ("val", "test"):
        parts = {name: scores for name, scores in results.items() if name.startswith(f"{split}_")}
        if len(parts) > 1:
            every = list(parts.values())
            shared = [key for key in every[0].metrics if all(key in each.metrics for each in every)]
            metrics = {key: float(np.mean([each.metrics[key] for each in every])) for key in shared}
            generated = any(each.generated for each in every)
            averaged[split] = EvaluationResult(
                sum(each.samples for each in every), metrics, ", ".join(parts), generated
            )
    return averaged


def sums_of_batch(model: TrainableModel, loader: Loader, number: int, precision: str) -> dict[str, Any]:
    """Return this process's (sum, count) of each metric, dividing the batch further whenever memory runs out."""
    device = device_of(model)
    while True:
        local_batch = loader.load(number)
        sums = []
        if local_batch.error:
            raise local_batch.error
        seed_everything(derive_seed(0, "evaluation", number))
        for micro_batch in local_batch.micro_batches:
            try:
                with autocast(device, precision):
                    ratios = _ratios(model, to_device(micro_batch.batch, device), micro_batch.counts)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                break
            ratios[SAMPLES] = micro_batch.counts[SAMPLES], 0
            sums.append({key: _summable(ratio, device) for key, ratio in ratios.items()})
        else:
            loader.budget.note_success()
            return sum_by_key(sums)
        free_memory()
        loader.budget.lower([micro_batch.sample_costs], "in evaluation")


@dataclass(frozen=True)
class _Ratio:
    """A sum and its count, in float64. What the device computed stays there until every batch is done."""

    parts: tuple[Tensor | float, ...]

    def __add__(self, other: "_Ratio") -> "_Ratio":
        return _Ratio(tuple(own + others for own, others in zip(self.parts, other.parts, strict=True)))


def _summable(value: SumAndCount | Rows, device: torch.device) -> _Ratio | Rows:
    def widened(part: Tensor | float) -> Tensor | float:
        if isinstance(part, Tensor) and part.device == device:
            return part.detach().to(torch.float64, copy=True).reshape(())
        return float(part)

    return map_tensors(to_numpy, value) if isinstance(value, list) else _Ratio(tuple(map(widened, value)))


def _on_host(totals: Mapping[str, _Ratio | Rows]) -> dict[str, Any]:
    """Turn each ratio into an array, with one transfer for all."""
    ratios = {key: each.parts for key, each in totals.items() if isinstance(each, _Ratio)}
    tensors = [part for parts in ratios.values() for part in parts if isinstance(part, Tensor)]
    numbers = iter(torch.stack(tensors).tolist() if tensors else ())
    arrays = {key: np.array([next(numbers) if isinstance(x, Tensor) else x for x in ratios[key]]) for key in ratios}
    return {**totals, **arrays}


def with_total(losses: Mapping[str, float]) -> dict[str, float]:
    """Return "loss", and its terms if there are several."""
    return {"loss": sum(losses.values()), **(losses if len(losses) > 1 else {})}


def _ratios(model: TrainableModel, batch: Any, counts: Mapping[str, float]) -> dict[str, SumAndCount | Rows]:
    ratios = dict(model.metrics(batch))
    for name, ratio in ratios.items():
        if not (isinstance(ratio, list) or (isinstance(ratio, tuple) and len(ratio) == 2)):
            raise UserError(f"{type(model).__name__}.metrics: '{name}' must be a pair, (sum over the batch, count).")
    if model._scores_with_losses and model._metrics_lack_own_losses():
        ratios = {name: ratio for name, ratio in ratios.items() if not name.startswith("loss_")}
    if not any(name.startswith("loss_") for name in ratios):
        for name, total in _losses(model, batch).items():
            ratios[f"loss_{name}"] = (total, counts.get(name, counts[SAMPLES]))
    return ratios


def _losses(model: TrainableModel, batch: Any) -> Mapping[str, Tensor]:
    try:
        return checked_losses(model, batch)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    with torch.enable_grad():  # the loss takes a gradient itself, as a gradient penalty does
        return {name: loss.detach() for name, loss in checked_losses(model, batch).items()}


def evaluate(
    model: TrainableModel, datasets: Mapping[str, Dataset], settings: Settings, results: Path | None = None
) -> dict[str, EvaluationResult]:
    """Score each dataset. In the folder `results`, the model may save what it makes of each sample."""
    distributed = DistributedContext.current()
    with distributed.main_first():
        loaders = {name: EvaluationLoader(name, each, model, settings, distributed) for name, each in datasets.items()}
    for loader in loaders.values():
        model.check(loader.scored)
    if model._absent_training_code:
        log.warning("%s, so `loss` is left out. %s", *absent_code_and_cure(model))
    warn_of_unsupported(device_of(model), settings.precision)
    worthwhile = should_compile(settings.compile, model, sum(len(each.sampler) for each in loaders.values()))
    keys = {name: loader.source.attributes.content_key or name for name, loader in loaders.items()}
    scores = {}
    with compiled(model, worthwhile, strict=settings.compile == "on"):
        for key, name in {key: name for name, key in keys.items()}.items():  # of equal sets, the last: the test
            with model._saving_samples(results, name) if results else nullcontext():
                scores[key] = score(model, name, loaders[name], settings.precision)
    return {name: replace(scores[key], source=describe(loaders[name].source.dataset)) for name, key in keys.items()}


def warn_if_baseline_wins(model: TrainableModel, results: Mapping[str, EvaluationResult]) -> None:
    main = model.main_metric
    sign = 1 if model.higher_is_better else -1
    for name, scores in results.items():
        own, trivial = (scores.metrics.get(key, math.nan) for key in (main, BASELINE + main))
        if sign * own < sign * trivial and (causes := model._likely_faults()):
            figures = f"{main} is {own:.3g}, against {trivial:.3g} for {model.baseline}"
            log.warning("the model is worse than its baseline on %s: %s. Likely causes: %s.", name, figures, causes)
            return


def scores_table(results: Mapping[str, EvaluationResult], display: Display, baseline: str, weights: str) -> str:
    parts = []
    averaged = {f"mean of the {split} parts": scores for split, scores in means_of_parts(results).items()}
    for name, scores in {**results, **averaged}.items():
        has_baseline = any(key.startswith(BASELINE) for key in scores.metrics)
        rows: list[Sequence[str]] = [["metric", "model", "baseline" if has_baseline else "", ""]]
        for key, value in scores.metrics.items():
            if not key.startswith((BASELINE, "loss_")) and key not in display.hidden:
                trivial = scores.metrics.get(BASELINE + key)
                beside = "" if trivial is None else display.number(key, trivial)
                rows.append([key, display.number(key, value), beside, display.unit(key)])
        heading = f"{name}: {scores.samples:,} samples from {scores.source}; {weights}"
        parts += ["", heading, table(rows)]
        if has_baseline:
            parts.append(f"baseline: {baseline}")
    return "\n".join(parts)
