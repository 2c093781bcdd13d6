"""A run from start to end: claim the folder, resume or prepare, check, train, report."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from nnet import signals
from nnet.console import Progress
from nnet.files import full_disk_explained, remove_partial_files
from nnet.training.callback import Callback
from nnet.training.callbacks.checkpoint import CheckpointCallback
from nnet.training.callbacks.loggers import ConsoleLogger, MetricsLogger, text_log
from nnet.training.callbacks.validation import ValidationCallback
from nnet.training.callbacks.wandb import WandBLogger
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.checkpointing.provenance import Provenance
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.checks import check_arguments, check_optimization, warn_of_foreign_hooks
from nnet.training.compile.activation_checkpointing import recomputed
from nnet.training.compile.blocks import compiled, should_compile
from nnet.training.compile.whole_step import WholeStep, can_trace
from nnet.training.data.loaders import EvaluationLoader, Loader, training_loader
from nnet.training.distributed.context import DistributedContext
from nnet.training.evaluation import (
    EvaluationResult,
    absent_code_and_cure,
    evaluating,
    scores_table,
    warn_if_baseline_wins,
)
from nnet.training.legacy import continues_legacy_run, warn_of_kept, with_legacy_batch_size
from nnet.training.length import TimePlan
from nnet.training.loss_check import check_losses, report
from nnet.training.optim.amp import warn_of_unsupported
from nnet.training.optim.arguments import name_of
from nnet.training.optim.ema import EMA
from nnet.training.optim.optimizers import AdamW
from nnet.training.optim.schedules import Schedule
from nnet.training.protocol import Dataset, TrainableModel, device_of
from nnet.training.rehearsal import rehearse
from nnet.training.resume import choose_checkpoint, identify_run, resume
from nnet.training.seeding import repeatable_sums
from nnet.training.settings import Settings
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)

ASSUMED_STEP = timedelta(milliseconds=35)  # only to decide whether a run of a given time repays compiling


def fit(
    model: TrainableModel,
    training: Dataset,
    validation: Mapping[str, Dataset],
    settings: Settings,
    callbacks: Sequence[Callback] = (),
    provenance: Provenance | None = None,
    top_level: Mapping[str, Any] | None = None,
    test_samples: Sequence[Any] = (),
) -> dict[str, EvaluationResult]:
    """Train, and return the last validation. The folder's files change only once every check has passed.

    `top_level` has the `optimizer` and `schedule` that a config names at its top, which replace the model's.
    `test_samples` are preprocessed once the model knows its training set, to see that they can be scored at the end.
    """
    started = time.monotonic()
    check_arguments(model, validation, settings, callbacks)
    distributed = DistributedContext.current()
    provenance = provenance or Provenance()
    folder = None if settings.callback_path is None else RunFolder(Path(settings.callback_path))
    with text_log() as text, full_disk_explained(folder.path if folder else Path()), ExitStack() as stack:
        if folder and distributed.is_main:
            stack.enter_context(folder.claim())
        source = distributed.all_gather(choose_checkpoint(folder, settings) if distributed.is_main else None)[0]
        checkpoint = read_checkpoint(source) if source else None
        legacy = continues_legacy_run(model, checkpoint, settings.no_strict)
        if legacy and checkpoint:
            with distributed.main_first():
                settings = with_legacy_batch_size(settings, training, validation, checkpoint)
        _take_top_level(model, top_level or {}, legacy)
        _choose_validation_loss(model, bool(validation), legacy)
        warn_of_foreign_hooks(model, callbacks)
        warn_of_unsupported(device_of(model), settings.precision)
        loader, loaders = _open_data(model, training, validation, settings, stack)
        run = Trainer(model, loader, settings, distributed, legacy, callbacks)
        stack.callback(run.optimization.close)
        identity = identify_run(run, next(iter(loaders.values()), None))
        in_place = bool(source and checkpoint and resume(run, checkpoint, source, identity, provenance.options))
        del checkpoint  # as large as the model and its optimiser
        if run.step and run.step >= run.last_step and not run.validating:
            log.info("Nothing to do: %s", _why_stopped(run))
            return {}
        if model._is_traceable() and not callbacks:  # nnet's own code alone preprocesses alike each time
            loader.keep_samples()
        _prepare(run, loaders, started)
        _try_samples(model, test_samples)
        typed_lr = provenance.options.get("lr") if "lr" in provenance.remembered.get("options", ()) else None
        check_optimization(run, bool(loaders), typed_lr)
        if not run.step or legacy:  # every rank tries, in case the loss has collectives of its own
            findings = distributed.all_gather(check_losses(model, loader, settings.precision))[0]
            report(findings, refuse=not legacy and loader.sampler.batch_size > 1)  # the mean of one sample is its sum
        devices = distributed.all_gather(_device_name(model))

        reports: list[Callback] = []
        saving = [CheckpointCallback(folder, provenance, identity)] if folder else []
        if folder:
            stack.enter_context(signals.deferred())  # until here there was nothing to save, so a signal acted at once
        if folder and distributed.is_main:
            history = _take_over(folder, run, source, in_place, provenance)
            text.write_to(folder.path / "log.txt")
            provenance.write(folder, run.step, devices)
            reports += _loggers(folder, run.step, history)
        if saving and not in_place and (run.step or not run.last_step):
            saving[0].save(run, best=run.best is not None and run.best["step"] == run.step)
        if folder and distributed.is_main and settings.wandb:
            reports.append(stack.enter_context(WandBLogger(folder, identity["recipe"] | provenance.options)))
        elif folder and folder.wandb_id.exists() and not settings.wandb:
            log.warning("this run logged to W&B before. Pass --wandb to continue that.")
        _announce(run, devices)
        _train(run, [*reports, ValidationCallback(loaders, *saving), *callbacks, _EvaluationWeightsAtEnd(), *saving])
        _report(run)
        return run.scores


class _EvaluationWeightsAtEnd(Callback):
    """Comes after the last checkpoint, and before `on_end` of the config's callbacks."""

    def on_end(self, run: Trainer) -> None:
        run.optimization.close()


