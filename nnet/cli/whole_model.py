"""Files that bring their own model, which then takes the place of the config's."""

import os
from pathlib import Path

from nnet.cli.arguments import Command
from nnet.experiments.config import Config
from nnet.models.importing import architecture_of
from nnet.models.registry import missing_class
from nnet.safe_load import read_weights_file
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.checkpointing.run_folder import RunFolder, checkpoint_in


def authors_file(command: Command, folder: RunFolder) -> Path | None:
    """Return the file of a network's authors that `-i` names, to score it or to predict with it."""
    if command.mode in ("evaluation", "prediction") and "checkpoint" in command.flags:
        path = folder.find(command.flags["checkpoint"])
        return path if architecture_of(read_weights_file(path)) else None
    return None


def whole_model(command: Command, folder: RunFolder, config: Config) -> Path | None:
    """Return such a file, or for predicting any checkpoint that this config did not make."""
    if (path := authors_file(command, folder)) or command.mode != "prediction" or command.flags.get("no_strict"):
        return path
    if "checkpoint" in command.flags:
        checkpoint = read_checkpoint(path := folder.find(command.flags["checkpoint"]))
        its_own = checkpoint["options"] and checkpoint["options"].keys() <= config.options.declared.keys()
        its_own = its_own and checkpoint["architecture"]["name"] == config.model.architecture_spec()["name"]
        return None if its_own or missing_class(checkpoint["architecture"]) else path
    if source := command.options.get("pretrained"):
        run = folder.read_record()
        began_with = [each.get("options", {}).get("pretrained") for each in (run, run.get("remembered", {}))]
        if os.path.realpath(os.path.expanduser(source)) not in [
            os.path.realpath(os.path.expanduser(x)) for x in began_with if x
        ]:
            return checkpoint_in(source)
    return None
