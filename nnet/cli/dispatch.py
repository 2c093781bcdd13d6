"""Choosing where a command runs: here, on a cluster, or as a sweep."""

from nnet.cli.arguments import Command
from nnet.cli.launch.local import launch
from nnet.cli.modes.run import refuse_early
from nnet.cli.resolve import resolve
from nnet.cli.slurm.resources import Resources
from nnet.cli.slurm.submit import submit
from nnet.cli.sweep import sweep
from nnet.console import show_logs, silence_logs
from nnet.training.distributed.environment import ClusterEnvironment


def dispatch(command: Command) -> int:
    if ClusterEnvironment.current().task_rank == 0:
        show_logs()
    else:
        silence_logs()
    resources = Resources.of(command.flags)
    if command.flags.get("sweep"):
        return sweep(command, resources)
    resolved, config = resolve(command)
    refuse_early(resolved, config)
    if resolved.collects_labels and command.mode == "training" and "load_last" not in command.flags:
        from nnet.cli.active_learning import as_new_or_resumed

        resolved = as_new_or_resumed(resolved)
    return launch(resolved, config) if resources is None else submit(resolved, resources)
