"""The processes that train a committee and run its dynamics.

Each has one thread, so no result depends on how many there are.
"""

import gc
import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch

from nnet import signals
from nnet.console import Progress
from nnet.errors import UserError
from nnet.simulation.active_learning.teacher import SECONDS_FOR_A_SIGNAL
from nnet.subprocesses import available_cores, follow_parent, keep_freed_memory

T = TypeVar("T")

MAX_WORKERS = 16


class Workers:
    """A process for each core, or one process on a GPU."""

    def __init__(self, device: str) -> None:
        is_cpu = device == "cpu"
        context = multiprocessing.get_context("fork" if is_cpu else "spawn")
        count = min(available_cores(), MAX_WORKERS) if is_cpu else 1
        self._others = set(multiprocessing.active_children())
        self._pool = ProcessPoolExecutor(count, context, initializer=_start)

    def map(self, title: str, unit: str, function: Callable[[Any], T], tasks: Sequence[Any]) -> list[T]:
        try:
            futures = [self._pool.submit(_work, function, task) for task in tasks]
            running = set(futures)
            with Progress(title, len(tasks), unit) as progress:
                while running:
                    done, running = wait(running, timeout=0.1, return_when=FIRST_COMPLETED)
                    signals.stop_if_asked()
                    for future in done:
                        future.result()
                        progress.update()
        except BrokenProcessPool:
            time.sleep(SECONDS_FOR_A_SIGNAL)
            signals.stop_if_asked()
            raise UserError(
                f"a process was killed while {title}, most likely for lack of memory. "
                "Ask for more memory, or for fewer cores, and go on with --load_last."
            ) from None
        return [future.result() for future in futures]

    def close(self) -> None:
        for process in set(multiprocessing.active_children()) - self._others:
            process.kill()
        self._pool.shutdown(cancel_futures=True)


def _start() -> None:
    follow_parent()
    keep_freed_memory()
    torch.set_num_threads(1)
    gc.freeze()  # so that the collection after each task is quick
    logger = logging.getLogger("nnet")  # a member's messages go to its own log.txt alone
    logger.handlers = [logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # without a terminal, it draws no progress bars


def _work(function: Callable[[Any], T], task: Any) -> T:
    try:
        return function(task)
    except signals.Stopped:
        os._exit(1)
    finally:
        gc.collect()  # a calculator deletes its unpacked kernels from the temporary folder only when it is collected
