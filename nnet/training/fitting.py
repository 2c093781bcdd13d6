"""A run from start to end: claim the folder, resume or prepare, check, train, report."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from nnet.console import Progress
from nnet.errors import UserError
from nnet.files import remove_partial_files
from nnet.training import compilation, resuming
from nnet.training.callback import Callback
from nnet.training.checkpoints import read_checkpoint, restore_weights
from nnet.training.ema import EMA
from nnet.training.evaluation import Scores, scores_table
from nnet.training.loaders import TrainingLoader, describe, device_of, evaluation_loader
from nnet.training.logs import Console, Records, text_log
from nnet.training.periodic import Checkpointing, Validation
from nnet.training.processes import Processes
from nnet.training.provenance import Provenance
from nnet.training.randomness import repeatable_sums
from nnet.training.run_folder import RunFolder, find_last_checkpoint
from nnet.training.schedules import Plateau
from nnet.training.settings import Settings
from nnet.training.task import Dataset, Task
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)


def fit(
    model: Task,
    training: Dataset,
    validation: Mapping[str, Dataset],
    settings: Settings,
    callbacks: Sequence[Callback] = (),
    provenance: Provenance | None = None,
) -> dict[str, Scores]:
    """Train, and return the last validation. The folder's files change only once every check has passed."""
    _check_arguments(model, validation, callbacks)
    processes, provenance = Processes.current(), provenance or Provenance()
    folder = None if settings.callback_path is None else RunFolder(Path(settings.callback_path))
    with ExitStack() as stack:
        text = stack.enter_context(text_log())
        if folder and processes.is_main:
            stack.enter_context(folder.claim())
        source = processes.gather(_checkpoint_to_resume(folder, settings) if processes.is_main else None)[0]

        run = Trainer(model, TrainingLoader(training, model, settings, processes), settings, processes)
        loaders = {name: evaluation_loader(name, each, model, settings, processes) for name, each in validation.items()}
        for name, dataset in {"train": training, **validation}.items():
            log.info("%s: %s samples from %s", name, f"{len(dataset):,}", describe(dataset))
        identity = resuming.identify_run(model, run.loader, next(iter(loaders.values()), None), settings)
        in_place = source is not None and _resume(run, source, folder, identity, provenance)
        if run.step and run.step >= run.last_step:
            log.info("Nothing to do: %s", _why_stopped(run))
            return {}
        if not run.step:
            model.ema = model.ema and EMA(model.ema.decay)  # loaded weights bring an average past its warm-up
            model.prepare(training)
        for loader in loaders.values():
            model.check(loader.samples)
        run.compiled = compilation.decide(settings.compile, model, run.position.total_steps, run.compiled)
        devices = processes.gather(_device_name(model))

        reports: list[Callback] = []
        if folder and processes.is_main:
            remove_partial_files(folder.path)
            history = RunFolder(source.parent).read_metrics() if source and run.step else []
            if not in_place:
                folder.move_old_run_aside(keep=provenance.config)
            folder.write_metrics(record for record in history if record["step"] <= run.step)
            text.write_to(folder.path / "log.txt")
            provenance.write(folder, run.step, devices)
            reports.append(stack.enter_context(closing(Records(folder, run.step))))
        saving = [Checkpointing(folder, provenance, identity)] if folder else []
        if saving and not in_place and (run.step or not run.last_step):
            saving[0].save(run, best=run.best is not None)
        _announce(run, devices)
        console = Console(stack.enter_context(Progress("training", run.last_step, "step", done=run.step)))
        run.callbacks = [console, *reports, Validation(loaders), *callbacks, *saving]
        with (
            repeatable_sums(device_of(model)),
            compilation.compiled(model, run.compiled, strict=settings.compile == "on"),
            torch.autograd.set_detect_anomaly(settings.detect_anomaly),
        ):
            run.run()
        console.progress.close()
        _report(run)
        return run.scores


