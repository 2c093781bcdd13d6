"""A loader's worker processes: how many to start, and noticing when one dies."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from nnet import signals
from nnet.subprocesses import available_cores

T = TypeVar("T")

MAX_DEFAULT_WORKERS = 4


class WorkerDied(Exception):
    """Its message says how."""


def default_gpu_workers() -> int:
    """Leave one core to the rank. The ranks that torchrun or nnet starts share cores; srun's have their own."""
    cores = min(available_cores(), int(os.environ.get("SLURM_CPUS_PER_TASK") or available_cores()))
    return max(1, min(MAX_DEFAULT_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1) - 1))


class Workers:
    """Reports a dead worker only while a batch is awaited.

    torch raises wherever the main thread happens to be, such as inside the optimiser's step, and nothing could then
    be saved.
    """

    def __init__(self) -> None:
        self._processes: set[BaseProcess] = set()

    def start(self, loader: DataLoader[T]) -> Iterator[T]:
        before = set(multiprocessing.active_children())
        with signals.blocked(), _on_child_exit(signal.getsignal(signal.SIGCHLD)):  # which takes torch's handler out
            batches = iter(loader)
        started = set(multiprocessing.active_children()) - before
        self._processes = started or self._processes  # persistent workers are not started again
        return batches

    def next_batch(self, batches: Iterator[T]) -> T:
        if not self._processes:
            return next(batches)
        try:
            with _on_child_exit(self._check):  # a worker that died while sending would leave us waiting for ever
                self._check()
                return next(batches)
        except (RuntimeError, OSError, EOFError):  # torch, or its pipe, may notice first
            self._check()
            raise

    def _check(self, *_: object) -> None:
        for process in self._processes:
            if code := process.exitcode:
                raise WorkerDied(f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}")


@contextmanager
def _on_child_exit(handler: Callable[..., Any] | int | None) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGCHLD) is None:
        yield  # only the main thread may set a handler, and one that Python did not set cannot be put back
        return
    before = signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, before)
