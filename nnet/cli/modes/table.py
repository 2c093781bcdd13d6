"""What each mode does, on each process."""

import ctypes
import logging
import platform
from collections.abc import Callable
from dataclasses import replace

from nnet.cli.arguments import MODES_WITH_WEIGHTS
from nnet.cli.modes import using
from nnet.cli.resolve import ResolvedCommand
from nnet.console import table
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.signals import Stopped
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.data.sources import is_generated, open_source
from nnet.training.distributed.context import DistributedContext, SharedError, leave_processes
from nnet.training.evaluation import evaluating, name_datasets
from nnet.training.fit import check_arguments, fit
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)


_MODES_OF_FLAG: dict[str, tuple[str, ...]] = {"input": ("prediction", "relaxation", "report", "compute_stats")}
_MODES_OF_FLAG |= dict.fromkeys(using.RELAXATION_FLAGS, ("relaxation",)) | {"md_steps": ("report",)}


def datasets_of(config: Config) -> dict[str, Dataset]:
    """Return the training, validation and test sets by name."""
    training = config.get("training_dataset")
    held_out = name_datasets(config.get("evaluation_dataset"), "val") | name_datasets(
        config.get("test_dataset"), "test"
    )
    return ({} if training is None else {"train": training}) | held_out


def refuse_early(plan: ResolvedCommand, config: Config) -> None:
    """Raise what can be known before any download, process or job starts."""
    model, settings = config.model, plan.settings(config)
    if plan.mode == "training":
        config.require("training_dataset")
        validation = name_datasets(config.get("evaluation_dataset"), "val")
        check_arguments(model, validation, settings, config.get("callbacks", ()))
    for flag, modes in _MODES_OF_FLAG.items():
        if flag in plan.flags and plan.mode not in modes:
            raise UserError(f"--{flag} is for --mode {' or '.join(modes)}, and this is {plan.mode}. Change either.")
    if plan.mode == "relaxation":
        using.relaxation_protocol(plan, config)
    if plan.mode in ("prediction", "relaxation"):
        using.inputs_of(plan, config)
    if plan.mode == "report":
        using.reported_model(config)
    if plan.mode in MODES_WITH_WEIGHTS:
        using.checkpoint_to_use(plan)


def training(plan: ResolvedCommand, config: Config) -> None:
    if "ema_tau" in config.names:
        config.model.set_ema(config.get("ema_tau"))
    with (
        DistributedContext.current().main_first()
    ):  # a wrong path or kind of file should not wait for the end of training
        for name, dataset in name_datasets(config.get("test_dataset"), "test").items():
            if getattr(dataset, "labelled", True):
                with evaluating(config.model):
                    config.model.preprocess(open_source(dataset, f"the dataset '{name}'", needs_size=False).read(0))
    fit(
        config.model,
        config.require("training_dataset"),
        name_datasets(config.get("evaluation_dataset"), "val"),
        plan.settings(config),
        config.get("callbacks", ()),
        plan.provenance(config, with_split=True),
    )
    using.score_tests_of_finished_run(plan, config)


def compute_stats(plan: ResolvedCommand, config: Config) -> None:
    datasets = using.inputs_of(plan, config) if "input" in plan.flags else datasets_of(config)
    if not datasets:
        config.require("training_dataset")
    config.model.write_statistics(datasets, RunFolder(plan.folder).results)


def prepare_only(plan: ResolvedCommand, config: Config) -> None:
    """Download, convert and check everything, and write nothing to the run folder."""
    model, datasets = config.model, datasets_of(config)
    to_relax = name_datasets(config.get("relaxation_dataset"), "relaxation")
    for name, dataset in (datasets | {name: each for name, each in to_relax.items() if not is_generated(each)}).items():
        log.info("%s: %s", name, open_source(dataset, f"the dataset '{name}'", needs_size=False))
    for name, dataset in datasets.items():
        if getattr(dataset, "labelled", True):
            (model.prepare if name == "train" else model.check)(dataset)
    model.summary()
    log.info("Ready. The run folder is %s", plan.folder)


MODES: dict[str, Callable[[ResolvedCommand, Config], None]] = {
    "training": training,
    "evaluation": using.evaluation,
    "prediction": using.prediction,
    "relaxation": using.relaxation,
    "report": using.report,
    "compute_stats": compute_stats,
    "pass": prepare_only,
}


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, only to fault their pages in again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def run_mode(plan: ResolvedCommand, config: Config) -> None:
    keep_freed_memory()
    if plan.mode != "pass":
        config.model.distribute_strategy(cpu=plan.flags.get("cpu", False), backend=plan.flags.get("backend"))
        plan = replace(
            plan, folder=DistributedContext.current().all_gather(plan.folder)[0]
        )  # each node may have read its own clock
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
