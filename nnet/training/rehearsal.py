"""Timing a run's steps and validation before it begins, without changing the model."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle, islice
from statistics import fmean, median

import torch
from torch import nn

from nnet.training.data.loaders import EvaluationLoader
from nnet.training.evaluation import evaluating, sums_of_batch
from nnet.training.length import Pace
from nnet.training.optim.optimizers import AdamW
from nnet.training.trainer import Trainer

SHARE = 0.03  # of the run's time
LONGEST = 60.0  # seconds
WARM_UP_STEPS = 2  # which compile, and allocate memory
MOST_STEPS = 10**9
OUTLIER = 20  # times the median: such a step compiled again, which the run will not repeat


def rehearse(run: Trainer, loaders: Mapping[str, EvaluationLoader], run_seconds: float) -> Pace:
    """Gradients are the model's own. The updates go to copies of the weights, with AdamW for a torch optimiser."""
    model = run.model
    seconds = min(SHARE * run_seconds, LONGEST)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    copies = {name: nn.Parameter(each.detach().clone()) for name, each in trained.items()}
    optimizer = (run.optimization.ours or AdamW()).build(copies.items(), {})
    buffers = [(each, each.clone()) for each in model.buffers()]
    run.gradients.follow(list(trained.values()), unused_stay_none=False)
    scale = run.gradients.scale.state_dict()

    def step(number: int) -> None:
        if not run.gradients.compute(number).fault:
            for name, copy in copies.items():
                copy.grad = trained[name].grad
            optimizer.step()

    model.train()
    first, later = _seconds_per_step(run, step, 0.8 * seconds)
    run.loader.pause()
    run.gradients.scale.load_state_dict(scale)
    with torch.no_grad():
        for buffer, before in buffers:
            buffer.copy_(before)

    validation = sum(_seconds_to_score(run, each, 0.2 * seconds / len(loaders)) for each in loaders.values())
    periods = run.settings.eval_period_step, run.settings.eval_period_epoch * run.position.steps_per_epoch
    return Pace(first, later, sum(validation / period for period in periods if period))


def _seconds_per_step(run: Trainer, step: Callable[[int], None], seconds: float) -> tuple[float, float]:
    """Return the seconds in the first pass over the data, and in later ones."""
    sampler = run.loader.sampler
    sampler.stop = MOST_STEPS
    numbers = iter(range(MOST_STEPS))
    _timed(run, step, islice(numbers, WARM_UP_STEPS), math.inf)
    first, steps = _timed(run, step, islice(numbers, sampler.steps_per_pass), seconds / 4)
    (kept,) = run.distributed.all_reduce_max(round(100 * run.loader.kept_share()))
    if not kept:
        return first, _timed(run, step, numbers, 3 * seconds / 4)[0]
    again, _ = _timed(run, step, cycle(range(WARM_UP_STEPS + steps)), 3 * seconds / 4)
    return first, first + (again - first) * kept / 100


def _seconds_to_score(run: Trainer, loader: EvaluationLoader, seconds: float) -> float:
    def score(number: int) -> None:
        sums_of_batch(run.model, loader, number, run.settings.precision)

    batches = loader.sampler.steps_per_pass
    with evaluating(run.model):
        score(0)
        each, _ = _timed(run, score, range(batches), seconds)
    loader.pause()
    return each * batches


def _timed(run: Trainer, work: Callable[[int], None], numbers: Iterable[int], seconds: float) -> tuple[float, int]:
    """Work through `numbers` for up to `seconds`. Return the mean time, and how many were done."""
    times = []
    start = time.monotonic()
    for number in numbers:
        before = time.monotonic()
        work(number)
        times.append(time.monotonic() - before)
        if any(run.distributed.all_reduce_max(time.monotonic() - start > seconds)):
            break
    longest = OUTLIER * median(times)
    return fmean(each for each in times if each <= longest), len(times)
