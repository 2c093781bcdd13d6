"""A user's `labels.csv`, as a spreadsheet saves it. Labels are text: 1.10 is not 1.1."""

import csv
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from nnet.datasets.proteins.entries import Entry, find_entries, without_duplicates, without_extension
from nnet.datasets.proteins.manifest import Manifest
from nnet.datasets.tables import TableReader
from nnet.errors import UserError, first_line, suggestion

log = logging.getLogger(__name__)

FILE_COLUMNS = ("file", "filename", "file_name", "path", "structure", "name", "id", "pdb", "pdb_id", "protein")
LABEL_COLUMNS = ("label", "labels", "class", "classes", "target")
OTHER_COLUMNS = ("split", "cluster", "chain", "")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
MAX_ABOVE_HEADER = 50  # rows
MAX_BYTES = 2**30

Rows = list[tuple[int, dict[str, str]]]  # each with its line


def find_table(location: Path) -> Path | None:
    if location.is_dir():
        tables = (path for path in location.iterdir() if re.fullmatch(r"labels\.[ct]sv", path.name, re.IGNORECASE))
        return min(tables, default=None)
    return location if location.suffix.lower() in (".csv", ".tsv") else None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over 1 GiB, the most that is read. Remove the columns that are not needed.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def read_table(table: Path, column: str | None, labelled: bool) -> Manifest:
    """Read a table whose `column` holds the labels.

    Without `labelled` they are still read if the split has to be drawn, so that the same split is drawn either way.
    """
    rows = _rows(table)
    header = list(rows[0][1])
    states_split = any(cells.get("split") for _, cells in rows)
    file_column = next(name for name in FILE_COLUMNS if name in header)
    labels: list[tuple[str, ...]] = [()] * len(rows)
    if labelled or not (states_split or {*header} <= {*FILE_COLUMNS, *OTHER_COLUMNS}):
        column = _label_column(table, header, column)
        labels = _split_labels(table, rows, column)
        if not any(labels):
            raise UserError(f"{table}: the column '{column}' is empty. Fill it, or name another with column=.")
    multi_label = any(len(each) > 1 for each in labels)
    find = _finder(table.parent)
    needs_label = any(labels) and not multi_label

    sets = defaultdict(list)
    faults = defaultdict(list)
    unlabelled = []
    lines: dict[tuple[str, str, str], int] = {}
    for (line, cells), own in zip(rows, labels, strict=True):
        place = f"{table}, line {line}"
        name = cells[file_column].replace("\\", "/")
        chain = cells.get("chain", "")
        split = SPLITS.get(cells["split"].lower() if states_split else "train")
        if split is None:
            raise UserError(f"{place}: the split is '{cells['split']}'. Write train, valid or test.")
        found = find(name)
        if len(found) > 1:
            raise UserError(f"{place}: '{name}' may be {found[0].name} or {found[1].name}. Write the whole path.")
        if not found:
            faults[split].append(f"{place}: there is no file '{name}'. Give its path from the table's folder.")
            continue
        entry = found[0]._replace(labels=own, chain=chain, cluster=cells.get("cluster", ""))
        earlier = lines.setdefault((*_file_of(entry), chain), line)
        if earlier != line:
            raise UserError(f"{place}: {name} is on line {earlier} too. Give it one row, with ; between its labels.")
        if own or not needs_label:
            sets[split].append(entry)
        elif labelled:
            faults[split].append(f"{place}: {name} has no label.")
        else:
            unlabelled.append(entry)
    if not sets:
        raise UserError(
            f"none of the {len(rows):,} rows can be used. {next(iter(faults.values()), ['Check them.'])[0]}"
        )
    if table.stem.lower() == "labels":  # a table of another name may well be one of several
        listed = {key[:2] for key in lines}
        unlabelled += [
            entry for entry in without_duplicates(find_entries(table.parent)) if _file_of(entry) not in listed
        ]
    faults["train"] += [f"{entry.origin} has no row in {table.name}." for entry in unlabelled if labelled]
    names = sorted({label for entries in sets.values() for entry in entries for label in entry.labels})
    ordered = {name: sorted(entries) for name, entries in sets.items()}
    return Manifest(ordered, names, multi_label, states_split, faults, unlabelled)


def _file_of(entry: Entry) -> tuple[str, str]:
    return os.path.realpath(entry.path), entry.member


def _column_name(heading: str) -> str:
    key = re.sub(r"[\s-]+", "_", heading.lstrip("#").strip().lower())
    return key.removesuffix("_id") if key in ("chain_id", "cluster_id") else key


