"""A user's `labels.csv`, as a spreadsheet saves it. Labels are text: 1.10 is not 1.1."""

import csv
import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from nnet.datasets.proteins.entries import Entry, find_entries, without_extension, without_twins
from nnet.datasets.proteins.manifest import Manifest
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
    """`column` holds the labels. Even if they are not wanted, a split that has to be drawn follows from them."""
    rows = _rows(table)
    header, states_split = list(rows[0][1]), any(cells.get("split") for _, cells in rows)
    files = next(name for name in FILE_COLUMNS if name in header)
    labels: list[tuple[str, ...]] = [()] * len(rows)
    if labelled or not (states_split or {*header} <= {*FILE_COLUMNS, *OTHER_COLUMNS}):
        column = _label_column(table, header, column)
        labels = _split_labels(table, rows, column)
        if not any(labels):
            raise UserError(f"{table}: the column '{column}' is empty. Fill it, or name another with column=.")
    multi_label, find = any(len(each) > 1 for each in labels), _finder(table.parent)
    needs_label = any(labels) and not multi_label

    sets, faults, spare, lines = defaultdict(list), defaultdict(list), [], dict[tuple[str, str, str], int]()
    for (line, cells), own in zip(rows, labels, strict=True):
        place, name, chain = f"{table}, line {line}", cells[files].replace("\\", "/"), cells.get("chain", "")
        if (split := SPLITS.get(cells["split"].lower() if states_split else "train")) is None:
            raise UserError(f"{place}: the split is '{cells['split']}'. Write train, valid or test.")
        if len(found := find(name)) > 1:
            raise UserError(f"{place}: '{name}' may be {found[0].name} or {found[1].name}. Write the whole path.")
        if not found:
            faults[split].append(f"{place}: there is no file '{name}'. Give its path from the table's folder.")
            continue
        entry = found[0]._replace(labels=own, chain=chain, cluster=cells.get("cluster", ""))
        if (earlier := lines.setdefault((*_file_of(entry), chain), line)) != line:
            raise UserError(f"{place}: {name} is on line {earlier} too. Give it one row, with ; between its labels.")
        if own or not needs_label:
            sets[split].append(entry)
        elif labelled:
            faults[split].append(f"{place}: {name} has no label.")
        else:
            spare.append(entry)
    if not sets:
        raise UserError(
            f"none of the {len(rows):,} rows can be used. {next(iter(faults.values()), ['Check them.'])[0]}"
        )
    if table.stem.lower() == "labels":  # a table of another name may well be one of several
        listed = {key[:2] for key in lines}
        spare += [entry for entry in without_twins(find_entries(table.parent)) if _file_of(entry) not in listed]
    faults["train"] += [f"{entry.origin} has no row in {table.name}." for entry in spare if labelled]
    names = sorted({label for entries in sets.values() for entry in entries for label in entry.labels})
    ordered = {name: sorted(entries) for name, entries in sets.items()}
    return Manifest(ordered, names, multi_label, states_split, faults, spare)


def _file_of(entry: Entry) -> tuple[str, str]:
    return os.path.realpath(entry.path), entry.member


def _key(heading: str) -> str:
    key = re.sub(r"[\s-]+", "_", heading.lstrip("#").strip().lower())
    return key.removesuffix("_id") if key in ("chain_id", "cluster_id") else key


def _rows(table: Path) -> Rows:
    """Return the rows under the header, which is the first row of several cells to name a column of files."""
    text = read_text(table)
    for separator in ",;\t| ":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        filled = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip())
        header = None
        try:
            headers = (list(map(_key, cells)) for _, cells in islice(filled, MAX_ABOVE_HEADER))
            header = next((keys for keys in headers if sum(map(bool, keys)) > 1 and {*keys} & {*FILE_COLUMNS}), None)
            if header:
                return _under(header, list(filled), table)
        except csv.Error as error:
            if header:
                raise UserError(f"{table}, line {reader.line_num}: {first_line(error)}. Check its quotes.") from None
    raise UserError(f"{table} has no header. Begin it with the line 'file,label', and give each structure a row.")


def _under(header: list[str], lines: list[tuple[int, list[str]]], table: Path) -> Rows:
    width = max(place for place, name in enumerate(header) if name) + 1
    if twice := [name for name in (*FILE_COLUMNS, *LABEL_COLUMNS, "split") if header.count(name) > 1]:
        raise UserError(f"{table} has two columns named '{twice[0]}'. Keep one, with ; between several labels.")
    rows = []
    for line, cells in lines:
        if cells[0].startswith("#") or list(map(_key, cells)) == header:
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
    found = [name for name in ([_key(asked)] if asked else LABEL_COLUMNS) if name in header]
    if not found:
        raise UserError(
            f"{table} has no column '{asked or 'label'}'.{suggestion(asked or 'label', header)} "
            f"Name the one that holds the labels with column=. It has: {', '.join(filter(None, header))}."
        )
    return found[0]


def _split_labels(table: Path, rows: Rows, column: str) -> list[tuple[str, ...]]:
    """A comma may be part of a name, so it separates only under a plural heading, and where nothing else does."""
    cells, separators = {line: " ".join(row[column].split()) for line, row in rows}, "[;|]"
    if column in ("labels", "classes") and not any(re.search(separators, cell) for cell in cells.values()):
        separators, lines = ",", [line for line, cell in cells.items() if "," in cell]
        if lines and all(re.fullmatch(r"\d+,\d+", cells[line]) for line in lines):
            raise UserError(
                f"{table}, line {lines[0]}: '{cells[lines[0]]}' may be two labels, or one with a decimal comma. "
                "Put ; between two, or write the one with a point."
            )
    elif column in ("labels", "classes") and (lines := [line for line, cell in cells.items() if "," in cell]):
        log.warning(
            "%s, line %d: the comma is taken as part of a label, since other rows have ; or |.", table, lines[0]
        )
    labels = [tuple(sorted({label.strip() for label in re.split(separators, cell)} - {""})) for cell in cells.values()]
    spellings: dict[str, str] = {}
    for label in sorted({label for own in labels for label in own}):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            log.warning(
                "%s: '%s' and '%s' are taken as two labels. If they are one, spell it one way.", table, other, label
            )
    return labels


def _finder(folder: Path) -> Callable[[str], list[Entry]]:
    """A row gives a path, or else a name that only one file below the folder has, perhaps without its extension."""

    @cache
    def index() -> dict[str, list[Entry]]:
        by_name = defaultdict(list)
        for entry in without_twins(find_entries(folder)):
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
