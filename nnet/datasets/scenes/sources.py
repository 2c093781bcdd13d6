"""A user's source photographs, for a few-view model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnet.datasets.scenes.capture import PosedImage, checked, faults_at, opened
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.masks import with_masks
from nnet.datasets.scenes.views import Sizing, View, load_view
from nnet.errors import UserError
from nnet.geometry.cameras import Camera, from_opengl

log = logging.getLogger(__name__)

MAX_SOURCES = 100
KEYS = ("image", "camera", "focal", "mask")


class Photographs(NamedTuple):
    views: list[View]
    lens: Camera  # of the first, without its crop
    targets: Sequence[PosedImage] = ()  # the frames of a layout that have no image


def read_sources(path: Path, sizing: Sizing) -> Photographs:
    capture = with_masks(read_capture(path), "object")
    frames = list({(frame.name, frame.camera.row().tobytes()): frame for frame in capture.frames()}.values())
    present = [frame for frame in frames if frame.image.is_file()]
    if not 1 <= len(present) <= MAX_SOURCES or len({frame.sequence for frame in present}) > 1:
        raise UserError(f"{path} has {len(present)} photographs. Give from 1 to {MAX_SOURCES}, all of one object.")
    return _loaded(present, sizing)._replace(targets=[frame for frame in frames if frame not in present])


def _loaded(sources: Sequence[PosedImage | View], sizing: Sizing) -> Photographs:
    if len(sources) == 1:
        log.info("One photograph does not show how far its object is, so that is taken to be near the world's origin.")
    first = sources[0]
    whole = first if isinstance(first, View) else load_view(first, replace(sizing, crop=0), with_depth=False)
    return Photographs(
        [each if isinstance(each, View) else _masked_view(each, sizing) for each in sources], whole.camera
    )


def _masked_view(frame: PosedImage, sizing: Sizing) -> View:
    view = load_view(frame, sizing, with_depth=False)
    assert view.rgba is not None
    if view.rgba[:, :, 3].min() == 255 and not frame.mask:
        raise UserError(f"{frame.image} has no mask. Make its background transparent, or give it a mask file.")
    return view


def as_sources(given: Any, sizing: Sizing) -> Photographs:
    """Take a layout's path, or a list of views or of dicts with the `KEYS`."""
    if isinstance(given, str | Path):
        return read_sources(Path(given).expanduser(), sizing)
    if not isinstance(given, Sequence) or not 1 <= len(given) <= MAX_SOURCES:
        raise UserError(f"'sources' must be a folder, or a list of 1 to {MAX_SOURCES} photographs.")
    return _loaded([x if isinstance(x, View) else _photograph(x, f"source {n}") for n, x in enumerate(given)], sizing)


def _photograph(given: Mapping[str, Any], place: str) -> PosedImage:
    if not isinstance(given, Mapping) or not set(KEYS[:3]) <= given.keys() <= set(KEYS):
        raise UserError(f"{place} must be a dict of 'image', 'camera' and 'focal', and it may have a 'mask'.")
    with faults_at(place):
        path = Path(given["image"]).expanduser()
        with opened(path) as image:
            size = image.size
        pose = from_opengl(np.asarray(given["camera"], dtype=float))
        camera = checked(Camera(*pose, np.ones(2) * given["focal"], np.divide(size, 2), size), place)
        mask = Path(given["mask"]).expanduser() if "mask" in given else None
    return PosedImage(str(path), path, camera, mask=mask, mask_kind="object")
