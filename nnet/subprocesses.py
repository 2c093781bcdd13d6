"""Housekeeping for the processes that we start."""

import ctypes
import multiprocessing
import os
import platform
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from nnet.errors import UserError
from nnet.signals import STOP_SIGNALS

T = TypeVar("T")

# From malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, only to fault their pages in again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)


def in_parallel(function: Callable[..., T], *arguments: Sequence[Any]) -> Generator[T, None, None]:
    """Like `map`, on every core."""
    workers = min(available_cores(), len(arguments[0]))
    if workers <= 1 or multiprocessing.current_process().daemon:  # a loader worker may not have children
        yield from map(function, *arguments)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=follow_parent)
    try:
        yield from pool.map(function, *arguments)
    except BrokenProcessPool:
        raise UserError(
            "a process that converts data was killed, most likely for lack of memory. Ask for more memory, or for "
            "fewer cores, and run the command again. What has been converted is kept."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def follow_parent() -> None:
    """Leave Ctrl-C to the parent, and exit when it does, even if it is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Thread(target=wait, daemon=True).start()


def obey_only_parent() -> None:
    """In a process born with the stop signals blocked: exit when the parent terminates it, or is gone.

    Schedulers signal every process of a job, and a loader worker that died of that would fail its rank before it saves.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        while os.getppid() == parent.pid:
            sent = signal.sigtimedwait(STOP_SIGNALS, 0.5)
            if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == parent.pid:
                break
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
