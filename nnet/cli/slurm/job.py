"""What a submitted job does on each of its nodes."""

import logging
import os
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnet.cli.launch.local import launch
from nnet.cli.resolve import ResolvedCommand
from nnet.cli.slurm.resources import Resources
from nnet.cli.sweep_record import SweepRecord
from nnet.console import show_logs
from nnet.errors import UserError
from nnet.files import atomic_write
from nnet.inference.journal import journal_bytes
from nnet.signals import Stopped
from nnet.training.checkpointing.run_folder import ACTIVE_LEARNING, RunFolder, find_last_checkpoint
from nnet.training.distributed.context import usable_gpus
from nnet.training.distributed.environment import ClusterEnvironment

log = logging.getLogger(__name__)

LOGS = "slurm"  # the folder of job scripts and their output
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
SHARE_FOR_SAVING = 0.75  # of the warning's time. Ranks that still run then are killed, so that the job is requeued
MAX_IDLE_STARTS = 5  # in a row without a new checkpoint: the time limit is then too short to get anywhere


@dataclass(frozen=True)
class Job:
    command: ResolvedCommand
    resources: Resources
    directory: Path  # where it was submitted from
    on_slurm: bool
    sweep: Path | None = None  # the folder of the sweep that it belongs to

    def __call__(self) -> int:
        os.chdir(self.directory)
        show_logs()
        status = self._run()
        if self.sweep and self.on_slurm and ClusterEnvironment.current().task_rank == 0:
            SweepRecord(self.sweep).report()
        if status and self.on_slurm:
            raise SystemExit(status)  # for SLURM's accounting and its mail
        return status

    def _run(self) -> int:
        # submitit's handler would requeue on the spot, before the ranks have saved.
        submitits_handler: Any = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        before = self._progress()
        try:
            self._check()
            return launch(self.command, seconds_to_stop=SHARE_FOR_SAVING * self.resources.warning_seconds)
        except UserError as error:
            log.error("%s", error)
            return 2
        except Stopped as stopped:
            number = stopped.signal
        pre_empted = self.on_slurm and _in_grace_time()
        if not pre_empted and number not in REQUEUE_SIGNALS:
            return 128 + number
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if ClusterEnvironment.current().task_rank == 0:
            if self._is_stuck(advanced=pre_empted or self._progress() != before):
                log.error(
                    "the job does not advance within its time limit. Give a longer --time, or fewer --eval_steps."
                )
                return 1
            if self.on_slurm:  # that handler fails on a job which takes its partition's time limit
                log.info("Requeueing the job.")
                subprocess.run(["scontrol", "requeue", _job_id()], check=True)
            else:
                submitits_handler(signal.SIGUSR2, None)
        while self.on_slurm:  # an exit would end the job as failed, before SLURM has requeued it
            signal.pause()
        return 128 + number

    def _progress(self) -> object:
        folder = self.command.folder
        stages = {*folder.glob(f"{ACTIVE_LEARNING}/**/*.extxyz"), *folder.glob(f"{ACTIVE_LEARNING}/**/*.ckpt")}
        return find_last_checkpoint(folder), journal_bytes(RunFolder(folder).results), stages

    def _is_stuck(self, advanced: bool) -> bool:
        tally = self.command.folder / LOGS / f"{_job_id()}_idle_starts.txt"
        idle = 0 if advanced else 1 + (int(tally.read_text()) if tally.exists() else 0)
        tally.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(tally) as file:
            file.write(b"%d\n" % idle)
        return idle >= (1 if self.command.mode == "evaluation" else MAX_IDLE_STARTS)

    def _check(self) -> None:
        wants_gpus = self.resources.gpus and not self.command.flags.get("cpu")
        if self.on_slurm and wants_gpus and not usable_gpus():
            raise UserError(
                f"the job asked for GPUs, but torch sees none on {socket.gethostname()}. Install a CUDA build of "
                "torch, or leave this node out with --slurm exclude=NAME."
            )
        if not self.command.config.exists() or self.command.config.read_bytes() != self.command.source:
            log.warning("%s has changed. The job keeps the text that was submitted.", self.command.config)

    def checkpoint(self) -> Any:
        """Tell submitit what the next start runs."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _job_id() -> str:
    import submitit

    return submitit.JobEnvironment().job_id


def _in_grace_time() -> bool:
    """Return whether SLURM has announced a pre-emption that it has yet to carry out."""
    asked = ["squeue", "--noheader", "--Format=State,PreemptTime", f"--jobs={_job_id()}"]
    rows = [line.split() for line in subprocess.run(asked, capture_output=True, text=True).stdout.splitlines()]
    return any(state == "RUNNING" and since != "N/A" for state, since in rows)
