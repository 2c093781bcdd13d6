"""Files that are whole or absent, locks between processes, and the cache folder."""

import errno
import fcntl
import glob
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from nnet.errors import UserError

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("NNET_CACHE") or platformdirs.user_cache_dir("nnet")).expanduser().absolute()


def version_of(path: Path) -> tuple[object, ...]:
    """Return what changes when a file does."""
    try:
        status = path.stat()
    except OSError:
        return (os.path.abspath(path),)
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_mode


def glob_once(pattern: str) -> Iterator[Path]:
    """Yield the matches of a glob. Its `**` follows links, but enters no folder twice."""
    parts = Path(pattern).parts
    if "**" not in parts:
        yield from map(Path, glob.iglob(pattern))
        return
    start, rest = parts[: parts.index("**")], parts[parts.index("**") + 1 :]
    visited: set[str] = set()
    for top in sorted(glob.glob(os.path.join(*start))) if start else ["."]:
        for folder, subfolders, _ in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                subfolders.clear()
                continue
            visited.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            yield from glob_once(os.path.join(glob.escape(folder), *(rest or ["*"])))


def make_folder(folder: Path, cure: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the folder {folder}: {error.strerror}. {cure}") from None


@contextmanager
def full_disk_explained(path: Path | None = None) -> Iterator[None]:
    """Turn a full disk or a refused permission into one line. `path` is named if the error names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"cannot write to {path or error.filename or 'a file'}: the disk or your quota is full "
                f"({error.strerror}). Earlier checkpoints are unharmed. Free some space, then run the command again, "
                "with --load_last if it was training."
            ) from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and error.filename is not None:
            raise UserError(_access_refused(Path(os.fsdecode(error.filename)), error)) from None
        raise


def _access_refused(path: Path, error: OSError) -> str:
    is_scratch = path.name.startswith(".") and path.suffix in (".lock", ".partial", "")
    subject = f"cannot write in {path.parent}" if is_scratch else f"cannot open {path}"
    if path.absolute().is_relative_to(cache_folder()):
        return f"{subject}: {error.strerror}. Change its permissions, or set NNET_CACHE to a folder of your own."
    return (
        f"{subject}: {error.strerror}. Change its permissions, or work on a copy; --callback_path names a run folder."
    )


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, and rename, so that a kill at any moment leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with full_disk_explained(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path, activity: str) -> Iterator[Path]:
    """Yield an empty folder to fill, then rename it to `folder`, so that a kill never leaves that half filled.

    It has the name of `folder`, inside the scratch folder `.NAME.ACTIVITY`. The next attempt deletes what a failed
    one left there, so the caller must hold a lock on `folder`, as `cache_entry` does.
    """
    scratch = folder.with_name(f".{folder.name}.{activity}")
    shutil.rmtree(scratch, ignore_errors=True)
    partial = scratch / folder.name
    partial.mkdir(parents=True)
    yield partial
    partial.rename(folder)
    shutil.rmtree(scratch)


def remove_partial_files(folder: Path, name: str = "*") -> None:
    """Delete what killed writers left. The caller holds the lock under which those files are written."""
    for partial in folder.glob(f".{name}.*.partial"):
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock file. If another process has it, raise `refusal`, or wait when there is none.

    These are POSIX locks: they work over NFS, end with their process, and are not inherited by loader workers.
    """
    with full_disk_explained(path.parent):
        file = path.open("a")
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                log.warning("%s cannot be locked (%s): do not use it from two runs at once.", path, error.strerror)
            elif refusal:
                raise UserError(refusal) from None
            else:
                log.info("Waiting for another process that holds %s", path)
                fcntl.lockf(file, fcntl.LOCK_EX)
        yield


@contextmanager
def cache_entry(path: Path) -> Iterator[bool]:
    """Yield whether `path` has yet to be made; if so, no other process is making it meanwhile."""
    if path.exists():
        yield False
        return
    make_folder(path.parent, "Set NNET_CACHE to a folder that you can write to.")
    with locked(path.with_name(f".{path.name}.lock")):
        remove_partial_files(path.parent, path.name)
        yield not path.exists()
