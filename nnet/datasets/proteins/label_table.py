"""A user's `labels.csv`, as a spreadsheet saves it. Labels are text: 1.10 is not 1.1."""

import csv
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

from nnet.datasets.proteins.entries import Entry, find_entries, without_duplicates, without_extension
from nnet.datasets.proteins.label_columns import Labelling, Rows, by_protein, labelling
from nnet.datasets.proteins.manifest import Manifest
from nnet.datasets.proteins.residue_labels import RESIDUE_COLUMNS
from nnet.datasets.tables import TableReader
from nnet.errors import UserError, first_line, suggestion

log = logging.getLogger(__name__)

PLAIN_FILE_COLUMNS = ("file", "filename", "file_name", "path")
FILE_COLUMNS = (*PLAIN_FILE_COLUMNS, "structure", "name", "id", "pdb", "pdb_id", "protein")
LABEL_COLUMNS = ("label", "labels", "class", "classes", "target")
OTHER_COLUMNS = ("split", "cluster", "chain", "")
AMINO_ACID_COLUMNS = ("resname", "resn", "residue_name", "amino_acid", "aa")  # for the reader of a table by residue
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
ONE_ROW = {
    "classes": "Give it one row, with ; between its labels",
    "numbers": "Average its replicates, or give each variant a structure file of its own",
    "residues": "Give it one row, or give each residue one, with a column 'residue'",
}
MAX_ABOVE_HEADER = 50  # rows
MAX_BYTES = 2**30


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


def read_table(
    table: Path, column: str | None, labelled: bool, kind: str = "classes", unlisted: str | None = None
) -> Manifest:
    """Read a table whose `column`, or several with commas between them, hold labels of a `kind`.

    Without `labelled` they are still read if the split has to be drawn, so that the same split is drawn either way.
    """
    rows = _rows(table, column)
    header = list(rows[0][1])
    states_split = any(cells.get("split") for _, cells in rows)
    find = _finder(table.parent)
    file_column = _file_column(table, rows, find)
    if not states_split:
        _warn_of_unread_split(table, rows, column)
    found_labels = Labelling([{}] * len(rows), needs_label=False)
    if labelled or not (states_split or {*header} <= {*FILE_COLUMNS, *OTHER_COLUMNS}):
        rows, found_labels = _labelled_rows(table, rows, file_column, column, kind, unlisted)

    sets = defaultdict(list)
    faults = defaultdict(list)
    errors: dict[str, str] = {}
    unlabelled = []
    lines: dict[tuple[str, str, str], int] = {}
    for (line, cells), own in zip(rows, found_labels.fields, strict=True):
        place = f"{table}, line {line}"
        name = cells[file_column]
        chain = cells.get("chain", "")
        split = SPLITS.get(cells["split"].lower() if states_split else "train")
        if split is None:
            raise UserError(f"{place}: the split is '{cells['split']}'. Write train, valid or test.")
        found = find(name)
        if len(found) > 1:
            raise UserError(f"{place}: '{name}' may be {found[0].name} or {found[1].name}. Write the whole path.")
        if not found:
            faults[split].append(f"{place}: there is no file '{name}'. Give its path from the table's folder.")
            if split != "train":  # scores on a part of the stated set would pass for those on the whole
                errors.setdefault(split, f"{faults[split][-1]} Or remove the row.")
            continue
        entry = found[0]._replace(**own, chain=chain, cluster=cells.get("cluster", ""))
        earlier = lines.setdefault((*_file_of(entry), chain), line)
        if earlier != line:
            raise UserError(f"{place}: {name} is on line {earlier} too. {ONE_ROW[kind]}.")
        if own or not found_labels.needs_label:
            sets[split].append(entry)
        elif labelled:
            faults[split].append(f"{place}: {name} has no label.")
        else:
            unlabelled.append(entry)
    if not sets:
        first = next(iter(faults.values()), [f"{table}: no row has a label."])[0]
        raise UserError(
            f"{first} None of the {len(rows):,} rows can be used. The files were looked for under '{file_column}', "
            f"of the columns {', '.join(filter(None, header))}."
        )
    if table.stem.lower() == "labels":  # a table of another name may well be one of several
        listed = {key[:2] for key in lines}
        unlabelled += [
            entry for entry in without_duplicates(find_entries(table.parent)) if _file_of(entry) not in listed
        ]
    faults["train"] += [f"{entry.origin} has no row in {table.name}." for entry in unlabelled if labelled]
    names = found_labels.names or sorted({x for entries in sets.values() for entry in entries for x in entry.labels})
    ordered = {name: sorted(entries) for name, entries in sets.items()}
    ordered |= {name: [] for name in errors if name not in sets}
    manifest = Manifest(ordered, names, found_labels.multi_label, states_split, faults, errors, unlabelled)
    return replace(manifest, table=table, kind=kind, unlisted=found_labels.unlisted)


