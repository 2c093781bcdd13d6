"""Converting text files into the cache: once, in parallel, and file by file, so that a kill loses little."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnet.children import in_parallel
from nnet.console import Progress
from nnet.datasets import store
from nnet.datasets.ase_files import read_frames
from nnet.datasets.frame import Frame, LabelKeys
from nnet.datasets.md17_npz import read_npz
from nnet.datasets.oc20_shards import read_shard, reference_file
from nnet.datasets.qm9_files import is_original, read_original
from nnet.files import cache_entry, cache_folder

log = logging.getLogger(__name__)


def open_converted(paths: Sequence[Path], keys: LabelKeys) -> list[store.StoreReader]:
    stores = {path: _store_path(path, keys) for path in paths}
    pending = [path for path in paths if not stores[path].exists()]
    if pending:
        log.info("Converting %d of %d files into %s", len(pending), len(paths), cache_folder() / "converted")
        with Progress("converting", len(paths), "file", done=len(paths) - len(pending)) as progress:
            for _ in in_parallel(_convert, pending, [stores[path] for path in pending], [keys] * len(pending)):
                progress.update()
    return [store.StoreReader(path, stores[path]) for path in paths]


def _store_path(path: Path, keys: LabelKeys) -> Path:
    """Name the copy after everything it depends on, so that an edited file is converted again."""
    identity = [_identify(source.resolve()) for source in (path, reference_file(path)) if source]
    digest = hashlib.sha256(repr((store.FORMAT, identity, keys)).encode()).hexdigest()
    return cache_folder() / "converted" / digest[:2] / f"{digest[2:32]}.frames"


def _identify(path: Path) -> tuple[str | int, ...]:
    downloads = cache_folder().resolve()
    if any(path.is_relative_to(downloads / name) for name in ("oc20", "qm9", "md17")):
        # These never change, and must not be converted again when the cache moves.
        return str(path.relative_to(downloads)), path.stat().st_size
    return str(path), path.stat().st_size, path.stat().st_mtime_ns


def _convert(path: Path, destination: Path, keys: LabelKeys) -> None:
    with cache_entry(destination) as missing:
        if missing:
            store.write_store(destination, _frames_of(path, keys))


def _frames_of(path: Path, keys: LabelKeys) -> Iterator[Frame]:
    if references := reference_file(path):
        return read_shard(path, references, keys)
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    return read_original(path, keys) if is_original(path) else read_frames(path, keys)
