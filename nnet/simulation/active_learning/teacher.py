"""Labelling frames in processes of their own, so that a teacher's crash or hang costs one frame."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from pathlib import Path

import ase

from nnet import signals
from nnet.console import Progress
from nnet.errors import UserError
from nnet.simulation.active_learning import teacher_process
from nnet.simulation.active_learning.store import Store, name_of
from nnet.subprocesses import available_cores

log = logging.getLogger(__name__)

PATIENCE = 20  # times the slowest frame so far
SHORTEST_LIMIT = 60.0  # seconds
FIRST_LIMIT = 24 * 3600.0  # seconds, while no frame has been timed
BUILDING_LIMIT = 1800.0  # seconds, to make the calculator
MAX_FAILURES_IN_A_ROW = 8
SECONDS_FOR_A_SIGNAL = 1.0  # what killed a teacher may be about to reach this process, and then no frame is at fault


@dataclass(frozen=True)
class Teacher:
    name: str
    source: str | bytes  # its name, or a pickle
    folders: Sequence[str]  # in which its modules are looked for
    python: str
    processes: int
    seconds: float | None  # for a frame. With None, the limit follows the frames so far


class TimeLimit:
    def __init__(self, teacher: Teacher, labels: Sequence[ase.Atoms]) -> None:
        self._fixed = teacher.seconds
        self._slowest: dict[int, float] = {}  # by the number of atoms
        for label in labels:
            if "seconds" in label.info:
                self.note(label, label.info["seconds"])

    def note(self, frame: ase.Atoms, seconds: float) -> None:
        self._slowest[len(frame)] = max(seconds, self._slowest.get(len(frame), 0))

    def of(self, frame: ase.Atoms) -> float:
        if self._fixed or not self._slowest:
            return self._fixed or FIRST_LIMIT
        # DFT's time grows with the cube of the atoms.
        expected = max(seconds * max(len(frame) / atoms, 1) ** 3 for atoms, seconds in self._slowest.items())
        return max(PATIENCE * expected, SHORTEST_LIMIT)


class _Process:
    def __init__(self, teacher: Teacher, log_file: Path | None) -> None:
        self.teacher = teacher
        self.log_file = log_file
        self.frame: ase.Atoms | None = None
        self.since = time.monotonic()
        self._is_building = True
        self.connection, theirs = Pipe()
        threads = {"OMP_NUM_THREADS": str(max(available_cores() // teacher.processes, 1))}
        with theirs, open(log_file or os.devnull, "ab") as output:
            self._process = subprocess.Popen(
                [teacher.python, teacher_process.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=(threads if teacher.processes > 1 else {}) | os.environ,
                start_new_session=True,
            )
        with suppress(OSError):  # `news` tells of its death
            self.connection.send((teacher.source, list(teacher.folders)))

    def begin(self, frame: ase.Atoms, store: Store) -> None:
        folder = store.work_folder_of(frame)
        folder.mkdir(parents=True, exist_ok=True)
        self.frame = frame
        self.since = time.monotonic()
        with suppress(OSError):
            self.connection.send([str(store.request_of(frame)), str(store.label_of(frame)), str(folder)])

    def news(self) -> tuple[str, str]:
        """Return "ready", "failed", "died" or nothing, with a cause. Raise if there is no calculator."""
        kind = cause = ""
        status = self._process.poll()  # before reading, so that its last message is not missed
        try:
            if self.connection.poll():
                kind, cause = self.connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
        if not kind and status is not None:
            time.sleep(SECONDS_FOR_A_SIGNAL)
            signals.stop_if_asked()
            kind = "broken" if self.frame is None else "died"
            cause = f"its process ended with {signal.strsignal(-status) if status < 0 else f'status {status}'}"
        if kind:
            self._is_building = kind == "failed"
        elif self._is_building and time.monotonic() - self.since > BUILDING_LIMIT:
            kind, cause = "broken", f"no answer in {BUILDING_LIMIT / 60:.0f} minutes"
        if kind == "failed":
            self.since = time.monotonic()
        if kind == "broken":
            output = f" Its output is in {self.log_file}." if self.log_file else ""
            raise UserError(
                f"cannot build the teacher {self.teacher.name} with {self.teacher.python}: {cause}. Give MODULE:NAME "
                f"of a class or function that returns an ASE calculator when called without arguments.{output}"
            )
        return kind, cause

    def close(self) -> None:
        if self.connection.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(teacher_process.SECONDS_TO_END)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()


def try_teacher(teacher: Teacher) -> None:
    """Build the calculator, and ask it nothing."""
    with closing(_Process(teacher, None)) as process:
        while not process.news()[0]:
            wait([process.connection], timeout=0.1)


def label_here(teacher: Teacher, frames: Sequence[ase.Atoms], store: Store, limit: TimeLimit) -> None:
    """Give each frame a label or a note of its failure."""
    waiting = list(reversed(frames))
    failures: list[ase.Atoms] = []  # in a row
    with ExitStack() as stack, Progress("labelling", len(frames), "frame") as progress:

        def start() -> _Process:
            return stack.enter_context(closing(_Process(teacher, store.teacher_log)))

        processes = [start() for _ in frames[: teacher.processes]]
        while progress.done < len(frames):
            wait([each.connection for each in processes], timeout=0.1)
            signals.stop_if_asked()
            for process in list(processes):
                kind, cause = process.news()
                frame = process.frame
                seconds = time.monotonic() - process.since
                if frame is not None and not kind and seconds > limit.of(frame):
                    kind, cause = "died", f"no answer in {seconds:.0f} s. teacher_minutes= sets this limit"
                if kind == "died":
                    process.close()
                    processes.remove(process)
                    processes += [start()] if waiting else []
                if kind and frame is not None:
                    process.frame = None
                    progress.update()
                    if _settle(frame, cause, store):
                        limit.note(frame, seconds)
                        failures.clear()
                    else:
                        failures.append(frame)
                    if len(failures) == MAX_FAILURES_IN_A_ROW:
                        raise failing_teacher(failures, store)
                if kind == "ready" and waiting:
                    process.begin(waiting.pop(), store)


def _settle(frame: ase.Atoms, cause: str, store: Store) -> bool:
    """Return whether the frame has its label."""
    with suppress(OSError):  # a folder with the teacher's files stays
        store.work_folder_of(frame).rmdir()
    if store.label_of(frame).exists():
        return True
    store.note_failure(frame, cause)
    log.warning("the teacher failed on frame %s, which is left out: %s.", name_of(frame), cause)
    return False


def failing_teacher(failures: Sequence[ase.Atoms], store: Store) -> UserError:
    """If the teacher has never worked, the fault is not the frames', so a resume asks for them again."""
    cause = store.failure_of(failures[-1]).read_text().strip()
    again = f" To ask for those frames again, first delete their .failed files in {store.labels}."
    if not any(store.labels.glob("*.extxyz")):
        again = ""
        for frame in failures:
            store.failure_of(frame).unlink()
    return UserError(
        f"the teacher failed on {len(failures)} frames in a row, last with: {cause}. "
        f"Its output is in {store.teacher_log}. Mend it, and go on with --load_last.{again}"
    )
