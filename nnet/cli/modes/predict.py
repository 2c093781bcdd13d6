"""`--mode prediction`: write the predictions for `--input` or the test sets."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnet.architecture import task_of
from nnet.cli.modes.inputs import no_input, open_input
from nnet.cli.modes.restore import committee_of, config_if_needed, inference_runner
from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.experiments.loading import load
from nnet.inference.prediction import PredictionWriter, write_predictions
from nnet.inference.runner import InferenceRunner
from nnet.models.registry import writer_class
from nnet.training.protocol import Dataset, device_of

log = logging.getLogger(__name__)


def check(command: ResolvedCommand, config: Config) -> None:
    _datasets(command, config)
    if (members := committee_of(command)) and task_of(config.model.architecture_spec()) != "force_field":
        raise UserError(
            f"{command.folder} holds a sweep, and only potentials form a committee. "
            f"Choose one of its runs, as in --callback_tag {members[0].parent.name}."
        )


def run(command: ResolvedCommand, config: Config) -> None:
    with inference_runner(command, config, _datasets(command, config), passes=1) as (runner, _):
        if members := committee_of(command):
            write_predictions(_committee_writer(members, config, runner))
        else:
            write_predictions(writer_class(config.model)(config.model, runner))


def _committee_writer(members: Sequence[Path], config: Config, runner: InferenceRunner) -> PredictionWriter[Any]:
    from nnet.simulation.committee_writer import CommitteeWriter

    log.info("Predicting with a committee of %d runs.", len(members))
    own_code = config_if_needed(config)
    models: list[Any] = [config.model, *(load(path, own_code).to(device_of(config.model)) for path in members[1:])]
    return CommitteeWriter(models, runner)


def _datasets(command: ResolvedCommand, config: Config) -> Mapping[str, Dataset]:
    writer = writer_class(config.model)
    flags = {name: command.flags[name] for name in ("frames", "resolution") if name in command.flags}
    if unused := [name for name in flags if name not in writer.flags]:
        raise UserError(f"--{unused[0]} is for renders of scenes. Leave it out.")
    if "input" in command.flags:
        return open_input(command, config, **flags)
    if datasets := writer.default_inputs(config.model, **flags) or config.test_sets:
        return datasets
    raise no_input(command, "test_dataset")
