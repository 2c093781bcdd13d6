"""Settling what a command means: its run folder, its checkpoint, and what it remembers of earlier commands."""

import glob
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from nnet.cli.arguments import MODES_WITH_WEIGHTS, Command
from nnet.cli.whole_model import authors_file, whole_model
from nnet.errors import UserError, whole_number
from nnet.experiments.config import Config, find_config, run_config
from nnet.experiments.stored_options import earlier_run_of, remembered_options
from nnet.models.importing import open_any
from nnet.options import EarlierRun, Options
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.checkpointing.provenance import Provenance
from nnet.training.checkpointing.run_folder import DATE_FORMAT, RunFolder
from nnet.training.settings import Settings

log = logging.getLogger(__name__)

# Those that change the result. Validation does, through the best checkpoint, patience and a plateau schedule.
_OF_VALIDATION = ("eval_steps", "eval_period_step", "eval_period_epoch", "patience")
REMEMBERED_FLAGS = ("seed", "steps_per_epoch", "precision", "micro_batch_budget", *_OF_VALIDATION)
_SETTINGS_IN_CONFIG = (
    "epochs",
    "accumulated_steps",
    "micro_batch_budget",
    "activation_checkpointing",
    "precision",
    "patience",
    "steps_per_epoch",
    "eval_steps",
    "eval_period_step",
    "eval_period_epoch",
    "saving_period_step",
    "saving_period_epoch",
    "saving_period_minutes",
    "step_log_period",
    "worker_init_fn",
)
_DATED = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d")


@dataclass(frozen=True)
class ResolvedCommand:
    """A command with nothing left to look up, so that every process does the same."""

    config: Path
    mode: str
    flags: dict[str, Any]
    options: dict[str, str]
    folder: Path
    source: bytes | None = None  # the config as it was: a job may start days later, after an edit for another
    earlier: EarlierRun = field(default_factory=EarlierRun)
    whole_model: Path | None = None  # a file whose model replaces the config's

    def run_config(self) -> Config:
        seed = whole_number("--seed", self.flags.get("seed", 0), 0)
        return self.with_model(run_config(self.config, Options(self.options, self.earlier), seed, self.source))

    def with_model(self, config: Config) -> Config:
        return (
            replace(config, names={**config.names, "model": open_any(self.whole_model)}) if self.whole_model else config
        )

    def settings(self, config: Config, whole_sets: bool = False) -> Settings:
        values = {name: config.get(name) for name in _SETTINGS_IN_CONFIG if config.get(name) is not None}
        values |= {each.name: self.flags[each.name] for each in fields(Settings) if each.name in self.flags}
        if whole_sets and "eval_steps" not in self.flags:  # a config's subset is for validation during training
            values.pop("eval_steps", None)
        return replace(Settings(**values), callback_path=self.folder)

    def provenance(self, config: Config, with_split: bool = False) -> Provenance:
        absolute = _absolute_paths(config.options)
        typed = {name: text for name, text in self.options.items() if text and name in config.options.declared}
        remembered = {
            "options": typed,
            "flags": {name: self.flags[name] for name in REMEMBERED_FLAGS if name in self.flags},
            "typed_in": os.getcwd(),
            "absolute_paths": absolute,
            "split": getattr(config.get("training_dataset"), "stored_split", None) if with_split else None,
        }
        return Provenance(config.path, config.source, config.options.plain_values() | absolute, self.flags, remembered)


