"""What a file format provides."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol, TextIO

from ase.io.formats import open_with_compression

from nnet.datasets.atoms.frame import Frame
from nnet.errors import UserError, first_line

COMPRESSED = (".gz", ".bz2", ".xz")


class Unfinished(Exception):
    """Raised after the last complete frame of a calculation that did not come to its end."""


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


def head(path: Path) -> str:
    """Return the first lines, or nothing if they cannot be read."""
    with suppress(Exception), open_text(path) as file:
        return file.read(4096)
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
