"""Checking and running any mode of the table."""

import logging
from dataclasses import replace
from importlib import import_module
from types import ModuleType

from nnet.cli.modes import MODES
from nnet.cli.modes.restore import checkpoint_to_use
from nnet.cli.resolve import ResolvedCommand
from nnet.console import table
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.files import full_disk_explained
from nnet.signals import Stopped
from nnet.subprocesses import keep_freed_memory
from nnet.training.distributed.context import DistributedContext, SharedError, leave_processes

log = logging.getLogger(__name__)


def _module_of(command: ResolvedCommand) -> ModuleType:
    return import_module(f"nnet.cli.modes.{MODES[command.mode].module}")


def refuse_early(command: ResolvedCommand, config: Config) -> None:
    """Raise what can be known before any download, process or job starts."""
    _ = config.model, command.settings(config)  # each raises if the config has it wrong
    for flag in command.flags:
        modes = [name for name, mode in MODES.items() if flag in mode.flags]
        if modes and command.mode not in modes:
            raise UserError(f"--{flag} is for --mode {' or '.join(modes)}, and this is {command.mode}. Change either.")
    if check := getattr(_module_of(command), "check", None):
        check(command, config)
    if MODES[command.mode].uses_weights:
        checkpoint_to_use(command)


def run_mode(command: ResolvedCommand, config: Config) -> None:
    keep_freed_memory()
    if command.mode != "pass":
        config.model.distribute_strategy(cpu=command.flags.get("cpu", False), backend=command.flags.get("backend"))
        # A dated folder is named by a clock, and each node may have read its own.
        command = replace(command, folder=DistributedContext.current().all_gather(command.folder)[0])
    if command.flags.get("show_modules"):
        log.info("%s", config.model)
    if command.flags.get("show_dict"):
        rows = [[name, str(list(getattr(value, "shape", [])))] for name, value in config.model.state_dict().items()]
        log.info(table([["weight", "shape"], *rows]))
    try:
        with full_disk_explained():
            _module_of(command).run(command, config)
    except (Stopped, SharedError):  # all ranks raise these together
        leave_processes()
        raise
    leave_processes()
