"""Where `torchrun` or `srun` has put this process, as their environment variables tell."""

import os
import re
import socket
from dataclasses import dataclass

FIRST_PORT = 20_000
PORTS = 10_000  # so that all lie below those that Linux hands out by itself


def get_open_port() -> int:
    """Return a TCP port that is free on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class ClusterEnvironment:
    """This task among those that a launcher started together. A task is one copy of the command."""

    task_rank: int = 0
    num_tasks: int = 1
    local_rank: int = 0
    has_own_node: bool = True  # if so, it is ours to start a process per GPU
    address: str = "127.0.0.1"
    port: str | None = None

    @classmethod
    def current(cls) -> "ClusterEnvironment":
        given = os.environ
        if "RANK" in given and "WORLD_SIZE" in given:
            numbers = int(given["RANK"]), int(given["WORLD_SIZE"]), int(given.get("LOCAL_RANK", 0))
            return cls(*numbers, False, given.get("MASTER_ADDR", cls.address), given.get("MASTER_PORT", "29500"))
        # A batch script has SLURM_NTASKS but no step, and a shell from `srun --pty` is alone whatever its step says.
        tasks = int(given.get("SLURM_STEP_NUM_TASKS", 1))
        if tasks == 1 or "SLURM_PTY_PORT" in given:
            return cls()
        port = FIRST_PORT + (int(given["SLURM_JOB_ID"]) * 13 + int(given["SLURM_STEP_ID"])) % PORTS
        return cls(
            int(given["SLURM_PROCID"]),
            tasks,
            int(given["SLURM_LOCALID"]),
            tasks == int(given["SLURM_STEP_NUM_NODES"]),
            given.get("MASTER_ADDR") or first_host(given["SLURM_STEP_NODELIST"]),
            given.get("MASTER_PORT") or str(port),
        )

    def variables(self, processes: int = 1) -> list[dict[str, str]]:
        """Return torch.distributed's variables for each of this task's processes."""
        shared = {"MASTER_ADDR": self.address, "MASTER_PORT": self.port or str(get_open_port())}
        shared["WORLD_SIZE"] = str(self.num_tasks * processes)
        return [
            shared | {"RANK": str(self.task_rank * processes + each), "LOCAL_RANK": str(self.local_rank + each)}
            for each in range(processes)
        ]


def first_host(nodes: str) -> str:
    """Return "gpu007" for SLURM's "gpu[007-009,012],cpu1"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]
