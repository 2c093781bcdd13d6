"""Running a command on one process, or on several that live and die together."""

import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
import torch.distributed as dist

from nnet.children import follow_parent
from nnet.cli.arguments import Command
from nnet.cli.modes import checkpoint_to_score, datasets_of, run_mode
from nnet.cli.planning import Plan, make_plan
from nnet.console import show_logs, silence_logs
from nnet.errors import UserError
from nnet.training.loaders import size_of
from nnet.training.processes import get_open_port
from nnet.training.settings import whole_number


class Failure(NamedTuple):
    status: int
    message: str
    may_be_an_echo: bool = False  # of another rank's death, which breaks the connections of the rest


def launch(command: Command) -> int:
    show_logs()
    keep_freed_memory()
    plan, config = make_plan(command)
    _ = config.model, plan.settings(config)  # what can be refused is refused before any download or process starts
    if plan.mode == "evaluation":
        checkpoint_to_score(plan)
    world_size = _world_size(plan)
    if world_size == 1:
        run_mode(plan, config)
        return 0
    for name, dataset in datasets_of(plan.mode, config).items():
        size_of(dataset, f"the dataset '{name}'")  # downloads and converts, while no rank is waiting
    del config
    return _spawn(plan, world_size)


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, only to fault their pages in again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def _world_size(plan: Plan) -> int:
    gpus = 0 if plan.flags.get("cpu") else torch.cuda.device_count()
    world_size = whole_number("--world_size", plan.flags.get("world_size", max(gpus, 1)), 1)
    if plan.mode == "pass" or int(os.environ.get("WORLD_SIZE", 1)) > 1:  # another launcher started the processes
        return 1
    if 0 < gpus < world_size:
        raise UserError(f"--world_size is {world_size}, but there are {gpus} GPUs. Lower it, or pass --cpu.")
    if plan.flags.get("backend") == "nccl" and not gpus:
        raise UserError("--backend nccl needs GPUs, and this run has none. Use gloo.")
    return world_size


def _spawn(plan: Plan, world_size: int) -> int:
    context = multiprocessing.get_context("spawn")
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(get_open_port()), "WORLD_SIZE": str(world_size)}
    threads = torch.get_num_threads() // (1 if "OMP_NUM_THREADS" in os.environ else world_size)
    ranks: dict[Connection, BaseProcess] = {}
    try:
        for rank in range(world_size):
            receiver, sender = context.Pipe(duplex=False)
            variables = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process: BaseProcess = context.Process(
                target=_run_rank, args=(plan, variables, max(threads, 1), sender), name=f"rank {rank}"
            )
            process.start()
            sender.close()
            ranks[receiver] = process
        return _supervise(ranks)
    finally:
        for process in ranks.values():
            process.kill()
            process.join()


def _supervise(ranks: dict[Connection, BaseProcess]) -> int:
    """Wait for every rank's report, and stop at the first failure.

    A rank that fails stays alive until it is killed, so the others never report its broken connections as their own.
    """
    waiting = dict(ranks)
    while waiting:
        # A killed rank's pipe may be held open by its loader workers, so its exit status is polled as well.
        wait(list(waiting), timeout=1.0)
        ended = [receiver for receiver, process in waiting.items() if not process.is_alive() or receiver.poll()]
        failures = [failure for receiver in ended if (failure := _failure(receiver, waiting.pop(receiver)))]
        if failures:
            cause = min(failures, key=lambda failure: failure.may_be_an_echo)
            print(f"error: {cause.message}", file=sys.stderr)
            return cause.status
    for process in ranks.values():
        process.join()
    return 0


def _failure(receiver: Connection, process: BaseProcess) -> Failure | None:
    with suppress(EOFError):
        if receiver.poll():
            return receiver.recv()
    process.join()
    code = process.exitcode or 0
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return Failure(1, f"{process.name} {cause}.")


def _run_rank(plan: Plan, variables: dict[str, str], threads: int, parent: Connection) -> None:
    follow_parent()
    os.environ.update(variables)
    torch.set_num_threads(threads)
    keep_freed_memory()
    (show_logs if variables["RANK"] == "0" else silence_logs)()
    try:
        run_mode(plan, plan.run_config())
        dist.barrier()
        dist.destroy_process_group()
    except UserError as error:
        parent.send(Failure(2, str(error)))
    except Exception:
        parent.send(
            Failure(1, f"rank {variables['RANK']} failed:\n{traceback.format_exc().rstrip()}", may_be_an_echo=True)
        )
    else:
        parent.send(None)
        return
    threading.Event().wait()
