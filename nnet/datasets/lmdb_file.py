"""Reading single-file LMDBs."""

from pathlib import Path

import lmdb

from nnet.errors import UserError


def _open(path: Path) -> lmdb.Environment:
    # Opened anew for each read: lmdb refuses a second handle on a file, even in a forked worker.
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
