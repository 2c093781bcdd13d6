"""A frame's image, mask and depth, decoded and at the size that is asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch.nn import functional

from nnet.datasets.scenes.capture import DepthFile, PosedImage, opened
from nnet.datasets.scenes.masks import read_mask
from nnet.errors import UserError
from nnet.geometry.cameras import Camera

# Implicitron's thresholds on a mask, for the box that is cropped and for the object, and how much it widens that box.
BOX_THRESHOLD = 0.4
MASK_THRESHOLD = 0.5
BOX_CONTEXT = 0.3
QUARTER_TURNS = {8: 1, 3: 2, 6: 3}  # anticlockwise, by EXIF's orientation


@dataclass(frozen=True)
class Sizing:
    """How views are cropped and shrunk."""

    downscale: float = 1.0  # with 0, each view gets the least whole number that brings it within `max_side`
    crop: int = 0  # if not 0, the side of a square that the box around the mask is scaled to fit
    max_side: int = 1600

    @classmethod
    def checked(cls, downscale: float, crop: int, max_side: int) -> "Sizing":
        if downscale and not 1 <= downscale < math.inf:
            raise UserError(f"downscale is {downscale}. It divides each side: give 2 to halve them, or 1 to keep them.")
        if crop < 0 or max_side < 1:
            raise UserError("crop and max_side count pixels. Give positive numbers.")
        return cls(float(downscale), int(crop), int(max_side))

    def downscale_of(self, size: tuple[int, int]) -> float:
        return self.downscale or math.ceil((self.crop or max(size)) / self.max_side)


@dataclass(frozen=True, eq=False)
class View:
    name: str
    camera: Camera
    sequence: str = ""
    rgba: np.ndarray | None = None  # [height, width, 4] of bytes; the colour is not multiplied by alpha
    depth: np.ndarray | None = None  # [height, width]: z, or 0 where it is unknown
    nearest: "View | None" = None  # of the training views, or of the sources
    ignored: np.ndarray | None = None  # [height, width]: the pixels that are neither trained on nor scored
    sources: tuple["View", ...] = ()  # from which a few-view model renders this view
    groups: tuple[str, ...] = ()  # in which its score is also averaged, such as "3_sources"
    centre: np.ndarray | None = None  # of its object, where a data set knows that without this view's pixels

    @property
    def origin(self) -> str:
        return self.name


def load_view(frame: PosedImage, sizing: Sizing, with_depth: bool = True) -> View:
    with opened(frame.image) as file:
        is_16_bit = file.mode.startswith("I")  # converting 16 bits of grey would clip them
        image = Image.fromarray((np.asarray(file) >> 8).astype(np.uint8)) if is_16_bit else file
        rgba = np.array(image.convert("RGBA"))
        camera, quarters = upright(frame, file)
    stored = camera.turned(-quarters)
    rgba = np.ascontiguousarray(np.rot90(rgba, quarters))
    view = View(frame.name, camera, frame.sequence, rgba)
    if with_depth and frame.depth and frame.depth.path.is_file():
        view = replace(view, depth=np.rot90(_depth(frame.depth, stored), quarters).copy())
    opacity = rgba[:, :, 3].copy()
    if frame.mask and frame.mask_kind == "co3d":
        opacity = np.rot90(_plane(frame.mask, stored, "L"), quarters)
        rgba[:, :, 3] = 255 * (opacity >= 255 * MASK_THRESHOLD)
    elif frame.mask and frame.mask_kind == "object":
        opacity = rgba[:, :, 3] = np.minimum(opacity, _mask(frame.mask, camera, quarters))
    elif frame.mask:
        view = replace(view, ignored=_mask(frame.mask, camera, quarters) < 255 * MASK_THRESHOLD)
    if sizing.crop:
        view = _cropped(view, opacity > 255 * BOX_THRESHOLD, sizing.crop)
    downscale = sizing.downscale_of(view.camera.size)
    return view if downscale == 1 else resized(view, shrunk(view.camera.size, downscale))


def _mask(path: Path, camera: Camera, quarters: int) -> np.ndarray:
    """Read a mask for the upright image. It lies as the stored pixels do, unless only the upright ones fit it."""
    mask = read_mask(path)
    for each in np.rot90(mask, quarters), mask:
        if _is_scaled_copy(each.shape[::-1], camera.size):
            return np.array(Image.fromarray(each).resize(camera.size, Image.Resampling.BOX))
    raise UserError(
        f"{path} has {mask.shape[1]} x {mask.shape[0]} pixels, and its image {camera.size[0]} x {camera.size[1]}. "
        "Give a mask of the image's shape."
    )


def _is_scaled_copy(size: Sequence[int], other: Sequence[int]) -> bool:
    """Return whether two sizes have one shape, but for rounding."""
    return abs(size[0] * other[1] - size[1] * other[0]) <= max(sum(size), sum(other))


def upright(frame: PosedImage, image: Image.Image) -> tuple[Camera, int]:
    """Return the camera of the image as a viewer shows it, and the quarter turns that bring the stored pixels there.

    A pose is taken to be of the stored pixels, as COLMAP's are, unless its size only fits the turned ones.
    """
    quarters = QUARTER_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), 0)
    width, height = image.size
    for camera in frame.camera, frame.camera.turned(-quarters):
        if abs(width * camera.size[1] - height * camera.size[0]) <= sum(camera.size):  # no more than rounding
            return camera.resized(image.size).turned(quarters), quarters
    raise UserError(
        f"{frame.image} has {width} x {height} pixels, and its camera {frame.camera.size[0]} x {frame.camera.size[1]}. "
        "Give the image that was posed, or a scaled copy: not one that is cropped or turned."
    )


def shrunk(size: tuple[int, int], downscale: float) -> tuple[int, int]:
    return max(round(size[0] / downscale), 1), max(round(size[1] / downscale), 1)


def resized(view: View, size: tuple[int, int]) -> View:
    """Return the view at another size. Pillow weighs colours by alpha when it averages them."""
    rgba = None if view.rgba is None else np.array(Image.fromarray(view.rgba).resize(size, Image.Resampling.BOX))
    depth = None if view.depth is None else np.array(Image.fromarray(view.depth).resize(size, Image.Resampling.NEAREST))
    ignored = view.ignored
    if ignored is not None:  # a pixel with any part of an ignored one in it is ignored too
        ignored = np.array(Image.fromarray(ignored.astype(np.float32)).resize(size, Image.Resampling.BOX)) > 0
    return replace(view, camera=view.camera.resized(size), rgba=rgba, depth=depth, ignored=ignored)


def _plane(path: Path, camera: Camera, mode: str | None = None) -> np.ndarray:
    """Read a mask or a depth map at the size of the camera's image."""
    with opened(path) as file:
        return np.array((file.convert(mode) if mode else file).resize(camera.size, Image.Resampling.NEAREST))


