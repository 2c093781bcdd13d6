"""Where an object is and how large, from its source views alone."""

from collections.abc import Sequence

import numpy as np

from nnet.datasets.scenes.views import View
from nnet.errors import UserError

MAX_PIXELS = 10_000  # of a mask that are looked at


def _mask_slopes(view: View) -> np.ndarray:
    """Return x / z and y / z of the rays through an object's mask, [pixels, 2]. Distortion is left out."""
    assert view.rgba is not None
    step = int((view.rgba[:, :, 3].size / MAX_PIXELS) ** 0.5) + 1
    pixels = step * np.argwhere(view.rgba[::step, ::step, 3] >= 128)[:, ::-1] + 0.5
    return (pixels - view.camera.centre) / view.camera.focal


def _directions(view: View, slopes: np.ndarray) -> np.ndarray:
    directions = np.column_stack([slopes, np.ones(len(slopes))]) @ view.camera.rotation
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def centre_of(sources: Sequence[View]) -> np.ndarray:
    """Return the world's origin, where CO3D puts its objects, if all masks are near it. Otherwise triangulate them."""
    masks = [(view, slopes) for view in sources if len(slopes := _mask_slopes(view))]
    if all(_is_near_origin(*each) for each in masks):
        return np.zeros(3)
    directions = np.concatenate([_directions(view, slopes.mean(axis=0, keepdims=True)) for view, slopes in masks])
    positions = np.stack([view.camera.position for view, _ in masks])
    across = np.eye(3) - directions[:, :, None] * directions[:, None]
    wanted = (across @ positions[:, :, None]).sum(axis=0)[:, 0]
    centre, _, rank, _ = np.linalg.lstsq(across.sum(axis=0), wanted, rcond=1e-3)
    if rank < 3 or (((centre - positions) * directions).sum(axis=1) <= 0).any():
        raise UserError(
            f"the source views, such as {sources[0].name}, do not say where their object is. Check the cameras' "
            "convention, add a view from another side, or put the object at the world's origin."
        )
    return centre


def _is_near_origin(view: View, slopes: np.ndarray) -> bool:
    """Return whether the origin lies in the mask's box, widened by a quarter on each side."""
    *sideways, z = view.camera.rotation @ -view.camera.position
    low, high = slopes.min(axis=0), slopes.max(axis=0)
    return bool(z > 0 and (np.abs(np.divide(sideways, z) - (low + high) / 2) <= 0.75 * (high - low)).all())


def distance_of(sources: Sequence[View], centre: np.ndarray) -> float:
    return float(np.median([np.linalg.norm(view.camera.position - centre) for view in sources]))


def radius_seen(views: Sequence[View], centre: np.ndarray) -> float:
    """Return the radius of the least sphere around `centre` that covers every mask."""
    radii = [0.0]
    for view in views:
        offset = centre - view.camera.position
        along = _directions(view, _mask_slopes(view)) @ offset
        radii.append(float(np.sqrt((offset @ offset - along**2).max(initial=0))))
    return max(radii)
