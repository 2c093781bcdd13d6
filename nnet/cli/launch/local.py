"""Running a command on this machine: in this process, or in one per device."""

import math
import sys
from dataclasses import replace

from nnet.cli.launch.spawn import spawn
from nnet.cli.modes.run import run_mode
from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError, whole_number
from nnet.experiments.config import Config
from nnet.training.distributed.context import LostContact, usable_gpus
from nnet.training.distributed.environment import ClusterEnvironment


def launch(command: ResolvedCommand, config: Config | None = None, seconds_to_stop: float = math.inf) -> int:
    """Return the exit status, or raise `Stopped`. Without a `config`, even one rank gets a process of its own."""
    cluster = ClusterEnvironment.current()
    processes = _processes_here(command, cluster)
    if command.collects_labels and command.mode == "training":
        from nnet.cli.active_learning import collect_labels

        if not collect_labels(command, config or command.run_config()):
            return 0
        command = replace(command, flags=command.flags | {"load_last": True})  # an earlier run is out of the way
    if processes > 1 or config is None:
        return spawn(command, cluster.variables(processes), seconds_to_stop)
    try:
        run_mode(command, config)
    except LostContact as error:
        print(f"error: {error} If another rank failed first, the cause is in its output.", file=sys.stderr)
        return 1
    return 0


def _processes_here(command: ResolvedCommand, cluster: ClusterEnvironment) -> int:
    gpus = 0 if command.flags.get("cpu") or command.mode == "pass" else usable_gpus()
    default = cluster.num_tasks * (max(gpus, 1) if cluster.has_own_node else 1)
    world_size = whole_number("--world_size", command.flags.get("world_size", default), 1)
    if command.mode == "pass":
        return 1
    here, left_over = divmod(world_size, cluster.num_tasks)
    if left_over or (here > 1 and not cluster.has_own_node):
        raise UserError(
            f"--world_size is {world_size}, but the launcher started {cluster.num_tasks} tasks. Leave the flag out."
        )
    if 0 < gpus < here:
        raise UserError(f"--world_size asks for {here} GPUs here, but there are {gpus}. Lower it, or pass --cpu.")
    if command.flags.get("backend") == "nccl" and not gpus:
        raise UserError("--backend nccl needs GPUs, and this run has none. Use gloo.")
    return here
