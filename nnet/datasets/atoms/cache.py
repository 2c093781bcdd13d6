"""Converting text files into the cache: once, in parallel, and file by file, so that a kill loses little."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from nnet.console import Progress
from nnet.datasets.atoms import store
from nnet.datasets.atoms.formats.registry import OF_ASE, format_of
from nnet.datasets.atoms.labels import LabelKeys
from nnet.files import cache_entry, cache_folder
from nnet.subprocesses import in_parallel

log = logging.getLogger(__name__)


def open_converted(paths: Sequence[Path], keys: LabelKeys) -> dict[Path, store.StoreReader]:
    stores = {path: _store_path(path, keys) for path in paths}
    pending = [path for path in paths if not stores[path].exists()]
    if pending:
        log.info("Converting %d of %d files into %s", len(pending), len(paths), cache_folder() / "converted")
        with Progress("converting", len(paths), "file", done=len(paths) - len(pending)) as progress:
            for _ in in_parallel(_convert, pending, [stores[path] for path in pending], [keys] * len(pending)):
                progress.update()
    return {path: store.StoreReader(path, stores[path]) for path in paths}


def _store_path(path: Path, keys: LabelKeys) -> Path:
    """Name the copy after everything it depends on, so that an edited file is converted again."""
    identity = [_identify(source.resolve()) for source in (format_of(path) or OF_ASE).files(path)]
    digest = hashlib.sha256(repr((store.FORMAT, identity, keys)).encode()).hexdigest()
    return cache_folder() / "converted" / digest[:2] / f"{digest[2:32]}.frames"


def _identify(path: Path) -> tuple[str | int, ...]:
    downloads = cache_folder().resolve()
    if any(path.is_relative_to(downloads / name) for name in ("oc20", "md17")):
        # These never change, and must not be converted again when the cache moves.
        return str(path.relative_to(downloads)), path.stat().st_size
    return str(path), path.stat().st_size, path.stat().st_mtime_ns


def _convert(path: Path, destination: Path, keys: LabelKeys) -> None:
    with cache_entry(destination) as missing:
        if missing:
            store.write_store(destination, (format_of(path) or OF_ASE).read(path, keys))
