"""The files that `--mode prediction` writes for proteins."""

import base64
import csv
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnet.batch_size import DEFAULT_BATCH_SIZE
from nnet.datasets.proteins.sets import ProteinSet
from nnet.inference.prediction import PredictionWriter
from nnet.inference.runner import InferenceResults, InferenceRunner
from nnet.models.proteins.base import MAX_PREDICTED, ProteinInput, ProteinModel
from nnet.models.proteins.classifier import ProteinClassifier
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.protocol import Dataset

EMBEDDINGS = "embeddings.npz"
LABELS = "predictions.csv"

Record = dict[str, Any]


class ProteinWriter(PredictionWriter[ProteinModel]):
    outputs = (EMBEDDINGS, LABELS)

    def __init__(self, model: ProteinModel, runner: InferenceRunner) -> None:
        super().__init__(model, runner)
        self.budget = MicroBatchBudget(runner.settings.micro_batch_budget or MAX_PREDICTED, "residues")

    @staticmethod
    def open_inputs(model: ProteinModel, path: str | Path) -> Mapping[str, Dataset]:
        return {"input": ProteinSet.at(path, DEFAULT_BATCH_SIZE)}

    def prepare(self, number: int, sample: Any) -> ProteinInput:
        return self.model._input_of(sample, str(number))

    def records(self, numbers: Sequence[int], samples: list[ProteinInput]) -> list[Record]:
        rows = self.model._predict_inputs(samples, self.budget)
        return [_encode(each.name, row) for each, row in zip(samples, rows, strict=True)]

    def write(self, results: InferenceResults) -> None:
        write_embeddings(_decode(results, self.runner.datasets), results.folder)
        if isinstance(self.model, ProteinClassifier):
            write_labels(_decode(results, self.runner.datasets), self.model, results.folder)


def _encode(name: str, row: Mapping[str, Any]) -> Record:
    arrays = {key: row[key].astype("<f4").tobytes() for key in ("embedding", "probabilities") if key in row}
    return {"name": name} | {key: base64.b64encode(value).decode() for key, value in arrays.items()}


def _decode(results: InferenceResults, sets: Collection[str]) -> Iterator[Record]:
    """Yield the records in input order, with arrays. Of several sets, each is a folder in the names."""
    for name in sets:
        folder = f"{name}/" if len(sets) > 1 else ""
        for record in results.records(name):
            file = folder + record.pop("name").encode(errors="backslashreplace").decode()
            yield {"name": file} | {key: np.frombuffer(base64.b64decode(text), "<f4") for key, text in record.items()}


def write_embeddings(rows: Iterator[Record], folder: Path) -> None:
    with zipfile.ZipFile(folder / EMBEDDINGS, "w") as archive:  # as np.savez would, without holding them all
        for row in rows:
            with archive.open(f"{row['name']}.npy", "w") as member:
                np.save(member, row["embedding"])


def write_labels(rows: Iterator[Record], model: ProteinClassifier, folder: Path) -> None:
    """Each row has a file's name, its predicted labels, and the probability of every label."""
    with (folder / LABELS).open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["file", "label", *(f"p({label})" for label in model.labels)])
        for row in rows:
            chosen = ";".join(model.chosen_labels(row["probabilities"]))
            table.writerow([_as_text(row["name"]), _as_text(chosen), *(f"{p:.6g}" for p in row["probabilities"])])


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas. A sign, alone or before a number, is none."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"[+-][\d.]*", cell)
    return f"'{cell}" if is_formula else cell
