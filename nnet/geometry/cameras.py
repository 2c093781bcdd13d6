"""Cameras in OpenCV's convention: x is right, y down and z forward, and a pixel's centre is at (column, row) + 0.5."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

ROW = 23  # the length of `Camera.row()`
UNDISTORTING_STEPS = 20
MIN_GAIN = 0.4  # keeps rays finite in corners, where a fitted distortion may fold back


@dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole camera with OpenCV's radial and tangential distortion."""

    rotation: np.ndarray  # [3, 3], from the world to the camera
    position: np.ndarray  # [3], in the world
    focal: np.ndarray  # x and y, in pixels
    centre: np.ndarray  # the principal point, in pixels
    size: tuple[int, int]  # width and height
    distortion: np.ndarray = field(default_factory=lambda: np.zeros(5))  # k1, k2, p1, p2, k3

    @property
    def forward(self) -> np.ndarray:
        return self.rotation[2]

    def row(self) -> np.ndarray:
        """Return the fields as one flat array, in their order, so that many cameras stack into a matrix."""
        return np.concatenate(
            [self.rotation.ravel(), self.position, self.focal, self.centre, self.size, self.distortion]
        )

    @classmethod
    def of_row(cls, row: np.ndarray) -> "Camera":
        fields = np.split(row.astype(float), [9, 12, 14, 16, 18])
        rotation, position, focal, centre, (width, height), distortion = fields
        return cls(rotation.reshape(3, 3), position, focal, centre, (int(width), int(height)), distortion)

    def resized(self, size: tuple[int, int]) -> "Camera":
        scale = np.divide(size, self.size)
        return replace(self, focal=self.focal * scale, centre=self.centre * scale, size=size)

    def turned(self, quarters: int) -> "Camera":
        """Return the camera of the image after `np.rot90(image, quarters)`."""
        if not quarters % 4:
            return self
        right, down, forward = self.rotation
        x, y = self.centre
        k1, k2, p1, p2, k3 = self.distortion
        rotation = np.stack([down, -right, forward])
        centre = np.array([y, self.size[0] - x])
        distortion = np.array([k1, k2, -p2, p1, k3])
        turned_once = Camera(rotation, self.position, self.focal[::-1], centre, self.size[::-1], distortion)
        return turned_once.turned(quarters - 1)

    def nearest(self, others: Sequence["Camera"]) -> int:
        return int(np.linalg.norm([other.position - self.position for other in others], axis=1).argmin())

    def rays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the origins and directions of all pixels, row by row."""
        directions = _directions_of_lens(tuple(self.row()[12:])) @ self.rotation
        return np.broadcast_to(self.position, directions.shape), directions / _lengths(directions)

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's place in the image, without distortion, and its z."""
        local = (points - self.position) @ self.rotation.T
        return local[:, :2] / np.maximum(local[:, 2:], 1e-12) * self.focal + self.centre, local[:, 2]


def from_opengl(to_world: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rotation and position of a camera-to-world matrix whose y is up and whose z is backward."""
    return (to_world[:3, :3] / np.linalg.norm(to_world[:3, :3], axis=0) * [1, -1, -1]).T, to_world[:3, 3]


def homogeneous(matrix: ArrayLike) -> np.ndarray:
    """Return a 3 x 4 or 4 x 4 transform as 4 x 4."""
    return np.vstack([np.asarray(matrix, dtype=float)[:3], [0, 0, 0, 1]])


def looking_at(target: np.ndarray, position: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Return the rotation of an upright camera."""
    right = np.cross(target - position, up)
    axes = np.stack([right, np.cross(target - position, right), target - position])
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)


def rays_through(rows: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return origins and unit directions. `rows` has one camera, or one per pixel; pixels are counted row by row."""
    down, across = np.divmod(pixels, rows[:, 16])
    x, y = (across + 0.5 - rows[:, 14]) / rows[:, 12], (down + 0.5 - rows[:, 15]) / rows[:, 13]
    if rows[:, 18:].any():
        x, y = _undistorted(x, y, *rows[:, 18:].T.copy())
    directions = x[:, None] * rows[:, 0:3] + y[:, None] * rows[:, 3:6] + rows[:, 6:9]
    return np.broadcast_to(rows[:, 9:12], directions.shape), directions / np.linalg.norm(directions, axis=1)[:, None]


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]


@lru_cache(maxsize=2)
def _directions_of_lens(lens: tuple[float, ...]) -> np.ndarray:
    """Return the rays of all pixels in the camera's frame. Views share a lens, and its distortion is slow to undo."""
    row = np.concatenate([np.eye(3).ravel(), np.zeros(3), lens])
    return rays_through(row[None], np.arange(int(row[16] * row[17])))[1]


@lru_cache(maxsize=64)
def share_without_rays(lens: tuple[float, ...]) -> float:
    """Return the fraction of the pixels at which the distortion cannot be inverted.

    `lens` is the end of a camera's row, from its focal lengths on.
    """
    focal, centre, size = np.reshape(lens[:6], (3, 2, 1))
    k1, k2, p1, p2, k3 = lens[6:]
    seen = ((np.indices([32, 32]).reshape(2, -1) + 0.5) / 32 * size - centre) / focal
    with np.errstate(all="ignore"):
        x, y = _undistorted(seen[0], seen[1], *np.array(lens[6:])[:, None])
        square = x * x + y * y
        gain = 1 + square * (k1 + square * (k2 + square * k3)) + 2 * (p1 * y + p2 * x)
        errors = (np.stack([x * gain + p2 * square, y * gain + p1 * square]) - seen) * focal / size.max()
    return 1 - float((np.hypot(*errors) < 0.002).mean())


def _undistorted(seen_x: np.ndarray, seen_y: np.ndarray, *terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert the distortion by fixed-point iteration, in normalised image coordinates."""
    k1, k2, p1, p2, k3 = terms
    x, y = seen_x, seen_y
    for _ in range(UNDISTORTING_STEPS):
        square, mixed = x * x + y * y, 2 * x * y
        gain = np.maximum(1 + square * (k1 + square * (k2 + square * k3)), MIN_GAIN)
        x, y = (
            (seen_x - p1 * mixed - p2 * (square + 2 * x * x)) / gain,
            (seen_y - p2 * mixed - p1 * (square + 2 * y * y)) / gain,
        )
    return x, y