def _labelled_rows(
    table: Path, rows: Rows, file_column: str, column: str | None, kind: str, unlisted: str | None
) -> tuple[Rows, Labelling]:
    """Return a row for each protein, and their labels."""
    header = list(rows[0][1])
    residue_column = next((name for name in RESIDUE_COLUMNS if name in header), None) if kind == "residues" else None
    if (
        residue_column
        and not column
        and {*header} <= {*FILE_COLUMNS, *OTHER_COLUMNS, *AMINO_ACID_COLUMNS, residue_column}
    ):
        return by_protein(table, rows, file_column, residue_column, None, unlisted)
    asked = _asked_columns(header, column)
    columns = [_label_column(table, header, each) for each in asked]
    log.info("%s: the files are in the column '%s', and the labels in '%s'.", table, file_column, "', '".join(columns))
    if residue_column and len(columns) == 1:
        return by_protein(table, rows, file_column, residue_column, columns[0], unlisted)
    if unlisted is not None:
        raise UserError(f"unlisted= is for a table with a row for each residue, and {table} has no column 'residue'.")
    found = labelling(table, rows, columns, kind, [name or own for name, own in zip(asked, columns, strict=True)])
    if not any(found.fields):
        raise UserError(f"{table}: the column '{columns[0]}' is empty. Fill it, or name another with column=.")
    return rows, found


def _asked_columns(header: Sequence[str], column: str | None) -> list[str | None]:
    """A comma parts several names, unless it is in a heading."""
    if not column or _column_name(column) in header:
        return [column]
    return list({_column_name(name): name.strip() for name in column.split(",") if name.strip()}.values()) or [column]


def read_inputs(table: Path, column: str | None, kind: str, unlisted: str | None) -> Manifest:
    """Read a table of proteins to predict, in its order. It may have labels, and its split does not matter."""
    rows = _rows(table, column, may_be_list=True)
    header = list(rows[0][1])
    find = _finder(table.parent)
    file_column = _file_column(table, rows, find)
    headings = [_column_name(name) for name in _asked_columns(header, column) if name] or LABEL_COLUMNS
    found_labels = Labelling([{}] * len(rows))
    filled = [any(cells.get(name) for _, cells in rows) for name in headings]
    has_labels = all(filled) if column else any(filled)
    if any(filled) and not has_labels:
        log.warning("%s lacks some of the columns %s, so its labels are not read.", table, column)
    if has_labels or (kind == "residues" and {*header} & {*RESIDUE_COLUMNS}):
        rows, found_labels = _labelled_rows(table, rows, file_column, column, kind, unlisted)
    entries: dict[str, Entry] = {}
    for (line, cells), own in zip(rows, found_labels.fields, strict=True):
        found = find(cells[file_column])
        if len(found) != 1:
            raise UserError(
                f"{table}, line {line}: {len(found) or 'no'} files are named '{cells[file_column]}'. "
                "Give its path from the table's folder, or remove the row."
            )
        entry = found[0]._replace(**own, chain=cells.get("chain", ""))
        if entries.setdefault(entry.label, entry) is not entry:
            log.warning("%s, line %d: %s has an earlier row, so this one is left out.", table, line, entry.label)
    names = found_labels.names or sorted({label for entry in entries.values() for label in entry.labels})
    manifest = Manifest({"input": list(entries.values())}, names, found_labels.multi_label)
    return replace(manifest, table=table, kind=kind, unlisted=found_labels.unlisted)


