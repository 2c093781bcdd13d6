"""What a model takes from the training views before it starts: where the scene is, and what lies behind it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.datasets.scenes.capture import Capture
from nnet.datasets.scenes.pixels import PixelStore
from nnet.errors import UserError
from nnet.geometry.camera_rigs import Rig
from nnet.geometry.cameras import Camera
from nnet.geometry.spaces import Box, Space
from nnet.geometry.visual_hull import hull_bounds

MAX_SAMPLED = 48  # views of a sequence, and sequences
TRANSPARENT = 0.05  # the least share of such pixels, in views of a masked object
PLAIN_AT_BORDERS, PLAIN = 0.9, 0.25  # the least shares of pixels with the colour of a plain background
FAINT = 25  # of 255: the alpha that matting leaves around an object
NOISE = 6  # of 255: what JPEG does to a plain colour
# Against a colour far from theirs, the quickest gain is a fog just before the cameras, which training never clears.
BEHIND_PHOTOGRAPHS = (0.5, 0.5, 0.5)


class SceneBounds(NamedTuple):
    space: Space
    background: Sequence[float]
    masked: bool  # whether alpha tells an object from its background
    cameras: list[Camera]  # of the first sequence


def estimate_bounds(capture: Capture, store: PixelStore, places: np.ndarray) -> SceneBounds:
    """`places` numbers each view's sequence."""
    groups = [_spread(np.flatnonzero(places == place).tolist()) for place in _spread(range(places.max() + 1))]
    rig = Rig([store.cameras[view] for views in groups for view in views])
    first = [store.cameras[view] for view in groups[0]]
    pixels = store.rgba[:: len(store.rgba) // 100_003 + 1]
    masked = bool((pixels[:, 3] < 128).mean() >= TRANSPARENT)
    plain = None if masked else _plain_colour([store.image(view) for view in groups[0]], pixels)
    if (masked or plain is not None) and (box := _box(store, groups, rig, plain)):
        return SceneBounds(box, capture.background if plain is None else (plain / 255).tolist(), masked, first)
    if masked:
        raise UserError(
            f"{capture.source}: no point lies inside the masks of all views, so the cameras do not fit "
            "the images. Check the poses' convention (docs/scene-data.md)."
        )
    return SceneBounds(rig.space_of_photographs(capture.depths), BEHIND_PHOTOGRAPHS, False, first)


def _box(store: PixelStore, groups: Sequence[Sequence[int]], rig: Rig, plain: np.ndarray | None) -> Box | None:
    """Return the box around the object of each group of views, or None if the silhouettes allow none."""
    hulls = [
        hull_bounds([store.cameras[x] for x in views], [_silhouette(store.image(x), plain) for x in views])
        for views in groups
    ]
    if not (found := [hull for hull in hulls if hull is not None]):
        return None
    low, high = np.min(found, axis=(0, 1)), np.max(found, axis=(0, 1))
    sides = (high - low) * rig.focal / rig.distance((low + high) / 2)
    return Box(((low + high) / 2).tolist(), np.diag(2 / (high - low)).tolist(), sides.tolist())


def _spread(items: Sequence[int]) -> Sequence[int]:
    return items[:: -(-len(items) // MAX_SAMPLED)]


def _has(colour: np.ndarray, rgba: np.ndarray) -> np.ndarray:
    return (np.abs(rgba[..., :3] - colour) <= NOISE).all(axis=-1)


def _plain_colour(images: Sequence[np.ndarray], pixels: np.ndarray) -> np.ndarray | None:
    borders = np.concatenate([border for x in images for border in (x[0], x[-1], x[:, 0], x[:, -1])])
    colour = np.median(borders[:, :3], axis=0).astype(np.int16)
    return colour if _has(colour, borders).mean() >= PLAIN_AT_BORDERS and _has(colour, pixels).mean() >= PLAIN else None


def _silhouette(rgba: np.ndarray, plain: np.ndarray | None) -> np.ndarray:
    """Parts of an object may have the background's colour, so all between its outermost pixels counts."""
    if plain is None:
        return rgba[:, :, 3] > FAINT
    other = ~_has(plain, rgba)
    return np.logical_or.accumulate(other, axis=1) & np.logical_or.accumulate(other[:, ::-1], axis=1)[:, ::-1]
