"""`--mode report`: one HTML page on a trained potential, or on a model of proteins."""

from pathlib import Path

from nnet.cli.modes.inputs import sets_to_score
from nnet.cli.modes.restore import WeightsInfo, trained_weights
from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError, whole_number
from nnet.experiments.config import Config
from nnet.inference.curves import curves
from nnet.inference.html import Section
from nnet.safe_load import read_weights_file
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.distributed.context import DistributedContext


def check(command: ResolvedCommand, config: Config) -> None:
    if config.model._domain == "proteins":
        from nnet.models.proteins.report import require_labels

        require_labels(config.model)
        if "md_steps" in command.flags:
            raise UserError("--md_steps is for the report on a potential. Leave it out.")
    else:
        from nnet.models.atoms.force_field import require_force_field

        require_force_field(config.model, "--mode report")


def run(command: ResolvedCommand, config: Config) -> None:
    md_steps = whole_number("--md_steps", command.flags["md_steps"], 0) if "md_steps" in command.flags else None
    datasets = sets_to_score(command, config)
    folder = RunFolder(command.folder).results
    with trained_weights(command, config) as weights:
        if not DistributedContext.current().is_main:
            return
        if config.model._domain == "proteins":
            from nnet.models.proteins import report

            model = report.require_labels(config.model)
            training = _training(
                weights, *(["mae", "spearman"] if model.main_metric == "loss" else [model.main_metric])
            )
            report.write_report(model, datasets, training, weights, folder)
        else:
            from nnet.models.atoms.force_field import require_force_field
            from nnet.simulation.active_learning import scores, store
            from nnet.simulation.report.build import write_report

            potential = require_force_field(config.model, "--mode report")
            rounds = scores.sections(store.Store(Path(weights["checkpoint"]).parent))
            write_report(potential, datasets, [*rounds, _training(weights)], weights, folder, md_steps)


def _training(weights: WeightsInfo, *scores: str) -> Section:
    path = Path(weights["checkpoint"])
    planned_steps = (read_weights_file(path).get("training") or {}).get("total_steps")
    return curves(RunFolder(path.parent).read_metrics(), weights["step"], planned_steps, scores)
