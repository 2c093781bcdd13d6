"""What the cameras of a scene imply: where the scene is, which way is up, and a path to fly around it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation, Slerp

from nnet.geometry.cameras import Camera, looking_at
from nnet.geometry.spaces import SHELL, Contracted, Frustum, Space

# A scene is forward-facing if nearly all optical axes have at least this cosine with their mean.
FACING_ONE_WAY = np.cos(np.radians(20))
CORE = 0.5  # the half-width of the uncontracted core, as a fraction of the cameras' distance from their focus
WIDEST_GAP = np.radians(100)  # with a wider gap between cameras, the path swings and does not circle
MIN_TILT = 0.005  # the mean square of an axis's upward part, from which it is not level


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-12)


class Rig:
    """The cameras of one scene, taken together.

    Attributes:
        axes: The optical axes, [cameras, 3].
        middle: The mean of the cameras' positions.
        spread: The largest distance of a camera from `middle`.
        focus: The point nearest to all optical axes.
        looks_inward: Whether `focus` is in front of most cameras.
        faces_one_way: Whether the scene is forward-facing.
    """

    def __init__(self, cameras: Sequence[Camera]) -> None:
        self.cameras = cameras
        self.positions = np.stack([x.position for x in cameras])
        rotations = np.stack([x.rotation for x in cameras])
        right, down, self.axes = rotations.transpose(1, 0, 2)
        self.middle = self.positions.mean(axis=0)
        self.focal = float(np.median([x.focal.mean() for x in cameras]))
        self.spread = float(np.linalg.norm(self.positions - self.middle, axis=1).max()) or 1.0
        # People hold a camera level, so up is normal to its x axis. The cameras' own up breaks ties.
        upright = _unit(-down.mean(axis=0))
        up = np.linalg.eigh(right.T @ right / len(right) - 0.05 * np.outer(upright, upright))[1][:, 0]
        self.up = up if up @ upright >= 0 else -up
        # The point nearest to all axes. A slight pull from in front decides it where they are parallel.
        across = np.eye(3) - self.axes[:, :, None] * self.axes[:, None]
        pull = 1e-4
        ahead = self.middle + 4 * self.spread * self.axes.mean(axis=0)
        wanted = (across @ self.positions[:, :, None]).mean(axis=0)[:, 0] + pull * ahead
        self.focus = np.linalg.solve(across.mean(axis=0) + pull * np.eye(3), wanted)
        self.looks_inward = bool((((self.focus - self.positions) * self.axes).sum(axis=1) > 0).mean() > 0.8)
        self.faces_one_way = bool(np.quantile(self.axes @ _unit(self.axes.mean(axis=0)), 0.1) > FACING_ONE_WAY)

    def distance(self, point: np.ndarray) -> float:
        """Return the median distance of the cameras from a point."""
        return float(np.median(np.linalg.norm(self.positions - point, axis=1)))

    def _mean_rotation(self) -> np.ndarray:
        """Return the rotation of a camera that faces as all do on average."""
        up = -np.mean([camera.rotation[1] for camera in self.cameras], axis=0)
        return looking_at(self.axes.mean(axis=0), np.zeros(3), up)

    def _level_rotation(self) -> np.ndarray:
        """Return the rotation of a camera that is upright and looks at the horizon."""
        level = [axis - (axis @ self.up) * self.up for axis in (self.axes.mean(axis=0), *np.eye(3))]
        forward = next(axis for axis in level if np.linalg.norm(axis) > 0.1)
        return looking_at(forward, np.zeros(3), self.up)

    def space_of_photographs(self, depths: tuple[float, float] | None) -> Space:
        """Choose the space of an unmasked scene: a frustum if it is forward-facing, or else a contracted one.

        `depths` are the least and the greatest z of what the cameras see, if known.
        """
        if self.faces_one_way and self._is_in_front(depths):
            return self._frustum(*(depths or self._guessed_depths()))
        centre = self.focus if self.looks_inward else self.middle
        core = CORE * self.distance(centre) if self.looks_inward else 2 * self.spread
        seen_from = self.distance(centre) if self.looks_inward else core
        near = 0.2 * float(np.linalg.norm(self.positions - centre, axis=1).min()) if self.looks_inward else 0.05 * core
        pixels = 2 * core / (1 - SHELL) * self.focal / seen_from
        return Contracted(centre.tolist(), (self._level_rotation() / core).tolist(), [pixels] * 3, near)

    def _guessed_depths(self) -> tuple[float, float]:
        near = min(1.5 * self.spread, 0.5 * self.distance(self.focus)) if self.looks_inward else 1.5 * self.spread
        return near, 100 * near

    def _is_in_front(self, depths: tuple[float, float] | None) -> bool:
        """Return whether the whole scene lies ahead of all cameras. It does not if they walk into it."""
        along = (self.positions - self.middle) @ _unit(self.axes.mean(axis=0))
        return bool(along.max() < 0.5 * (depths or self._guessed_depths())[0])

    def _frustum(self, near: float, far: float) -> Frustum:
        near = 0.9 * near
        far = 2 * far
        rotation = self._mean_rotation()
        slopes = []
        for camera in self.cameras:
            corners = (np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * camera.size - camera.centre) / camera.focal
            directions = np.column_stack([corners, np.ones(4)]) @ camera.rotation @ rotation.T
            directions = directions / np.maximum(directions[:, 2:], 0.3)
            start = rotation @ (camera.position - self.middle)
            slopes += [(start + (z - start[2]) * directions)[:, :2] / z for z in (1.5 * near, far)]
        low, high = np.min(slopes, axis=(0, 1)), np.max(slopes, axis=(0, 1))
        half, middle = (high - low) / 2, (high + low) / 2
        axes = np.array([[1 / half[0], 0, -middle[0] / half[0]], [0, 1 / half[1], -middle[1] / half[1]], [0, 0, 1]])
        parallax = self.spread * (1 / near - 1 / far)
        pixels = self.focal * np.array([*2 * half, parallax])
        return Frustum(self.middle.tolist(), (axes @ rotation / near).tolist(), pixels.tolist(), float(far / near))

    def fly_around(self, space: Space, frames: int) -> list[Camera]:
        """Return a closed path that stays where the cameras were."""
        turns = 2 * np.pi * np.arange(frames) / frames
        if isinstance(space, Frustum):
            rotation = self._mean_rotation()
            radii = np.quantile(np.abs((self.positions - self.middle) @ rotation[:2].T), 0.7, axis=0)
            positions = self.middle + (radii * np.column_stack([np.cos(turns), np.sin(turns)])) @ rotation[:2]
            target = self.middle + 3 * rotation[2] / np.linalg.norm(space.axes[2])
            rotations = [looking_at(target, position, -rotation[1]) for position in positions]
        else:
            centre = self.focus if self.looks_inward else self.middle
            level = self._level_rotation()
            x, down, z = level @ ((self.positions - centre) if self.looks_inward else self.axes).T
            angles = np.sort(np.arctan2(z, x))
            gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
            if gaps.max() > WIDEST_GAP:  # swing to and fro over the arc that the cameras cover
                covered = 2 * np.pi - gaps.max()
                turns = angles[gaps.argmax()] - covered / 2 + 0.4 * covered * np.sin(turns)
            slope = np.clip(np.median(np.arctan2(down, np.hypot(x, z))), -1.2, 1.2)
            directions = np.column_stack([np.cos(turns), np.full(frames, np.tan(slope)), np.sin(turns)])
            directions = directions @ level * np.cos(slope)
            positions = centre + directions * (self.distance(centre) if self.looks_inward else 0.3 * self.spread)
            targets = [centre] * frames if self.looks_inward else positions + directions
            rotations = [looking_at(target, at, self.up) for target, at in zip(targets, positions, strict=True)]
        size = Counter(camera.size for camera in self.cameras).most_common(1)[0][0]
        lens = next(camera for camera in self.cameras if camera.size == size)
        lens = replace(lens, centre=np.divide(size, 2), distortion=np.zeros(5))
        return [replace(lens, rotation=r, position=p) for r, p in zip(rotations, positions, strict=True)]


def orbit(cameras: Sequence[Camera], centre: np.ndarray, frames: int, elevations: Sequence[float] = ()) -> list[Camera]:
    """Return whole circles around a centre, at the cameras' distance and with the first one's lens.

    There is one at each elevation, in radians, or else one at that of the cameras.
    """
    rig = Rig(cameras)
    level = rig._level_rotation()
    x, down, z = level @ (rig.positions - centre).T
    turns = np.arctan2(z[0], x[0]) + 2 * np.pi * np.arange(frames) / frames
    lens = replace(cameras[0], centre=np.divide(cameras[0].size, 2), distortion=np.zeros(5))
    path = []
    for angle in elevations or [np.clip(np.median(np.arctan2(-down, np.hypot(x, z))), -1.2, 1.2)]:
        directions = np.column_stack([np.cos(turns), np.full(frames, -np.tan(angle)), np.sin(turns)]) * np.cos(angle)
        positions = centre + rig.distance(centre) * directions @ level
        path += [replace(lens, rotation=looking_at(centre, at, rig.up), position=at) for at in positions]
    return path


def turned_upright(cameras: Sequence[Camera]) -> list[Camera]:
    """Turn the cameras of photographs that are stored sideways with no EXIF orientation to say so.

    Some of them show by being rolled against the others. If all are, the cameras' y axes are level and their x axes
    are not. Up is then the side from which they look down.
    """
    right, down, forward = np.stack([camera.rotation for camera in cameras]).transpose(1, 0, 2)
    (x_tilts, _), (y_tilts, y_normals) = (np.linalg.eigh(axes.T @ axes / len(axes)) for axes in (right, down))
    looking_down = -(forward @ y_normals[:, 0]).mean()
    if x_tilts[0] > 10 * y_tilts[0] + MIN_TILT and abs(looking_down) > 0.05 and y_tilts[1] > 0.1:
        up = y_normals[:, 0] * np.sign(looking_down)
    else:
        up = _unit(-np.median(down, axis=0))
    return [upright_among([camera.turned(quarters) for quarters in range(4)], up) for camera in cameras]


def upright_among(turns: Sequence[Camera], up: np.ndarray) -> Camera:
    """Return the first of a camera's turns, unless another is clearly more upright."""
    uprightness = [-camera.rotation[1] @ up for camera in turns]
    return turns[int(np.argmax(uprightness))] if max(uprightness) > max(uprightness[0], 0) + 0.5 else turns[0]


def resampled(path: Sequence[Camera], frames: int) -> list[Camera]:
    """Return so many evenly spaced cameras on a closed path."""
    if frames == len(path):
        return list(path)
    closed = [*path, path[0]]
    knots = np.linspace(0, 1, len(closed))
    times = np.arange(frames) / frames
    positions = CubicSpline(knots, [camera.position for camera in closed], bc_type="periodic")(times)
    rotations = Slerp(knots, Rotation.from_matrix([camera.rotation for camera in closed]))(times).as_matrix()
    return [replace(path[0], rotation=r, position=p) for r, p in zip(rotations, positions, strict=True)]
