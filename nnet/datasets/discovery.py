"""From a file, folder or glob to the readers of its files."""

import glob
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nnet.datasets.ase_files import ase_format, is_xyz
from nnet.datasets.aselmdb import AseLmdbReader
from nnet.datasets.conversion import open_converted
from nnet.datasets.frame import LabelKeys
from nnet.datasets.oc20_lmdb import OC20LmdbReader
from nnet.datasets.reader import Reader
from nnet.errors import UserError

log = logging.getLogger(__name__)

# Formats with random access are read in place. All others go through ASE, once, into the cache.
READ_IN_PLACE: dict[str, Callable[[Path, LabelKeys], Reader]] = {".lmdb": OC20LmdbReader, ".aselmdb": AseLmdbReader}
# What lies beside data without being data. Such a file is still read when it is named on its own.
_COMPANION = re.compile(r"^\.|(-lock|\.(lock|txt|md|json|npz|pkl|log|py|csv|ya?ml))(\.(xz|gz|bz2))?$", re.IGNORECASE)


def is_companion(path: Path) -> bool:
    return _COMPANION.search(path.name) is not None


def find_files(location: str | Path) -> list[Path]:
    """List the structure files, with numbers in their names compared as numbers."""
    path = Path(location).expanduser()
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else [Path(name) for name in glob.glob(str(path), recursive=True)]
    if not matches:
        raise UserError(f"{location}: no such file or folder, and no file matches it. Check the path.")
    candidates = {file for match in matches for file in (match.iterdir() if match.is_dir() else [match])}
    files: list[Path] = []
    skipped: list[Path] = []
    for file in sorted(candidates, key=_natural_order):
        unpacked_too = file.suffix in (".xz", ".gz", ".bz2") and file.with_suffix("") in candidates
        if file.is_dir() or unpacked_too or is_companion(file):
            continue
        if not file.exists():
            raise UserError(f"{file} is a link to a missing file. Restore the file, or remove the link.")
        known = file.suffix.lower() in READ_IN_PLACE or is_xyz(file) or ase_format(file) or not file.stat().st_size
        (files if known and (file.suffix or file.stat().st_size) else skipped).append(file)
    if not files:
        raise UserError(
            f"{location}: no structure files (.lmdb, .aselmdb, .extxyz, .traj or another format of ASE's). "
            f"To search folders inside it, use a glob such as '{path}/**/*.traj'."
        )
    if skipped:
        log.warning("%s: left out %d files of unknown format, such as %s.", location, len(skipped), skipped[0].name)
    return files


def open_files(files: Sequence[Path], keys: LabelKeys) -> list[Reader]:
    converted = iter(open_converted([file for file in files if file.suffix.lower() not in READ_IN_PLACE], keys))
    readers: list[Reader] = []
    for file in files:
        in_place = READ_IN_PLACE.get(file.suffix.lower())
        readers.append(in_place(file, keys) if in_place else next(converted))
        if not len(readers[-1]):
            raise UserError(f"{file} holds no structures. It may be truncated: copy it again, or leave it out.")
    return readers


def _natural_order(path: Path) -> list[tuple[str, int, str]]:
    return [(text, int(digits or 0), digits) for text, digits in re.findall(r"(\D*)(\d*)", str(path))]
