"""The rows of `predictions.csv` for each task. `truth` is as in `_truth_of`, or None for an input without labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnet.models.proteins.classifier import ProteinClassifier
from nnet.models.proteins.regressor import ProteinRegressor
from nnet.models.proteins.residue_classifier import ResidueClassifier

Record = Mapping[str, Any]


def as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas. A sign, alone or before a number, is none."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(
        r"[+-]([\d.]+(e[+-]\d+)?)?", cell
    )
    return f"'{cell}" if is_formula else cell


def _numbers(values: Sequence[float] | np.ndarray, digits: int = 6) -> list[str]:
    return ["" if np.isnan(value) else f"{value:.{digits}g}" for value in values]


def _true_labels(labels: Sequence[str], truth: np.ndarray) -> str:
    return ";".join(label for label, value in zip(labels, truth, strict=True) if value == 1)


def of_classifier(model: ProteinClassifier, records: Iterator[Record], with_truth: bool) -> Iterator[list[str]]:
    yield ["file", "label", *(f"p({label})" for label in model.labels), *(["true_label"] if with_truth else [])]
    for record in records:
        (probabilities,) = record["probabilities"]
        true = [_true_labels(model.labels, record["truth"][0]) if "truth" in record else ""] if with_truth else []
        yield [record["name"], ";".join(model.chosen_labels(probabilities)), *_numbers(probabilities), *true]


def of_regressor(model: ProteinRegressor, records: Iterator[Record], with_truth: bool) -> Iterator[list[str]]:
    yield ["file", *model.labels, *(f"true_{label}" for label in model.labels if with_truth)]
    for record in records:
        (truth,) = record.get("truth", [np.full(len(model.labels), np.nan)])
        yield [record["name"], *_numbers(record["values"][0], 8), *(_numbers(truth, 15) if with_truth else [])]


def of_residues(model: ResidueClassifier, records: Iterator[Record], with_truth: bool) -> Iterator[list[str]]:
    header = ["file", "chain", "residue", "amino_acid", "label", *(f"p({label})" for label in model.labels)]
    yield [*header, *(["true_label"] if with_truth else [])]
    for record in records:
        probabilities = record["residue_probabilities"]
        truths = record.get("truth", np.zeros_like(probabilities))
        for residue, own, truth in zip(record["residues"], probabilities, truths, strict=True):
            true = [_true_labels(model.labels, truth)] if with_truth else []
            yield [record["name"], *residue, model.labels[own.argmax()], *_numbers(own), *true]


TABLES: Mapping[type, Any] = {
    ProteinClassifier: of_classifier,
    ProteinRegressor: of_regressor,
    ResidueClassifier: of_residues,
}
