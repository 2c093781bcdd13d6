"""The rounds of a config's `ActiveLearning`, which run in one process before the ranks start."""

import logging
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import ase
import numpy as np

from nnet import signals
from nnet.cli.modes.restore import config_if_needed
from nnet.cli.resolve import ResolvedCommand, active_learning_of
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.models.atoms.force_field import require_force_field
from nnet.simulation.active_learning.exploration import cell_can_change
from nnet.simulation.active_learning.loop import Loop, Member
from nnet.simulation.active_learning.settings import ActiveLearning
from nnet.simulation.active_learning.slurm import refuse_live_jobs
from nnet.simulation.active_learning.starts import read_starts
from nnet.simulation.active_learning.store import Store, read_frames, read_json, write_frames
from nnet.simulation.active_learning.teacher import Teacher, try_teacher
from nnet.simulation.active_learning.workers import Workers
from nnet.training.callbacks.loggers import text_log
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.data.mixture import Mixture
from nnet.training.data.sources import open_source
from nnet.training.distributed.context import usable_gpus
from nnet.training.distributed.environment import ClusterEnvironment
from nnet.training.fit import fit

log = logging.getLogger(__name__)

MEMBER_FLAGS = ("precision", "compile", "micro_batch_budget", "activation_checkpointing", "detect_anomaly")


def _settings_of(config: Config) -> ActiveLearning:
    settings = active_learning_of(config)
    assert settings is not None
    return settings


def checked_inputs(
    command: ResolvedCommand, config: Config, builds_teacher: bool
) -> tuple[list[ase.Atoms], Teacher | None]:
    """Return the structures and the teacher, or raise what can be known before a label is paid for."""
    settings = _settings_of(config)
    model = require_force_field(config.model, "active learning")
    if "checkpoint" in command.flags:
        raise UserError("-i names one model, and active learning trains many. Use --load_last.")
    if ClusterEnvironment.current().num_tasks > 1:
        raise UserError("active learning starts its own processes. Run it as one task on one node.")
    if not settings._structures:
        raise UserError("no structures. Pass structures=PATH: a file, a folder or a glob, such as start.cif.")
    starts = read_starts(settings._structures, model, settings._min_atoms)
    if settings._has_own_pressures and settings._pressures != [None] and not any(map(cell_can_change, starts)):
        raise UserError(
            f"pressures= needs a periodic cell without vacuum or fixed atoms, and "
            f"{settings._structures} has none. Leave it out."
        )
    _check_other_data(command, config, settings)
    began_in = read_json(Store(command.folder).record).get("began_in", os.getcwd())
    teacher = settings._open_teacher([os.getcwd(), began_in, str(config.path.absolute().parent)])
    if teacher and builds_teacher and settings._slurm is None:
        try_teacher(teacher)
    return starts, teacher


def _check_other_data(command: ResolvedCommand, config: Config, settings: ActiveLearning) -> None:
    store = Store(command.folder)
    for name, path in command.provenance(config).remembered["absolute_paths"].items():
        if any(Path(path).resolve().is_relative_to(each.resolve()) for each in (store.path, store.labelled.parent)):
            raise UserError(f"{name}={path} is among the files that this run writes. Choose another --callback_tag.")
    for name, dataset in config.all_sets.items():
        for part in dataset._datasets if isinstance(dataset, Mixture) else [dataset]:
            if part is not settings.training and part is not settings.held_out:
                open_source(part, f"the dataset '{name}'", needs_size=False).read(0)


def as_new_or_resumed(command: ResolvedCommand) -> ResolvedCommand:
    """Settle a start without --load_last. A run that waits for the user's outputs goes on all the same."""
    store = Store(command.folder)
    if store.outputs.exists() and any(store.to_label.glob("*.extxyz")):
        return replace(command, flags=command.flags | {"load_last": True})
    refuse_live_jobs(store)
    return command


def collect_labels(command: ResolvedCommand, config: Config) -> bool:
    """Run or resume the rounds. Return whether the labels are complete."""
    folder = RunFolder(command.folder)
    store = Store(command.folder)
    device = "cpu" if command.flags.get("cpu") or not usable_gpus() else "cuda"
    with text_log() as text, folder.claim():
        resumes = store.structures.exists() and command.flags.get("load_last")
        starts, teacher = checked_inputs(command, config, builds_teacher=not resumes and folder.record.exists())
        if resumes:
            _check_same_run(store, starts, teacher)
            log.info("Resuming the rounds in %s.", store.path)
        else:
            folder.move_old_run_aside(keep=command.config)
        text.write_to(folder.path / "log.txt")
        command.provenance(config).write(folder, 0, [device])
        if not resumes:
            store.remember(began_in=os.getcwd())
            write_frames(store.structures, starts)
        if teacher:
            store.remember(teacher=teacher.name)
        sizes = sorted({len(each) for each in starts})
        log.info("Frames have %s atoms.", sizes[0] if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}")
        with signals.deferred(), closing(Workers(device)) as workers:
            loop = Loop(
                _settings_of(config),
                store,
                teacher,
                workers,
                train=partial(_train_member, command, device),
                on_growth=folder.move_model_aside,
                config=config_if_needed(config),
                seed=command.flags.get("seed", 0),
                device=device,
                compile=command.flags.get("compile", "auto"),
            )
            try:
                return loop.run()
            except signals.Stopped as stopped:
                log.info("%s: stopping. Every label is kept. Continue with --load_last.", stopped.signal.name)
                raise


def _check_same_run(store: Store, starts: list[ase.Atoms], teacher: Teacher | None) -> None:
    def is_same(one: ase.Atoms, other: ase.Atoms) -> bool:
        return (
            np.array_equal(one.numbers, other.numbers)
            and np.allclose(one.positions, other.positions, atol=1e-6)
            and np.allclose(one.cell, other.cell, atol=1e-6)
        )

    earlier = read_frames(store.structures)
    if len(earlier) != len(starts) or not all(map(is_same, earlier, starts)):
        raise UserError(
            f"structures= or min_atoms= give other structures than {store.structures}, with which this run began. "
            f"Give the earlier values, or start a run with another --callback_tag and data={store.labelled}."
        )
    before = read_json(store.record).get("teacher")
    if teacher and before not in (None, teacher.name) and any(store.labels.glob("*.extxyz")):
        log.warning("the labels so far are from %s, and the next from %s. They must agree.", before, teacher.name)


def _train_member(command: ResolvedCommand, device: str, member: Member) -> None:
    """Train the config's model as any run does, with a seed, a length and a folder of its own."""
    flags = {name: value for name, value in command.flags.items() if name in MEMBER_FLAGS}
    flags |= {"seed": member.seed, "load_last": True}
    own = replace(command, folder=member.folder, flags=flags, collects_labels=False)
    config = own.run_config()
    loop = _settings_of(config)
    loop.training.path = member.data
    settings = replace(own.settings(config), epochs=loop._committee_epochs, num_workers=0, patience=0)
    settings = replace(settings, saving_period_step=0, saving_period_epoch=0, saving_period_minutes=1)
    model = config.model.to(device)
    if "ema_tau" in config.names:
        model.set_ema(config.get("ema_tau"))
    training = config.require("training_dataset")
    fit(model, training, {}, settings, (), own.provenance(config), config.optimizer_and_schedule())
