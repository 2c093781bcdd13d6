"""The labels in one column of a table: one to a cell, several with separators, or lists as pandas writes them."""

import logging
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from nnet.errors import UserError

log = logging.getLogger(__name__)

# What programs write for a missing value. Some are names too, such as NA for neuraminidase.
MISSING = ("nan", "na", "n/a", "#n/a", "<na>", "none", "null")
_QUOTED = r"""'[^'\\]*'|"[^"\\]*\""""
_ITEM = re.compile(rf"""np\.\w+\(({_QUOTED}|[^()'"]+)\)|({_QUOTED})|([^\s,'"()\[\]{{}}]+)""")
_BRACKETED = re.compile(r"\[(.*)\]|c?\((.*)\)|\{(.*)\}|(?:set|character)\(0?\)()")
# A name may stand in brackets, as [2Fe-2S] does. These are lists beyond doubt.
_LIST = re.compile(r"""(?:\[|c?\(|\{) ?(?:['"]|np\.).*|\[[\d., ]*\]|\[[^\[\]]*, [^\[\]]*\]|[({][\d.]+,[\d., ]*[)}]""")


def labels_in(table: Path, column: str, cells: Mapping[int, str]) -> list[tuple[str, ...]]:
    """Return each row's labels. `cells` are the column's, by line."""
    cells = {line: " ".join(cell.split()) for line, cell in cells.items()}
    has_lists = any(map(_LIST.fullmatch, cells.values()))
    found = _from_lists(table, cells) if has_lists else _separated(table, column, cells)
    labels = [tuple(sorted({label.strip() for label in own} - {""})) for own in found]
    spellings: dict[str, str] = {}
    for label in sorted({label for own in labels for label in own}):
        other = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)
        if other != label:
            log.warning(
                "%s: '%s' and '%s' are taken as two labels. If they are one, spell it one way.", table, other, label
            )
        if label.lower() in MISSING:
            log.warning("%s: '%s' is taken as a label. If it means that there is none, empty its cells.", table, label)
    return labels


def _separated(table: Path, column: str, cells: Mapping[int, str]) -> list[list[str]]:
    """A comma may be part of a name, so it separates labels only under a plural heading, and if no row has ; or |."""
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
    return [re.split(separators, cell) for cell in cells.values()]


def _from_lists(table: Path, cells: Mapping[int, str]) -> list[list[str]]:
    lists = {}
    for line, cell in cells.items():
        items = _items(cell) if cell else []
        if items is None:
            raise UserError(
                f"{table}, line {line}: {cell[:100]} is not a whole list of labels, and the column has lists. "
                "Write every cell as ['a', 'b'], or every cell as a;b."
            )
        lists[line] = items
    filled = [line for line, cell in cells.items() if cell]
    lengths = {len(lists[line]) for line in filled}
    is_binary = all(re.fullmatch(r"[01](\.0*)?|True|False", item) for items in lists.values() for item in items)
    if is_binary and len(lengths) == 1 and min(lengths) > 1:
        raise UserError(
            f"{table}, line {filled[0]}: {cells[filled[0]][:100]} looks like a flag for each class. "
            "Write the names of the row's labels instead, with ; between them."
        )
    return list(lists.values())


def _items(cell: str) -> list[str] | None:
    """Return the items of a list as text, so that 1.10 stays 1.10, or None if the cell is no list."""
    if not (bracketed := _BRACKETED.fullmatch(cell)):
        return None
    inside = next(group for group in bracketed.groups() if group is not None)
    if not re.search(r"""['"(\[{]""", inside):  # NumPy puts only spaces between numbers, and "..." for those it omits
        items = inside.split() if re.fullmatch(r"[\d. ]*", inside) else re.split(" ?, ?", inside.strip())
        return None if "..." in items else items
    if _ITEM.sub("", inside).strip(", "):
        return None
    items = ["".join(groups) for groups in _ITEM.findall(inside)]
    return None if "..." in items else [item[1:-1] if item[0] in "'\"" else item for item in items]
