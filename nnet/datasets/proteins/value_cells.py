"""Columns of numbers, and of yes or no, with gaps."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from nnet.datasets.proteins.label_cells import MISSING
from nnet.errors import UserError

log = logging.getLogger(__name__)

GAPS = ("", "?", "-", "nd", "n.d.", *MISSING)
ANSWERS = dict.fromkeys(("1", "1.0", "1,0", "yes", "y", "true", "t"), 1.0)
ANSWERS |= dict.fromkeys(("0", "0.0", "0,0", "no", "n", "false", "f"), 0.0)
MAX_PLAIN_CLASSES = 10  # more numbers than these as labels look like measurements
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def _plain(cell: str) -> str:
    return cell.strip().lower().replace("\N{MINUS SIGN}", "-")


def numbers_in(table: Path, column: str, cells: Mapping[int, str]) -> list[float | None]:
    """Return each row's number, or None for a gap. `cells` are the column's, by line."""
    filled = {line: text for line, cell in cells.items() if (text := _plain(cell)) not in GAPS}
    with_comma = [line for line, text in filled.items() if "," in text]
    numbers = {}
    for line, text in filled.items():
        numbers[line] = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
        if not math.isfinite(numbers[line]):
            raise UserError(
                f"{table}, line {line}: '{cells[line][:100]}' in the column '{column}' is not a number. Write the "
                "number alone, with no unit or bound, or leave the cell empty. For classes, use classify.py."
            )
    has_points = any("." in text for text in filled.values())
    if with_comma and (has_points or all(_THOUSANDS.fullmatch(filled[line]) for line in with_comma)):
        raise UserError(
            f"{table}, line {with_comma[0]}: the comma of '{cells[with_comma[0]]}' may mark decimals or thousands. "
            "Write the column with decimal points, and with no separator of thousands."
        )
    return list(map(numbers.get, cells))


def answers_in(table: Path, column: str, cells: Mapping[int, str]) -> list[float | None]:
    """Return 1 for yes, 0 for no, and None for a gap."""
    for line, cell in cells.items():
        if _plain(cell) not in ANSWERS and _plain(cell) not in GAPS:
            raise UserError(
                f"{table}, line {line}: '{cell[:100]}' in the column '{column}' is neither yes nor no. With several "
                "columns, write 1 or 0 in each, or leave the cell empty. For measurements, use regress.py."
            )
    return [ANSWERS.get(_plain(cell)) for cell in cells.values()]


def warn_of_measurements(table: Path, column: str, labels: Collection[str], cure: str) -> None:
    """Classes that are numbered from 0 or 1 are no measurements, however many."""
    texts = [_plain(label) for label in labels if _plain(label) not in GAPS]
    if len(texts) <= MAX_PLAIN_CLASSES or not all(map(_NUMBER.fullmatch, texts)):
        return
    numbers = sorted(float(text.replace(",", ".")) for text in texts)
    if numbers not in (list(range(len(numbers))), list(range(1, len(numbers) + 1))):
        log.warning(
            "%s: the labels in '%s' look like measurements, from %g to %g, and are taken as %d classes with no order. "
            "%s.",
            *(table, column, numbers[0], numbers[-1], len(numbers), cure),
        )
