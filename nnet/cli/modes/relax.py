"""`--mode relaxation`: relax the structures of `--input`, or else the config's."""

from collections.abc import Mapping

from nnet.cli.modes.inputs import no_input, open_input
from nnet.cli.modes.restore import inference_runner
from nnet.cli.resolve import ResolvedCommand
from nnet.experiments.config import Config
from nnet.models.atoms.force_field import require_force_field
from nnet.simulation.relaxation.relax import RelaxationSettings
from nnet.simulation.relaxation.writer import write_relaxations
from nnet.training.protocol import Dataset


def check(command: ResolvedCommand, config: Config) -> None:
    require_force_field(config.model, "relaxing")
    _settings(command)
    _datasets(command, config)


def run(command: ResolvedCommand, config: Config) -> None:
    model = require_force_field(config.model, "relaxing")
    settings = _settings(command)
    datasets = _datasets(command, config)
    with inference_runner(command, config, datasets, settings.steps // 2, vars(settings)) as (runner, weights):
        write_relaxations(model, runner, settings, weights)


def _settings(command: ResolvedCommand) -> RelaxationSettings:
    return RelaxationSettings(
        fmax=command.flags.get("fmax", RelaxationSettings.fmax),
        steps=command.flags.get("relaxation_steps", RelaxationSettings.steps),
        max_move=command.flags.get("max_move", RelaxationSettings.max_move),
        trajectories=command.flags.get("trajectories", RelaxationSettings.trajectories),
    )


def _datasets(command: ResolvedCommand, config: Config) -> Mapping[str, Dataset]:
    if "input" in command.flags:
        return open_input(command, config, to_relax=True)
    if datasets := config.relaxation_sets or config.test_sets:
        return datasets
    raise no_input(command, "relaxation_dataset")
