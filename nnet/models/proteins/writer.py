"""The files that `--mode prediction` writes for proteins."""

import base64
import csv
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from nnet.batch_size import DEFAULT_BATCH_SIZE
from nnet.datasets.proteins.entries import Entry, EntryReader
from nnet.datasets.proteins.files import residue_names
from nnet.datasets.proteins.protein_set import ProteinSet
from nnet.datasets.proteins.scored_structures import with_scores
from nnet.files import atomic_write
from nnet.inference.prediction import PREDICTION, PredictionWriter
from nnet.inference.runner import InferenceResults, InferenceRunner
from nnet.models.proteins.base import MAX_PREDICTED, ProteinInput, ProteinModel, as_sample
from nnet.models.proteins.residue_classifier import ResidueClassifier
from nnet.models.proteins.supervised import SupervisedProteinModel
from nnet.models.proteins.tables import TABLES, as_text
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.protocol import Dataset

EMBEDDINGS = "embeddings.npz"
TABLE = "predictions.csv"
STRUCTURES = "structures"
# The arrays of a record, with their types. All but the embedding have a column for each label.
ARRAYS = {"embedding": "<f4", "probabilities": "<f4", "residue_probabilities": "<f4", "values": "<f8", "truth": "<f8"}

Record = dict[str, Any]


class Prepared(NamedTuple):
    protein: ProteinInput
    truth: np.ndarray | None
    sequence: str
    entry: Entry | None  # where its file is, if it came from one of nnet's data sets


class ProteinWriter(PredictionWriter[ProteinModel]):
    outputs = (EMBEDDINGS, TABLE, STRUCTURES)

    def __init__(self, model: ProteinModel, runner: InferenceRunner) -> None:
        super().__init__(model, runner)
        self.budget = MicroBatchBudget(runner.settings.micro_batch_budget or MAX_PREDICTED, "residues")

    @staticmethod
    def open_inputs(model: ProteinModel, path: str | Path) -> Mapping[str, Dataset]:
        return {"input": ProteinSet.at(path, DEFAULT_BATCH_SIZE)}

    def prepare(self, number: int, sample: Any) -> Prepared:
        sample = as_sample(sample)
        truth = self.model._known_truth(sample) if isinstance(self.model, SupervisedProteinModel) else None
        protein = self.model._input_of(sample, str(number))
        letters = np.array(list("".join(protein.graph.chains)))[protein.graph.chain_places]
        return Prepared(protein, truth, "".join(letters), getattr(sample, "entry", None))

    def records(self, numbers: Sequence[int], samples: list[Prepared]) -> list[Record]:
        rows = self.model._predict_inputs([each.protein for each in samples], self.budget)
        records = []
        with EntryReader() as reader:
            for sample, row in zip(samples, rows, strict=True):
                row |= {} if sample.truth is None else {"truth": sample.truth}
                arrays = {key: row[key].astype(kind).tobytes() for key, kind in ARRAYS.items() if key in row}
                record: Record = {key: base64.b64encode(value).decode() for key, value in arrays.items()}
                if isinstance(self.model, ResidueClassifier):
                    record["residues"] = self._save_structure(sample, row["residue_scores"], reader)
                records.append({"name": sample.protein.name} | record)
        return records

    def _save_structure(self, sample: Prepared, scores: Sequence[float], reader: EntryReader) -> list[list[str]]:
        """Return each residue's chain, number and letter. Without a file, the residues are counted from 1."""
        if (entry := sample.entry) is None:
            return [["", str(number), letter] for number, letter in enumerate(sample.sequence, 1)]
        content = reader.read(entry)
        if scored := with_scores(content, entry.chain, scores):
            text, extension = scored
            parts = [part for part in PurePosixPath(entry.name).parts if part.strip("/.")]  # a name may lead anywhere
            name = "/".join(parts).removesuffix(".gz").removesuffix(extension)
            chain = f"_{entry.chain.replace('/', '_')}" if entry.chain else ""
            path = self.runner.staging(PREDICTION) / STRUCTURES / f"{name}{chain}{extension}"
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(text.encode())
        names = residue_names(content, entry.chain)
        return [[*name, letter] for name, letter in zip(names, sample.sequence, strict=True)]

    def _decoded(self, results: InferenceResults) -> Iterator[Record]:
        """Yield the records in input order, with arrays. Of several sets, each is a folder in the names."""
        sets = self.runner.datasets
        labels = len(getattr(self.model, "labels", ()))
        for name in sets:
            folder = f"{name}/" if len(sets) > 1 else ""
            for record in results.records(name):
                record["name"] = folder + record["name"].encode(errors="backslashreplace").decode()
                for key in ARRAYS.keys() & record.keys():
                    values = np.frombuffer(base64.b64decode(record[key]), ARRAYS[key])
                    record[key] = values if key == "embedding" else values.reshape(-1, labels)
                yield record

    def write(self, results: InferenceResults) -> None:
        with_truth = False
        with zipfile.ZipFile(results.folder / EMBEDDINGS, "w") as archive:  # as np.savez would, without holding all
            for record in self._decoded(results):
                with_truth |= "truth" in record
                with archive.open(f"{record['name']}.npy", "w") as member:
                    np.save(member, record["embedding"])
        for rows_of in (rows_of for task, rows_of in TABLES.items() if isinstance(self.model, task)):
            with (results.folder / TABLE).open("w", newline="", encoding="utf-8") as file:
                rows = rows_of(self.model, self._decoded(results), with_truth)
                csv.writer(file).writerows(map(as_text, row) for row in rows)
