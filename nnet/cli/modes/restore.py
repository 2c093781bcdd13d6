"""Giving the model its trained weights, for the modes that use them."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.inference.runner import InferenceRunner
from nnet.models.importing import architecture_of
from nnet.models.registry import missing_class
from nnet.safe_load import read_weights_file
from nnet.training.callbacks.loggers import text_log
from nnet.training.checkpointing.checkpoints import read_checkpoint, restore_weights
from nnet.training.checkpointing.run_folder import RunFolder, checkpoint_in, runs_of_sweep, sweep_folders
from nnet.training.compile.blocks import compiled, should_compile
from nnet.training.distributed.context import DistributedContext
from nnet.training.optim.amp import warn_of_unsupported
from nnet.training.protocol import Dataset, device_of
from nnet.training.resume import announce_changes

log = logging.getLogger(__name__)

WeightsInfo = dict[str, Any]  # how reports name the weights: "checkpoint", "step", and "weights" as "ema" or "raw"


def committee_of(command: ResolvedCommand) -> list[Path]:
    """Return the best checkpoint of each run, if the command predicts with a sweep."""
    if command.mode != "prediction" or command.model_override or "checkpoint" in command.flags:
        return []
    return list(map(checkpoint_in, sweep_folders(command.folder)))


def config_if_needed(config: Config) -> Path | None:
    """Return the config's path if a checkpoint of its model cannot be opened without it."""
    return config.path if missing_class(config.model.architecture_spec()) else None


def checkpoint_to_use(command: ResolvedCommand) -> Path:
    path = command.model_override or RunFolder(command.folder).to_score(command.flags.get("checkpoint"))
    if path is None and (members := committee_of(command)):
        return members[0]
    if path is None and (runs := runs_of_sweep(command.folder)):
        raise UserError(
            f"{command.folder} holds a sweep. Choose one of its runs, as in --callback_tag {next(iter(runs))}."
        )
    if path is None:
        raise UserError(f"no checkpoint in {command.folder}. Train first, or name one with -i or --callback_path.")
    return path


@contextmanager
def trained_weights(command: ResolvedCommand, config: Config, path: Path | None = None) -> Iterator[WeightsInfo]:
    """Restore the weights. What is logged meanwhile joins the folder's log, unless the mode fails."""
    with text_log() as text:
        if path is None:
            path = checkpoint_to_use(command)
            if "checkpoint" not in command.flags and not command.model_override:
                RunFolder(command.folder).warn_of_damaged(path)
        yield _restore(command, config, path)
        if DistributedContext.current().is_main:
            text.write_to(command.folder / "log.txt")


def _restore(command: ResolvedCommand, config: Config, path: Path) -> WeightsInfo:
    if command.model_override:
        log.info("Using the model of %s as it is.", path)
        is_authors = architecture_of(read_weights_file(path))
        return _weights_info(path, {"step": 0, "ema": None} if is_authors else read_checkpoint(path))
    model = config.model
    checkpoint = read_checkpoint(path)
    if len(set(DistributedContext.current().all_gather(checkpoint["step"]))) > 1:
        raise UserError(f"the run in {command.folder} saved a checkpoint while it was being opened. Try again.")
    shapes = {name: getattr(value, "shape", None) for name, value in checkpoint["weights"].items()}
    # --no_strict may leave weights of the file unused, but none of the model's random.
    complete = all(shapes.get(name) == parameter.shape for name, parameter in model.named_parameters())
    restore_weights(model, checkpoint, path, strict=not (command.flags.get("no_strict") and complete))
    model._follow_training_set(config.get("training_dataset"))
    log.info("Using %s", path)
    announce_changes(checkpoint["options"], command.provenance(config).options)
    return _weights_info(path, checkpoint)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weights_info(path: Path, checkpoint: Mapping[str, Any]) -> WeightsInfo:
    weights = "ema" if checkpoint["ema"] else "raw"
    return {"checkpoint": str(path.absolute()), "step": checkpoint["step"], "weights": weights}


@contextmanager
def inference_runner(
    command: ResolvedCommand, config: Config, datasets: Mapping[str, Dataset], passes: int, *job_settings: object
) -> Iterator[tuple[InferenceRunner, WeightsInfo]]:
    """Restore the weights, and compile the model if that repays.

    `passes` is about how often each sample goes through the model. An interrupted job is continued only with the same
    weights, precision and `job_settings`.
    """
    model = config.model
    settings = command.settings(config)
    distributed = DistributedContext.current()
    with trained_weights(command, config) as weights:
        digest = "".join(map(_digest, committee_of(command) or [Path(weights["checkpoint"])]))
        with distributed.main_first():
            sized = [each for each in datasets.values() if isinstance(each, Sized)]
            batches = sum(len(each) // getattr(each, "batch_size", 1) for each in sized) // distributed.world_size
        warn_of_unsupported(device_of(model), settings.precision)
        worthwhile = should_compile(settings.compile, model, batches * passes)
        with compiled(model, worthwhile, strict=settings.compile == "on"):
            recipe = json.dumps([digest, settings.precision, *job_settings])
            on_gpu = device_of(model).type == "cuda"
            yield InferenceRunner(datasets, RunFolder(command.folder).results, settings, recipe, on_gpu), weights
