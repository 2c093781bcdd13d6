"""What a model takes from the training views before it starts: where the scene is, and what lies behind it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.arithmetic import ceil_div
from nnet.datasets.scenes.capture import Capture
from nnet.datasets.scenes.pixels import PixelStore
from nnet.errors import UserError
from nnet.geometry.camera_rigs import Rig
from nnet.geometry.cameras import Camera
from nnet.geometry.spaces import Box, Space
from nnet.geometry.visual_hull import hull_bounds

MAX_SAMPLED = 48  # views of a sequence, and sequences
MIN_TRANSPARENT = 0.05  # the share of transparent pixels from which the object counts as masked
# A background is plain if one colour has these shares of the pixels at the borders, and of all pixels.
MIN_PLAIN_AT_BORDERS = 0.9
MIN_PLAIN = 0.25
FAINT_ALPHA = 25  # of 255: the alpha that matting leaves around an object
JPEG_NOISE = 6  # of 255: what JPEG does to a plain colour
# Grey, because a background far from the photographs' colours makes the model learn a fog just in front of the
# cameras, which training never clears.
BEHIND_PHOTOGRAPHS = (0.5, 0.5, 0.5)


class SceneBounds(NamedTuple):
    space: Space
    background: Sequence[float]
    masked: bool  # whether alpha tells an object from its background
    cameras: list[Camera]  # of the first sequence


def estimate_bounds(capture: Capture, store: PixelStore, sequence_of_view: np.ndarray) -> SceneBounds:
    """Bound an object by its silhouettes where it has masks or a plain background, and otherwise by the cameras."""
    groups = [
        _evenly_spaced(np.flatnonzero(sequence_of_view == sequence).tolist())
        for sequence in _evenly_spaced(range(sequence_of_view.max() + 1))
    ]
    rig = Rig([store.cameras[view] for views in groups for view in views])
    first = [store.cameras[view] for view in groups[0]]
    stride = len(store.rgba) // 100_003 + 1
    pixels = store.rgba[::stride] if store.ignored is None else store.rgba[::stride][~store.ignored[::stride]]
    masked = bool((pixels[:, 3] < 128).mean() >= MIN_TRANSPARENT)
    plain = None if masked else _plain_colour(store, groups[0], pixels)
    if (masked or plain is not None) and (box := _box(store, groups, rig, plain)):
        return SceneBounds(box, capture.background if plain is None else (plain / 255).tolist(), masked, first)
    if masked:
        raise UserError(
            f"{capture.source}: no point lies inside the masks of all views, so the cameras do not fit "
            "the images. Check the poses' convention (docs/reference/scene-data.md)."
        )
    return SceneBounds(rig.space_of_photographs(capture.depths), BEHIND_PHOTOGRAPHS, False, first)


def _box(store: PixelStore, groups: Sequence[Sequence[int]], rig: Rig, plain: np.ndarray | None) -> Box | None:
    """Return the box around the object of each group of views, or None if the silhouettes allow none."""
    hulls = [
        hull_bounds(
            [store.cameras[view] for view in views],
            [_silhouette(store.image(view), plain) | store.ignored_in(view) for view in views],  # those may hide it
        )
        for views in groups
    ]
    found = [hull for hull in hulls if hull is not None]
    if not found:
        return None
    low, high = np.min(found, axis=(0, 1)), np.max(found, axis=(0, 1))
    sides = (high - low) * rig.focal / rig.distance((low + high) / 2)
    return Box(((low + high) / 2).tolist(), np.diag(2 / (high - low)).tolist(), sides.tolist())


def _evenly_spaced(items: Sequence[int]) -> Sequence[int]:
    return items[:: ceil_div(len(items), MAX_SAMPLED)]


def _has_colour(colour: np.ndarray, rgba: np.ndarray) -> np.ndarray:
    return (np.abs(rgba[..., :3] - colour) <= JPEG_NOISE).all(axis=-1)


def _plain_colour(store: PixelStore, views: Sequence[int], pixels: np.ndarray) -> np.ndarray | None:
    """Return the colour of a plain background, or None if the images have none."""
    edges = np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]
    borders = np.concatenate([store.image(x)[edge][~store.ignored_in(x)[edge]] for x in views for edge in edges])
    if not len(borders):
        return None
    colour = np.median(borders[:, :3], axis=0).astype(np.int16)
    at_borders = _has_colour(colour, borders).mean()
    return colour if at_borders >= MIN_PLAIN_AT_BORDERS and _has_colour(colour, pixels).mean() >= MIN_PLAIN else None


def _silhouette(rgba: np.ndarray, plain: np.ndarray | None) -> np.ndarray:
    """Return the object's mask. On a plain background each row is filled in, as the object may have that colour."""
    if plain is None:
        return rgba[:, :, 3] > FAINT_ALPHA
    other = ~_has_colour(plain, rgba)
    return np.logical_or.accumulate(other, axis=1) & np.logical_or.accumulate(other[:, ::-1], axis=1)[:, ::-1]
