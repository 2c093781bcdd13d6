"""A run from start to end: claim the folder, resume or prepare, check, train, report."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nnet import signals
from nnet.console import Progress
from nnet.errors import UserError
from nnet.files import full_disk_explained, remove_partial_files
from nnet.training.callback import Callback
from nnet.training.callbacks.checkpoint import CheckpointCallback
from nnet.training.callbacks.loggers import ConsoleLogger, MetricsLogger, text_log
from nnet.training.callbacks.validation import ValidationCallback
from nnet.training.callbacks.wandb import WandBLogger, require_wandb
from nnet.training.checkpointing.checkpoints import Checkpoint, read_checkpoint
from nnet.training.checkpointing.provenance import Provenance
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.compile.activation_checkpointing import recomputed
from nnet.training.compile.blocks import compiled, should_compile
from nnet.training.data.attributes import attributes_of, own_batch_size
from nnet.training.data.loaders import EvaluationLoader, training_loader
from nnet.training.distributed.context import DistributedContext
from nnet.training.evaluation import EvaluationResult, absent_code_and_cure, scores_table
from nnet.training.legacy import continues_legacy_run, warn_of_kept
from nnet.training.optim.ema import EMA
from nnet.training.optim.schedules import Plateau
from nnet.training.protocol import Dataset, TrainableModel, device_of
from nnet.training.resume import choose_checkpoint, identify_run, resume
from nnet.training.seeding import repeatable_sums
from nnet.training.settings import Settings
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)


def fit(
    model: TrainableModel,
    training: Dataset,
    validation: Mapping[str, Dataset],
    settings: Settings,
    callbacks: Sequence[Callback] = (),
    provenance: Provenance | None = None,
) -> dict[str, EvaluationResult]:
    """Train, and return the last validation. The folder's files change only once every check has passed."""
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
                settings = _with_legacy_batch_size(settings, training, validation, checkpoint)
        run, loaders = _open_data(model, training, validation, settings, legacy, stack)
        identity = identify_run(run, next(iter(loaders.values()), None))
        in_place = bool(source and checkpoint and resume(run, checkpoint, source, identity, provenance.options))
        del checkpoint  # as large as the model and its optimiser
        if run.step and run.step >= run.last_step and not run.validating:
            log.info("Nothing to do: %s", _why_stopped(run))
            return {}
        _prepare(run, loaders)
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
        _train(run, [*reports, ValidationCallback(loaders, *saving), *callbacks, *saving])
        _report(run)
        return run.scores


def check_arguments(
    model: TrainableModel, validation: Mapping[str, Dataset], settings: Settings, callbacks: Sequence[Callback]
) -> None:
    if not validation and (isinstance(model.schedule, Plateau) or settings.patience):
        follower = "patience" if settings.patience else "a Plateau schedule"
        raise UserError(f"{follower} follows the validation metric. Give an evaluation_dataset.")
    if "train" in validation:
        raise UserError("an evaluation set may not be named 'train', which is the training log's name. Rename it.")
    if not isinstance(callbacks, list | tuple) or not all(isinstance(each, Callback) for each in callbacks):
        raise UserError("callbacks must be a list of instances of nnet.Callback.")
    if settings.activation_checkpointing and not model.hot_blocks():
        raise UserError(
            f"activation checkpointing recomputes a model's blocks. Give {type(model).__name__} hot_blocks."
        )
    for name in ("load_last", "wandb"):
        if getattr(settings, name) and settings.callback_path is None:
            raise UserError(f"{name} needs a run folder. Give callback_path.")
    if settings.wandb:
        require_wandb()


def warn_of_unused_batch_size(training: Dataset, batch_size: int | None) -> None:
    if batch_size and (own := own_batch_size(training)) not in (None, batch_size):
        log.warning("batch_size=%s is not used in training: the training set carries its own, %s.", batch_size, own)


