"""`images/`, or where that is absent the largest of the shrunk copies `images_N/`."""

import re
from pathlib import Path

from nnet.errors import UserError


def image_folder(scene: Path) -> Path:
    matches = (
        re.fullmatch(r"images(?:_(\d+))?", path.name, re.IGNORECASE) for path in scene.iterdir() if path.is_dir()
    )
    found = sorted((int(match[1] or 1), match[0]) for match in matches if match)
    if not found:
        raise UserError(f"{scene} has no folder images/. Put the photographs there.")
    return scene / found[0][1]


def images_in(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.suffix.lower() in (".png", ".jpg", ".jpeg") and path.name[0] != "."
    )
