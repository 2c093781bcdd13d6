"""Walking through a JSON file that is too large to hold in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from nnet.errors import UserError

MAX_VALUE_LENGTH = 2**26  # characters. Decoded, a value takes up to ten times as many bytes
_CHUNK = 2**20  # characters
_MARGIN = 64  # a value or a fault this near the end of the buffer may be a number or a word that was cut
_SPACE = re.compile(r"\s*")


class JsonStream:
    """Decodes one value at a time. The caller steps into the lists and objects that may be large."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._place = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Return the next character that is no space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._place)
            self._place = space.end() if space else self._place
            if self._place < len(self._buffer) or not self._read_more():
                return self._buffer[self._place : self._place + 1]

    def value(self) -> Any:
        """Decode the next value, whole."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._place)
            except json.JSONDecodeError as error:
                if error.pos < len(self._buffer) - _MARGIN and not error.msg.startswith("Unterminated"):
                    raise self._fault(error.msg, error.pos) from None
                if not self._read_more():
                    raise self._fault(error.msg, len(self._buffer)) from None
                continue
            if end < len(self._buffer) - _MARGIN or not self._read_more():
                self._place = end
                return value

    def items(self) -> Iterator[Any]:
        """Yield the items of the list that comes next."""
        for _ in self._entries("[", "]"):
            yield self.value()

    def members(self) -> Iterator[tuple[str, Any]]:
        """Yield the keys and values of the object that comes next."""
        for _ in self._entries("{", "}"):
            key = self.value()
            self._take(":")
            yield str(key), self.value()

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._take(",")
                yield
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._fault(f"Expecting '{character}'", self._place)
        self._place += 1

    def _read_more(self) -> bool:
        """Drop what has been decoded, and at least double the rest. At the end of the file, change nothing."""
        held = len(self._buffer) - self._place
        if held >= MAX_VALUE_LENGTH:
            raise UserError(
                f"one of its entries is over {MAX_VALUE_LENGTH // 2**20} MiB, the most that is read at once. "
                "Write it as a list with an entry for each structure."
            )
        more = self._file.read(min(max(held, _CHUNK), MAX_VALUE_LENGTH - held))
        if more:
            self._lines_before += self._buffer.count("\n", 0, self._place)
            self._buffer = self._buffer[self._place :] + more
            self._place = 0
        return bool(more)

    def _fault(self, message: str, place: int) -> UserError:
        if place == len(self._buffer):
            return UserError("the file ends before its JSON does. If it is truncated, copy it again.")
        line = self._lines_before + self._buffer.count("\n", 0, place) + 1
        found = self._buffer[place : place + 30].partition("\n")[0]
        return UserError(f"line {line} is not valid JSON ({message}, at {found!r}). Correct it.")
