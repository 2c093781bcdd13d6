"""`--sweep`: a run for each combination of the comma-separated option values."""

import logging
import math
import traceback
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from urllib.parse import quote

import torch

from nnet.cli.arguments import Command
from nnet.cli.launch.local import launch
from nnet.cli.modes.run import refuse_early
from nnet.cli.resolve import ResolvedCommand, resolve, run_folder_of
from nnet.cli.slurm.resources import Resources
from nnet.cli.slurm.submit import check_request, has_slurm, queued_jobs, run_locally, submit_to_slurm
from nnet.cli.sweep_record import SweepRecord, progress_of
from nnet.errors import UserError
from nnet.files import locked, make_folder
from nnet.signals import Stopped
from nnet.training.data.micro_batches import free_memory
from nnet.training.distributed.environment import ClusterEnvironment
from nnet.training.resume import changes
from nnet.training.seeding import derive_seed
from nnet.training.settings import Trait, settings_with

log = logging.getLogger(__name__)

MAX_RUNS = 1000
SEED = "--seed"  # the one flag that can be swept
LONGEST_VALUE = 40  # characters of a value that go into a folder's name


def sweep(command: Command, resources: Resources | None) -> int:
    points = _grid(command)
    folder = run_folder_of(_at(command, points[0]))
    if resources:
        check_request(resources, folder)
    make_folder(folder, "Choose another with --callback_path.")
    with locked(folder / ".sweep.lock", f"another sweep is running in {folder}. Wait for it, or use --callback_tag."):
        record = SweepRecord(folder)
        runs = {_name_of(point): _resolve_run(command, point, record) for point in points}
        record.write()
        queued = queued_jobs([resolved.folder for resolved in runs.values()])
        states = {
            name: f"job {queued[resolved.folder]}" for name, resolved in runs.items() if resolved.folder in queued
        }
        left = {name: resolved for name, resolved in runs.items() if name not in states and not _is_done(resolved)}
        log.info("Sweep of %d runs over %s in %s: %d to launch.", len(runs), " and ".join(points[0]), folder, len(left))
        status = 0
        try:
            if resources and has_slurm():
                states |= _as_array(left, resources, record)
            else:
                status = _in_turn(left, resources, record, states)
        except Stopped:
            log.info("The same command continues the sweep.")
            raise
        record.report(states)
        return status


def _grid(command: Command) -> list[dict[str, str]]:
    if command.mode != "training":
        raise UserError(f"--sweep only trains. For --mode {command.mode}, name one of its runs with --callback_tag.")
    if ClusterEnvironment.current().num_tasks > 1:
        raise UserError("--sweep starts its own processes. Run it without torchrun or srun, or add --submit.")
    axes = {}
    for name, text in sorted((command.options | {SEED: str(command.flags.get("seed"))}).items()):
        if "," in text:
            axes[name] = list(dict.fromkeys(value.strip() for value in text.split(",") if value.strip()))
            if not axes[name]:
                raise UserError(f"{name}={text} has no values. Write them without spaces, as in lr=1e-4,4e-4.")
    if not axes:
        raise UserError("--sweep needs an option with several values, such as lr=1e-4,4e-4.")
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"this sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values.")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _at(command: Command, point: Mapping[str, str]) -> Command:
    options = command.options | dict(point)
    seed = {"seed": int(options.pop(SEED))} if SEED in options else {}
    return replace(command, options=options, flags=command.flags | seed | {"load_last": True})


def _name_of(point: Mapping[str, str]) -> str:
    """Name a run's folder. A value that is long or unsafe there, such as a path, gives its end and a digest."""
    parts = []
    for name, value in point.items():
        safe = "".join(letter if quote(letter, safe="+") == letter else "_" for letter in value[-LONGEST_VALUE:])
        digest = "" if safe == value else f"-{derive_seed(0, value):08x}"
        parts.append(f"{name.lstrip('-')}={safe}{digest}")
    return ",".join(parts)


def _resolve_run(command: Command, point: Mapping[str, str], record: SweepRecord) -> ResolvedCommand:
    """Check one run, and enter it in the record. Every run is checked before the first starts."""
    name = _name_of(point)
    first = next((each["options"] for each in record.runs.values()), None)  # a sweep's runs must stay comparable
    resolved, config = resolve(_at(command, point), record.folder / name, kept=first)
    refuse_early(resolved, config)
    options = config.options.plain_values()
    flags = {flag: getattr(resolved.settings(config), flag) for flag in settings_with(Trait.REMEMBERED)}
    earlier = record.runs.get(name)
    changed = changes(earlier["options"] | earlier["flags"], options | flags) if earlier else []
    if changed and progress_of(resolved.folder):
        raise UserError(
            f"{resolved.folder} was trained with other values ({'; '.join(changed)}), so its result would mislead. "
            "Repeat the earlier command, or give this sweep its own folder with --callback_tag."
        )
    record.add(name, point, options, flags)
    return resolved


def _is_done(resolved: ResolvedCommand) -> bool:
    progress = progress_of(resolved.folder)
    return progress is not None and (
        progress["finished"] or progress["step"] >= resolved.flags.get("max_steps", math.inf)
    )


def _as_array(runs: Mapping[str, ResolvedCommand], resources: Resources, record: SweepRecord) -> dict[str, str]:
    if not runs:
        return {}
    jobs = dict(zip(runs, submit_to_slurm(list(runs.values()), resources, record.folder, sweep=True), strict=True))
    for name, job in jobs.items():
        record.launched(name, job)
    record.write()
    log.info("Each job updates %s when it ends. The same command shows that table.", record.folder / "sweep.txt")
    return {name: f"job {job}" for name, job in jobs.items()}


def _in_turn(
    runs: Mapping[str, ResolvedCommand], resources: Resources | None, record: SweepRecord, states: dict[str, str]
) -> int:
    """Train one run after another, and return the status of the last that failed. A failure stops only its own run."""
    failure = 0
    for number, (name, resolved) in enumerate(runs.items(), start=1):
        log.info("\nRun %d of %d: %s", number, len(runs), name)
        record.launched(name)
        record.write()
        try:
            status = run_locally(resolved, resources) if resources else launch(resolved, resolved.run_config())
        except UserError as error:
            log.error("%s", error)
            status = 2
        except Exception:
            traceback.print_exc()
            status = 1
        if status:
            states[name] = "failed"
            failure = status
        torch.compiler.reset()
        free_memory()
    return failure
