"""The files that `--mode prediction` writes for proteins."""

import base64
import csv
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnet.inference.runner import InferenceResults

EMBEDDINGS, LABELS = OUTPUTS = "embeddings.npz", "predictions.csv"

Record = dict[str, Any]


def record_of(name: str, row: Mapping[str, Any]) -> Record:
    arrays = {key: row[key].astype("<f4").tobytes() for key in ("embedding", "probabilities") if key in row}
    return {"name": name} | {key: base64.b64encode(value).decode() for key, value in arrays.items()}


def records(finished: InferenceResults, sets: Collection[str]) -> Iterator[Record]:
    """Yield them in input order, with arrays. Of several sets, each is a folder in the names."""
    for name in sets:
        for record in finished.records(name):
            file = f"{name}/" * (len(sets) > 1) + record.pop("name").encode(errors="backslashreplace").decode()
            yield {"name": file} | {key: np.frombuffer(base64.b64decode(text), "<f4") for key, text in record.items()}


def write_embeddings(rows: Iterator[Record], folder: Path) -> None:
    with zipfile.ZipFile(folder / EMBEDDINGS, "w") as archive:  # as np.savez would, without holding them all
        for row in rows:
            with archive.open(f"{row['name']}.npy", "w") as member:
                np.save(member, row["embedding"])


def write_labels(rows: Iterator[tuple[str, Sequence[str], np.ndarray]], labels: Sequence[str], folder: Path) -> None:
    """Each row has a file's name, its predicted labels, and the probability of every label."""
    with (folder / LABELS).open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["file", "label", *(f"p({label})" for label in labels)])
        for name, chosen, probabilities in rows:
            table.writerow([_as_text(name), _as_text(";".join(chosen)), *(f"{p:.6g}" for p in probabilities)])


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas. A sign, alone or before a number, is none."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"[+-][\d.]*", cell)
    return f"'{cell}" if is_formula else cell
