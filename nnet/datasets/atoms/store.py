"""The cache's file format: frames in binary, each found by a single seek, with no index held in memory.

A file is the records, its notes as JSON, the offset of each record and of the notes (int64), and their number (int64).
A record is a line of JSON with the scalars and the names of the arrays, then those arrays.
"""

import json
import os
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet.datasets.atoms.formats.base import Unfinished
from nnet.datasets.atoms.frame import Frame
from nnet.errors import UserError
from nnet.files import atomic_write

FORMAT = 4

_SCALARS = ("energy", "reference_energy", "sid", "fid", "other_keys", "config_type", "name", "target", "unconverged")
# Type and shape; -1 stands for the number of atoms.
_ARRAYS = {
    "numbers": ("u1", (-1,)),
    "positions": ("<f4", (-1, 3)),
    "cell": ("<f4", (3, 3)),
    "pbc": ("?", (3,)),
    "forces": ("<f4", (-1, 3)),
    "stress": ("<f4", (6,)),
    "fixed": ("?", (-1,)),
    "tags": ("<i4", (-1,)),
    "relaxed_positions": ("<f4", (-1, 3)),
}


class Notes(NamedTuple):
    """What the user is told each time the file is opened."""

    spellings: list[str]
    unfinished: str


def _record(frame: Frame) -> bytes:
    arrays = {
        name: np.asarray(getattr(frame, name), dtype=kind).tobytes()
        for name, (kind, _) in _ARRAYS.items()
        if getattr(frame, name) is not None
    }
    header = [[getattr(frame, name) for name in _SCALARS], {name: len(data) for name, data in arrays.items()}]
    return b"".join([json.dumps(header, separators=(",", ":")).encode(), b"\n", *arrays.values()])


def write_store(path: Path, frames: Iterable[Frame]) -> None:
    offsets, spellings, unfinished = array("q", [0]), dict[str, None](), ""
    with atomic_write(path) as file:
        try:
            for frame in frames:
                file.write(_record(frame))
                offsets.append(file.tell())
                spellings |= dict.fromkeys(frame.spellings)
        except Unfinished as cause:
            unfinished = str(cause)
        file.write(json.dumps(Notes(list(spellings), unfinished)).encode())
        file.write(np.array([*offsets, len(offsets) - 1], dtype="<i8").tobytes())


class StoreReader:
    """Reads the converted copy, `store`, of the user's file at `path`."""

    def __init__(self, path: Path, store: Path) -> None:
        self.path, self._store = path, store
        with store.open("rb") as file:
            try:
                end = file.seek(-16, os.SEEK_END) + 16
                notes_start, self._length = np.frombuffer(file.read(), dtype="<i8").tolist()
                self._index_start = end - 8 * (self._length + 2)
                if not 0 <= notes_start < self._index_start < end:
                    raise ValueError
                file.seek(notes_start)
                self.notes = Notes(*json.loads(file.read(self._index_start - notes_start)))
            except (OSError, TypeError, ValueError):
                raise UserError(
                    f"{store}, the converted copy of {path}, is damaged. Delete it, and it is made again."
                ) from None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Frame:
        with self._store.open("rb", buffering=0) as file:
            file.seek(self._index_start + 8 * index)
            start, end = np.frombuffer(file.read(16), dtype="<i8")
            file.seek(start)
            header, _, data = file.read(end - start).partition(b"\n")
        scalars, sizes = json.loads(header)
        fields = dict(zip(_SCALARS, scalars, strict=True))
        offset = 0
        for name, size in sizes.items():
            kind, shape = _ARRAYS[name]
            fields[name] = np.frombuffer(data[offset : offset + size], dtype=kind).reshape(shape)
            offset += size
        return Frame(**fields)
