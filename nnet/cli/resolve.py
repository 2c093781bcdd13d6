"""Settling what a command means: its run folder, its checkpoint, and what it remembers of earlier commands."""

import glob
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnet.architecture import differences, task_of
from nnet.cli.arguments import Command
from nnet.cli.modes import MODES
from nnet.errors import UserError, whole_number
from nnet.experiments.config import Config, find_config, run_config
from nnet.experiments.loading import load
from nnet.experiments.stored_options import earlier_run_of, option_values, remembered_options
from nnet.files import glob_once
from nnet.models.importing import architecture_of, open_any
from nnet.models.registry import missing_class
from nnet.options import EarlierRun, Options
from nnet.safe_load import read_weights_file
from nnet.training.checkpointing.checkpoints import Checkpoint, read_checkpoint
from nnet.training.checkpointing.provenance import Provenance
from nnet.training.checkpointing.run_folder import DATE_FORMAT, RunFolder, checkpoint_in, sweep_folders
from nnet.training.data.attributes import attributes_of
from nnet.training.settings import Settings, Trait, settings_with

if TYPE_CHECKING:
    from nnet.simulation.active_learning.settings import ActiveLearning

log = logging.getLogger(__name__)

_SCORING = ("evaluation", "report")
_DATA_OPTIONS = ("data", "train", "val", "test")  # of every atomistic config
# These name a part of the data, even if a file is called the same, as a folder "pbe" may be beside head=pbe.
_NAME_OPTION = re.compile(r"(replay_)?head|target|extra_(targets|inputs)|(energy|forces|stress|virial)_key")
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
    model_override: Path | None = None  # a file whose model replaces the config's
    collects_labels: bool = False  # whether the config has an `ActiveLearning`

    def run_config(self) -> Config:
        seed = whole_number("--seed", self.flags.get("seed", 0), 0)
        return self.applied_to(run_config(self.config, Options(self.options, self.earlier), seed, self.source))

    def applied_to(self, config: Config) -> Config:
        if loop := active_learning_of(config):
            loop._keep_in(self.folder)
        if self.model_override is None:
            return config
        is_pretrained = "checkpoint" not in self.flags and self.options.get("config")
        model = load(self.model_override, self.options["config"]) if is_pretrained else open_any(self.model_override)
        return replace(config, names={**config.names, "model": model})

    def settings(self, config: Config, whole_sets: bool = False) -> Settings:
        values = {name: config.get(name) for name in settings_with(Trait.IN_CONFIG) if config.get(name) is not None}
        values |= {each.name: self.flags[each.name] for each in fields(Settings) if each.name in self.flags}
        if whole_sets and "eval_steps" not in self.flags:  # a config's subset is for validation during training
            values.pop("eval_steps", None)
        return replace(Settings(**values), callback_path=self.folder)

    def provenance(self, config: Config, with_split: bool = False) -> Provenance:
        absolute = _absolute_paths(config.options)
        typed = {name: text for name, text in self.options.items() if text and name in config.options.declared}
        remembered = {
            "options": typed,
            "flags": {name: self.flags[name] for name in settings_with(Trait.REMEMBERED) if name in self.flags},
            "typed_in": os.getcwd(),
            "absolute_paths": absolute,
            "of_first_release": self.earlier.of_first_release,
            "split": attributes_of(config.get("training_dataset")).stored_split if with_split else None,
        }
        options = config.options.plain_values() | absolute
        return Provenance(config.path, config.source, options, self.flags, remembered, self.collects_labels)


def active_learning_of(config: Config) -> "ActiveLearning | None":
    loops = {each for each in config.names.values() if getattr(type(each), "_collects_labels", False)}
    if len(loops) > 1:
        raise UserError(f"{config.path} has {len(loops)} ActiveLearning loops, and a run folder holds one. Keep one.")
    return next(iter(loops), None)


