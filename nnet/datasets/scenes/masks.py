"""Mask files: where they are, and which of their two meanings they have."""

import logging
import re
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from nnet.datasets.scenes.capture import Capture, PosedImage, opened
from nnet.errors import UserError, reading_data

log = logging.getLogger(__name__)

MEANINGS = ("ignore", "object", "none")
MAX_WHITE_AT_BORDERS = 0.1  # of a mask that looks like an object's cut-out
INSPECTED = 8  # masks, to tell that


def with_masks(capture: Capture, meaning: str | None) -> Capture:
    """Give each frame its mask file, and that its meaning. With None, the meaning is the one that the layout has."""
    if meaning == "none":
        return capture.with_frames(lambda frame: replace(frame, mask=None))
    folders = _MaskFolders(capture.source)
    with reading_data(capture.source):
        capture = capture.with_frames(lambda frame: replace(frame, mask=folders.mask_of(frame)))
        frames = [frame for frame in capture.frames() if frame.image.is_file()]
    masked = [frame for frame in frames if frame.mask]
    if not masked:
        _explain_absence(capture, frames, meaning, folders.found)
        return capture
    if masked[0].mask_kind == "co3d" and meaning != "ignore":
        return capture
    if lacking := [frame for frame in frames if not frame.mask]:
        cause = f"{capture.source}: {len(lacking)} of {len(frames)} images, such as {lacking[0].name}, have no mask"
        if meaning == "object":
            raise UserError(f"{cause}. Add their masks, or remove those images.")
        log.warning("%s, so all their pixels are used.", cause)
    if meaning is None:
        _announce_default(masked)
    return capture.with_frames(lambda frame: replace(frame, mask_kind="object" if meaning == "object" else "ignore"))


def _explain_absence(capture: Capture, frames: list[PosedImage], meaning: str | None, folders: list[Path]) -> None:
    naming = "The mask of images/012.jpg is masks/012.jpg.png or masks/012.png, or its frame's mask_path."
    if folders:
        raise UserError(f"no file in {folders[0]} is named for an image. {naming} To train without, give masks=none.")
    if not meaning or not frames:
        return
    with opened(frames[0].image) as image:
        if meaning == "object" and image.has_transparency_data:
            return
    raise UserError(f"masks={meaning} is given, and {capture.source} has no mask files. {naming}")


def _announce_default(frames: list[PosedImage]) -> None:
    planes = [read_mask(frame.mask) for frame in frames[:: len(frames) // INSPECTED + 1] if frame.mask]
    borders = np.concatenate([edge for each in planes for edge in (each[0], each[-1], each[:, 0], each[:, -1])])
    meaning = "pixels that are black in the masks, such as %s, are ignored, as in nerfstudio and COLMAP."
    if (borders >= 128).mean() < MAX_WHITE_AT_BORDERS:
        advice = " These masks look like an object's cut-outs. If they are, give masks=object; if not, masks=ignore."
        log.warning(meaning + advice, frames[0].mask)
    else:
        log.info("The " + meaning + " For an object's cut-outs, give masks=object.", frames[0].mask)


class _MaskFolders:
    """Finds `masks/a/012.jpg.png` or `masks/a/012.png` for `images/a/012.jpg`, and likewise in `masks_2/`."""

    def __init__(self, source: Path) -> None:
        self._above_scene = set(source.parents)
        self.found: list[Path] = []
        self._files = cache(self._list_files)

    def mask_of(self, frame: PosedImage) -> Path | None:
        if frame.mask or frame.mask_kind == "co3d":
            return frame.mask
        inside = takewhile(lambda folder: folder not in self._above_scene, frame.image.parents)
        images = next((x for x in inside if re.fullmatch(r"images?(_\d+)?", x.name, re.IGNORECASE)), None)
        if images is None:
            return None
        name = frame.image.relative_to(images)
        files = self._files(images)
        return files.get(str(name).lower()) or files.get(str(name.with_suffix("")).lower())

    def _list_files(self, images: Path) -> dict[str, Path]:
        """Return the files of the masks' folder by their paths, in lower case and without the last extension."""
        scale = images.name.partition("_")[2]
        folders = [x for x in images.parent.glob("*/") if re.fullmatch(r"masks?(_\d+)?", x.name, re.IGNORECASE)]
        if not folders:
            return {}
        folder = min(folders, key=lambda each: (each.name.partition("_")[2] != scale, each.name))
        files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in Image.registered_extensions())
        self.found += [folder] if files else []
        return {str(path.relative_to(folder).with_suffix("")).lower(): path for path in files}


def read_mask(path: Path) -> np.ndarray:
    """Return bytes that are 0 where the mask is off. Programs also save masks as alpha, and as the labels 0 and 1."""
    if not path.is_file():
        raise UserError(f"the mask {path} is not there. Restore it, or give masks=none to train without masks.")
    with opened(path) as file:
        grey, alpha = np.moveaxis(np.array(file.convert("RGBA").convert("LA")), 2, 0)
    mask = alpha if alpha.min() < 255 else grey
    is_two_valued = ((mask == 0) | (mask == mask.max())).all()
    return np.where(mask > 0, 255, 0).astype(np.uint8) if is_two_valued else mask
