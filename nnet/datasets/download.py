"""Checked downloads that continue where they broke off: some archives take a day to fetch."""

import hashlib
import logging
from http import HTTPStatus
from pathlib import Path

import requests

from nnet.console import Progress
from nnet.errors import UserError, first_line

log = logging.getLogger(__name__)


def download(url: str, md5: str, path: Path) -> None:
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
    with partial.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != md5:
        if partial == path:
            raise UserError(f"{path} has the MD5 checksum {found}, not {md5}. Delete it, and run again.")
        partial.unlink()
        raise UserError(f"{url} arrived with the MD5 checksum {found}, not {md5}, and was deleted. Run again.")
    partial.rename(path)


def _fetch_rest(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Range": f"bytes={have}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if have and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            have = 0
        total = have + int(response.headers.get("Content-Length", 0))
        with partial.open("ab" if have else "wb") as file, Progress("downloading", total, "B", have) as progress:
            for chunk in response.iter_content(2**14):
                file.write(chunk)
                progress.update(len(chunk))
