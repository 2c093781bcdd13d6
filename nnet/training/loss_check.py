"""Checking a user's `losses` before the first step: a sum over the batch doubles when each sample is given twice.

A mean stays the same, and the errors of an output that broadcasts against its target grow fourfold. The trial runs on
a copy of the model, and every step of the run is seeded anew, so it leaves no trace.
"""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from nnet.training.backward import checked_losses
from nnet.training.broadcasts import BroadcastWatch
from nnet.training.collate import to_device
from nnet.training.data.loaders import Loader
from nnet.training.distributed.context import SharedError
from nnet.training.optim.amp import autocast
from nnet.training.protocol import TrainableModel, device_of
from nnet.training.seeding import generators_restored, seed_everything

log = logging.getLogger(__name__)

MAX_SAMPLES = 16
TRIALS = 6  # of a loss that draws random numbers
SUM_GROWS_BY = (1.5, 3.0)


class Finding(NamedTuple):
    message: str
    certain: bool  # if not, it is only a warning


class _Term(NamedTuple):
    total: float
    divisor: float


class Trial:
    """A few training samples, and a copy of the model to run them through."""

    def __init__(self, model: TrainableModel, loader: Loader) -> None:
        source = loader.source
        self.collate_fn = source.attributes.collate_fn
        self.model = _copy_of(model)
        self.samples: list[Any] = []
        # Twice these samples must take no more memory than a micro-batch.
        room = loader.budget.limit or math.inf
        wanted = min(max(loader.largest_micro_batch // 2, 1), MAX_SAMPLES)
        for index in source.subset(2 * wanted).tolist():
            self.samples.append(self.model.preprocess(source.read(index)))
        costs = [2 * self.model.cost(sample) for sample in self.samples[:wanted]]
        self.size = sum(sum(costs[: number + 1]) <= room for number in range(len(costs)))

    def fill_zero_weights(self) -> None:
        """A readout that starts at zero can make a term zero, which tells no mean from a sum."""
        for parameter in self.model.parameters():
            if parameter.is_floating_point() and not parameter.any():
                torch.nn.init.normal_(parameter, std=0.1)

    def batch(self, samples: Sequence[Any]) -> Any:
        return self.model.collate([copy.deepcopy(sample) for sample in samples], self.collate_fn)

    def terms(self, samples: Sequence[Any], seed: int = 0) -> dict[str, _Term]:
        seed_everything(seed)
        batch = self.batch(samples)
        counts = self.model.counts(batch)
        losses = checked_losses(self.model, to_device(batch, device_of(self.model)))
        return {name: _Term(loss.item(), float(counts.get(name, len(samples)))) for name, loss in losses.items()}


def check_losses(model: TrainableModel, loader: Loader, precision: str) -> list[Finding]:
    """Return what is wrong with a user's loss. One that cannot be tried here passes: training will show its errors."""
    if not model._has_own_loss():
        return []
    try:
        with (
            generators_restored(),
            _OwnGeneratorsRestored(),
            _buffers_restored(model),
            autocast(device_of(model), precision),
        ):
            trial = Trial(model, loader)
            some = trial.samples[: trial.size]
            if not some:
                return []
            if faults := trial.model._loss_faults(to_device(trial.batch(some * 2), device_of(model))):
                return [Finding(fault, certain=True) for fault in faults]
            return [*_growth_findings(trial, some, precision), *_division_findings(trial, precision)]
    except Exception as error:
        log.debug("The check of the losses was left out: %r", error)
        return []
    finally:
        loader.source.rewind()


def _growth_findings(trial: Trial, some: list[Any], precision: str) -> Iterator[Finding]:
    once = trial.terms(some)
    if not all(term.total for term in once.values()):
        trial.fill_zero_weights()
        once = trial.terms(some)
    with BroadcastWatch() as watch:
        twice = trial.terms(some * 2)
    subject = f"{type(trial.model).__name__}.losses"
    for name in once.keys() & twice.keys():
        if not (once[name].total and math.isclose(twice[name].divisor, 2 * once[name].divisor)):
            continue  # `counts` has its own idea of this term
        growth = twice[name].total / once[name].total
        if not math.isfinite(growth) or _like_a_sum(growth):
            continue
        is_constant = math.isclose(growth, 1, rel_tol=_tolerance(precision))
        if watch.found and growth > SUM_GROWS_BY[1]:
            cure = "Give both one shape, as with output.squeeze(-1)."
            yield Finding(f"{subject}: {watch.found}. {cure}", certain=not trial.model.samples_interact)
        elif is_constant and _ignores_samples(trial, name, once[name]):
            cure = "Multiply it by the number of samples in the batch."
            yield Finding(
                f"{subject}: '{name}' does not depend on the batch, and nnet divides it by the batch size. {cure}",
                False,
            )
        elif is_constant:
            cure = "Use reduction='sum' or .sum()"
            if not trial.model._spec_parts:  # a built-in task has no use for Supervised
                cure += ", or train the module with nnet.models.Supervised, which takes means"
            yield Finding(
                f"{subject} returned a mean for '{name}', where a sum over the batch is due. nnet would divide it by "
                f"the batch size again, and the gradient would depend on the number of processes. {cure}.",
                certain=True,
            )
        elif (growth < 2 or not trial.model.samples_interact) and _never_like_a_sum(trial, some, name):
            likely = (
                "a mean" if growth < 2 else "a broadcast of output against target, or needs samples_interact = True"
            )
            yield Finding(
                f"{subject}: '{name}' grew {growth:.2g} times when each sample was given twice, and a sum over the "
                f"batch doubles. It may hold {likely}.",
                certain=False,
            )


def _division_findings(trial: Trial, precision: str) -> Iterator[Finding]:
    """A mean that `Supervised` cannot weigh, such as an RMSE, differs between a batch and its two halves."""
    if not trial.model._takes_means or trial.model.samples_interact or trial.size < 1 or len(trial.samples) < 2:
        return
    samples = trial.samples[: 2 * trial.size]
    parts = [samples, samples[: len(samples) // 2], samples[len(samples) // 2 :]]
    whole, first, second = (sum(term.total for term in trial.terms(part).values()) for part in parts)
    is_repeatable = whole == sum(term.total for term in trial.terms(samples, seed=1).values())
    if is_repeatable and not math.isclose(whole, first + second, rel_tol=_tolerance(precision)):
        yield Finding(
            "the loss of a batch is not the mean of its parts' losses, so it will depend on the number of processes "
            "and micro-batches. If that is meant, as for an RMSE or a contrastive loss, set samples_interact = True.",
            certain=False,
        )


def _tolerance(precision: str) -> float:
    return 1e-4 if precision == "fp32" else 2e-2


def _like_a_sum(growth: float) -> bool:
    return SUM_GROWS_BY[0] < growth <= SUM_GROWS_BY[1]


def _never_like_a_sum(trial: Trial, some: list[Any], name: str) -> bool:
    """With noise, a sum is sometimes below the range and sometimes above it. It is not always on one side."""
    growths = [trial.terms(some * 2, seed)[name].total / trial.terms(some, seed)[name].total for seed in range(TRIALS)]
    return max(growths) <= SUM_GROWS_BY[0] or min(growths) > SUM_GROWS_BY[1]


def _ignores_samples(trial: Trial, name: str, term: _Term) -> bool:
    others = trial.samples[trial.size :][: trial.size]
    return bool(others) and trial.terms(others)[name].total == term.total


def _copy_of(model: Any) -> Any:
    """Copy the model without its optimiser, and without forward hooks, which may record what they see."""
    left_out: dict[int, Any] = {id(each): None for each in (model.optimizer, model.schedule, model._optimizer_modes)}
    for module in model.modules():
        left_out[id(module._forward_hooks)] = {}
    twin = copy.deepcopy(model, left_out)
    twin._optimizer_modes = None
    return twin.eval()  # without dropout's noise


@contextmanager
def _buffers_restored(model: TrainableModel) -> Iterator[None]:
    """A function of the config may reach the model itself, and not its copy."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


class _OwnGeneratorsRestored(TorchFunctionMode):
    """Puts back each `torch.Generator` that the config's code draws from."""

    def __init__(self) -> None:
        super().__init__()
        self.states: dict[torch.Generator, torch.Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (generator := (kwargs or {}).get("generator")) is not None and generator not in self.states:
            self.states[generator] = generator.get_state()
        return function(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for generator, state in self.states.items():
            generator.set_state(state)


def report(findings: Sequence[Finding], refuse: bool) -> None:
    for finding in sorted(findings):
        if finding.certain and refuse:
            raise SharedError(finding.message)
        log.warning("%s", finding.message)
