"""`--mode report`: one HTML page on a trained potential."""

from pathlib import Path

from nnet.cli.modes.inputs import sets_to_score
from nnet.cli.modes.restore import trained_weights
from nnet.cli.resolve import ResolvedCommand
from nnet.errors import whole_number
from nnet.experiments.config import Config
from nnet.models.atoms.force_field import require_force_field
from nnet.safe_load import read_weights_file
from nnet.simulation.report.build import write_report
from nnet.simulation.report.errors import curves
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.distributed.context import DistributedContext


def check(command: ResolvedCommand, config: Config) -> None:
    require_force_field(config.model, "--mode report")


def run(command: ResolvedCommand, config: Config) -> None:
    model = require_force_field(config.model, "--mode report")
    md_steps = whole_number("--md_steps", command.flags["md_steps"], 0) if "md_steps" in command.flags else None
    datasets = sets_to_score(command, config)
    with trained_weights(command, config) as weights:
        if DistributedContext.current().is_main:
            path = Path(weights["checkpoint"])
            planned_steps = (read_weights_file(path).get("training") or {}).get("total_steps")
            training = curves(RunFolder(path.parent).read_metrics(), weights["step"], planned_steps)
            write_report(model, datasets, training, weights, RunFolder(command.folder).results, md_steps)