def _check_arguments(model: Task, validation: Mapping[str, Dataset], callbacks: Sequence[Callback]) -> None:
    if isinstance(model.schedule, Plateau) and not validation:
        raise UserError("a Plateau schedule follows the validation metric. Give an evaluation_dataset.")
    if "train" in validation:
        raise UserError("an evaluation set may not be named 'train', which is the training log's name. Rename it.")
    if not isinstance(callbacks, list | tuple) or not all(isinstance(each, Callback) for each in callbacks):
        raise UserError("callbacks must be a list of instances of nnet.Callback.")


def _checkpoint_to_resume(folder: RunFolder | None, settings: Settings) -> Path | None:
    if folder is None and settings.load_last:
        raise UserError("load_last needs a run folder. Give callback_path.")
    source = (folder or RunFolder(Path())).to_resume(settings.checkpoint, settings.load_last)
    if source is None and settings.load_last:
        log.info("No checkpoint in %s: starting fresh.", settings.callback_path)
    return source


def _resume(
    run: Trainer, source: Path, folder: RunFolder | None, identity: Mapping[str, Any], provenance: Provenance
) -> bool:
    """Restore a checkpoint. Return whether it continues the folder's own run, rather than branching off."""
    checkpoint, wants_ema = read_checkpoint(source), run.model.ema is not None
    whole = restore_weights(run.model, checkpoint, source, strict=not run.settings.no_strict)
    if not wants_ema:
        run.model.ema = None
    if checkpoint["training"] is None and not run.settings.no_strict:
        raise UserError(f"{source} holds weights but no training state. Pass --no_strict to start a new run from them.")
    if checkpoint["training"] is None or not whole:
        log.info("Starting a new run from the weights of %s", source)
        return False
    resuming.check_same_data(checkpoint, source, identity["data"], provenance.options)
    run.load_state_dict(checkpoint["step"], checkpoint["training"])
    log.info("Resuming from %s, after step %d.", source, run.step)
    resuming.announce_changes(
        checkpoint["training"]["recipe"] | checkpoint["options"], identity["recipe"] | provenance.options
    )
    last = find_last_checkpoint(folder.path) if folder else None
    in_place = last is not None and source.samefile(last)
    if run.best and not resuming.same_data(checkpoint["training"]["validation"], identity["validation"]):
        log.info("The validation has changed, so the search for the best checkpoint starts again.")
        run.best = None
        run.model.schedule.forget_best()
    if run.best and not in_place and run.best["step"] != run.step:
        run.best = None  # those weights stay with the other run
    return in_place


def _device_name(model: Task) -> str:
    device = device_of(model)
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _announce(run: Trainer, devices: Sequence[str]) -> None:
    log.info(
        "Training %s parameters on %d x %s: %d epochs of %s steps, batch size %d.%s",
        f"{sum(parameter.numel() for parameter in run.model.parameters()):,}",
        len(devices),
        devices[0],
        run.position.epochs,
        f"{run.position.steps_per_epoch:,}",
        run.loader.sampler.batch_size,
        f" Run folder: {run.path}" if run.path else "",
    )
    if run.loader.sampler.batch_size < len(devices):
        log.warning("batch_size is the total over all processes, so some of the %d will be idle.", len(devices))


def _why_stopped(run: Trainer) -> str:
    if run.position.finished:
        return f"the run has finished its {run.position.epochs} epochs ({run.step:,} steps)."
    return f"the run is at step {run.step:,} of {run.position.total_steps:,}, and --max_steps is {run.last_step:,}."


def _report(run: Trainer) -> None:
    if not run.position.finished:
        log.info("Stopped: %s Continue with --load_last.", _why_stopped(run))
        return
    if run.scores:
        log.info(scores_table(run.model, run.scores, f"{'EMA' if run.model.ema else 'raw'} weights of step {run.step}"))
    best = f" Best {run.best['metric']} at step {run.best['step']}." if run.best else ""
    log.info("Finished in %.0f s.%s%s", run.position.seconds, best, f" Run folder: {run.path}" if run.path else "")
