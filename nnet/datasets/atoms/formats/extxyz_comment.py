"""The second line of an extxyz frame: `key=value` pairs, or free text. What ASE reads rightly is read as it does."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from nnet.datasets.atoms.labels import LabelKeys, spelling_of
from nnet.datasets.atoms.units import size_of
from nnet.errors import UserError

# Keys that count in any letter case.
_STANDARD = {key.lower(): key for key in ("Lattice", "Properties", "pbc", "stress", "virial")}
_TEXTS = ("uid", "config_type", "properties", "pbc")  # which stay text even if they look like numbers
_BOOLEANS = dict.fromkeys(("T", "true", "True", "TRUE"), True) | dict.fromkeys(("F", "false", "False", "FALSE"), False)
_TRUTHS = dict.fromkeys(("t", "true", "yes", "1", "1.0"), True) | dict.fromkeys(("f", "false", "no", "0", "0.0"), False)

# One piece of a word. A quote that is never closed takes the rest of the line, unless that would hide a key.
_PIECE = re.compile(
    r"""(?P<space>\s+) | (?P<equals>=) | (?P<plain>[^\s="'{\[\\]+) | \\(?P<escaped>.?)
    | "(?P<double>(?:[^"\\]++|\\.)*+)" | '(?P<single>(?:[^'\\]++|\\.)*+)'
    | \[(?P<matrix>\s*+\[[-+.,\s\deE\[\]]*\]\s*+)\]
    | \[(?P<square>(?:[^\]\\]++|\\.)*+)\] | \{(?P<curly>(?:[^}\\]++|\\.)*+)\}
    | .(?P<rest>[^=]*+)$ | (?P<stray>.)""",
    re.VERBOSE,
)
MAX_STRAY_QUOTES = 100  # each costs a search to the end of the line
_FORTRAN_EXPONENT = re.compile(r"(?<![\w.])([-+]?\d*\.\d*)(?:[dD]|\*\^)(?=[-+]?\d+\b)")


def with_plain_exponents(text: str) -> str:
    """Rewrite Fortran's 1.0D-01 and Mathematica's 1.0*^-1 as 1.0e-01."""
    return _FORTRAN_EXPONENT.sub(r"\1e", text)


def truth_of(word: str) -> bool:
    """Read one of the many spellings of a logical, such as T, .false. or 1."""
    truth = _TRUTHS.get(word.lower().strip("."))
    if truth is None:
        raise ValueError(word)
    return truth


def parse_comment(line: str, keys: LabelKeys) -> dict[str, Any]:
    """Return the line's keys with their values. A bare word is true, unless it could pass for a label."""
    info: dict[str, Any] = {}
    texts: dict[str, str] = {}
    previous = ""
    for key, *parts in _pairs(line):
        key = _STANDARD.get(key.lower(), key)
        if parts:
            text = "=".join(parts)
            if texts.setdefault(key, text) != text and _is_read(key, keys):
                raise UserError(f"its second line gives {key} twice, as {texts[key][:40]} and {text[:40]}. Remove one.")
            info[key] = text if key.lower() in _TEXTS else _value(text, is_read=_is_read(key, keys))
        elif _is_unit_of(previous, key):  # as in "energy=-76.4 Hartree"
            info[f"{previous}_unit"] = key
        elif not _is_read(key, keys):
            info.setdefault(key, True)
        previous = key if parts else ""
    return info


def _pairs(line: str) -> Iterator[list[str]]:
    """Yield each key followed by the parts of its value. Spaces may stand on either side of an equals sign."""
    pair = [""]
    ended = False
    strays = 0
    for piece in _PIECE.finditer(line.strip()):
        kind = piece.lastgroup or ""
        if kind == "space":
            ended = bool(pair[-1]) or ended
        elif kind == "equals":
            pair.append("")
            ended = False
        else:
            if ended:
                yield pair
                pair = [""]
            text = piece[kind]
            pair[-1] += re.sub(r"\\(.)", r"\1", text) if "\\" in text else text
            ended = kind == "double" and len(pair) > 1 and not pair[-1]  # an empty value
            strays += kind == "stray"
            if strays > MAX_STRAY_QUOTES:
                raise UserError("its second line is full of quotes or brackets that are not closed. Correct it.")
    if any(pair):
        yield pair


@lru_cache(maxsize=1024)
def _is_read(key: str, keys: LabelKeys) -> bool:
    """Whether a key may decide a structure's geometry or labels."""
    named = [name.lower() for name in (keys.energy, keys.forces, keys.stress, keys.virial) if name]
    return key.lower() in (*_STANDARD, *named) or spelling_of(key) is not None


def _is_unit_of(key: str, word: str) -> bool:
    spelling = spelling_of(key)
    return spelling is not None and spelling.kind == "energy" and size_of(word, "energy") is not None


def _value(text: str, is_read: bool) -> Any:
    """Return a number, a logical, an array of either, or the JSON or text that the value holds."""
    if text.startswith("_JSON "):
        return _json(text.removeprefix("_JSON "))
    words = text.replace(",", " ").split()
    for dtype in (float,) if "." in text else (int, float):
        with suppress(ValueError, OverflowError):
            numbers = np.array(words, dtype=dtype)
            return numbers[0] if len(numbers) == 1 else numbers
    if all(word in _BOOLEANS for word in words):
        return _BOOLEANS[words[0]] if len(words) == 1 else [_BOOLEANS[word] for word in words]
    if is_read:
        numbers = _value(with_plain_exponents(re.sub(r"[\[\]()]", " ", text)), is_read=False)
        if not isinstance(numbers, str):
            return numbers
    return text


def _json(text: str) -> Any:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise UserError(f"'_JSON {text[:40]}' in its second line is not JSON ({error}). Correct it.") from None
    with suppress(ValueError):  # rows of unequal length
        if (array := np.array(content)).dtype.kind in "ifb":
            return array
    return content


def periodic_axes(text: str) -> list[bool]:
    """Read the value of `pbc`, as in "T T F", "[ True  True False]", "1,1,0", "TTF" or "T"."""
    words = re.findall(r"[^\s,;_\[\]()]+", text.removeprefix("_JSON ").replace("np.", ""))
    if len(words) == 1 and re.fullmatch("[TFtf01]{3}", words[0]):
        words = list(words[0])
    with suppress(ValueError):
        if len(words) in (1, 3):
            return [truth_of(word) for word in words] * (3 // len(words))
    raise UserError(f"pbc is '{text[:40]}'. Give three logicals, as in pbc=\"T T F\".")
