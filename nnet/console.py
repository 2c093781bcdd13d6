"""What the user sees: log lines, progress and tables."""

import logging
import sys
import time
from collections.abc import Sequence
from typing import Self

from tqdm import tqdm

log = logging.getLogger("nnet")

SECONDS_BETWEEN_LINES = 15.0


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        prefix = f"{record.levelname.lower()}: " if warning else ""
        tqdm.write(prefix + record.getMessage(), file=stream)
        stream.flush()


def show_logs() -> None:
    """Print nnet's messages, unless the program has set up logging in its own way."""
    if log.level == logging.NOTSET and not log.hasHandlers():
        log.addHandler(_Console(logging.INFO))
        log.setLevel(logging.DEBUG)
        log.propagate = False


def silence_logs() -> None:
    log.setLevel(logging.ERROR)


class Progress:
    """A tqdm bar on a terminal; elsewhere, a plain line every few seconds. The text log gets the lines either way."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self.title = title
        self.total = total
        self.unit = unit
        self.done = done
        self.status = ""
        self._last_line = time.monotonic()
        self._done_at_last_line = done
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                desc=title,
                total=total,
                initial=done,
                unit=unit,
                unit_scale=unit == "B",
                leave=False,
                dynamic_ncols=True,
            )

    def update(self, amount: int = 1) -> None:
        self.done += amount
        if self._bar is not None:
            self._bar.set_description(self.title, refresh=False)
            self._bar.set_postfix_str(self.status, refresh=False)
            self._bar.update(amount)
        if time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self.write_line()

    def write_line(self) -> None:
        """Give the rate since the last line, so that a slow start, such as compiling, soon stops counting."""
        if self.done == self._done_at_last_line:
            return
        now = time.monotonic()
        line = tqdm.format_meter(
            self.done,
            self.total,
            now - self._last_line,
            prefix=self.title,
            unit=self.unit,
            unit_scale=self.unit == "B",
            initial=self._done_at_last_line,
            postfix=self.status,
            bar_format="{desc}: {n_fmt}/{total_fmt}, {rate_fmt}, {remaining} left{postfix}",
        )
        self._last_line = now
        self._done_at_last_line = self.done
        log.log(logging.INFO if self._bar is None else logging.DEBUG, line)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align rows under the first, which is the header: the first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
    return "\n".join([lines[0], "-" * (sum(widths) + 2 * (len(widths) - 1)), *lines[1:]])
