"""Ranks as child processes that live and die together."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
from tqdm import tqdm

from nnet import signals
from nnet.cli.modes.run import run_mode
from nnet.cli.resolve import ResolvedCommand
from nnet.console import show_logs, silence_logs
from nnet.errors import UserError
from nnet.subprocesses import follow_parent
from nnet.training.distributed.context import LostContact

SECONDS_FOR_THE_CAUSE = 2.0  # after a rank reports broken connections, the one that broke them may still be dying
SECONDS_TO_EXIT = 10.0  # for a rank that has done its work

Ranks = dict[Connection, BaseProcess]


class Ending(NamedTuple):
    status: int = 0
    error: str = ""
    signal: int = 0  # one of the stop signals, if it ended the rank
    is_echo: bool = False  # of another rank's death


def spawn(command: ResolvedCommand, environments: Sequence[dict[str, str]], seconds_to_stop: float) -> int:
    """Run a rank in each environment. Return the exit status, or raise `Stopped`."""
    context = multiprocessing.get_context("spawn")
    threads = torch.get_num_threads() // (1 if "OMP_NUM_THREADS" in os.environ else len(environments))
    ranks: Ranks = {}
    with signals.blocked():  # SLURM's warning reaches every process, and this one would die of it
        resource_tracker.ensure_running()
    with signals.deferred():
        try:
            for variables in environments:
                receiver, sender = context.Pipe(duplex=False)
                arguments = command, variables | {"LOCAL_WORLD_SIZE": str(len(environments))}, max(threads, 1), sender
                process: BaseProcess = context.Process(None, _run_rank, f"rank {variables['RANK']}", arguments)
                with signals.blocked([signal.SIGINT]):  # or Ctrl-C would print a traceback from its imports
                    process.start()
                sender.close()
                ranks[receiver] = process
            ending = _supervise(ranks, seconds_to_stop)
        finally:
            for process in ranks.values():
                process.kill()
                process.join()
        stop = signals.received() or ending.signal
        if ending.error and not (stop and (ending.is_echo or ending.signal)):
            print(f"error: {ending.error}", file=sys.stderr)
        if ending.status and stop:
            raise signals.Stopped(stop)
        return ending.status


def _supervise(ranks: Ranks, seconds_to_stop: float) -> Ending:
    """Pass a stop signal on, and wait until every rank has ended or one has failed.

    A rank that fails stays alive until it is killed, so the others never report its broken connections as their own.
    """
    waiting = dict(ranks)
    endings = list[Ending]()
    passed_on = False
    deadline = math.inf
    while waiting and time.monotonic() < deadline:
        # A killed rank's pipe may be held open by its loader workers, so its exit status is polled as well.
        wait(list(waiting), timeout=0.05)
        if signals.received() and not passed_on:
            passed_on = True
            deadline = min(deadline, time.monotonic() + seconds_to_stop)
            _pass_on(signals.received(), waiting)
        ended = [receiver for receiver, process in waiting.items() if not process.is_alive() or receiver.poll()]
        endings += [_ending(receiver, waiting.pop(receiver)) for receiver in ended]
        if any(ending.error and not ending.is_echo for ending in endings):
            break
        if any(ending.is_echo for ending in endings):
            deadline = min(deadline, time.monotonic() + SECONDS_FOR_THE_CAUSE)
    if waiting and not any(ending.error for ending in endings):
        return Ending(1, f"the run did not stop within {seconds_to_stop:.0f} s. It continues from its last checkpoint.")
    if not any(ending.error for ending in endings):
        for process in ranks.values():
            process.join(SECONDS_TO_EXIT)
    return max(endings, key=lambda ending: (bool(ending.error), not ending.is_echo, ending.status))


def _pass_on(number: int, ranks: Ranks) -> None:
    for process in ranks.values():
        if process.is_alive() and process.pid:
            os.kill(process.pid, number)
            if number == signal.SIGINT:  # which a rank ignores until it trains
                process.terminate()


def _ending(receiver: Connection, process: BaseProcess) -> Ending:
    with suppress(EOFError):
        if receiver.poll():
            return receiver.recv()
    process.join()
    code = process.exitcode or 0
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    if code == -signal.SIGKILL:
        cause += ". That usually means that the memory ran out. Ask for more, or lower --micro_batch_budget"
    return Ending(1, f"{process.name} {cause}.", -code if -code in signals.STOP_SIGNALS else 0)


def _run_rank(command: ResolvedCommand, variables: dict[str, str], threads: int, parent: Connection) -> None:
    follow_parent()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Python reports as leaked if a rank is killed
    os.environ.update(variables)
    torch.set_num_threads(threads)
    if variables["RANK"] == "0":
        show_logs()
    else:
        silence_logs()
    try:
        run_mode(command, command.run_config())
        ending = Ending()
    except signals.Stopped as stopped:
        ending = Ending(128 + stopped.signal, signal=stopped.signal)
    except UserError as error:
        ending = Ending(2, str(error))
    except LostContact as error:
        ending = Ending(1, str(error), is_echo=True)
    except Exception:
        ending = Ending(1, f"rank {variables['RANK']} failed:\n{traceback.format_exc().rstrip()}")
    parent.send(ending)
    if ending.error:
        threading.Event().wait()
