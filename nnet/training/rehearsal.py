"""Timing a run's steps and validation before it begins, without changing the model."""

import time
from collections.abc import Callable, Mapping
from itertools import count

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
    sampler = run.loader.sampler
    sampler.stop = sampler.steps_per_pass
    _timed(run, step, WARM_UP_STEPS, sampler.stop, float("inf"))
    first, steps = _timed(run, step, sampler.stop, sampler.stop, 0.2 * seconds)
    later, _ = _timed(run, step, None, steps, 0.6 * seconds)
    run.loader.pause()
    run.gradients.scale.load_state_dict(scale)
    with torch.no_grad():
        for buffer, before in buffers:
            buffer.copy_(before)

    validation = sum(_seconds_to_score(run, each, 0.2 * seconds / len(loaders)) for each in loaders.values())
    periods = run.settings.eval_period_step, run.settings.eval_period_epoch * run.position.steps_per_epoch
    return Pace(first, later, sum(validation / period for period in periods if period))


def _seconds_to_score(run: Trainer, loader: EvaluationLoader, seconds: float) -> float:
    def score(number: int) -> None:
        sums_of_batch(run.model, loader, number, run.settings.precision)

    batches = loader.sampler.steps_per_pass
    with evaluating(run.model):
        score(0)
        each, _ = _timed(run, score, batches, batches, seconds)
    loader.pause()
    return each * batches


def _timed(
    run: Trainer, work: Callable[[int], None], most: int | None, batches: int, seconds: float
) -> tuple[float, int]:
    """Work through the first `batches` in turn, `most` times or for `seconds`. Return the mean time, and how often."""
    start = time.monotonic()
    for done in count(1):
        work((done - 1) % batches)
        elapsed = time.monotonic() - start
        if any(run.distributed.all_reduce_max(done == most or elapsed > seconds)):
            break
    return elapsed / done, done
