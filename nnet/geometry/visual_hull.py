"""The bounding box of an object's visual hull: of the points that lie inside its masks in nearly all views."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import distance_transform_edt

from nnet.geometry.camera_rigs import Rig
from nnet.geometry.cameras import Camera

CELLS = 40  # along a side of the box
ROUNDS = 3  # each round carves the box that the last one left
MIN_SEEN_BY = 0.5  # the fraction of the views that must have a point in their image
MAX_MISSED_BY = 0.05  # the fraction of those whose mask may lack the point
MASK_SIDE = 200  # masks are reduced to about this many pixels along their longer side


def hull_bounds(cameras: Sequence[Camera], masks: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the lowest and the highest corner, or None if no point is inside the masks."""
    rig = Rig(cameras)
    views = []
    for camera, mask in zip(cameras, masks, strict=True):
        step = max(max(mask.shape) // MASK_SIDE, 1)
        padded = np.pad(mask, [(0, -side % step) for side in mask.shape])
        reduced = padded.reshape(len(padded) // step, step, -1, step).any(axis=(1, 3))
        if reduced.any():
            views.append((camera, step, step * distance_transform_edt(~reduced)))
    bounds = rig.focus + np.array([[-1], [1]]) * rig.distance(rig.focus)
    for _ in range(ROUNDS):
        cell = (bounds[1] - bounds[0]) / CELLS
        points = bounds[0] + (np.indices([CELLS] * 3).reshape(3, -1).T + 0.5) * cell
        seen, missed = np.zeros((2, len(points)))
        for camera, step, to_mask in views:
            places, z = camera.project(points)
            inside = np.flatnonzero((z > 0) & (places >= 0).all(axis=1) & (places < camera.size).all(axis=1))
            across, down = (places[inside] // step).astype(int).T
            seen[inside] += 1
            missed[inside] += to_mask[down, across] > step + camera.focal.max() * np.linalg.norm(cell) / 2 / z[inside]
        kept = points[(seen >= max(MIN_SEEN_BY * len(views), 1)) & (missed <= MAX_MISSED_BY * seen)]
        if not len(kept):
            return None
        bounds = np.stack([kept.min(axis=0) - cell / 2, kept.max(axis=0) + cell / 2])
    return bounds
