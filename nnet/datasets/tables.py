"""Reading the rows of a CSV file, or of a table with another separator."""

import csv
import io
from collections.abc import Iterator


class TableReader:
    """Iterates once over the rows that are not blank, each as its line number and its stripped cells.

    With `strict`, a misplaced quote raises `csv.Error`.
    """

    def __init__(self, text: str, separator: str, strict: bool = False) -> None:
        self._reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)

    @property
    def line(self) -> int:
        """The number of the line that was read last, counted from 1."""
        return self._reader.line_num

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for cells in self._reader:
            if "".join(cells).strip():
                yield self.line, [cell.strip() for cell in cells]
