"""A loader's worker processes: how many to start, and noticing when one dies."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from nnet import signals
from nnet.errors import whole_number
from nnet.subprocesses import available_cores, obey_only_parent
from nnet.training.data.sources import Source
from nnet.training.settings import Settings

T = TypeVar("T")

MAX_DEFAULT_WORKERS = 4


class WorkerDied(Exception):
    """Its message says how."""

    def explained(self, continuing: str) -> str:
        return (
            f"a loader worker {self}, most likely for lack of memory. Ask for more memory, or for fewer workers "
            f"with -j, and {continuing}."
        )


def default_gpu_workers() -> int:
    """Leave one core to the rank. The ranks that torchrun or nnet starts share cores; srun's have their own."""
    cores = min(available_cores(), int(os.environ.get("SLURM_CPUS_PER_TASK") or available_cores()))
    return max(1, min(MAX_DEFAULT_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1) - 1))


def worker_count(source: Source, settings: Settings, on_gpu: bool) -> int:
    workers = settings.num_workers
    if workers is None:
        workers = source.attributes.num_workers
    if workers is None:  # on a CPU, workers would only take cores from the model
        workers = default_gpu_workers() if on_gpu else 0
    return min(whole_number("num_workers", workers, 0), source.max_workers)


def forking_loader(
    work: Any, tasks: Iterable[Any], workers: int, own_init: Callable[[int], None] | None = None, **options: Any
) -> DataLoader[Any]:
    """Return a loader of `work[task]` for each task, in order. `options` are those of `DataLoader`."""

    def start_worker(number: int) -> None:
        obey_only_parent()
        if own_init is not None:
            own_init(number)

    return DataLoader(
        work,
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        # Forked workers have the config's classes without importing anything.
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=start_worker,
        generator=torch.Generator(),
        **options,
    )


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
