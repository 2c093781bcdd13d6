"""`nnet.option`: the `name=value` arguments of a config."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from nnet.architecture import ArchitectureSpec
from nnet.errors import UserError, suggestion

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Option:
    value: Any
    default: Any
    help: str
    choices: Sequence[Any] | None
    is_kept: bool = False  # whether a run keeps its value when the default changes


@dataclass(frozen=True)
class EarlierRun:
    """What a config must know of the run that it continues while it builds its model and datasets.

    It cannot be handed over afterwards: a config may list its validation frames as it runs, the labels fix the shape
    of a classifier's head, and the file that a run was fine-tuned from may be gone.
    """

    architecture: ArchitectureSpec | None = None
    split: Mapping[str, Any] | None = None  # the training set's `stored_split`
    training_size: int | None = None  # in samples
    of_first_release: bool = False  # whether nnet 0.1.0 began it
    options: Mapping[str, Any] | None = None  # the value of each option that its config had


@dataclass
class Options:
    """What was typed for one run of a config, and what the config declared."""

    typed: Mapping[str, str]
    earlier: EarlierRun = field(default_factory=EarlierRun)
    only_help: bool = False  # the config runs only to list its options, so no data should be touched
    declared: dict[str, Option] = field(default_factory=dict)

    def plain_values(self) -> dict[str, Any]:
        values = {name: option.value for name, option in self.declared.items()}
        return {name: str(value) if isinstance(value, PurePath) else value for name, value in values.items()}

    def refuse_unknown(self, names: Sequence[str], config: object) -> None:
        for name in names:
            if name not in self.declared:
                known = ", ".join(self.declared) or "none"
                raise UserError(
                    f"{config} has no option '{name}'.{suggestion(name, self.declared)} Its options: {known}."
                )


_current: ContextVar[Options | None] = ContextVar("options", default=None)


@contextmanager
def options_in_force(options: Options) -> Iterator[None]:
    token = _current.set(options)
    try:
        yield
    finally:
        _current.reset(token)


def earlier_run() -> EarlierRun:
    """Return the run that the running config continues. It is empty for a new run, and outside a config."""
    options = _current.get()
    return EarlierRun() if options is None else options.earlier


def only_help() -> bool:
    """Return whether the config runs only to list its options, so that no data should be touched."""
    options = _current.get()
    return options is not None and options.only_help


def option(name: str, default: Any, help: str = "", choices: Sequence[Any] | None = None, *, before: Any = None) -> Any:
    """Make `name=value` a command-line argument, and return its value.

    `python main.py -c CONFIG --help` lists a config's options. A run stores the typed ones, and later commands in its
    folder reapply them. Outside a config, the default is returned.

    Args:
        name: The word before the equals sign.
        default: The value when none is typed: a bool, int, float, str or path. A typed value gets its type. With None,
            a typed value is text.
        help: The option's line in `--help`.
        choices: The values that are allowed besides the default.
        before: The value for a run that began before the config had this option. With it, any run that is continued
            or scored keeps the value that it began with, so the default can change without changing that run.

    Returns:
        The typed value, or the default.

    Example:
        ```python
        lr = nnet.option("lr", 4e-4, help="the peak learning rate")
        ```
    """
    if default is not None and not isinstance(default, bool | int | float | str | PurePath):
        raise UserError(f"the default of option '{name}' must be a bool, int, float, str, path or None.")
    options = _current.get()
    if options is None:  # the config was imported as an ordinary module
        return default
    if before is not None and options.earlier.options is not None:
        default = options.earlier.options.get(name, before)
    value = _parse(name, options.typed[name], default) if options.typed.get(name) else default
    if choices is not None and value not in choices and value != default:
        raise UserError(f"{name}={value} is not allowed. Choose from {', '.join(map(str, choices))}.")
    options.declared[name] = Option(value, default, help, choices, is_kept=before is not None)
    return value


def _parse(name: str, text: str, default: Any) -> Any:
    if isinstance(default, bool):
        if text.lower() not in _BOOLEANS:
            raise UserError(f"{name}={text}: give true or false.")
        return _BOOLEANS[text.lower()]
    if isinstance(default, int | float):
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (isinstance(default, int) and not number.is_integer()):
            kind = "whole number" if isinstance(default, int) else "number"
            several = " To train with each of several, add --sweep." if "," in text else ""
            raise UserError(f"{name}={text}: give a {kind}, such as {default}.{several}")
        return int(text) if isinstance(default, int) and text.isdecimal() else type(default)(number)
    return type(default)(text) if isinstance(default, PurePath) else text
