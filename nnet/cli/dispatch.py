"""Choosing where a command runs: here, on a cluster, or as a sweep."""

from nnet.cli.arguments import Command
from nnet.cli.launch.local import launch
from nnet.cli.modes.table import refuse_early
from nnet.cli.resolve import make_plan
from nnet.cli.slurm.resources import Resources
from nnet.cli.slurm.submit import submit
from nnet.cli.sweep import sweep
from nnet.console import show_logs, silence_logs
from nnet.training.distributed.environment import Placement


def dispatch(command: Command) -> int:
    (silence_logs if Placement.current().number else show_logs)()
    resources = Resources.of(command.flags)
    if command.flags.get("sweep"):
        return sweep(command, resources)
    plan, config = make_plan(command)
    refuse_early(plan, config)
    return launch(plan, config) if resources is None else submit(plan, resources)