def _rows(table: Path) -> Rows:
    """Return the rows under the header, which is the first row of several cells to name a column of files."""
    text = read_text(table)
    for separator in ",;\t| ":
        reader = TableReader(text, separator, strict=True)
        header = None
        try:
            headers = (list(map(_column_name, cells)) for _, cells in islice(reader, MAX_ABOVE_HEADER))
            header = next((keys for keys in headers if sum(map(bool, keys)) > 1 and {*keys} & {*FILE_COLUMNS}), None)
            if header:
                return _rows_under(header, list(reader), table)
        except csv.Error as error:
            if header:
                raise UserError(f"{table}, line {reader.line}: {first_line(error)}. Check its quotes.") from None
    raise UserError(f"{table} has no header. Begin it with the line 'file,label', and give each structure a row.")


def _rows_under(header: list[str], lines: list[tuple[int, list[str]]], table: Path) -> Rows:
    width = max(column for column, name in enumerate(header) if name) + 1
    if twice := [name for name in (*FILE_COLUMNS, *LABEL_COLUMNS, "split") if header.count(name) > 1]:
        raise UserError(f"{table} has two columns named '{twice[0]}'. Keep one, with ; between several labels.")
    rows = []
    for line, cells in lines:
        if cells[0].startswith("#") or list(map(_column_name, cells)) == header:
            continue
        if any(cells[width:]):
            raise UserError(
                f"{table}, line {line} has more cells than the header. Put quotes around a cell with several labels."
            )
        rows.append((line, dict(zip(header[:width], cells + [""] * width, strict=False))))
    if not rows:
        raise UserError(f"{table} has only a header. Give each structure a row.")
    return rows


def _label_column(table: Path, header: Sequence[str], asked: str | None) -> str:
    found = [name for name in ([_column_name(asked)] if asked else LABEL_COLUMNS) if name in header]
    if not found:
        raise UserError(
            f"{table} has no column '{asked or 'label'}'.{suggestion(asked or 'label', header)} "
            f"Name the one that holds the labels with column=. It has: {', '.join(filter(None, header))}."
        )
    return found[0]


def _split_labels(table: Path, rows: Rows, column: str) -> list[tuple[str, ...]]:
    """Return each row's labels.

    A comma may be part of a name, so it separates labels only under a plural heading, and if no row has ; or |.
    """
    cells = {line: " ".join(row[column].split()) for line, row in rows}
    lines = [line for line, cell in cells.items() if "," in cell]
    is_plural = column in ("labels", "classes")
    separators = "[;|]"
    if is_plural and not any(re.search(separators, cell) for cell in cells.values()):
        separators = ","
        if lines and all(re.fullmatch(r"\d+,\d+", cells[line]) for line in lines):
            raise UserError(
                f"{table}, line {lines[0]}: '{cells[lines[0]]}' may be two labels, or one with a decimal comma. "
                "Put ; between two, or write the one with a point."
            )
    elif is_plural and lines:
        log.warning(
            "%s, line %d: the comma is taken as part of a label, since other rows have ; or |.", table, lines[0]
        )
    labels = [tuple(sorted({label.strip() for label in re.split(separators, cell)} - {""})) for cell in cells.values()]
    spellings: dict[str, str] = {}
    for label in sorted({label for own in labels for label in own}):
        other = spellings.setdefault(label.casefold(), label)
        if other != label:
            log.warning(
                "%s: '%s' and '%s' are taken as two labels. If they are one, spell it one way.", table, other, label
            )
    return labels


def _finder(folder: Path) -> Callable[[str], list[Entry]]:
    """Return a function that finds the entries that a row may mean.

    A row gives a path, or else the name of a file anywhere below the folder, perhaps without its extension.
    """

    @cache
    def index() -> dict[str, list[Entry]]:
        by_name = defaultdict(list)
        for entry in without_duplicates(find_entries(folder)):
            ends = {entry.name, entry.name.rpartition("/")[2]}
            for key in {form for end in ends for form in (end, end.removesuffix(".gz"), without_extension(end))}:
                by_name[key].append(entry)
                by_name["\0" + key.lower()].append(entry)  # chains a and A may differ, so the exact case comes first
        return by_name

    def find(name: str) -> list[Entry]:
        if name and (path := folder / Path(name).expanduser()).is_file():
            return [Entry(Path(name).as_posix(), path)]
        return index().get(name) or index().get("\0" + name.lower(), [])

    return find
