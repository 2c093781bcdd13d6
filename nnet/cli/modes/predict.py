"""`--mode prediction`: write the predictions for `--input` or the test sets."""

from collections.abc import Mapping

from nnet.cli.modes.inputs import no_input, open_input
from nnet.cli.modes.restore import inference_runner
from nnet.cli.resolve import ResolvedCommand
from nnet.experiments.config import Config
from nnet.inference.prediction import write_predictions
from nnet.models.registry import writer_class
from nnet.training.protocol import Dataset


def check(command: ResolvedCommand, config: Config) -> None:
    _datasets(command, config)


def run(command: ResolvedCommand, config: Config) -> None:
    with inference_runner(command, config, _datasets(command, config), passes=1) as (runner, _):
        write_predictions(writer_class(config.model)(config.model, runner))


def _datasets(command: ResolvedCommand, config: Config) -> Mapping[str, Dataset]:
    if "input" in command.flags:
        return open_input(command, config)
    if datasets := writer_class(config.model).default_inputs(config.model) or config.test_sets:
        return datasets
    raise no_input(command, "test_dataset")
