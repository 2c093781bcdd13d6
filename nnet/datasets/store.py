"""The cache's file format: frames in binary, each found by a single seek, with no index held in memory.

A file is the records, then the offset of each record and of their end (int64), then their number (int64).
A record is a line of JSON with the scalars and the names of the arrays, then those arrays.
"""

import json
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnet.datasets.frame import Frame
from nnet.errors import UserError
from nnet.files import atomic_write

FORMAT = 2

_SCALARS = ("energy", "reference_energy", "sid", "fid", "other_keys")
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


def write_store(path: Path, frames: Iterable[Frame]) -> None:
    offsets = array("q", [0])
    with atomic_write(path) as file:
        for frame in frames:
            arrays = {
                name: np.asarray(getattr(frame, name), dtype=kind).tobytes()
                for name, (kind, _) in _ARRAYS.items()
                if getattr(frame, name) is not None
            }
            header = [[getattr(frame, name) for name in _SCALARS], {name: len(data) for name, data in arrays.items()}]
            file.write(b"".join([json.dumps(header, separators=(",", ":")).encode(), b"\n", *arrays.values()]))
            offsets.append(file.tell())
        file.write(np.array([*offsets, len(offsets) - 1], dtype="<i8").tobytes())


class StoreReader:
    """Reads the converted copy, `store`, of the user's file at `path`."""

    def __init__(self, path: Path, store: Path) -> None:
        self.path, self._store = path, store
        size = store.stat().st_size
        self._length = int(self._integers(size - 8, 1)[0]) if size >= 16 else -1
        self._index_start = size - 8 * (self._length + 2)
        if self._length < 0 or self._index_start < 0 or self._integers(size - 16, 1)[0] != self._index_start:
            raise UserError(f"{store}, the converted copy of {path}, is damaged. Delete it, and it is made again.")

    def _integers(self, offset: int, count: int) -> np.ndarray:
        return np.fromfile(self._store, dtype="<i8", count=count, offset=offset)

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
