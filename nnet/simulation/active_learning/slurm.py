"""Labelling frames as an array of SLURM jobs, a frame in each."""

import getpass
import hashlib
import logging
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ase

from nnet import signals
from nnet.errors import UserError, first_line
from nnet.simulation.active_learning.store import Store, name_of
from nnet.simulation.active_learning.teacher import Teacher, TimeLimit, label_here

log = logging.getLogger(__name__)

MAX_ARRAY = 1000  # SLURM's default MaxArraySize is 1001
LONGEST_PAUSE = 60.0  # seconds between two looks at the queue


def label_on_slurm(teacher: Teacher, parameters: Mapping[str, Any], store: Store, limit: TimeLimit) -> None:
    """The jobs outlive this process. A resume finds them by their name, and waits for them."""
    name = _job_name(store)
    _wait_for(name)
    while frames := store.pending()[:MAX_ARRAY]:
        _submit(name, teacher, parameters, frames, store, limit)
        _wait_for(name)
        for frame in frames:
            if not store.is_settled(frame):
                store.note_failure(frame, f"its job ended without a result. See {store.path / 'slurm'}")
            if not store.label_of(frame).exists():
                cause = store.failure_of(frame).read_text().strip()
                log.warning("the teacher failed on frame %s, which is left out: %s.", name_of(frame), cause)


def refuse_live_jobs(store: Store) -> None:
    """They would write their labels into the run that takes this one's place."""
    name = _job_name(store)
    if (store.path / "slurm").exists() and shutil.which("squeue") and _queue(name).stdout.strip():
        raise UserError(
            f"the run in {store.path.parent} still has labelling jobs. Continue it with --load_last, "
            f"or cancel them with `scancel --name={name}`."
        )


def _job_name(store: Store) -> str:
    return f"nnet_labels_{hashlib.sha256(bytes(store.path.resolve())).hexdigest()[:12]}"


def _queue(name: str) -> subprocess.CompletedProcess[str]:
    asked = ["squeue", "--noheader", "--format=%i", f"--user={getpass.getuser()}", f"--name={name}"]
    return subprocess.run(asked, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def _job(teacher: Teacher, frame: ase.Atoms, store: Store, limit: TimeLimit) -> None:
    if not store.is_settled(frame):  # a requeued job may have finished before
        with signals.deferred():  # a pre-emption is no fault of the frame
            label_here(teacher, [frame], store, limit)


def _submit(
    name: str,
    teacher: Teacher,
    parameters: Mapping[str, Any],
    frames: Sequence[ase.Atoms],
    store: Store,
    limit: TimeLimit,
) -> None:
    import submitit

    executor = submitit.SlurmExecutor(store.path / "slurm")
    others = {key.replace("-", "_"): value for key, value in parameters.items()}
    # Without srun the job runs once, and the teacher's own command can start its MPI ranks.
    executor.update_parameters(
        job_name=name,
        time=others.pop("time", None),
        wckey=None,
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters=others,
    )
    try:
        with submitit.helpers.clean_env(), executor.batch():  # this process may itself be a job's
            jobs = [executor.submit(_job, teacher, frame, store, limit) for frame in frames]
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"SLURM refused the teacher's jobs: {first_line(error)}. Check teacher_slurm=.") from None
    log.info("Submitted %d frames to SLURM, as job %s.", len(jobs), jobs[0].job_id.partition("_")[0])


def _wait_for(name: str) -> None:
    pause = 1.0
    while True:
        answer = _queue(name)
        if answer.returncode:
            log.warning("squeue failed, and will be asked again: %s", answer.stderr.strip())
        elif not answer.stdout.strip():
            return
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline:
            signals.stop_if_asked()
            time.sleep(0.1)
        pause = min(1.5 * pause, LONGEST_PAUSE)
