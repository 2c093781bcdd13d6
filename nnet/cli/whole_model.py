"""Files that bring their own model, which then takes the place of the config's."""

import os
from pathlib import Path

from nnet.cli.arguments import Command
from nnet.cli.config import Config
from nnet.models.catalogue import missing_class
from nnet.models.importing import architecture_of
from nnet.training.checkpoints import read_checkpoint
from nnet.training.run_folder import RunFolder, checkpoint_in
from nnet.weights_file import read_weights_file


def whole_model(command: Command, folder: RunFolder, config: Config) -> Path | None:
    """Return an authors' file to score or predict with, or for predicting any checkpoint that is not this config's."""
    if command.mode not in ("evaluation", "prediction") or command.flags.get("no_strict"):
        return None
    predicting = command.mode == "prediction"
    if "checkpoint" in command.flags:
        path = folder.find(command.flags["checkpoint"])
        if architecture_of(read_weights_file(path)):
            return path
        if predicting and not missing_class((checkpoint := read_checkpoint(path))["architecture"]):
            same_task = checkpoint["architecture"]["name"] == config.model.blueprint()["name"]
            return None if same_task and checkpoint["options"] else path
    elif predicting and (source := command.options.get("pretrained")):
        run = folder.read_record()
        began_with = [each.get("options", {}).get("pretrained") for each in (run, run.get("remembered", {}))]
        if os.path.realpath(os.path.expanduser(source)) not in [
            os.path.realpath(os.path.expanduser(x)) for x in began_with if x
        ]:
            return checkpoint_in(source)
    return None