def _with_legacy_batch_size(
    settings: Settings, training: Dataset, validation: Mapping[str, Dataset], checkpoint: Checkpoint
) -> Settings:
    """Leave each dataset its default size, unless the config now states at its top the size that the run had."""
    if not settings.batch_size:
        return settings
    datasets = {"train": training, **validation}
    sizes = {name: attributes_of(each).batch_size for name, each in datasets.items() if not own_batch_size(each)}
    if sizes.get("train", settings.batch_size) != settings.batch_size == checkpoint["training"]["data"]["batch_size"]:
        return settings
    if kept := [f"{name} keeps {size}" for name, size in sizes.items() if size != settings.batch_size]:
        warn_of_kept(f"batch_size={settings.batch_size} is not used, and {', '.join(kept)}")
    return replace(settings, batch_size=None)


def _open_data(
    model: TrainableModel,
    training: Dataset,
    validation: Mapping[str, Dataset],
    settings: Settings,
    legacy: bool,
    stack: ExitStack,
) -> tuple[Trainer, dict[str, EvaluationLoader]]:
    distributed = DistributedContext.current()
    with distributed.main_first():
        loader = training_loader(training, model, settings, distributed)
        loaders = {
            name: EvaluationLoader(name, each, model, settings, distributed) for name, each in validation.items()
        }
    for name, each in {"train": loader, **loaders}.items():
        stack.enter_context(closing(each))
        log.info("%s: %s", name, each.source)
    return Trainer(model, loader, settings, distributed, legacy), loaders


def _prepare(run: Trainer, loaders: Mapping[str, EvaluationLoader]) -> None:
    model = run.model
    if model._absent_training_code:
        log.warning("%s, so training goes on with the built-in loss. %s", *absent_code_and_cure(model))
        model._absent_training_code = ()
    if not run.step:
        model.ema = model.ema and EMA(model.ema.decay)  # loaded weights bring an average past its warm-up
        model.prepare(run.loader.source.dataset)
        run.follow_parameters()
    for loader in loaders.values():
        model.check(loader.scored)
    run.compiled = should_compile(run.settings.compile, model, run.position.total_steps, run.compiled)


def _take_over(
    folder: RunFolder, run: Trainer, source: Path | None, in_place: bool, provenance: Provenance
) -> list[dict[str, Any]]:
    """Clear the folder of what does not belong to the run as it stands, and return the lines logged so far."""
    remove_partial_files(folder.path)
    history = RunFolder(source.parent).read_metrics() if source and run.step else []
    if source and in_place:
        folder.set_aside_damaged(newer_than=source)
    else:
        folder.move_old_run_aside(keep=provenance.config)
    # A validation that was cut short is done again, and so is whatever came after it.
    return [line for line in history if line["step"] + (run.validating and line["split"] != "train") <= run.step]


def _loggers(folder: RunFolder, step: int, history: Sequence[dict[str, Any]]) -> list[Callback]:
    from nnet.training.callbacks.tensorboard import TensorBoardLogger  # a slow import, which only this process needs

    return [MetricsLogger(folder, history), TensorBoardLogger(folder.path / "logs", step, history)]


def _train(run: Trainer, callbacks: Sequence[Callback]) -> None:
    model = run.model
    settings = run.settings
    with (
        Progress("training", run.last_step, "step", done=run.step) as progress,
        repeatable_sums(device_of(model)),
        compiled(model, bool(run.compiled), strict=settings.compile == "on"),
        recomputed(model, settings.activation_checkpointing),
        torch.autograd.set_detect_anomaly(settings.detect_anomaly),
    ):
        run.callbacks = [ConsoleLogger(progress), *callbacks]
        run.run()


def _device_name(model: TrainableModel) -> str:
    device = device_of(model)
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _announce(run: Trainer, devices: Sequence[str]) -> None:
    log.info(
        "Training %s parameters on %d x %s%s: %s of %s, batch size %d.%s",
        f"{sum(parameter.numel() for parameter in run.model.parameters()):,}",
        len(devices),
        devices[0],
        "" if run.settings.precision == "fp32" else f" in {run.settings.precision}",
        _counted(run.position.epochs, "epoch"),
        _counted(run.position.steps_per_epoch, "step"),
        run.loader.sampler.batch_size,
        f" Run folder: {run.path}" if run.path else "",
    )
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
        log.info(scores_table(run.scores, run.model.units, run.model.baseline, weights))
    best = f" Best {run.best['metric']} at step {run.best['step']}." if run.best else ""
    log.info("Finished in %.0f s.%s%s", run.position.seconds, best, f" Run folder: {run.path}" if run.path else "")
