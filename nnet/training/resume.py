"""Continuing from a checkpoint. What differs from it is printed or refused, never ignored."""

import logging
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from nnet.architecture import all_settings
from nnet.errors import UserError
from nnet.training.checkpointing.checkpoints import Checkpoint, restore_weights
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.data.fingerprint import identify, same_data
from nnet.training.data.loaders import EvaluationLoader
from nnet.training.data.sources import format_size, is_stream, open_source
from nnet.training.legacy import warn_of_kept
from nnet.training.optim.arguments import name_of
from nnet.training.settings import Settings, Trait, settings_with
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)


def choose_checkpoint(folder: RunFolder | None, settings: Settings) -> Path | None:
    source = (folder or RunFolder(Path())).to_resume(settings.checkpoint, settings.load_last)
    if folder and source and settings.load_last:
        folder.warn_of_damaged(source)
    if source is None and settings.load_last:
        log.info("No checkpoint in %s: starting fresh.", settings.callback_path)
    return source


def identify_run(run: Trainer, validation: EvaluationLoader | None) -> dict[str, Any]:
    """Return what a checkpoint keeps so that a resume can be compared with it. Until `resume`, the run is a new one."""
    run.model._keep_defaults_of(None)  # the model may have resumed another run before
    data = identify(run.loader.source)
    if not all(same_data(data, other) for other in run.distributed.all_gather(data)):
        raise UserError(
            f"{data['name']} gives each process other samples. nnet divides the data itself, "
            "so every process must see all of them, in one order. Remove the dataset's own sharding, or seed it."
        )
    if data["fingerprint"] is None and is_stream(run.loader.source.dataset):
        log.warning("%s gives other samples each time it starts, so a resume will not be exact.", data["name"])
    return {
        "data": data | {"batch_size": run.loader.sampler.batch_size},
        "validation": validation and identify(open_source(validation.scored, "the validation set")),
        "recipe": _recipe(run),
    }


def _recipe(run: Trainer) -> dict[str, Any]:
    """List what shapes the result and may still change on a resume."""
    model = run.model
    return {
        "optimizer": name_of(model.optimizer),
        "schedule": name_of(model.schedule),
        "clip_norm": model.clip_norm and float(model.clip_norm),
        "ema_tau": model.ema and model.ema.decay,
        "shuffle": run.loader.sampler.shuffle,
        "processes": run.distributed.world_size,
        **{name: getattr(run.settings, name) for name in settings_with(Trait.IN_RECIPE)},
        "epochs": str(run.settings.epochs) if isinstance(run.settings.epochs, timedelta) else run.position.epochs,
        **all_settings(model.architecture_spec()),
    }


def resume(
    run: Trainer, checkpoint: Checkpoint, source: Path, identity: Mapping[str, Any], options: Mapping[str, Any]
) -> bool:
    """Restore a checkpoint. Return whether it continues the folder's own run, rather than branching off."""
    wants_ema = run.model.ema is not None
    whole = restore_weights(run.model, checkpoint, source, strict=not run.settings.no_strict)
    if not wants_ema:
        run.model.ema = None
    saved = checkpoint["training"]
    if saved is None and not run.settings.no_strict:
        raise UserError(f"{source} holds weights but no training state. Pass --no_strict to start a new run from them.")
    if saved is None or not whole:
        log.info("Starting a new run from the weights of %s", source)
        return False
    _check_same_data(checkpoint, source, identity["data"], options)
    log.info("Resuming from %s, after step %d.", source, checkpoint["step"])
    _keep_defaults(run, checkpoint)
    run.load_state_dict(checkpoint["step"], saved)
    announce_changes(saved["recipe"] | checkpoint["options"], {**identity["recipe"], **options})
    is_last = run.is_main and run.path is not None and RunFolder(run.path).is_last(source)
    in_place = run.distributed.all_gather(is_last)[0]
    if run.best and not same_data(saved["validation"], identity["validation"]):
        log.info("The validation has changed, so the search for the best checkpoint starts again.")
        run.best = None
        run.validations_since_best = 0
        run.optimization.rates.forget_best()
    if run.best and not in_place and run.best["step"] != run.step:
        run.best = None  # those weights stay with the other run
        run.validations_since_best = 0
    return in_place


def _keep_defaults(run: Trainer, checkpoint: Checkpoint) -> None:
    """Go on with the defaults that the run began with, and warn where today's would give another result."""
    run.model._keep_defaults_of(checkpoint["architecture"])
    for effect in run.model._effects_of_kept_defaults(run.loader.source.dataset):
        warn_of_kept(effect)


def _check_same_data(checkpoint: Checkpoint, path: Path, data: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    saved = checkpoint["training"]["data"]
    cure = "Resume with the earlier value, or start a new run without --load_last or -i."
    if saved["batch_size"] != data["batch_size"]:
        # An option may count in another unit than samples, and it is the one that the user can set.
        was = checkpoint["options"].get("batch_size")
        now = options.get("batch_size")
        if not was or not now or was == now:  # 0 leaves the size to the dataset
            was = saved["batch_size"]
            now = data["batch_size"]
        raise UserError(f"{path} was trained with batch_size={was}, not {now}. {cure}")
    if same_data(saved, data):
        return
    changed = "; ".join(changes(checkpoint["options"], options))
    cause = f" ({changed})" if changed else ""
    if not changed and "newer_fields" not in saved:
        cure = (
            "If the files are unchanged, nnet now reads them differently: its first release misread or skipped some "
            "DFT outputs, labels and units. Start a new run without --load_last; pretrained= can take these weights."
        )
    raise UserError(
        f"{path} was trained on other training data: {format_size(saved['size'])} samples from {saved['name']}, "
        f"and this run has {format_size(data['size'])} different ones from {data['name']}{cause}. {cure}"
    )


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{name}: {before[name]} -> {value}" for name, value in now.items() if before.get(name, value) != value]


def announce_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for change in changes(before, now):
        log.info("Changed since the checkpoint: %s", change)
