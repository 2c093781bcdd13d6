"""The cache of converted files. Each is converted once, in parallel and on its own, so that a kill loses little.

The converted copy of a file is a store: frames in binary, each found by a single seek, with no index held in memory.
A store holds the records, its notes as JSON, the offset of each record and of the notes (int64), and the number of
records (int64). A record is a line of JSON with the scalars and the names of the arrays, followed by those arrays.
"""

import hashlib
import json
import logging
import os
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from nnet.console import Progress
from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats import ase_files
from nnet.datasets.atoms.formats.base import Format, Item, Note, Unfinished, reading
from nnet.datasets.atoms.formats.registry import format_of
from nnet.datasets.atoms.frame import UNWEIGHTED, Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError
from nnet.files import atomic_write, cache_entry, cache_folder
from nnet.subprocesses import in_parallel

log = logging.getLogger(__name__)

FORMAT = 4  # part of the cache's keys, so raising it converts every file again

# A record of the first release ends after "unconverged".
_SCALARS: tuple[str, ...]
_SCALARS = ("energy", "reference_energy", "sid", "fid", "other_keys", "config_type", "name", "target", "unconverged")
_SCALARS += ("weights", "charge", "spin")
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
_EXACT_ARRAYS = _ARRAYS | {"positions": ("<f8", (-1, 3)), "cell": ("<f8", (3, 3))}
_EXACT = "extras"  # the last of a record's arrays. It may be empty, and marks a record with `_EXACT_ARRAYS`


class Notes(NamedTuple):
    """What the user is told each time the file is opened."""

    spellings: list[str]  # labels found under other names
    unfinished: str
    warnings: Sequence[str] = ()
    errors: Sequence[str] = ()  # of files that it refers to, whose frames are missing


def _record(frame: Frame, exact: bool) -> bytes:
    arrays = {
        name: np.asarray(getattr(frame, name), dtype=kind).tobytes()
        for name, (kind, _) in (_EXACT_ARRAYS if exact else _ARRAYS).items()
        if getattr(frame, name) is not None
    }
    if exact:
        arrays[_EXACT] = frame.extras.data if frame.extras else b""
    header = [[getattr(frame, name) for name in _SCALARS], {name: len(data) for name, data in arrays.items()}]
    return b"".join([json.dumps(header, separators=(",", ":")).encode(), b"\n", *arrays.values()])


def write_store(path: Path, frames: Iterable[Item], exact: bool = False) -> None:
    """With `exact`, positions and cells stay in float64, and the frames' extras are kept."""
    offsets = array("q", [0])
    spellings: dict[str, None] = {}
    warnings: dict[str, None] = {}
    errors = []
    unfinished = ""
    with atomic_write(path) as file:
        try:
            for frame in frames:
                if isinstance(frame, Note):
                    warnings[frame.text] = None
                elif isinstance(frame, UserError):
                    errors.append(str(frame))
                else:
                    file.write(_record(frame, exact))
                    offsets.append(file.tell())
                    spellings |= dict.fromkeys(frame.spellings)
        except Unfinished:
            count = len(offsets) - 1
            unfinished = f"the calculation did not finish; it has {count} complete frame{'s' * (count != 1)}"
        file.write(json.dumps(Notes(list(spellings), unfinished, list(warnings), errors)).encode())
        file.write(np.array([*offsets, len(offsets) - 1], dtype="<i8").tobytes())


class StoreReader:
    """Reads the converted copy, `store`, of the user's file at `path`."""

    def __init__(self, path: Path, store: Path) -> None:
        self.path = path
        self._store = store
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
        descriptor = os.open(self._store, os.O_RDONLY)
        try:
            start, end = struct.unpack("<2q", os.pread(descriptor, 16, self._index_start + 8 * index))
            header, _, data = os.pread(descriptor, end - start, start).partition(b"\n")
        finally:
            os.close(descriptor)
        scalars, sizes = json.loads(header)
        fields = dict(zip(_SCALARS, scalars, strict=False))
        fields["weights"] = tuple(fields.get("weights", UNWEIGHTED))
        layout = _EXACT_ARRAYS if _EXACT in sizes else _ARRAYS
        if length := sizes.pop(_EXACT, 0):
            fields["extras"] = Extras(data[-length:])
        offset = 0
        for name, size in sizes.items():
            kind, shape = layout[name]
            fields[name] = np.frombuffer(data[offset : offset + size], dtype=kind).reshape(shape)
            offset += size
        return Frame(**fields)