def _take_top_level(model: TrainableModel, top_level: Mapping[str, Any], legacy: bool) -> None:
    for name, value in top_level.items():
        own = getattr(model, name)
        in_config = "scheduler" if name == "schedule" else name
        if legacy:
            warn_of_kept(f"the config's `{in_config}` is not used")
            continue
        if own not in (AdamW(), Schedule()):
            log.warning("the config's `%s`, %s, replaces the model's, %s.", in_config, name_of(value), name_of(own))
        setattr(model, name, value)


def _choose_validation_loss(model: TrainableModel, validates: bool, legacy: bool) -> None:
    model._scores_with_losses = type(model)._scores_with_losses and not legacy
    if validates and model._spec_parts and model._metrics_lack_own_losses() and not model._scores_with_losses:
        effect = f"validation reports the base class's loss, not that of {type(model).__name__}.losses"
        if type(model)._scores_with_losses:
            warn_of_kept(effect)
        else:
            log.warning("%s, which takes another kind of batch. Override metrics to change that.", effect)


def _open_data(
    model: TrainableModel,
    training: Dataset,
    validation: Mapping[str, Dataset],
    settings: Settings,
    stack: ExitStack,
) -> tuple[Loader, dict[str, EvaluationLoader]]:
    distributed = DistributedContext.current()
    with distributed.main_first():
        loader = training_loader(training, model, settings, distributed)
        loaders = {
            name: EvaluationLoader(name, each, model, settings, distributed) for name, each in validation.items()
        }
    for name, each in {"train": loader, **loaders}.items():
        stack.enter_context(closing(each))
        log.info("%s: %s", name, each.source)
    return loader, loaders


def _prepare(run: Trainer, loaders: Mapping[str, EvaluationLoader], started: float) -> None:
    model = run.model
    settings = run.settings
    if model._absent_training_code:
        log.warning("%s, so training goes on with the built-in loss. %s", *absent_code_and_cure(model))
        model._absent_training_code = ()
    if not run.step:
        model.ema = model.ema and EMA(model.ema.decay)  # loaded weights bring an average past its warm-up
        model.prepare(run.loader.source.dataset)
    for loader in loaders.values():
        model.check(loader.scored)
    # A run of the first release keeps its compiled blocks, whose rounding differs.
    is_whole = can_trace(model) and not (run.legacy or settings.activation_checkpointing or settings.detect_anomaly)
    budget = settings.epochs if isinstance(settings.epochs, timedelta) and run.time_plan is None else None
    steps = run.position.total_steps if budget is None else budget // ASSUMED_STEP
    run.compiled = should_compile(settings.compile, model, steps, run.compiled, is_whole)
    if run.compiled and is_whole:
        run.gradients.whole_step = WholeStep(model, settings.precision, strict=settings.compile == "on")
    if budget is not None:
        _plan(run, loaders, budget, started)
    if not run.step:
        run.build_optimizer()


