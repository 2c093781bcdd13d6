"""The `camera_path.json` that nerfstudio's viewer saves."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.scenes.capture import checked, faults_at, parse_json, read_bytes
from nnet.datasets.scenes.views import View
from nnet.errors import UserError
from nnet.geometry.cameras import Camera, from_opengl, homogeneous

log = logging.getLogger(__name__)

DATAPARSER = "dataparser_transforms.json"  # how nerfstudio moved and scaled the scene before it showed it


def camera_path_in(path: Path) -> dict[str, Any] | None:
    """Return the file's content, if it is such a file."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    content = parse_json(read_bytes(path), path)
    return content if isinstance(content, dict) and "camera_path" in content else None


def frame_rate(path: Path) -> float | None:
    """Return the frames a second of such a file. As in nerfstudio, its length in seconds comes before its rate."""
    content = camera_path_in(path) or {}
    with faults_at(str(path)):
        rate = len(content["camera_path"]) / content["seconds"] if content.get("seconds") else content.get("fps")
        if rate is not None and not 0.01 <= rate <= 1000:
            raise UserError(f"{path} has {rate:g} frames a second. Correct its seconds, or its fps.")
    return rate


def read_camera_path(content: dict[str, Any], path: Path, to_file: np.ndarray, from_original: np.ndarray) -> list[View]:
    """The two matrices are those of the model's `Capture`."""
    with faults_at(str(path)):
        if (kind := content.get("camera_type", "perspective")).lower() != "perspective":
            raise UserError(f"{path} has cameras of the kind {kind}. Save the path with a perspective camera.")
        size = round(float(content["render_width"])), round(float(content["render_height"]))
        records = list(content["camera_path"])
    if not records:
        raise UserError(f"{path} has no cameras. Add key frames in the viewer, and save it again.")
    if content.get("crop"):
        log.warning("%s: its crop is not used.", path)
    to_model = _to_model(path, to_file, from_original)
    views = []
    for number, record in enumerate(records):
        place = f"{path}, camera {number}"
        with faults_at(place):
            pose = from_opengl(to_model @ homogeneous(np.reshape(record["camera_to_world"], (-1, 4))))
            focal = size[1] / 2 / math.tan(math.radians(record["fov"]) / 2)  # the field of view is the vertical one
            camera = Camera(*pose, np.full(2, focal), np.divide(size, 2), size)
            views.append(View(f"camera {number}", checked(camera, place)))
    return views


def _to_model(path: Path, to_file: np.ndarray, from_original: np.ndarray) -> np.ndarray:
    moved = path.with_name(DATAPARSER)
    if not moved.is_file():
        log.warning(
            "%s is taken to be in the capture's own coordinates. nerfstudio's viewer moves and scales a scene, so if "
            "the path was drawn there, copy the %s of that run beside it.",
            path,
            DATAPARSER,
        )
        return np.linalg.inv(to_file)
    content = parse_json(read_bytes(moved), moved)
    with faults_at(str(moved)):
        to_viewer = np.diag([*[float(content["scale"])] * 3, 1]) @ homogeneous(content["transform"])
        return from_original @ np.linalg.inv(to_viewer)