def open_converted(
    paths: Sequence[Path], keys: LabelKeys, on_error: Callable[[UserError], None]
) -> dict[Path, StoreReader]:
    """Return a reader for each file, after converting those that the cache lacks.

    A file that cannot be read is left out, unless `on_error` raises. A fault of the cache itself is always raised.
    """
    stores = {path: _store_to_read(path, keys) for path in paths}
    pending = [path for path in paths if not stores[path].exists()]
    if pending:
        log.info("Converting %d of %d files into %s", len(pending), len(paths), cache_folder() / "converted")
        errors = in_parallel(_convert, pending, [stores[path] for path in pending], [keys] * len(pending))
        with Progress("converting", len(paths), "file", done=len(paths) - len(pending)) as progress, closing(errors):
            for path, error in zip(pending, errors, strict=True):
                if error is not None:
                    on_error(error)
                    del stores[path]
                progress.update()
    return {path: StoreReader(path, store) for path, store in stores.items()}


def _format(path: Path) -> Format:
    return format_of(path) or ase_files.ANY_FORMAT


def _store_to_read(path: Path, keys: LabelKeys) -> Path:
    """A copy that the first release made still serves a format of version 0.

    A new copy has another name, because that release cannot read it and its jobs may share the cache.
    """
    if not _format(path).version and (old := _store_path(path, keys, of_first_release=True)).exists():
        return old
    return _store_path(path, keys)


def _store_path(path: Path, keys: LabelKeys, of_first_release: bool = False) -> Path:
    """Name the copy after everything it depends on, so that an edited file is converted again."""
    format = _format(path)
    identity = [_identify(source.resolve()) for source in format.files(path)]
    version = FORMAT if of_first_release else (FORMAT, format.name, format.version)
    digest = hashlib.sha256(repr((version, identity, keys)).encode()).hexdigest()
    return cache_folder() / "converted" / digest[:2] / f"{digest[2:32]}.frames"


def _identify(path: Path) -> tuple[str | int, ...]:
    downloads = cache_folder().resolve()
    if any(path.is_relative_to(downloads / name) for name in ("oc20", "md17")):
        # These never change, and must not be converted again when the cache moves.
        return str(path.relative_to(downloads)), path.stat().st_size
    with reading(path):
        return str(path), path.stat().st_size, path.stat().st_mtime_ns


class _Unreadable(Exception):
    """Carries a reader's error through the writing of the store."""


def _convert(path: Path, destination: Path, keys: LabelKeys) -> UserError | None:
    """Return the reason why the file cannot be read, if there is one."""
    format = _format(path)

    def frames() -> Iterator[Item]:
        try:
            yield from _compared(
                _with_notes(format.read(path, keys), keys), path, _store_path(path, keys, of_first_release=True)
            )
        except UserError as error:
            raise _Unreadable(error) from None

    with cache_entry(destination) as missing:
        try:
            if missing:
                write_store(destination, frames(), exact=format.version > 0)
        except _Unreadable as unreadable:
            return cast(UserError, unreadable.args[0])
    return None


def _with_notes(items: Iterable[Item], keys: LabelKeys) -> Iterator[Item]:
    """Pass a file's frames on, with their warnings as notes, and with a note on each named key that none has."""
    named = {"energy": keys.energy, "forces": keys.forces, "stress": keys.stress or keys.virial}
    absent = {label: key for label, key in named.items() if key and not keys.lenient}
    last = None
    for item in items:
        yield item
        if isinstance(item, Frame):
            yield from map(Note, item.warnings)
            absent = {label: key for label, key in absent.items() if getattr(item, label) is None}
            last = item
    for key in absent.values() if last else ():
        others = f" It has {last.other_keys}." if last and last.other_keys else ""
        yield Note(f"no frame has a label named '{key}'.{others} Check the name")


def _compared(items: Iterator[Item], path: Path, old_store: Path) -> Iterator[Item]:
    """Add a note if the first release's copy of the file holds something else.

    A resume compares only a sample of the data with its checkpoint, and would miss a few corrected frames among many.
    """
    old = None
    with suppress(FileNotFoundError, UserError):
        old = StoreReader(path, old_store)
    count = 0
    differs = False
    for item in items:
        if old is not None and isinstance(item, Frame) and not differs:
            differs = count < len(old) and not _same_labels(item, old[count])
            count += 1
            if differs:
                yield Note(
                    "the first release of nnet read other labels or positions here. A run that it began on these data "
                    "was trained on wrong values: start a new one"
                )
        yield item


def _same_labels(new: Frame, old: Frame) -> bool:
    names = [
        name for name in ("positions", "cell", "pbc", "energy", "forces", "stress") if getattr(old, name) is not None
    ]
    pairs = [(np.ravel(getattr(new, name)), np.ravel(getattr(old, name))) for name in names]
    return all(
        now.shape == before.shape and np.allclose(now.astype(float), before, rtol=1e-6, atol=1e-6, equal_nan=True)
        for now, before in pairs
    )
