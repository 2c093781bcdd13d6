"""Finding a further key or column of a frame by its name."""

from typing import Any

import numpy as np

from nnet.datasets.atoms.frame import Frame
from nnet.errors import UserError

HEAD = "head"  # the key that names a frame's level of theory
_TOTALS = ("charge", "spin")  # fields of `Frame`, which files spell in many ways


def field_in(frame: Frame, name: str) -> np.ndarray | str | None:
    """Return a column, [atoms, ...], or a key, [1, ...] or a text. Return None if the frame has no such name.

    The name may be in any letter case, and start with `REF_`.
    """
    found: dict[str, Any] = {}
    if frame.extras is not None and frame.extras.may_have(name):
        info, columns = frame.extras.decode()
        values = {key: _with_leading_axis(value) for key, value in info.items() if is_spelling(key, name)}
        values |= {key: value for key, value in columns.items() if is_spelling(key, name)}
        found = {key: value for key, value in values.items() if value is not None}
    if not found:
        total = getattr(frame, name) if name in _TOTALS else None
        return None if total is None else np.array([total])
    first, *others = found.values()
    if not all(np.array_equal(first, other) for other in others):
        raise UserError(
            f"{' and '.join(map(repr, found))} could each be the {name}, and they disagree. "
            f"Remove one, or ask for {max(found, key=len)}."
        )
    return first


def names_in(frame: Frame) -> list[str]:
    """List the further keys and columns, for a message."""
    info, columns = frame.extras.decode() if frame.extras is not None else ({}, {})
    return [
        *map(str, info),
        *columns,
        *(name for name in _TOTALS if getattr(frame, name) is not None and name not in info),
    ]


def head_in(frame: Frame) -> str | None:
    return head_name(field_in(frame, HEAD))


def head_name(value: Any) -> str | None:
    """Return a head's name as a text, since files may number their heads."""
    if value is None or isinstance(value, str):
        return value or None
    return " ".join(f"{each:g}" if isinstance(each, float) else str(each) for each in np.ravel(value).tolist())


def is_spelling(key: object, name: str) -> bool:
    return str(key).lower() in (name.lower(), f"ref_{name.lower()}")


def _with_leading_axis(value: Any) -> np.ndarray | str | None:
    if value is None or isinstance(value, str):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged list
        return str(value)
    if array.dtype.kind not in "biuf":
        return str(value)
    return array.reshape(1) if array.size == 1 else array[None]
