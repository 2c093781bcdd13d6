"""Reading single-file LMDBs."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import lmdb
from torch.utils.data import get_worker_info

from nnet.errors import UserError

MAX_OPEN = 128

_open_in_worker: dict[tuple[int, int], lmdb.Environment] = {}


def _open(path: Path) -> AbstractContextManager[lmdb.Environment]:
    """Only loader workers keep files open: lmdb refuses a second handle on a file, even in a forked child."""
    if get_worker_info() is None:
        return _new_handle(path)
    status = path.stat()
    file = status.st_dev, status.st_ino  # one key, however the path is spelled
    if file not in _open_in_worker:
        if len(_open_in_worker) >= MAX_OPEN:
            _open_in_worker.pop(next(iter(_open_in_worker))).close()
        _open_in_worker[file] = _new_handle(path)
    return nullcontext(_open_in_worker[file])


def _new_handle(path: Path) -> lmdb.Environment:
    return lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False, meminit=False)


def count_entries(path: Path) -> int:
    with _open(path) as database:
        # Touching a page past the end of the file would kill the process with SIGBUS.
        size = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
        if path.stat().st_size < size:
            raise UserError(f"truncated to {path.stat().st_size:,} of {size:,} bytes. Copy or download it again.")
        return int(database.stat()["entries"])


def read_entry(path: Path, key: str | int) -> bytes | None:
    with _open(path) as database, database.begin() as transaction:
        return transaction.get(str(key).encode())


def require_entry(path: Path, key: int) -> bytes:
    value = read_entry(path, key)
    if value is None:
        raise UserError(f"there is no record under the key '{key}'. Write the database again with consecutive keys.")
    return value
