"""What each mode does, on each process."""

import ctypes
import logging
import platform
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nnet.cli.config import Config
from nnet.cli.planning import Plan
from nnet.cli.sweep_record import SweepRecord
from nnet.console import table
from nnet.errors import UserError
from nnet.files import make_folder, write_json
from nnet.signals import Stopped
from nnet.training.checkpoints import read_checkpoint, restore_weights
from nnet.training.evaluation import evaluate, name_datasets, scores_table
from nnet.training.fitting import check_arguments, fit
from nnet.training.logs import text_log
from nnet.training.processes import Processes, SharedError, leave_processes
from nnet.training.resuming import announce_changes
from nnet.training.run_folder import RunFolder
from nnet.training.sources import open_source
from nnet.training.task import Dataset

log = logging.getLogger(__name__)


def datasets_of(mode: str, config: Config) -> dict[str, Dataset]:
    """Return the datasets that a mode reads, by name."""
    validation = name_datasets(config.get("evaluation_dataset"), "val")
    tests = name_datasets(config.get("test_dataset"), "test")
    if mode == "evaluation":
        return validation | tests
    training = config.require("training_dataset") if mode == "training" else config.get("training_dataset")
    return ({} if training is None else {"train": training}) | validation | (tests if mode == "pass" else {})


def refuse_early(plan: Plan, config: Config) -> None:
    """Raise what can be known before any download, process or job starts."""
    model, settings = config.model, plan.settings(config)
    if plan.mode == "training":
        config.require("training_dataset")
        validation = name_datasets(config.get("evaluation_dataset"), "val")
        check_arguments(model, validation, settings, config.get("callbacks", ()))
    if plan.mode == "evaluation":
        checkpoint_to_score(plan)


def training(plan: Plan, config: Config) -> None:
    if "ema_tau" in config.names:
        config.model.set_ema(config.get("ema_tau"))
    fit(
        config.model,
        config.require("training_dataset"),
        name_datasets(config.get("evaluation_dataset"), "val"),
        plan.settings(config),
        config.get("callbacks", ()),
        plan.provenance(config),
    )


def checkpoint_to_score(plan: Plan) -> Path:
    path = RunFolder(plan.folder).to_score(plan.flags.get("checkpoint"))
    if path is None and (runs := SweepRecord(plan.folder).runs):
        raise UserError(
            f"{plan.folder} holds a sweep. Choose one of its runs, as in --callback_tag {next(iter(runs))}."
        )
    if path is None:
        raise UserError(f"no checkpoint in {plan.folder}. Train first, or name one with -i or --callback_path.")
    return path


def evaluation(plan: Plan, config: Config) -> None:
    model, settings, datasets = config.model, plan.settings(config), datasets_of(plan.mode, config)
    if not datasets:
        config.require("evaluation_dataset")
    with text_log() as text:
        path = checkpoint_to_score(plan)
        if settings.checkpoint is None:
            RunFolder(plan.folder).warn_of_damaged(path)
        checkpoint = read_checkpoint(path)
        if len(set(Processes.current().gather(checkpoint["step"]))) > 1:
            raise UserError(f"the run in {plan.folder} saved a checkpoint while it was being opened. Try again.")
        shapes = {name: getattr(value, "shape", None) for name, value in checkpoint["weights"].items()}
        # --no_strict may leave weights of the file unused, but none of the model's random.
        complete = all(shapes.get(name) == parameter.shape for name, parameter in model.named_parameters())
        restore_weights(model, checkpoint, path, strict=not (settings.no_strict and complete))
        log.info("Scoring %s", path)
        announce_changes(checkpoint["options"], plan.provenance(config).options)
        results = evaluate(model, datasets, settings)
        if not Processes.current().is_main:
            return
        weights = "ema" if checkpoint["ema"] else "raw"
        log.info(scores_table(model, results, f"{weights.replace('ema', 'EMA')} weights of step {checkpoint['step']}"))
        make_folder(plan.folder, "Choose another with --callback_path.")
        text.write_to(plan.folder / "log.txt")
        report = {
            "checkpoint": str(path.absolute()),
            "step": checkpoint["step"],
            "weights": weights,
            "datasets": {name: scores.as_dict() for name, scores in results.items()},
            "sources": {name: scores.source for name, scores in results.items()},
        }
        write_json(plan.folder / "evaluation.json", report)
        log.info("Wrote %s", plan.folder / "evaluation.json")


def prepare_only(plan: Plan, config: Config) -> None:
    """Download, convert and check everything, and write nothing to the run folder."""
    model, datasets = config.model, datasets_of(plan.mode, config)
    for name, dataset in datasets.items():
        log.info("%s: %s", name, open_source(dataset, f"the dataset '{name}'", needs_size=False))
    for name, dataset in datasets.items():
        (model.prepare if name == "train" else model.check)(dataset)
    model.summary()
    log.info("Ready. The run folder is %s", plan.folder)


MODES: dict[str, Callable[[Plan, Config], None]] = {
    "training": training,
    "evaluation": evaluation,
    "pass": prepare_only,
}


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, only to fault their pages in again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def run_mode(plan: Plan, config: Config) -> None:
    keep_freed_memory()
    if plan.mode != "pass":
        config.model.distribute_strategy(cpu=plan.flags.get("cpu", False), backend=plan.flags.get("backend"))
        plan = replace(plan, folder=Processes.current().gather(plan.folder)[0])  # each node may have read its own clock
    if plan.flags.get("show_modules"):
        log.info("%s", config.model)
    if plan.flags.get("show_dict"):
        weights = config.model.state_dict().items()
        log.info(
            table([["weight", "shape"], *([name, str(list(getattr(value, "shape", [])))] for name, value in weights)])
        )
    try:
        MODES[plan.mode](plan, config)
    except (Stopped, SharedError):  # all ranks raise these together
        leave_processes()
        raise
    leave_processes()
