"""Checked downloads that continue where they broke off: some archives take a day to fetch."""

import hashlib
import logging
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import requests

from nnet import __version__
from nnet.console import Progress
from nnet.errors import UserError, first_line
from nnet.files import full_disk_explained

log = logging.getLogger(__name__)


# Returns what is wrong with a file, as in "has 3 frames, not 4", or None if it is sound.
FileCheck = Callable[[Path], str | None]


def wrong_md5(md5: str) -> FileCheck:
    """Return a check that finds fault with any file whose MD5 checksum is not `md5`."""

    def fault(path: Path) -> str | None:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        return None if found == md5 else f"has the MD5 checksum {found}, not {md5}"

    return fault


def address(variable: str, official: str, name: str) -> str:
    """Return a file's URL at the mirror that an environment variable names, or else at the official host."""
    return f"{os.environ.get(variable, official).rstrip('/')}/{name}"


def download(url: str, check: FileCheck, path: Path) -> None:
    """Fetch `url` to `path`, and refuse it if it fails `check`.

    A file that the user has put at `path` is used instead. Its fault is only a warning, since a host may change a file
    after its checksum was recorded.
    """
    if path.exists():
        if fault := _fault_of(path, check):
            log.warning("%s %s. It is used as it is. To download it instead, delete it.", path, fault)
        return
    partial = path.with_name(f"{path.name}.part")
    rejected = path.with_name(f"{path.name}.rejected")
    by_hand = f"download the file yourself to {path}"
    log.info("Downloading %s", url)
    try:
        _fetch_rest(url, partial)
    except requests.HTTPError as error:
        raise UserError(f"cannot download {url}: {error}. Try a browser, and {by_hand}.") from None
    except OSError as error:
        raise UserError(
            f"cannot download {url} ({first_line(error)}). Run again to continue, with --mode pass on a machine "
            f"that has a network if this one has none, or {by_hand}."
        ) from None
    if fault := _fault_of(partial, check):
        partial.replace(rejected)
        raise UserError(
            f"the download of {url} {fault}, and is kept as {rejected}. If the host has changed the file and you "
            f"trust it, take .rejected off its name. Otherwise {by_hand}."
        )
    partial.rename(path)
    rejected.unlink(missing_ok=True)


def _fault_of(path: Path, check: FileCheck) -> str | None:
    try:
        return check(path)
    except Exception as error:  # parsers raise anything on damaged input
        return f"cannot be read ({first_line(error)})"


@contextmanager
def unpacking(archive: Path) -> Iterator[None]:
    """Name an archive that cannot be unpacked, which one that the user put in the cache may be."""
    try:
        with full_disk_explained(archive.parent):
            yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise UserError(
            f"{archive} cannot be unpacked ({first_line(error)}). Replace it, or delete it to have it downloaded."
        ) from None


def _fetch_rest(url: str, partial: Path) -> None:
    """Append what `partial` still lacks, or start again if the server ignores the range."""
    fetched = partial.stat().st_size if partial.exists() else 0
    # Zenodo has refused the default User-Agent of requests.
    headers = {"Range": f"bytes={fetched}-", "Accept-Encoding": "identity", "User-Agent": f"nnet/{__version__}"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if fetched and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left
            return
        if response.status_code not in (
            HTTPStatus.OK,
            HTTPStatus.PARTIAL_CONTENT,
        ):  # figshare turns scripts away by 202
            raise requests.HTTPError(f"the host answered HTTP {response.status_code} {response.reason}, not the file")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            fetched = 0
        total = fetched + int(response.headers.get("Content-Length", 0))
        with partial.open("ab" if fetched else "wb") as file, Progress("downloading", total, "B", fetched) as progress:
            for chunk in response.iter_content(2**14):
                file.write(chunk)
                progress.update(len(chunk))
