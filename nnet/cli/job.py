"""What a submitted job does on each of its nodes."""

import logging
import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnet.cli.launching import launch
from nnet.cli.planning import Plan
from nnet.cli.sweep_record import SweepRecord
from nnet.console import show_logs
from nnet.errors import UserError
from nnet.signals import Stopped
from nnet.training.placement import Placement
from nnet.training.run_folder import find_last_checkpoint

log = logging.getLogger(__name__)

REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
SHARE_FOR_SAVING = 0.75  # of the warning's time. Ranks that still run then are killed, so that the job is requeued
MOST_IDLE_STARTS = 5  # in a row without a new checkpoint: the time limit is then too short to get anywhere


@dataclass
class Job:
    plan: Plan
    directory: Path  # where it was submitted from
    on_slurm: bool
    warning_seconds: int  # between SLURM's signal and the time limit
    sweep: Path | None = None  # the folder of the sweep that it belongs to
    idle_starts: int = 0

    def __call__(self) -> int:
        os.chdir(self.directory)
        show_logs()
        status = self._run()
        if self.sweep and self.on_slurm and Placement.current().number == 0:
            SweepRecord(self.sweep).report()
        if status and self.on_slurm:
            raise SystemExit(status)  # for SLURM's accounting and its mail
        return status

    def _run(self) -> int:
        # submitit's handler requeues on the spot, so it is called only once the ranks have saved.
        requeue: Callable[..., Any] = signal.getsignal(signal.SIGUSR2)  # type: ignore[assignment]
        before = find_last_checkpoint(self.plan.folder)
        try:
            return launch(self.plan, seconds_to_stop=SHARE_FOR_SAVING * self.warning_seconds)
        except UserError as error:
            log.error("%s", error)
            return 2
        except Stopped as stopped:
            number = stopped.signal
        self.idle_starts = self.idle_starts + 1 if find_last_checkpoint(self.plan.folder) == before else 0
        if number in REQUEUE_SIGNALS and Placement.current().number == 0:
            if self.plan.mode == "evaluation":
                log.error(
                    "the evaluation reached the time limit, and cannot continue where it was. Give a longer --time."
                )
                return 1
            if self.idle_starts >= MOST_IDLE_STARTS:
                log.error("%d starts in a row ended with no new checkpoint. Give a longer --time.", self.idle_starts)
                return 1
            requeue(signal.SIGUSR2, None)
        if self.on_slurm and (number in REQUEUE_SIGNALS or _in_grace_time()):
            # An exit would end the job as failed, before SLURM requeues it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            while True:
                signal.pause()
        return 128 + number

    def checkpoint(self) -> Any:
        """Tell submitit what the next start runs."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(replace(self))


def _in_grace_time() -> bool:
    """Return whether SLURM has announced a pre-emption that it has yet to carry out, or cannot say."""
    asked = ["squeue", "--noheader", "--Format=State,PreemptTime", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    rows = [line.split() for line in subprocess.run(asked, capture_output=True, text=True).stdout.splitlines()]
    return not rows or any(state == "RUNNING" and since != "N/A" for state, since in rows)