def resolve(command: Command, folder: Path | None = None) -> tuple[ResolvedCommand, Config]:
    """A `folder` replaces the one that the command and the config name."""
    assert command.config is not None
    path = find_config(command.config)
    continues = command.mode != "training" or "load_last" in command.flags or "checkpoint" in command.flags

    def plan_in(folder: Path) -> ResolvedCommand:
        earlier = _earlier_run(RunFolder(folder), command) if continues else {}
        flags = earlier.get("remembered", {}).get("flags", {})
        flags = {name: flags[name] for name in flags if command.mode == "training" or name not in _OF_VALIDATION}
        if command.mode == "relaxation":  # L-BFGS takes differences of forces
            flags.pop("precision", None)
        options = remembered_options(earlier, with_defaults=command.mode in MODES_WITH_WEIGHTS) | command.options
        return ResolvedCommand(
            path, command.mode, flags | command.flags, options, folder, earlier=earlier_run_of(earlier)
        )

    # The config may name the folder, and the folder holds options for the config: so it may have to run twice.
    typed = ResolvedCommand(path, command.mode, command.flags, command.options, Path())
    try:
        config = typed.run_config()
    except UserError:  # it may need an option that only the folder remembers
        folder = folder or _run_folder(path, command.flags, continues)
        if authors_file(command, RunFolder(folder)):
            raise
        plan = plan_in(folder)
        if (plan.options, plan.earlier) == (typed.options, typed.earlier):
            raise
        config = plan.run_config()
    else:
        folder = folder or _run_folder(path, _folder_choices(config) | command.flags, continues)
        file = whole_model(command, RunFolder(folder), config)
        if file:  # scoring it takes the data of the folder's run
            run = RunFolder(folder).read_record() if command.mode == "evaluation" else {}
            options = remembered_options(run, with_defaults=False) | command.options
            plan = replace(typed, options=options, folder=folder, earlier=earlier_run_of(run), whole_model=file)
        else:
            plan = plan_in(folder)
        unchanged = (plan.options, plan.flags, plan.earlier) == (typed.options, typed.flags, typed.earlier)
        config = plan.with_model(config) if unchanged else plan.run_config()

    config.options.refuse_unknown(list(command.options), command.config)
    declared = config.options.declared
    unusual = [name for name in plan.options if name in declared and declared[name].value != declared[name].default]
    reapplied = [f"{name}={plan.options[name]}" for name in unusual if name not in command.options]
    reapplied += [f"--{name} {value}" for name, value in plan.flags.items() if name not in command.flags]
    if reapplied:
        log.info("Remembered from the run: %s", " ".join(reapplied))
    for name in plan.options.keys() - declared.keys():
        log.warning("the run had the option '%s', which the config no longer has.", name)
    return replace(plan, source=config.source), config


def run_folder_of(command: Command) -> Path:
    """Return the folder that the command would continue in, without looking at what it remembers."""
    assert command.config is not None
    config = ResolvedCommand(
        find_config(command.config), command.mode, command.flags, command.options, Path()
    ).run_config()
    config.options.refuse_unknown(list(command.options), command.config)
    return _run_folder(config.path, _folder_choices(config) | command.flags, continues=True)


def _folder_choices(config: Config) -> dict[str, Any]:
    return {name: config.get(name) for name in ("callback_path", "callback_tag", "datetime_callback")}


def _run_folder(config: Path, choices: Mapping[str, Any], continues: bool) -> Path:
    default = Path("callbacks", config.absolute().parent.name, config.stem)
    folder = Path(choices.get("callback_path") or default).expanduser() / str(choices.get("callback_tag") or "")
    if not choices.get("datetime_callback"):
        return folder
    dated = sorted(path for path in folder.glob("*") if path.is_dir() and _DATED.fullmatch(path.name))
    return dated[-1] if continues and dated else folder / datetime.now().strftime(DATE_FORMAT)


def _earlier_run(folder: RunFolder, command: Command) -> Mapping[str, Any]:
    """Return the checkpoint that the command will open, or else the folder's `run.json`."""
    name = command.flags.get("checkpoint")
    if command.mode == "training":
        path = folder.to_resume(name, command.flags.get("load_last", False))
    else:
        path = folder.to_score(name)
    if name is not None and command.flags.get("no_strict") and path == folder.find(name):
        return {}  # these weights are meant for another model
    return read_checkpoint(path) if path else folder.read_record()


def _absolute_paths(options: Options) -> dict[str, str]:
    """Find the typed options that name existing files, so that a later command can come from any folder."""
    paths = {}
    for name, text in options.typed.items():
        option = options.declared.get(name)
        if (
            option
            and isinstance(option.value, str | Path)
            and option.choices is None
            and option.value != option.default
        ):
            path = os.path.expanduser(text)
            if os.path.exists(path):
                paths[name] = str(Path(path).absolute())
            elif next(glob.iglob(path, recursive=True), None):
                paths[name] = os.path.join(glob.escape(os.getcwd()), path)
    return paths
