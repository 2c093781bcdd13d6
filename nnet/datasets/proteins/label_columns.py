"""What the label columns of a table mean for each kind of task."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnet.datasets.proteins.label_cells import labels_in
from nnet.datasets.proteins.residue_labels import LISTED, UNKNOWN, UNLISTED, residue_row
from nnet.datasets.proteins.value_cells import answers_in, numbers_in, warn_of_measurements
from nnet.errors import UserError

log = logging.getLogger(__name__)

TO_REGRESS = "To predict a number, use configs/proteins/regress.py"
KINDS = ("classes", "numbers", "residues")

Rows = list[tuple[int, dict[str, str]]]  # each with its line


class Labelling(NamedTuple):
    """`fields` has what each row gives its `Entry`. They are empty for a row without a label."""

    fields: Sequence[Mapping[str, Any]]
    names: Sequence[str] | None = None  # of the labels, if those are not the classes that occur
    multi_label: bool = False
    needs_label: bool = True  # whether a row without one is left out
    unlisted: str | None = None  # the label of a residue that has no row


def _cells(rows: Rows, column: str) -> dict[int, str]:
    return {line: cells[column] for line, cells in rows}


def labelling(table: Path, rows: Rows, columns: Sequence[str], kind: str, names: Sequence[str]) -> Labelling:
    """Read a table with a row for each protein. `names` are the columns as the user spelt them."""
    if kind == "residues":
        if len(columns) > 1:
            raise UserError(f"residues have one column of labels, and column= names {len(columns)}. Give one.")
        strings = _cells(rows, columns[0]).values()
        letters = sorted({letter for each in strings for letter in each} - {UNKNOWN})
        return Labelling([{"letters": each} if each.strip(UNKNOWN) else {} for each in strings], letters)
    if kind == "numbers" or len(columns) > 1:
        values = _values(table, rows, columns, numbers_in if kind == "numbers" else answers_in)
        fields: list[dict[str, Any]] = [{"values": own} if set(own) != {None} else {} for own in values]
        for own in filter(None, fields if kind == "classes" else ()):
            own["labels"] = tuple(name for name, value in zip(names, own["values"], strict=True) if value)
        return Labelling(fields, names, multi_label=kind == "classes")
    labels = labels_in(table, columns[0], _cells(rows, columns[0]))
    multi_label = any(len(each) > 1 for each in labels)
    if not multi_label:
        warn_of_measurements(table, columns[0], {label for each in labels for label in each}, TO_REGRESS)
    return Labelling([{"labels": each} if each else {} for each in labels], None, multi_label, not multi_label)


def _values(
    table: Path, rows: Rows, columns: Sequence[str], read: Callable[..., list[float | None]]
) -> list[tuple[float | None, ...]]:
    by_column = [read(table, column, _cells(rows, column)) for column in columns]
    for column, values in zip(columns, by_column, strict=True):
        if set(values) == {None}:
            raise UserError(f"{table}: the column '{column}' is empty. Fill it, or name another with column=.")
    return list(zip(*by_column, strict=True))


def _label(cells: Mapping[str, str], column: str | None) -> str:
    """`none` is left as a class, since that is what residues outside a site are often called."""
    if column is None:
        return LISTED
    return UNKNOWN if cells[column] in ("NA", "nan", "NaN", "N/A", "#N/A", "<NA>") else cells[column]


def by_protein(
    table: Path, rows: Rows, file_column: str, residue_column: str, column: str | None, unlisted: str | None
) -> tuple[Rows, Labelling]:
    """Read a table with a row for each residue, and return one row for each file.

    A table with no labels, or only one, lists residues such as those of a binding site. The others are then negative.
    """
    groups: dict[str, Rows] = {}
    for line, cells in rows:
        groups.setdefault(cells[file_column], []).append((line, cells))
    merged = []
    fields = []
    for name, own in groups.items():
        protein = {file_column: name}
        for heading in ("split", "cluster"):
            stated = {cells[heading].lower(): (line, cells[heading]) for line, cells in own if cells.get(heading)}
            (line, first), *others = stated.values() or [(0, "")]
            if others:
                raise UserError(
                    f"{table}, lines {line} and {others[0][0]} give {name} two values of '{heading}'. Give one."
                )
            protein[heading] = first
        merged.append((own[0][0], protein))
        residues = (
            residue_row(table, line, cells.get("chain", ""), cells[residue_column], _label(cells, column))
            for line, cells in own
        )
        fields.append({"residue_rows": tuple(residues)})
    labels = {row.label for each in fields for row in each["residue_rows"]} - {"", UNKNOWN}
    warn_of_measurements(table, column or "", labels, "Give classes, since nnet predicts no numbers for residues")
    if unlisted is None and len(labels) == 1 and UNLISTED not in labels:
        unlisted = UNLISTED
    meaning = "are not trained on or scored. unlisted= gives them a label" if unlisted is None else f"are '{unlisted}'"
    log.info("%s: residues without a row %s.", table, meaning)
    return merged, Labelling(fields, sorted(labels if unlisted is None else {*labels, unlisted}), unlisted=unlisted)
