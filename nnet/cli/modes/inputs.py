"""Which datasets a mode works on."""

import logging
from collections.abc import Mapping

from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.models.registry import writer_class
from nnet.training.data.attributes import attributes_of
from nnet.training.distributed.context import DistributedContext
from nnet.training.evaluation import name_datasets
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)


def labelled_test_sets(config: Config) -> dict[str, Dataset]:
    test_sets = config.test_sets_as_scored
    with DistributedContext.current().main_first():
        labelled = {name: dataset for name, dataset in test_sets.items() if attributes_of(dataset).labelled}
    if unlabelled := [name for name in test_sets if name not in labelled]:
        log.info("No labels to score in %s. --mode prediction writes the predictions.", ", ".join(unlabelled))
    return labelled


def sets_to_score(command: ResolvedCommand, config: Config) -> Mapping[str, Dataset]:
    if "input" in command.flags:
        return open_input(command, config)
    datasets = config.validation_sets | labelled_test_sets(config)
    if not datasets:
        config.require("evaluation_dataset")
    return datasets


def open_input(
    command: ResolvedCommand, config: Config, to_relax: bool = False, **flags: object
) -> Mapping[str, Dataset]:
    """Open what `--input` names, in the way that the config reads its own data."""
    path = command.flags["input"]
    for name in ("test_dataset", "evaluation_dataset", "training_dataset"):
        for dataset in name_datasets(config.get(name), name).values():
            if inputs_at := attributes_of(dataset).inputs_at:
                return inputs_at(path, to_relax=to_relax)
    return writer_class(config.model).open_inputs(config.model, path, **flags)


def no_input(command: ResolvedCommand, config_name: str) -> UserError:
    return UserError(f"--mode {command.mode} has no input. Pass --input PATH, or give the config a {config_name}.")
