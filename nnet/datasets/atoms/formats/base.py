"""What a file format provides."""

import codecs
import errno
import gzip
import io
import lzma
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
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


# A reader raises the fault of its own file. It yields that of a file which it refers to, so that `drop` keeps the rest.
Item = Frame | Note | UserError


class Format(NamedTuple):
    """How to recognise a file format, and how to convert it into the cache."""

    name: str
    recognises: Callable[[Path], object]  # true for a path of this format
    read: Callable[[Path, LabelKeys], Iterator[Item]]
    # All that `read` looks at, the path itself first. In a folder, the others are not read on their own.
    files: Callable[[Path], list[Path]] = lambda path: [path]
    # Whether to read a recognised file that was not named, but found in a folder or by a glob.
    taken_from_folder: Callable[[Path], object] = lambda path: True
    is_calculation: bool = False  # if so, unknown files beside it are taken for its inputs and scratch files
    # Raise it when `read` gives other results, so that old copies are converted again. Version 0 keeps the copies
    # of the first release, which hold positions in float32 and none of a file's further keys.
    version: int = 1
    # The file from which this one's calculation is read. A glob may match another of its files alone.
    main_file: Callable[[Path], Path] = lambda path: path


class Reader(Protocol):
    """Random access to one file. Readers hold nothing open, so they cross into worker processes freely."""

    path: Path

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Frame: ...


def ending(path: Path) -> str:
    """Return the suffix in lower case, ignoring that of any compression: ".xyz" for "a.XYZ.gz"."""
    return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()


def open_text(path: Path) -> TextIO:
    """Open a file of UTF-8, compressed or not. A stray byte, as in a comment in Latin-1, is replaced."""
    file = open_with_compression(str(path), "rb")
    try:
        with suppress(EOFError):  # a cut file is reported where it is read
            codecs.utf_8_decode(file.peek(1)[:1])  # with replacement, even UTF-16 would pass
    except Exception:
        file.close()
        raise
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")


def whole_text(path: Path, limit: int) -> str:
    """Return the text of a file that cannot be parsed in pieces, unless it has over `limit` characters."""
    with open_text(path) as file:
        text = "".join(islice(iter(partial(file.read, 2**16), ""), limit // 2**16 + 1))
    if len(text) > limit:
        raise UserError(f"it is over {limit // 2**20} MiB, the most that is read. Check that this is the right file.")
    return text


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
def reading(path: Path, frame: int | None = None, failure: str = "cannot be read") -> Iterator[None]:
    """Turn whatever goes wrong while parsing a user's file into one error that names the place and the cause.

    `failure` introduces an error whose cause is unknown. It names the library, as in "ASE cannot read it as cif".
    """
    try:
        yield
    except Unfinished:
        raise
    except Exception as error:  # parsers raise anything
        place = f"{path}" if frame is None else f"{path}, frame {frame}"
        raise UserError(f"{place}: {_explanation(error, path, failure)}") from None


def _explanation(error: Exception, path: Path, failure: str) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory while reading it. Give the job more memory, or split the file."
    if isinstance(error, UnicodeDecodeError):
        return f"it is not UTF-8 ({first_line(error)}). Save it as UTF-8."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"there is no room for its temporary copy in {tempfile.gettempdir()}: the disk or your quota is full "
            f"({os.strerror(error.errno)}). Free some space, or set TMPDIR to another folder."
        )
    if isinstance(error, OSError) and error.errno:
        return f"{os.strerror(error.errno)}. Check the path and its permissions."
    if path.suffix in COMPRESSED and isinstance(error, EOFError):
        return f"it is truncated ({first_line(error)}). Copy it again."
    if path.suffix in COMPRESSED and isinstance(error, gzip.BadGzipFile | lzma.LZMAError | zlib.error):
        return f"it cannot be decompressed ({first_line(error)}). Copy it again, or correct its ending."
    return (
        f"{failure} ({type(error).__name__}: {first_line(error)}). "
        "If the file is whole, convert it to extxyz or leave it out."
    )
