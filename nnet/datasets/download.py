"""Checked downloads that continue where they broke off: some archives take a day to fetch."""

import hashlib
import logging
import os
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import requests

from nnet.console import Progress
from nnet.errors import UserError, first_line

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
    """Fetch `url` to `path`, unless the user has put it there, and check it either way."""
    partial = path if path.exists() else path.with_name(f"{path.name}.part")
    if partial != path:
        log.info("Downloading %s", url)
        try:
            _fetch_rest(url, partial)
        except OSError as error:
            raise UserError(
                f"cannot download {url} ({first_line(error)}). Run again to continue, with --mode pass on a machine "
                f"that has a network if this one has none, or download the file yourself to {path}."
            ) from None
    try:
        fault = check(partial)
    except Exception as error:  # parsers raise anything on damaged input
        fault = f"cannot be read ({first_line(error)})"
    if fault and partial == path:
        raise UserError(f"{path} {fault}. Delete it, and run again.")
    if fault:
        partial.unlink()
        raise UserError(f"the download of {url} {fault}, and was deleted. Run again.")
    partial.rename(path)


def _fetch_rest(url: str, partial: Path) -> None:
    """Append what `partial` still lacks, or start again if the server ignores the range."""
    fetched = partial.stat().st_size if partial.exists() else 0
    headers = {"Range": f"bytes={fetched}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if fetched and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            fetched = 0
        total = fetched + int(response.headers.get("Content-Length", 0))
        with partial.open("ab" if fetched else "wb") as file, Progress("downloading", total, "B", fetched) as progress:
            for chunk in response.iter_content(2**14):
                file.write(chunk)
                progress.update(len(chunk))