def _depth(file: DepthFile, camera: Camera) -> np.ndarray:
    if file.encoding == "blender":  # eight bits of the distance along the ray
        values = _plane(file.path, camera, "RGB")[:, :, 0]
        depth = 8 * (1 - values / 255) * (values > 0) * (camera.rays()[1] @ camera.forward).reshape(values.shape)
    else:  # the sixteen bits of a pixel are a float's
        bits = _plane(file.path, camera)
        if bits.ndim != 2 or bits.dtype == np.uint8:
            raise UserError(f"{file.path} is not a 16-bit grey PNG, as CO3D's depths are. Download it again.")
        depth = np.nan_to_num(bits.astype(np.uint16).view(np.float16).astype(float), posinf=0, neginf=0) * file.scale
    return depth.astype(np.float32)


def _cropped(view: View, inside: np.ndarray, side: int) -> View:
    """Crop to the box around `inside` and scale it to fit `side`, as Implicitron loads CO3D, but with no padding."""
    assert view.rgba is not None
    filled = [np.flatnonzero(inside.any(axis=axis) | ~inside.any()) for axis in (0, 1)]
    low, high = np.array([[each[0], each[-1] + 1] for each in filled], dtype=np.float32).T
    margin = (high - low) * np.float32(BOX_CONTEXT / 2)
    low, high = (np.clip(each, 0, view.camera.size).round().astype(int) for each in (low - margin, high + margin))
    scale = side / (high - low).max()
    width, height = np.maximum((high - low) * side // (high - low).max(), 1).tolist()

    def fitted(planes: np.ndarray, mode: str) -> np.ndarray:
        cut = torch.from_numpy(planes[low[1] : high[1], low[0] : high[0]]).float().permute(2, 0, 1)
        return functional.interpolate(cut[None], (height, width), mode=mode)[0].permute(1, 2, 0).numpy()

    rgba = np.dstack([fitted(view.rgba[:, :, :3], "bilinear"), fitted(view.rgba[:, :, 3:], "nearest")])
    camera = replace(
        view.camera, focal=view.camera.focal * scale, centre=(view.camera.centre - low) * scale, size=(width, height)
    )
    depth = None if view.depth is None else fitted(view.depth[:, :, None], "nearest")[:, :, 0]
    ignored = None if view.ignored is None else fitted(view.ignored[:, :, None], "bilinear")[:, :, 0] > 0
    return replace(view, camera=camera, rgba=rgba.round().astype(np.uint8), depth=depth, ignored=ignored)
