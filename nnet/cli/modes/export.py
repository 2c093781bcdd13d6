"""`--mode export`: a trained potential for LAMMPS, or a scene's mesh and point cloud."""

from pathlib import Path

from nnet.cli.modes.restore import checkpoint_to_use, config_if_needed, trained_weights
from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.models.importing import architecture_of
from nnet.safe_load import read_weights_file
from nnet.training.checkpointing.run_folder import RunFolder, checkpoint_in
from nnet.training.distributed.context import DistributedContext


def check(command: ResolvedCommand, config: Config) -> None:
    if config.model._domain == "scenes":
        from nnet.models.scenes.export import require_for_export

        require_for_export(config.model, command.flags.get("input"))
    else:
        from nnet.simulation.lammps.export import require_for_lammps

        require_for_lammps(config.model)
        if "input" in command.flags:
            raise UserError("the export of a potential takes no --input. Leave it out.")


def run(command: ResolvedCommand, config: Config) -> None:
    is_chosen = "checkpoint" in command.flags or command.model_override
    path = checkpoint_to_use(command) if is_chosen else checkpoint_in(command.folder)  # the best, as a calculator takes
    folder = RunFolder(command.folder).results / "export"
    with trained_weights(command, config, path):
        if not DistributedContext.current().is_main:
            return
        if config.model._domain == "scenes":
            from nnet.models.scenes.export import export_geometry

            export_geometry(config.model, command.flags.get("input"), config.get("training_dataset"), folder)
        else:
            _export_potential(config, path, folder)


def _export_potential(config: Config, path: Path, folder: Path) -> None:
    from nnet.simulation.lammps.export import export, require_for_lammps

    checkpoint = None if architecture_of(read_weights_file(path)) else path
    export(require_for_lammps(config.model), checkpoint, config_if_needed(config), folder)
