"""What a file format provides."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, Protocol, TextIO

from ase.io.formats import open_with_compression

from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError, first_line
from nnet.files import version_of

COMPRESSED = (".gz", ".bz2", ".xz")
HEAD_LENGTH = 16_384  # characters: a job script may print a page before the program starts
MAX_LINE_LENGTH = 2**24  # characters


class Unfinished(Exception):
    """Raised after the last complete frame of a calculation that did not come to its end."""


class Note(NamedTuple):
    """A warning about a file, yielded among its frames. It is shown after the file's name each time that is opened.

    Equal notes of many files are shown once, so a text that holds no counts or places makes for a shorter log.
    """

    text: str


class Format(NamedTuple):
    """How to recognise a file format, and how to convert it into the cache."""

    name: str
    recognises: Callable[[Path], object]  # true for a path of this format
    read: Callable[[Path, LabelKeys], Iterator[Frame | Note]]
    # All that `read` looks at, the path itself first. In a folder, the others are not read on their own.
    files: Callable[[Path], list[Path]] = lambda path: [path]
    # Whether to read a recognised file that was not named, but found in a folder or by a glob.
    taken_from_folder: Callable[[Path], object] = lambda path: True
    is_calculation: bool = False  # if so, unknown files beside it are taken for its inputs and scratch files
    # Raise it when `read` gives other results, so that old copies are converted again. Version 0 keeps the copies
    # of the first release, which hold positions in float32 and none of a file's further keys.
    version: int = 1


class Reader(Protocol):
    """Random access to one file. Readers hold nothing open, so they cross into worker processes freely."""

    path: Path

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Frame: ...


def ending(path: Path) -> str:
    """Return the suffix in lower case, ignoring that of any compression: ".xyz" for "a.XYZ.gz"."""
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()


def open_text(path: Path) -> TextIO:
    return io.TextIOWrapper(open_with_compression(str(path), "rb"), encoding="utf-8-sig", errors="replace")


def lines_of(file: TextIO) -> Iterator[str]:
    """Yield the lines, but refuse an endless one before it fills the memory."""
    for line in iter(partial(file.readline, MAX_LINE_LENGTH), ""):
        if len(line) == MAX_LINE_LENGTH:
            raise UserError(f"a line has over {MAX_LINE_LENGTH:,} characters. Check that this is the right file.")
        yield line


def head(path: Path) -> str:
    """Return the first lines, or nothing if they cannot be read."""
    return _head(path, version_of(path))


@lru_cache(maxsize=4)  # every format asks in turn
def _head(path: Path, version: object) -> str:
    with suppress(Exception), open_text(path) as file:
        return file.read(HEAD_LENGTH)
    return ""


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yield the path of a decompressed copy, for libraries that need to seek. A plain file is its own copy."""
    if path.suffix not in COMPRESSED:
        yield path
        return
    with tempfile.NamedTemporaryFile(suffix=ending(path)) as copy, open_with_compression(str(path), "rb") as file:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield Path(copy.name)


@contextmanager
def reading(path: Path, frame: int | None = None) -> Iterator[None]:
    """Turn whatever goes wrong while parsing a user's file into one error that names the place."""
    place = f"{path}" if frame is None else f"{path}, frame {frame}"
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"{place}: {error.strerror}. Check the path and its permissions.") from None
    except Exception as error:  # parsers raise anything on damaged input
        raise UserError(
            f"{place}: cannot be read ({first_line(error)}). "
            "The file is truncated, damaged or in another format: copy it again, or leave it out."
        ) from None