def _plan(run: Trainer, loaders: Mapping[str, EvaluationLoader], budget: timedelta, started: float) -> None:
    with _as_in_training(run):
        pace = rehearse(run, loaders, budget.total_seconds())
    elapsed = run.distributed.all_gather(time.monotonic() - started)
    pace = run.distributed.all_gather(pace)[0]
    plan = TimePlan.filling(budget, max(elapsed), pace, run.loader.sampler.steps_per_pass)
    run.follow_plan(plan)
    step = 1000 * (pace.later_step + pace.validation_per_step)
    log.info("At %.3g ms a step, %s fill %g minutes.", step, _counted(run.position.total_steps, "step"), plan.minutes)


def _try_samples(model: TrainableModel, samples: Sequence[Any]) -> None:
    for sample in samples:
        with DistributedContext.current().main_first(), evaluating(model):
            model.preprocess(sample)


def _take_over(
    folder: RunFolder, run: Trainer, source: Path | None, in_place: bool, provenance: Provenance
) -> list[dict[str, Any]]:
    """Clear the folder of what does not belong to the run as it stands, and return the lines logged so far."""
    remove_partial_files(folder.path)
    history = RunFolder(source.parent).read_metrics() if source and run.step else []
    if source and in_place:
        folder.set_aside_damaged(newer_than=source)
    elif not provenance.has_folder:
        folder.move_old_run_aside(keep=provenance.config)
    # A validation that was cut short is done again, and so is whatever came after it.
    return [line for line in history if line["step"] + (run.validating and line["split"] != "train") <= run.step]


def _loggers(folder: RunFolder, step: int, history: Sequence[dict[str, Any]]) -> list[Callback]:
    from nnet.training.callbacks.tensorboard import TensorBoardLogger  # a slow import, which only this process needs

    return [MetricsLogger(folder, history), TensorBoardLogger(folder.path / "logs", step, history)]


@contextmanager
def _as_in_training(run: Trainer) -> Iterator[None]:
    model = run.model
    settings = run.settings
    with (
        repeatable_sums(device_of(model)),
        compiled(model, bool(run.compiled) and run.gradients.whole_step is None, strict=settings.compile == "on"),
        recomputed(model, settings.activation_checkpointing),
        torch.autograd.set_detect_anomaly(settings.detect_anomaly),
    ):
        yield


def _train(run: Trainer, callbacks: Sequence[Callback]) -> None:
    with Progress("training", run.last_step, "step", done=run.step) as progress, _as_in_training(run):
        run.callbacks = [ConsoleLogger(progress), *callbacks]
        run.run()


def _device_name(model: TrainableModel) -> str:
    device = device_of(model)
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _announce(run: Trainer, devices: Sequence[str]) -> None:
    per_sample, unit = run.loader.source.attributes.batch_unit or (1, "")
    log.info(
        "Training %s parameters on %d x %s%s: %s of %s, batch size %s.%s",
        f"{sum(parameter.numel() for parameter in run.model.parameters()):,}",
        len(devices),
        devices[0],
        "" if run.settings.precision == "fp32" else f" in {run.settings.precision}",
        _counted(run.position.epochs, "epoch"),
        _counted(run.position.steps_per_epoch, "step"),
        f"{run.loader.sampler.batch_size * per_sample} {unit}".strip(),
        f" Run folder: {run.path}" if run.path else "",
    )
    log.info("%s", run.optimization.describe())
    if run.loader.sampler.batch_size < len(devices):
        log.warning("batch_size is the total over all processes, so some of the %d will be idle.", len(devices))


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _why_stopped(run: Trainer) -> str:
    if run.position.finished:
        return f"the run has finished its {_counted(run.position.epochs, 'epoch')} ({_counted(run.step, 'step')})."
    if run.out_of_patience:
        waited = run.validations_since_best
        return f"the run has finished early, at step {run.step:,}: {waited} validations brought no new best."
    return f"the run is at step {run.step:,} of {run.position.total_steps:,}, and --max_steps is {run.last_step:,}."


def _report(run: Trainer) -> None:
    if run.skipped:
        log.warning("%d of %d steps made no update. The log names their samples.", run.skipped, run.step)
    if not run.position.finished:
        log.info("Stopped: %s%s", _why_stopped(run), "" if run.finished else " Continue with --load_last.")
    if not run.finished:
        return
    if run.scores:
        weights = f"{'EMA' if run.model.ema else 'raw'} weights of step {run.step}"
        log.info(scores_table(run.scores, run.model._display(), run.model.baseline, weights))
        warn_if_baseline_wins(run.model, run.scores)
    best = f" Best {run.best['metric']} at step {run.best['step']}." if run.best else ""
    log.info("Finished in %.0f s.%s%s", run.position.seconds, best, f" Run folder: {run.path}" if run.path else "")
