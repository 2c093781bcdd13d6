"""The processes of a run, and what they tell each other."""

import os
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

TIMEOUT = timedelta(hours=2)  # ranks wait for each other through compilation and uneven evaluations


def get_open_port() -> int:
    """Return a TCP port that is free on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def join_processes(cpu: bool = False, backend: str | None = None) -> torch.device:
    """Join the group that the launcher's environment variables describe, if any, and return this process's device."""
    device = torch.device("cpu")
    if not cpu and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group(backend or ("nccl" if device.type == "cuda" else "gloo"), timeout=TIMEOUT)
    return device


@cache
def _host_group(world: Any) -> Any:
    """Plain values travel over gloo, so that exchanging them never waits for a GPU."""
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=TIMEOUT)


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Processes":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
        return values

    def add_up(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Sum by name over the ranks. A rank may lack some names, or all."""
        totals: dict[str, Any] = {}
        for each in self.gather(dict(values)):
            add_into(totals, each)
        return totals

    def merge_buffers(self, buffers: Iterable[torch.Tensor]) -> None:
        """Give all ranks the same buffers: a flag raised on any rank holds, and other values are the main rank's."""
        if self.size == 1:
            return
        for buffer in buffers:
            merged = buffer.to(torch.uint8) if buffer.dtype == torch.bool else buffer.contiguous()
            if buffer.dtype == torch.bool:
                dist.all_reduce(merged, dist.ReduceOp.MAX)
            else:
                dist.broadcast(merged, 0)
            buffer.copy_(merged)


def add_into(totals: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        totals[name] = totals[name] + value if name in totals else value
