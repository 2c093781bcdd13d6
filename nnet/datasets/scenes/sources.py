"""A user's source photographs, for a few-view model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.scenes.capture import PosedImage, checked, faults_at, opened
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.masks import with_masks
from nnet.datasets.scenes.views import Sizing, View, load_view
from nnet.errors import UserError
from nnet.geometry.cameras import Camera, from_opengl

MAX_SOURCES = 100
KEYS = ("image", "camera", "focal", "mask")


def read_sources(path: Path, sizing: Sizing) -> tuple[list[View], list[PosedImage]]:
    """Return the photographs of a layout, and its frames that have none."""
    capture = with_masks(read_capture(path), "object")
    frames = list({(frame.name, frame.camera.row().tobytes()): frame for frame in capture.frames()}.values())
    present = [frame for frame in frames if frame.image.is_file()]
    if not 1 <= len(present) <= MAX_SOURCES or len({frame.sequence for frame in present}) > 1:
        raise UserError(f"{path} has {len(present)} photographs. Give from 1 to {MAX_SOURCES}, all of one object.")
    return [_masked_view(frame, sizing) for frame in present], [frame for frame in frames if frame not in present]


def _masked_view(frame: PosedImage, sizing: Sizing) -> View:
    view = load_view(frame, sizing, with_depth=False)
    assert view.rgba is not None
    if view.rgba[:, :, 3].min() == 255 and not frame.mask:
        raise UserError(f"{frame.image} has no mask. Make its background transparent, or give it a mask file.")
    return view


def as_sources(given: Any, sizing: Sizing) -> list[View]:
    """Take a layout's path, or a list of views or of dicts with the `KEYS`."""
    if isinstance(given, str | Path):
        return read_sources(Path(given).expanduser(), sizing)[0]
    if not isinstance(given, Sequence) or not 1 <= len(given) <= MAX_SOURCES:
        raise UserError(f"'sources' must be a folder, or a list of 1 to {MAX_SOURCES} photographs.")
    return [x if isinstance(x, View) else _photograph(x, f"source {n}", sizing) for n, x in enumerate(given)]


def _photograph(given: Mapping[str, Any], place: str, sizing: Sizing) -> View:
    if not isinstance(given, Mapping) or not set(KEYS[:3]) <= given.keys() <= set(KEYS):
        raise UserError(f"{place} must be a dict of 'image', 'camera' and 'focal', and it may have a 'mask'.")
    with faults_at(place):
        path = Path(given["image"]).expanduser()
        with opened(path) as image:
            size = image.size
        pose = from_opengl(np.asarray(given["camera"], dtype=float))
        camera = checked(Camera(*pose, np.ones(2) * given["focal"], np.divide(size, 2), size), place)
        mask = Path(given["mask"]).expanduser() if "mask" in given else None
    return _masked_view(PosedImage(str(path), path, camera, mask=mask, mask_kind="object"), sizing)