def resolve(
    command: Command, folder: Path | None = None, kept: Mapping[str, Any] | None = None
) -> tuple[ResolvedCommand, Config]:
    """The typed arguments choose the run folder, and the run in that folder supplies what was not typed.

    A config may name the folder, so it first runs with the typed arguments alone, and again if the run adds to them.
    A `folder` replaces the one that the command and the config name. A run that has not begun takes the options
    with `before=` from `kept`, as if it had begun with those.
    """
    typed = _as_typed(command)
    trial = _try_config(typed)
    if folder is None:
        choices = _folder_choices(trial) if isinstance(trial, Config) else {}
        folder = _run_folder(typed.config, choices | command.flags, _continues(command))
    override = _model_override(command, RunFolder(folder), trial)
    resolved = _with_stored_run(command, replace(typed, folder=folder, model_override=override))
    if resolved.earlier.options is None:
        resolved = replace(resolved, earlier=replace(resolved.earlier, options=kept))

    same_options = (resolved.options, resolved.earlier) == (typed.options, typed.earlier)
    if isinstance(trial, UserError) and (same_options or override):
        raise trial
    if isinstance(trial, Config) and same_options and resolved.flags == typed.flags:
        config = resolved.applied_to(trial)
    else:
        config = resolved.run_config()
    config.options.refuse_unknown(list(command.options), command.config)
    _announce_remembered(command, resolved, config)
    return replace(resolved, source=config.source, collects_labels=bool(active_learning_of(config))), config


def _as_typed(command: Command) -> ResolvedCommand:
    assert command.config is not None
    return ResolvedCommand(find_config(command.config), command.mode, command.flags, command.options, Path())


def _try_config(typed: ResolvedCommand) -> Config | UserError:
    """An error is not final yet: the config may need an option that only the run folder has."""
    try:
        return typed.run_config()
    except UserError as error:
        return error


def _continues(command: Command) -> bool:
    return command.mode != "training" or "load_last" in command.flags or "checkpoint" in command.flags


def _with_stored_run(command: Command, resolved: ResolvedCommand) -> ResolvedCommand:
    """Add the options and flags of the run in the folder, under the typed ones."""
    folder = RunFolder(resolved.folder)
    values = None
    if resolved.model_override:  # only the data come from the folder's run, and only for scoring
        record: Mapping[str, Any] = folder.read_record() if command.mode in _SCORING else {}
        flags = {}
        with_defaults = False
    else:
        record = _earlier_run(folder, command) if _continues(command) else {}
        if _is_for_another_model(folder, command):  # still, they must find the network that they were made for
            values = option_values(record)
            record = {}
        flags = _remembered_flags(record, command.mode)
        with_defaults = MODES[command.mode].uses_weights
    options = remembered_options(record, with_defaults) | command.options
    if command.mode in _SCORING and command.options.keys() & _DATA_OPTIONS:
        options = _without_absent_data(options, record, command)
    earlier = earlier_run_of(record) if record else EarlierRun(options=values)
    return replace(resolved, flags=flags | command.flags, options=options, earlier=earlier)


def _without_absent_data(options: dict[str, str], record: Mapping[str, Any], command: Command) -> dict[str, str]:
    """A checkpoint may come from another machine. It can be scored on the typed data without those of its run."""
    paths = record.get("remembered", {}).get("absolute_paths", {})
    stored = [name for name in _DATA_OPTIONS if name in paths and name not in command.options]
    absent = [name for name in stored if not (os.path.exists(options[name]) or next(glob_once(options[name]), None))]
    for name in absent:
        log.info("The run's %s=%s is not here, and is left out.", name, options[name])
    return {name: text for name, text in options.items() if name not in absent}


def _remembered_flags(record: Mapping[str, Any], mode: str) -> dict[str, Any]:
    left_out = [] if mode == "training" else settings_with(Trait.OF_VALIDATION)
    if mode == "relaxation":  # L-BFGS takes differences of forces
        left_out.append("precision")
    return {
        name: value for name, value in record.get("remembered", {}).get("flags", {}).items() if name not in left_out
    }


