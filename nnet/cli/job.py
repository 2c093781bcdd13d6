"""What a submitted job does on each of its nodes."""

import logging
import os
import signal
import time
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
MOST_IDLE_STARTS = 5  # in a row without a new checkpoint: the time limit is then too short to get anywhere


@dataclass
class Job:
    plan: Plan
    directory: Path  # where it was submitted from
    on_slurm: bool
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
            return launch(self.plan)
        except UserError as error:
            log.error("%s", error)
            return 2
        except Stopped as stopped:
            number = stopped.signal
        self.idle_starts = self.idle_starts + 1 if find_last_checkpoint(self.plan.folder) == before else 0
        if number in REQUEUE_SIGNALS and Placement.current().number == 0:
            if self.idle_starts >= MOST_IDLE_STARTS:
                log.error("%d starts in a row ended with no new checkpoint. Give a longer --time.", self.idle_starts)
                return 1
            requeue(signal.SIGUSR2, None)
        while self.on_slurm:  # an exit would end the job as failed, while SLURM is requeueing or cancelling it
            time.sleep(1)
        return 128 + number

    def checkpoint(self) -> Any:
        """Tell submitit what the next start runs."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(replace(self))
