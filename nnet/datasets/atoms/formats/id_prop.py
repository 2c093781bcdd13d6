"""CGCNN's layout: a folder of CIFs, and `id_prop.csv` with a row of a name and its numbers for each."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnet.datasets.atoms.formats.ase_files import read_cif
from nnet.datasets.atoms.formats.base import Format, Item, Note, reading, whole_text
from nnet.datasets.atoms.frame import frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.tables import TableReader
from nnet.errors import UserError

TARGET = "target"  # stands for the first column of numbers
MAX_COLUMNS_SEARCHED = 20  # for the names
MAX_LENGTH = 2**28  # characters
_CIF = re.compile(r"\.cif(\.(gz|bz2|xz))?$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|[-+]?inf", re.IGNORECASE)
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_INDEX = re.compile(r"|unnamed: \d+|index|level_0", re.IGNORECASE)  # how pandas and R head the numbers of their rows
_OF_NAMES = re.compile(r"(.*[-_ ])?(id|name|file|filename|cif)", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]  # each with its line number


class Column(NamedTuple):
    heading: str  # empty without a header
    place: int  # in the file, counted from 1
    cells: list[str]

    def __str__(self) -> str:
        return f"column '{self.heading}'" if self.heading else f"column {self.place}"

    @property
    def is_logical(self) -> bool:
        return any(self.cells) and all(cell.lower() in _TRUTHS for cell in self.cells if cell)

    @property
    def is_numeric(self) -> bool:
        return self.is_logical or any(map(_NUMBER.fullmatch, self.cells))


class Table(NamedTuple):
    lines: list[int]
    names: list[str]
    columns: list[Column]  # those after the names, then those before them but for an index


def is_table(path: Path) -> bool:
    return re.fullmatch(r"id_prop\.[ct]sv(\.(gz|bz2|xz))?", path.name, re.IGNORECASE) is not None


def is_cif(path: Path) -> bool:
    return _CIF.search(path.name) is not None


def files_of(table: Path) -> list[Path]:
    return [table, *sorted(filter(is_cif, table.parent.iterdir()))]


def read_table(path: Path, keys: LabelKeys) -> Iterator[Item]:
    cifs = {_CIF.sub("", cif.name): cif for cif in files_of(path)[1:]}
    with reading(path):
        table = _parse(whole_text(path, MAX_LENGTH), cifs)
        columns = _numeric_columns(table)
        numbers = {key: _numbers(column, table.lines) for key, column in columns.items()}
    default = next(key for key in columns if key.lower() == TARGET)
    if keys.is_property and list(columns) == [TARGET]:  # a single column with no header is whatever the user calls it
        keys = replace(keys, energy=TARGET)
    is_default = (keys.energy or TARGET).lower() == TARGET
    if is_default and keys.is_property:
        yield from _passed_over(table, columns[default])
    if unlisted := sorted(cifs.keys() - set(table.names)):
        yield Note(f"no row names {len(unlisted)} of the CIFs beside it, such as {cifs[unlisted[0]].name}")
    if repeated := [name for name, rows in Counter(table.names).items() if rows > 1 and name in cifs]:
        yield Note(f"several rows name the same CIF, such as {cifs[repeated[0]].name}. Each is read as a structure")
    for row, (line, name) in enumerate(zip(table.lines, table.names, strict=True)):
        if name not in cifs:
            yield UserError(f"{path}: line {line}: there is no {name}.cif beside it. Add the file, or remove the line.")
            continue
        with reading(cifs[name]):  # a fault of permissions must not stay in the cache
            cifs[name].open("rb").close()
        try:
            with reading(cifs[name], failure="ASE cannot read it as cif"):
                atoms = read_cif(cifs[name])[0]
                atoms.info = {key: values[row] for key, values in numbers.items() if values[row] is not None}
                frame = frame_from_atoms(atoms, keys)
        except UserError as error:
            yield error
            continue
        frame.name = name
        frame.target = numbers[default][row]
        if is_default:
            frame.spellings += (f"the target from {columns[default]}",)
        yield frame


def _numeric_columns(table: Table) -> dict[str, Column]:
    """Return the columns of numbers by their keys. The first is also `TARGET`, unless a column has that heading."""
    numeric = {place: column for place, column in enumerate(table.columns, start=2) if column.is_numeric}
    if not numeric:
        raise UserError("no column of numbers follows the names. Write rows such as '1000041,1.25'.")
    headed = {column.heading: column for column in numeric.values() if column.heading}
    for column in numeric.values():
        if column.cells != headed.get(column.heading, column).cells:
            raise UserError(f"two columns are headed '{column.heading}'. Rename one.")
    columns = headed or {f"column{place}": column for place, column in numeric.items() if len(numeric) > 1}
    return columns if TARGET in map(str.lower, columns) else columns | {TARGET: next(iter(numeric.values()))}


def _passed_over(table: Table, target: Column) -> Iterator[Note]:
    """Warn of a column before the target that may have been meant as numbers, such as one of "1.5 eV" or of "N/A"."""
    for column in table.columns[: table.columns.index(target)] if target.heading.lower() != TARGET else ():
        if not column.is_numeric and (column.heading or any(column.cells)):
            yield Note(f"{column} holds no numbers, so the target is {target}. Choose a column with target=")


def _parse(text: str, cifs: Mapping[str, Path]) -> Table:
    rows, candidates = _parse_rows(text, cifs)
    header, rows = _split_header(rows, candidates[0], cifs)
    _check_widths(header, rows)
    if len(rows[-1][1]) < len(header) and not text.endswith("\n"):
        raise UserError(f"the file ends inside line {rows[-1][0]}. Copy it again, or complete the row.")
    width = max(len(header), *(len(cells) for _, cells in rows))
    columns = [
        Column(_cell(header, place), place + 1, [_cell(cells, place) for _, cells in rows]) for place in range(width)
    ]
    of_names = _column_of_names([columns[place] for place in candidates], columns)
    names = [_CIF.sub("", cell) for cell in of_names.cells]
    before = columns[: of_names.place - 1]
    before = [column for column in before if not _is_index(column, has_header=bool(header))]
    return Table([line for line, _ in rows], names, columns[of_names.place :] + before)


def _is_index(column: Column, has_header: bool) -> bool:
    if has_header:
        return _INDEX.fullmatch(column.heading) is not None
    return len(column.cells) > 2 and column.cells == list(map(str, range(len(column.cells))))


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _parse_rows(text: str, cifs: Mapping[str, Path]) -> tuple[Rows, list[int]]:
    """Return the numbered rows, by the separator under which a column names most files, and all such columns."""
    best: tuple[Rows, list[int]] = [], [0]
    for separator in ";\t|, ":  # a comma last, since beside the others it is a decimal mark
        rows = list(TableReader(text, separator))
        if rows:
            _, top = rows[0]
            if top[0].startswith("#"):  # NumPy writes its header as a comment
                top[:] = filter(None, [top[0].lstrip("# "), *top[1:]])
        rows = [(line, cells) for line, cells in rows if not _cell(cells, 0).startswith("#")]
        width = min(MAX_COLUMNS_SEARCHED, max((len(cells) for _, cells in rows), default=0))
        named = [{_name(cells, place) for _, cells in rows if len(cells) > 1} for place in range(width)]
        found = [len(names & cifs.keys()) for names in named]
        if max(found, default=0) > max(best[1]):
            best = rows, found
    rows, found = best
    if not rows:
        raise UserError("no row has the name of a CIF beside it and a number. Write rows such as '1000041,1.25'.")
    # Where the files are numbered and one is missing, an index may name more of them than the names do.
    _, top = rows[0]
    headed = [place for place, count in enumerate(found) if count and _OF_NAMES.fullmatch(_cell(top, place))]
    if headed and _INDEX.fullmatch(_cell(top, found.index(max(found)))):
        return rows, [max(headed, key=found.__getitem__)]
    return rows, [place for place, count in enumerate(found) if count == max(found)]


def _split_header(rows: Rows, of_names: int, cifs: Mapping[str, Path]) -> tuple[list[str], Rows]:
    """Return the header, which may be empty, and the rows under it."""
    first = next(row for row, (_, cells) in enumerate(rows) if _name(cells, of_names) in cifs)
    # Above the first known name lie a title and a header, or rows whose file is missing.
    while first and _has_values(rows[first - 1][1], of_names):
        first -= 1
    if not first:
        return [], rows
    (line, above), (first_line, cells) = rows[first - 1 : first + 1]
    is_title = sum(map(bool, above)) == 1 and bool(above[0])
    if is_title or (len(above) < len(cells) and line + 1 < first_line):
        return [], rows[first:]
    if len(above) == len(cells) - 1 and of_names and _OF_NAMES.fullmatch(above[of_names - 1]):
        above = ["", *above]  # R leaves out the heading of its rows' numbers
    return above, rows[first:]


def _has_values(cells: list[str], of_names: int) -> bool:
    others = cells[:of_names] + cells[of_names + 1 :]
    return any(_NUMBER.fullmatch(cell) or cell.lower() in ("true", "false") for cell in others)


def _check_widths(header: list[str], rows: Rows) -> None:
    """Refuse a row with a cell too many, as a decimal comma between commas gives."""
    first_line, first = rows[0]
    headings = max((place + 1 for place, heading in enumerate(header) if heading), default=0)
    is_filled = all(any(cells[headings:]) for _, cells in rows)  # a last column that merely lacks its heading
    for line, cells in rows:
        if header and any(cells[len(header) if is_filled else headings :]):
            raise UserError(
                f"line {line} has {len(cells)} cells, and the header names {headings}. "
                "Give each column a heading, and use a point as the decimal mark."
            )
        if not header and len(cells) != len(first):
            raise UserError(
                f"line {line} has {len(cells) - 1} values, and line {first_line} has {len(first) - 1}. "
                "Give each row as many, with a point as the decimal mark."
            )


def _column_of_names(candidates: list[Column], columns: list[Column]) -> Column:
    """Choose among columns that name equally many files, as an index does where the files are numbered."""
    first, *others = candidates
    if not others or len(columns) == 2:
        return first
    if any(column.heading for column in columns):
        headed = [column for column in candidates if not _INDEX.fullmatch(column.heading)]
        return next((column for column in headed if _OF_NAMES.fullmatch(column.heading)), (headed or candidates)[0])
    if first.cells != others[0].cells:
        raise UserError(f"{first} and {others[0]} could each name the CIFs. Add a header such as ',id,gap'.")
    return others[0]


def _name(cells: list[str], place: int) -> str:
    return _CIF.sub("", _cell(cells, place))


def _numbers(column: Column, lines: list[int]) -> list[float | None]:
    if column.is_logical:
        return [_TRUTHS.get(cell.lower()) for cell in column.cells]
    return list(map(_number, column.cells, lines))


def _number(text: str, line: int) -> float | None:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"line {line}: the comma in '{text}' may mark thousands or decimals. Write it with a point.")
    if text and not _NUMBER.fullmatch(text):
        raise UserError(f"line {line}: '{text}' is not a number. Correct it, or leave the cell empty.")
    return float(text.replace(",", ".")) if text else None


FORMAT = Format("id_prop.csv", is_table, read_table, files_of, version=2)
