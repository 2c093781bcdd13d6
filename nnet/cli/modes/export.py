"""`--mode export`: a trained potential for LAMMPS."""

from nnet.cli.modes.restore import checkpoint_to_use, config_if_needed, trained_weights
from nnet.cli.resolve import ResolvedCommand
from nnet.experiments.config import Config
from nnet.models.importing import architecture_of
from nnet.safe_load import read_weights_file
from nnet.simulation.lammps.export import export, require_for_lammps
from nnet.training.checkpointing.run_folder import RunFolder, checkpoint_in
from nnet.training.distributed.context import DistributedContext


def check(command: ResolvedCommand, config: Config) -> None:
    require_for_lammps(config.model)


def run(command: ResolvedCommand, config: Config) -> None:
    model = require_for_lammps(config.model)
    is_chosen = "checkpoint" in command.flags or command.model_override
    path = checkpoint_to_use(command) if is_chosen else checkpoint_in(command.folder)  # the best, as a calculator takes
    with trained_weights(command, config, path):
        if DistributedContext.current().is_main:
            checkpoint = None if architecture_of(read_weights_file(path)) else path
            export(model, checkpoint, config_if_needed(config), RunFolder(command.folder).results / "export")
