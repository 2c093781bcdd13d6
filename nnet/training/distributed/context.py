"""The process group of a run, and its collectives: all-gather, all-reduce, broadcast and barriers."""

import atexit
import logging
import os
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nnet.errors import UserError
from nnet.training.distributed.environment import ClusterEnvironment

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT = timedelta(hours=2)  # ranks wait for each other through compilation and uneven evaluations
PREPARATION_TIMEOUT = timedelta(days=7)
SHORT_MESSAGE = 512  # bytes


class SharedError(UserError):
    """An error that every rank raises between the same two steps, so that the run can still be saved."""


class LostContact(RuntimeError):
    """A collective failed. Often another rank has died or is stuck, and the cause is in that rank's output."""


def usable_gpus() -> int:
    """Count the GPUs, and refuse to go on if CUDA cannot start: the run would fall back to the CPU."""
    gpus = torch.cuda.device_count()  # asks the driver's management library, which also works with an old driver
    if gpus and not torch.cuda.is_available():
        raise UserError(
            f"{socket.gethostname()} has {gpus} GPU{'s' if gpus > 1 else ''}, but torch {torch.__version__} cannot "
            "start CUDA there. Usually the driver is too old: install a build of torch for the CUDA version that "
            "nvidia-smi shows. To run on the CPU, pass --cpu."
        )
    return gpus


def join_processes(cpu: bool = False, backend: str | None = None) -> torch.device:
    """Join the processes that a launcher started with this one, if any, and return this process's device."""
    device = torch.device("cpu")
    cluster = ClusterEnvironment.current()
    if not cpu and (gpus := usable_gpus()):
        # A scheduler may show each process only its own GPU.
        device = torch.device("cuda", cluster.local_rank % gpus)
        torch.cuda.set_device(device)
    elif not cpu and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        log.warning("SLURM gave this job GPUs, but torch %s sees none, so it runs on the CPU.", torch.__version__)
    if cluster.num_tasks > 1 and not dist.is_initialized():
        # Its functions take the group as a default argument, so a later import would keep the group alive for good.
        import_module("torch.distributed.nn.functional")
        os.environ.update(cluster.variables()[0])
        with _failures_explained(cluster.task_rank):
            dist.init_process_group(backend or ("nccl" if device.type == "cuda" else "gloo"), timeout=TIMEOUT)
        if dist.get_backend() == "gloo":  # after an error, NCCL might wait for the other ranks
            atexit.register(_end_groups)
    return device


def leave_processes() -> None:
    DistributedContext.current().barrier()
    _end_groups()


def _end_groups() -> None:
    """A thread of gloo that frees a tensor while Python shuts down aborts the process, so none may be left."""
    if dist.is_initialized():
        _host_group.cache_clear()
        _patient_group.cache_clear()
        dist.destroy_process_group()


@cache
def _host_group(world: Any) -> Any:
    """Plain values travel over gloo, so that exchanging them never waits for a GPU."""
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=TIMEOUT)


@cache
def _patient_group(world: Any) -> Any:
    """A barrier's own timeout holds on rank 0 alone. The other ranks wait as long as their group allows."""
    return dist.new_group(backend="gloo", timeout=PREPARATION_TIMEOUT)


@contextmanager
def _failures_explained(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # NCCL puts the cause on its last lines. What follows "Exception raised from" is a C++ stack.
        cause = " ".join(str(error).partition("Exception raised from")[0].split())
        hint = ""
        if "connectFullMesh" in cause or "Connection refused" in cause:
            hint = " If the nodes cannot reach each other, name their network interface in GLOO_SOCKET_IFNAME."
        raise LostContact(f"rank {rank} lost contact with the others ({cause}).{hint}") from error


@contextmanager
def _collective() -> Iterator[Any]:
    with _failures_explained(dist.get_rank()):
        yield _host_group(dist.group.WORLD)


@dataclass(frozen=True)
class DistributedContext:
    """Every rank must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def current(cls) -> "DistributedContext":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        # `all_gather_object` always takes two rounds, the first for the lengths. What a step sends fits in one.
        content = pickle.dumps(value)
        heads = self._gather_bytes(len(content).to_bytes(8) + content, 8 + SHORT_MESSAGE)
        longest = max(int.from_bytes(head[:8]) for head in heads)
        messages = [head[8:] for head in heads] if longest <= SHORT_MESSAGE else self._gather_bytes(content, longest)
        return [pickle.loads(message) for message in messages]

    def _gather_bytes(self, content: bytes, length: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(content[:length].ljust(length)), dtype=torch.uint8)
        everyones = mine.new_empty(self.world_size, length)
        with _collective() as group:
            dist.all_gather(list(everyones), mine, group=group)
        return [row.tobytes() for row in everyones.numpy()]

    def all_reduce_dict(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Sum by name over the ranks. A rank may lack some names, or all."""
        return sum_by_key(self.all_gather(dict(values)))

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Return the maximum of each number over the ranks."""
        if self.world_size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64)
        with _collective() as group:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=group)
        return values.tolist()

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def send_recv(self, partner: int, value: T) -> T:
        """Give a value to one rank, and return the one that it gives."""
        box = [value]
        with _collective() as group:
            if self.rank < partner:
                dist.send_object_list([value], partner, group)
            dist.recv_object_list(box, partner, group)
            if self.rank > partner:
                dist.send_object_list([value], partner, group)
        return box[0]

    def start_all_reduce_sum_(self, tensor: Tensor) -> Callable[[], None]:
        """Start summing in place. The tensor must be left alone until the function returned has been called."""
        if self.world_size == 1:
            return lambda: None
        with _collective():
            work = dist.all_reduce(tensor, async_op=True)

        def wait() -> None:
            with _collective():
                work.wait()

        return wait

    @torch.no_grad()
    def synchronize_(self, tensors: Iterable[Tensor]) -> None:
        """Give all ranks the same values: a flag raised on any rank holds, and other values are the main rank's."""
        for tensor in tensors if self.world_size > 1 else ():
            merged = tensor.to(torch.uint8) if tensor.dtype == torch.bool else tensor.contiguous()
            with _collective():
                if tensor.dtype == torch.bool:
                    dist.all_reduce(merged, dist.ReduceOp.MAX)
                else:
                    dist.broadcast(merged, 0)
            tensor.copy_(merged)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Let the main rank download and convert, for days if need be, before the others look."""
        self.long_barrier()  # the ranks make its group together, before the main one is busy
        if not self.is_main:
            self.long_barrier()
        yield
        if self.is_main:
            self.long_barrier()
        self.long_barrier()

    def long_barrier(self) -> None:
        if self.world_size > 1:
            with _failures_explained(self.rank):
                dist.monitored_barrier(_patient_group(dist.group.WORLD), PREPARATION_TIMEOUT)


def sum_by_key(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for part in parts:
        for name, value in part.items():
            totals[name] = totals[name] + value if name in totals else value
    return totals
