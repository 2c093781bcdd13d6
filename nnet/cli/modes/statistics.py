"""`--mode compute_stats`: describe the structures of `--input`, or else of the config's datasets."""

from nnet.cli.modes.inputs import open_input
from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.models.atoms.base import AtomModel
from nnet.models.atoms.statistics_report import report
from nnet.training.checkpointing.run_folder import RunFolder


def check(command: ResolvedCommand, config: Config) -> None:
    _atom_model(config)


def run(command: ResolvedCommand, config: Config) -> None:
    model = _atom_model(config)
    datasets = open_input(command, config) if "input" in command.flags else config.all_sets
    if not datasets:
        config.require("training_dataset")
    unit = model.units.get(f"{model.target}_mae", "")
    report(datasets, model.network, model.target, unit, RunFolder(command.folder).results)


def _atom_model(config: Config) -> AtomModel:
    model = config.model
    if not isinstance(model, AtomModel):
        raise UserError(f"--mode compute_stats describes atomic structures, and {type(model).__name__} reads none.")
    return model
