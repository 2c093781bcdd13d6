"""`data=co3d:CATEGORY`: the authors' archives of one category, checked and unpacked into the cache."""

import hashlib
import json
import logging
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

from nnet.datasets.download import address, download, unpacking
from nnet.errors import UserError, suggestion
from nnet.files import cache_entry, cache_folder

log = logging.getLogger(__name__)

PREFIX = "co3d:"
MIRROR = "NNET_CO3D_URL"
LISTS = "https://raw.githubusercontent.com/facebookresearch/co3d/eb51d7583c56ff23dc918d9deafee50f4d8178c3/co3d"


def local_path(data: str | Path, few_view: bool) -> Path:
    """Return the path that `data` names. Without `few_view`, a download has only the many-view sequences."""
    if not str(data).lower().startswith(PREFIX):
        return Path(data).expanduser()
    category = str(data).lower().removeprefix(PREFIX)
    part = "full" if few_view else "singlesequence"
    root = cache_folder() / "co3d" / part
    links = {name: urls for name, urls in _listing("links.json", part).items() if name != "METADATA"}
    if category not in links:
        raise UserError(
            f"CO3D's {'few' if few_view else 'many'}-view data has no category '{category}'."
            f"{suggestion(category, links)} It has {', '.join(links)}."
        )
    for url in links[category]:
        host, _, name = url.rpartition("/")
        done = root / f".{name}.unpacked"
        with cache_entry(done) as missing:
            if missing:
                log.info("CO3D (Reizenstein et al. 2021) is under CC BY-NC 4.0. A whole category has about 100 GB.")
                checksum = _listing("co3d_sha256.json", part)[name.replace("_singlesequence", "")]
                download(address(MIRROR, host, name), partial(_wrong_sha256, checksum), root / name)
                with unpacking(root / name), zipfile.ZipFile(root / name) as archive:
                    archive.extractall(root)
                done.touch()
                (root / name).unlink()
    return root / category


def _listing(name: str, part: str) -> Any:
    path = cache_folder() / "co3d" / name
    with cache_entry(path) as missing:
        if missing:
            download(address(MIRROR, LISTS, name), _lacks_parts, path)
    return json.loads(path.read_bytes())[part]


def _lacks_parts(path: Path) -> str | None:
    return None if {"full", "singlesequence"} <= json.loads(path.read_bytes()).keys() else "is not CO3D's list"


def _wrong_sha256(checksum: str, path: Path) -> str | None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    return None if found == checksum else f"has the SHA-256 checksum {found}, not {checksum}"