def _announce_remembered(command: Command, resolved: ResolvedCommand, config: Config) -> None:
    declared = config.options.declared
    unusual = [name for name in resolved.options if name in declared and declared[name].value != declared[name].default]
    reapplied = [f"{name}={resolved.options[name]}" for name in unusual if name not in command.options]
    reapplied += [f"--{name} {value}" for name, value in resolved.flags.items() if name not in command.flags]
    if reapplied:
        log.info("Remembered from the run: %s", " ".join(reapplied))
    for name in resolved.options.keys() - declared.keys():
        log.warning("the run had the option '%s', which the config no longer has.", name)


def _model_override(command: Command, folder: RunFolder, config: Config | UserError) -> Path | None:
    """Return the file whose model replaces the config's: the authors', or one that this config did not make."""
    if not MODES[command.mode].uses_weights:
        return None
    name = command.flags.get("checkpoint")
    path = None if name is None else folder.find(name)
    if path and architecture_of(read_weights_file(path)):
        return path
    if command.flags.get("no_strict") or isinstance(config, UserError):
        return None
    if path:
        return path if _brings_its_model(read_checkpoint(path), config, command.mode) else None
    source = command.options.get("pretrained") if command.mode == "prediction" else None
    if not source or _was_fine_tuned_from(folder, source):
        return None
    return checkpoint_in(source)


def _brings_its_model(checkpoint: Checkpoint, config: Config, mode: str) -> bool:
    saved = checkpoint["architecture"]
    current = config.model.architecture_spec()
    has_its_options = checkpoint["options"] and checkpoint["options"].keys() <= config.options.declared.keys()
    is_own = has_its_options and saved["name"] == current["name"]
    if is_own or missing_class(saved) or (saved.get("own_modules") and saved["name"] == current["name"]):
        return False
    if mode == "prediction":
        return True
    # The config reads the labels, so it must be of the same task. A model that fits the file keeps its own loss.
    tasks = [(task_of(spec), spec["arguments"].get("target")) for spec in (saved, current)]
    return tasks[0] == tasks[1] and any(differences(saved, current))


def _was_fine_tuned_from(folder: RunFolder, source: str) -> bool:
    record = folder.read_record()
    stored = [each.get("options", {}).get("pretrained") for each in (record, record.get("remembered", {}))]
    return Path(source).expanduser().resolve() in [Path(each).expanduser().resolve() for each in stored if each]


def run_folder_of(command: Command) -> Path:
    """Return the folder that the command would continue in, without looking at what it remembers."""
    config = _as_typed(command).run_config()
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


def _checkpoint_to_open(folder: RunFolder, command: Command) -> Path | None:
    name = command.flags.get("checkpoint")
    if command.mode == "training":
        return folder.to_resume(name, command.flags.get("load_last", False))
    return folder.to_score(name)


def _earlier_run(folder: RunFolder, command: Command) -> Mapping[str, Any]:
    """Return the checkpoint that the command will open, or else the folder's `run.json`."""
    path = _checkpoint_to_open(folder, command)
    if path is None and command.mode == "prediction" and (runs := sweep_folders(folder.path)):
        path = checkpoint_in(runs[0])  # a committee reads the data as its first member does
    return read_checkpoint(path) if path else folder.read_record()


def _is_for_another_model(folder: RunFolder, command: Command) -> bool:
    name = command.flags.get("checkpoint")
    if name is None or not command.flags.get("no_strict"):
        return False
    return _checkpoint_to_open(folder, command) == folder.find(name)


def _absolute_paths(options: Options) -> dict[str, str]:
    """Find the typed options that name existing files, so that a later command can come from any folder."""
    paths = {}
    for name, text in options.typed.items():
        option = options.declared.get(name)
        if (
            option
            and isinstance(option.value, str | Path)
            and option.choices is None
            and not _NAME_OPTION.fullmatch(name)
            and option.value != option.default
        ):
            path = os.path.expanduser(text)
            if os.path.exists(path):
                paths[name] = str(Path(path).absolute())
            elif next(glob_once(path), None):
                paths[name] = os.path.join(glob.escape(os.getcwd()), path)
    return paths
