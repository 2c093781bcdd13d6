"""`--mode prediction`: one loop for every kind of model, and the writer that each kind adapts."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from nnet.errors import UserError
from nnet.inference.runner import InferenceResults, InferenceRunner, NumberedSamples
from nnet.training.evaluation import evaluating
from nnet.training.optim.amp import autocast
from nnet.training.protocol import Dataset, TrainableModel, device_of

log = logging.getLogger(__name__)

PREDICTION = "prediction"  # the job's name in messages and in the results folder

M = TypeVar("M", bound=TrainableModel)


class PredictionWriter(Generic[M]):
    """Turns a model's predictions into files. This one serves any model, and writes a line of JSON per sample."""

    outputs: Sequence[str] = ("predictions.jsonl",)  # glob patterns of what `write` makes
    batch_size: int | None = None  # by default the dataset's
    flags: Sequence[str] = ()  # of the command line, which the two methods below take by name

    def __init__(self, model: M, runner: InferenceRunner) -> None:
        self.model = model
        self.runner = runner

    @staticmethod
    def default_inputs(model: M) -> Mapping[str, Dataset]:
        """Return what to predict without `--input`, if that is not the config's test set."""
        return {}

    @staticmethod
    def open_inputs(model: M, path: str | Path) -> Mapping[str, Dataset]:
        """Open `--input`, for a config whose datasets cannot."""
        raise UserError(f"{type(model).__name__} cannot open --input {path}. Give the config a test_dataset instead.")

    def prepare(self, number: int, sample: Any) -> Any:
        """Do to one sample what needs no device, as in a loader worker. The methods below get the result."""
        return sample

    def checked(self, samples: NumberedSamples) -> NumberedSamples:
        """Pass one dataset's samples on, warning of what is suspect."""
        return samples

    def records(self, numbers: Sequence[int], samples: list[Any]) -> list[Any]:
        """Predict one batch. Return a record per sample that JSON can hold, so that it survives an interruption."""
        rows = self.model.predictions(samples)
        return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in rows]

    def write(self, results: InferenceResults) -> None:
        """Write every dataset's records into `results.folder`."""
        with (results.folder / "predictions.jsonl").open("w") as file:
            for name in self.runner.datasets:
                file.writelines(json.dumps(record) + "\n" for record in results.records(name))


def write_predictions(writer: PredictionWriter[Any]) -> None:
    precision = writer.runner.settings.precision

    def records_of(batch: Mapping[int, Any]) -> list[Any]:
        nonlocal precision
        try:
            with autocast(device_of(writer.model), precision):
                return writer.records(list(batch), list(batch.values()))
        except TypeError as error:
            if precision != "bf16" or "BFloat16" not in str(error):
                raise
        log.warning("`predictions` gives bfloat16 to NumPy, which lacks it, so it runs in fp32. Call .float() first.")
        precision = "fp32"
        return records_of(batch)

    def predict(samples: NumberedSamples, batch_size: int) -> Iterator[tuple[int, Any]]:
        samples = writer.checked(samples)
        while batch := dict(islice(samples, writer.batch_size or batch_size)):
            yield from zip(batch, records_of(batch), strict=True)

    with evaluating(writer.model), writer.runner.run(PREDICTION, writer.prepare, predict, writer.outputs) as results:
        if results:
            writer.write(results)
