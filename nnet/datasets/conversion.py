"""Converting text files into the cache: once, in parallel, and file by file, so that a kill loses little."""

import hashlib
import logging
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from nnet.children import available_cores, follow_parent
from nnet.console import Progress
from nnet.datasets import store
from nnet.datasets.ase_files import read_frames
from nnet.datasets.frame import LabelKeys
from nnet.datasets.oc20_shards import read_shard, reference_file
from nnet.files import cache_entry, cache_folder

log = logging.getLogger(__name__)


def open_converted(paths: Sequence[Path], keys: LabelKeys) -> list[store.StoreReader]:
    stores = {path: _store_path(path, keys) for path in paths}
    pending = [path for path in paths if not stores[path].exists()]
    if pending:
        log.info("Converting %d of %d files into %s", len(pending), len(paths), cache_folder() / "converted")
        with Progress("converting", len(paths), "file", done=len(paths) - len(pending)) as progress:
            _convert_all({path: stores[path] for path in pending}, keys, progress)
    return [store.StoreReader(path, stores[path]) for path in paths]


def _store_path(path: Path, keys: LabelKeys) -> Path:
    """Name the copy after everything it depends on, so that an edited file is converted again."""
    identity = [_identify(source.resolve()) for source in (path, reference_file(path)) if source]
    digest = hashlib.sha256(repr((store.FORMAT, identity, keys)).encode()).hexdigest()
    return cache_folder() / "converted" / digest[:2] / f"{digest[2:32]}.frames"


def _identify(path: Path) -> tuple[str | int, ...]:
    downloads = cache_folder().resolve() / "oc20"
    if path.is_relative_to(downloads):  # these never change, and must not be converted again when the cache moves
        return str(path.relative_to(downloads)), path.stat().st_size
    return str(path), path.stat().st_size, path.stat().st_mtime_ns


def _convert_all(stores: dict[Path, Path], keys: LabelKeys, progress: Progress) -> None:
    workers = min(available_cores(), len(stores))
    if workers == 1 or multiprocessing.current_process().daemon:  # a loader worker may not have children
        for path, destination in stores.items():
            _convert(path, destination, keys)
            progress.update()
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=follow_parent)
    try:
        for finished in as_completed([pool.submit(_convert, *pair, keys) for pair in stores.items()]):
            finished.result()
            progress.update()
    finally:
        pool.shutdown(cancel_futures=True)


def _convert(path: Path, destination: Path, keys: LabelKeys) -> None:
    with cache_entry(destination) as missing:
        if missing:
            references = reference_file(path)
            store.write_store(
                destination, read_shard(path, references, keys) if references else read_frames(path, keys)
            )
