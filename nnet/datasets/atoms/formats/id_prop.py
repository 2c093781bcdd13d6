"""CGCNN's layout: a folder of CIFs, and `id_prop.csv` with a row of a name and its numbers for each."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from nnet.datasets.atoms.formats.ase_files import read_cif
from nnet.datasets.atoms.formats.base import Format, open_text, reading
from nnet.datasets.atoms.frame import Frame, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys, find_value
from nnet.datasets.tables import TableReader
from nnet.errors import UserError

TARGET = "target"  # stands for the first column of numbers
MAX_COLUMNS_SEARCHED = 20  # for the names
_CIF = re.compile(r"\.cif(\.(gz|bz2|xz))?$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|[-+]?inf", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]  # each with its line number


def is_table(path: Path) -> bool:
    return re.fullmatch(r"id_prop\.[ct]sv(\.(gz|bz2|xz))?", path.name, re.IGNORECASE) is not None


def is_cif(path: Path) -> bool:
    return _CIF.search(path.name) is not None


def files_of(table: Path) -> list[Path]:
    return [table, *sorted(filter(is_cif, table.parent.iterdir()))]


def read_table(table: Path, keys: LabelKeys) -> Iterator[Frame]:
    cifs = {_CIF.sub("", path.name): path for path in files_of(table)[1:]}
    with reading(table), open_text(table) as file:
        rows = list(_values_by_name(file.read(), cifs))
    for name, values in rows:
        # A single column with no header is whatever the user calls it.
        unnamed = keys.is_property and list(values) == [TARGET]
        with reading(cifs[name]):
            atoms = read_cif(cifs[name])[0]
            atoms.info = {name: value for name, value in values.items() if value is not None}
            frame = frame_from_atoms(atoms, replace(keys, energy=TARGET) if unnamed else keys)
        frame.name = name
        frame.target = find_value(values, TARGET)
        yield frame


def _values_by_name(text: str, cifs: Mapping[str, Path]) -> Iterator[tuple[str, dict[str, float | None]]]:
    """Yield the name of each row's CIF, and its numbers by the headings of their columns."""
    rows = _parse_rows(text, cifs)
    first = next(row for row, (_, cells) in enumerate(rows) if _name(cells) in cifs)
    # Above the first known name lie a title and a header, or rows whose file is missing.
    while first and any(map(_NUMBER.fullmatch, rows[first - 1][1][1:])):
        first -= 1
    header = rows[first - 1][1][1:] if first and len(rows[first - 1][1]) >= len(rows[first][1]) else []
    all_columns = range(max(len(cells) for _, cells in rows[first:]) - 1)
    cells_by_column = [
        [(cells[1:] + [""] * len(all_columns))[column] for _, cells in rows[first:]] for column in all_columns
    ]
    numeric = [column for column in all_columns if any(map(_NUMBER.fullmatch, cells_by_column[column]))]
    if not numeric:
        raise UserError("no column of numbers follows the names. Write rows such as '1000041,1.25'.")
    for row, (line, cells) in enumerate(rows[first:]):
        name = _name(cells)
        if name not in cifs:
            raise UserError(f"line {line}: there is no {name}.cif beside it. Add the file, or remove the line.")
        if not header and len(cells) != len(rows[first][1]):  # a decimal comma between commas, say
            raise UserError(
                f"line {line} has {len(cells) - 1} values, and line {rows[first][0]} has {len(rows[first][1]) - 1}. "
                "Give each row as many, with a point as the decimal mark."
            )
        numbers = {column: _number(cells_by_column[column][row], line) for column in numeric}
        named = {header[column]: numbers[column] for column in numeric if column < len(header) and header[column]}
        named = named or {f"column{column + 2}": numbers[column] for column in numeric if len(numeric) > 1}
        yield name, named if find_value(named, TARGET) is not None else named | {TARGET: numbers[numeric[0]]}


def _parse_rows(text: str, cifs: Mapping[str, Path]) -> Rows:
    """Return the numbered rows with their names first, by the separator under which most rows name a file."""
    best: tuple[int, Rows, int] = 0, [], 0
    for separator in ";\t|, ":  # a comma last, since beside the others it is a decimal mark
        rows = list(TableReader(text, separator))
        if rows:
            _, top = rows[0]
            if top[0].startswith("#"):  # NumPy writes its header as a comment
                top[:] = filter(None, [top[0].lstrip("# "), *top[1:]])
        rows = [(line, cells) for line, cells in rows if not "".join(cells[:1]).startswith("#")]
        for column in range(min(MAX_COLUMNS_SEARCHED, max((len(cells) for _, cells in rows), default=0))):
            found = sum(_name(cells[column:]) in cifs for _, cells in rows if len(cells) > 1)
            best = max(best, (found, rows, column), key=lambda each: each[0])
    found, rows, column = best
    if not found:
        raise UserError("no row has the name of a CIF beside it and a number. Write rows such as '1000041,1.25'.")
    return [(line, cells[column:] + cells[:column]) for line, cells in rows]


def _name(cells: list[str]) -> str:
    return _CIF.sub("", "".join(cells[:1]))


def _number(text: str, line: int) -> float | None:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"line {line}: the comma in '{text}' may mark thousands or decimals. Write it with a point.")
    if text and not _NUMBER.fullmatch(text):
        raise UserError(f"line {line}: '{text}' is not a number. Correct it, or leave the cell empty.")
    return float(text.replace(",", ".")) if text else None


FORMAT = Format("id_prop.csv", is_table, read_table, files_of)