def _file_column(table: Path, rows: Rows, find: Callable[[str], list[Entry]]) -> str:
    """Of several headings that may stand over files, as in `name,pdb,label`, take the one that finds the most."""
    headings = [name for name in FILE_COLUMNS if name in rows[0][1]]
    if len(headings) == 1 or (headings[0] in PLAIN_FILE_COLUMNS and any(find(row[headings[0]]) for _, row in rows)):
        return headings[0]
    found = {name: [[_file_of(entry) for entry in find(row[name])] for _, row in rows] for name in headings}
    counts = {name: sum(map(bool, files)) for name, files in found.items()}
    best = max(headings, key=counts.__getitem__)
    if rivals := [name for name in headings if counts[name] == counts[best] and found[name] != found[best]]:
        log.warning(
            "%s: the columns '%s' and '%s' name different files, and the first is taken. Head the right one 'file'.",
            table,
            best,
            rivals[0],
        )
    return best


def _warn_of_unread_split(table: Path, rows: Rows, label_column: str | None) -> None:
    for name in rows[0][1]:
        splits = {SPLITS.get(row[name].lower()) for _, row in rows}
        if len(splits) > 1 and None not in splits and name != _column_name(label_column or ""):
            log.warning(
                "%s: the column '%s' is not read, and a split is drawn. To use it, head it 'split'.", table, name
            )


def _file_of(entry: Entry) -> tuple[str, str]:
    return os.path.realpath(entry.path), entry.member


def _column_name(heading: str) -> str:
    key = re.sub(r"[\s-]+", "_", heading.lstrip("#").strip().lower())
    return key.removesuffix("_id") if key in ("chain_id", "cluster_id") else key


def _rows(table: Path, label_column: str | None, may_be_list: bool = False) -> Rows:
    """Return the rows under the header, which is the first row of several cells to name a column of files.

    With `may_be_list`, that column may be the only one.
    """
    text = read_text(table)
    for separator, width in [*((each, 2) for each in ",;\t| "), *([(",", 1)] if may_be_list else [])]:
        reader = TableReader(text, separator, strict=True)
        header = None
        try:
            headers = (list(map(_column_name, cells)) for _, cells in islice(reader, MAX_ABOVE_HEADER))
            header = next(
                (keys for keys in headers if sum(map(bool, keys)) >= width and {*keys} & {*FILE_COLUMNS}), None
            )
            if header:
                _refuse_repeated(table, reader.line, header, label_column)
                return _rows_under(header, list(reader), table)
        except csv.Error as error:
            if header:
                raise UserError(f"{table}, line {reader.line}: {first_line(error)}. Check its quotes.") from None
    raise UserError(f"{table} has no header. Begin it with the line 'file,label', and give each structure a row.")


def _refuse_repeated(table: Path, line: int, header: Sequence[str], label_column: str | None) -> None:
    of_labels = (*LABEL_COLUMNS, *(_column_name(name or "label") for name in _asked_columns(header, label_column)))
    for name in filter(None, (*FILE_COLUMNS, *of_labels, *OTHER_COLUMNS)):
        if header.count(name) > 1:
            cure = "Keep one, with ; between several labels." if name in of_labels else "Remove or rename one."
            raise UserError(f"{table}, line {line} has two columns named '{name}'. {cure}")


def _rows_under(header: list[str], lines: list[tuple[int, list[str]]], table: Path) -> Rows:
    width = max(column for column, name in enumerate(header) if name) + 1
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


def _finder(folder: Path) -> Callable[[str], list[Entry]]:
    """Return a function that finds the entries that a row may mean.

    A row gives a path, or else the name of a file anywhere below the folder, perhaps without its extension.
    """

    @cache
    def index() -> dict[str, list[Entry]]:
        by_name = defaultdict(list)
        for entry in without_duplicates(find_entries(folder, with_aliases=True)):
            ends = {entry.name, entry.name.rpartition("/")[2]}
            for key in {form for end in ends for form in (end, end.removesuffix(".gz"), without_extension(end))}:
                by_name[key].append(entry)
                by_name["\0" + key.lower()].append(entry)  # chains a and A may differ, so the exact case comes first
        return by_name

    def find(name: str) -> list[Entry]:
        name = name.replace("\\", "/")
        if "\0" in name:
            return []
        if name and os.path.isfile(path := folder / os.path.expanduser(name)):
            return [Entry(Path(name).as_posix(), path)]
        entries = index().get(name) or index().get("\0" + name.lower(), [])
        if len(entries) > 1:  # links to one file are no ambiguity
            entries = list({_file_of(entry): entry for entry in reversed(entries)}.values())[::-1]
        return entries

    return find
