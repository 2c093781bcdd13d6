"""The error that is the user's to fix."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from numbers import Integral
from typing import Any


class UserError(ValueError):
    """Bad input. The message names the place, the cause and the cure.

    The command line prints it without a traceback, and exits with status 2. Raise it from your own config, model or
    dataset for the same effect.
    """


class DataError(UserError):
    """A fault in the user's data. The line of the config that opened them is not to blame, and is not shown."""


@contextmanager
def reading_data(location: object) -> Iterator[None]:
    """Raise a fault, or a file or folder that cannot be opened, as a `DataError`."""
    try:
        yield
    except UserError as error:
        raise DataError(str(error)) from None
    except OSError as error:
        cure = "Change its permissions, or work on a copy." if isinstance(error, PermissionError) else "Check the path."
        raise DataError(f"{error.filename or location} cannot be read ({error.strerror or error}). {cure}") from None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the known name nearest to a misspelt one, or nothing."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def whole_number(name: str, value: object, smallest: int) -> int:
    if not isinstance(value, Integral) or int(value) < smallest:
        raise UserError(f"{name} must be a whole number of at least {smallest}, not {value!r}.")
    return int(value)


def optional_module(name: str, purpose: str, packages: str) -> Any:
    """Import what only one feature needs, or say how to install it."""
    try:
        return import_module(name)
    except ImportError:
        raise UserError(f"{purpose} needs a further package. Install it with `pip install {packages}`.") from None


def first_line(error: BaseException) -> str:
    """Shorten a library's exception to something that fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
