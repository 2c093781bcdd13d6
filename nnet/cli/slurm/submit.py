"""`--submit`: sending commands to SLURM through submitit."""

import getpass
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnet import signals
from nnet.cli.resolve import ResolvedCommand
from nnet.cli.slurm.job import LOGS, Job
from nnet.cli.slurm.resources import Resources
from nnet.errors import UserError
from nnet.files import make_folder
from nnet.training.checkpointing.run_folder import RunFolder

log = logging.getLogger(__name__)

MAX_REQUEUES = 10**6
NO_LIMIT = 10**8  # seconds


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None and shutil.which("srun") is not None


def submit(command: ResolvedCommand, resources: Resources) -> int:
    check_request(resources, command.folder)
    if command.mode == "training":
        if job := queued_jobs([command.folder]).get(command.folder):
            raise UserError(
                f"job {job} is already queued or running for {command.folder}. "
                f"Cancel it with `scancel {job}`, or choose a folder with --callback_tag."
            )
        command = _resumable(command)
    if not has_slurm():
        return run_locally(command, resources)
    submit_to_slurm([command], resources, command.folder)
    return 0


def _resumable(command: ResolvedCommand) -> ResolvedCommand:
    """Every start of a job passes --load_last, so an earlier run has to be out of the way before the first."""
    folder = RunFolder(command.folder)
    flags = command.flags | {"load_last": True}
    with folder.claim():
        if "load_last" not in command.flags:
            source = folder.to_resume(command.flags.get("checkpoint"), load_last=False)
            aside = None if source and folder.is_last(source) else folder.move_old_run_aside(keep=command.config)
            if source and aside and not source.exists():
                flags["checkpoint"] = str(aside / source.name)
    return replace(command, flags=flags)


def _slurm(*words: str) -> str:
    result = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise _refusal(result.stderr)
    return result.stdout


def _refusal(output: str) -> UserError:
    said = "; ".join(re.sub(r"^\w+: (error: )?", "", line) for line in output.strip().splitlines()[:3])
    return UserError(f"SLURM said: {said}. Check --partition, --gpus, --memory, --time and --slurm.")


def check_request(resources: Resources, folder: Path) -> None:
    """Find out whether a job would be taken, before anything is moved."""
    if "%" in str(folder.absolute()) or not str(folder.absolute()).isprintable():
        raise UserError(
            f"{folder}: SLURM cannot write to a path with % or a line break. Choose another --callback_path."
        )
    if not has_slurm():
        if resources.nodes > 1:
            raise UserError(
                f"--nodes {resources.nodes} needs SLURM, and sbatch is not on PATH. Submit from a login node."
            )
        return
    parameters = resources.sbatch_parameters().items()
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in parameters]
    _slurm("sbatch", "--test-only", *flags, "--wrap=true")
    log.info("Asking SLURM for %s", shlex.join(flags))


def queued_jobs(folders: Sequence[Path]) -> dict[Path, str]:
    """Return the pending or running job of each run folder that has one."""
    ids = {folder: path.read_text().strip() for folder in folders if (path := folder / LOGS / "job_id.txt").exists()}
    if not ids or not has_slurm():
        return {}
    alive = _slurm("squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}").split()
    return {folder: job for folder, job in ids.items() if job in alive}


def submit_to_slurm(
    commands: Sequence[ResolvedCommand], resources: Resources, folder: Path, sweep: bool = False
) -> list[str]:
    """Submit one job, or several as an array, and return their ids."""
    import submitit

    executor = submitit.SlurmExecutor(_log_folder(folder), max_num_timeout=MAX_REQUEUES)
    parameters = {name.replace("-", "_"): value for name, value in resources.sbatch_parameters().items()}
    cores = [f"--cpus-per-task={parameters['cpus_per_task']}"] if "cpus_per_task" in parameters else []
    executor.update_parameters(
        job_name=re.sub(r"[^\w.+-]", "_", commands[0].config.stem),  # a line break would end the script's comment
        nodes=resources.nodes,
        time=parameters.pop("time", None),
        wckey=None,
        stderr_to_stdout=True,
        srun_args=["--kill-on-bad-exit", *cores],  # srun 22.05 to 23.11 does not inherit the cores from sbatch
        additional_parameters=parameters,
    )
    try:
        with executor.batch(allow_implicit_submissions=False):
            jobs = [
                executor.submit(Job(command, resources, Path.cwd(), True, folder if sweep else None))
                for command in commands
            ]
    except submitit.core.utils.FailedJobError as error:
        raise _refusal(str(error)) from None
    for command, job in zip(commands, jobs, strict=True):
        if command.mode == "training":
            make_folder(command.folder / LOGS, "Choose another with --callback_path.")
            (command.folder / LOGS / "job_id.txt").write_text(f"{job.job_id}\n")
        log.info("Submitted job %s for %s. Its output: %s", job.job_id, command.folder, job.paths.stdout)
    return [job.job_id for job in jobs]


def _log_folder(folder: Path) -> Path:
    logs = (folder / LOGS).absolute()
    make_folder(logs, "Choose another with --callback_path.")
    return logs


def run_locally(command: ResolvedCommand, resources: Resources) -> int:
    """Run the job under submitit's stand-in for SLURM, time limit and requeueing included, and show its output."""
    import submitit

    log.warning("sbatch is not on PATH, so the job runs on this machine.")
    executor = submitit.LocalExecutor(_log_folder(command.folder), max_num_timeout=MAX_REQUEUES)
    visible = [int(gpu) for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu.isdecimal()]
    executor.update_parameters(
        timeout_min=(resources.seconds or NO_LIMIT) / 60,
        signal_delay_s=resources.warning_seconds,
        gpus_per_node=min(resources.gpus, len(visible) or resources.gpus),
        visible_gpus=tuple(visible),
        stderr_to_stdout=True,
    )
    with signals.deferred():
        with signals.blocked([signal.SIGINT]):  # at Ctrl-C the executor would kill the job within a second
            job = executor.submit(Job(command, resources, Path.cwd(), on_slurm=False))
        _follow(job)
        if signals.received():
            raise signals.Stopped(signals.received())
    if not job.paths.result_pickle.exists():
        log.error("the job ended before the run did. Continue with --load_last and a longer --time.")
        return 1
    return 1 if job.exception() else int(job.result())


def _follow(job: Any) -> None:
    shown = 0
    passed_on = False
    done = False
    while not done:
        time.sleep(0.1)
        done = job.done()
        if signals.received() and not passed_on and not done:
            passed_on = True
            os.kill(int(job.job_id), signal.SIGTERM)  # a local job's id is that of its process
        if job.paths.stdout.exists():
            with job.paths.stdout.open("rb") as file:
                file.seek(shown)
                shown += sys.stdout.buffer.write(file.read())
            sys.stdout.flush()
