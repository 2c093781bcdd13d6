"""What a file format provides."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from nnet.datasets.frame import Frame
from nnet.errors import UserError, first_line


class Reader(Protocol):
    """Random access to one file. Readers hold nothing open, so they cross into worker processes freely."""

    path: Path

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Frame: ...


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
