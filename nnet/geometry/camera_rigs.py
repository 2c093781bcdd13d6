"""What a set of cameras says of its scene: where it is, which way is up, and a path to fly around it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnet.geometry.cameras import Camera, looking_at
from nnet.geometry.spaces import SHELL, Contracted, Frustum, Space

FACING_ONE_WAY = np.cos(np.radians(20))  # of nearly all cameras' axes with their mean
CORE = 0.5  # of the cameras' distance from what they look at
WIDEST_GAP = np.radians(100)  # between cameras around a scene, that a full circle flies over


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-12)


class Rig:
    def __init__(self, cameras: Sequence[Camera]) -> None:
        self.cameras = cameras
        self.positions, rotations = np.stack([x.position for x in cameras]), np.stack([x.rotation for x in cameras])
        right, down, self.axes = rotations.transpose(1, 0, 2)
        self.middle, self.focal = self.positions.mean(axis=0), float(np.median([x.focal.mean() for x in cameras]))
        self.spread = float(np.linalg.norm(self.positions - self.middle, axis=1).max()) or 1.0
        # People hold a camera level, so up is across its x. Where that leaves a choice, it is the cameras' own up.
        upright = _unit(-down.mean(axis=0))
        up = np.linalg.eigh(right.T @ right / len(right) - 0.05 * np.outer(upright, upright))[1][:, 0]
        self.up = up if up @ upright >= 0 else -up
        # The point nearest to all axes. A slight pull from in front decides it where they are parallel.
        across, pull = np.eye(3) - self.axes[:, :, None] * self.axes[:, None], 1e-4
        ahead = self.middle + 4 * self.spread * self.axes.mean(axis=0)
        wanted = (across @ self.positions[:, :, None]).mean(axis=0)[:, 0] + pull * ahead
        self.focus = np.linalg.solve(across.mean(axis=0) + pull * np.eye(3), wanted)
        self.looks_inward = bool((((self.focus - self.positions) * self.axes).sum(axis=1) > 0).mean() > 0.8)
        self.faces_one_way = bool(np.quantile(self.axes @ _unit(self.axes.mean(axis=0)), 0.1) > FACING_ONE_WAY)

    def distance(self, point: np.ndarray) -> float:
        return float(np.median(np.linalg.norm(self.positions - point, axis=1)))

    def _mean_rotation(self) -> np.ndarray:
        """Return the rotation of a camera that faces as all do on average."""
        up = -np.mean([camera.rotation[1] for camera in self.cameras], axis=0)
        return looking_at(self.axes.mean(axis=0), np.zeros(3), up)

    def _level_rotation(self) -> np.ndarray:
        ways = [way - (way @ self.up) * self.up for way in (self.axes.mean(axis=0), *np.eye(3))]
        return looking_at(next(way for way in ways if np.linalg.norm(way) > 0.1), np.zeros(3), self.up)

    def space_of_photographs(self, depths: tuple[float, float] | None) -> Space:
        """`depths` are the least and the greatest z of what the cameras see, if known."""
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
        """Cameras that walk into a scene face one way too, but leave some of it behind."""
        along = (self.positions - self.middle) @ _unit(self.axes.mean(axis=0))
        return bool(along.max() < 0.5 * (depths or self._guessed_depths())[0])

    def _frustum(self, near: float, far: float) -> Frustum:
        near, far, rotation = 0.9 * near, 2 * far, self._mean_rotation()
        slopes = []
        for camera in self.cameras:
            corners = (np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * camera.size - camera.centre) / camera.focal
            ways = np.column_stack([corners, np.ones(4)]) @ camera.rotation @ rotation.T
            ways, start = ways / np.maximum(ways[:, 2:], 0.3), rotation @ (camera.position - self.middle)
            slopes += [(start + (z - start[2]) * ways)[:, :2] / z for z in (1.5 * near, far)]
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
            centre, level = self.focus if self.looks_inward else self.middle, self._level_rotation()
            x, down, z = level @ ((self.positions - centre) if self.looks_inward else self.axes).T
            angles = np.sort(np.arctan2(z, x))
            gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
            if gaps.max() > WIDEST_GAP:  # to and fro
                covered = 2 * np.pi - gaps.max()
                turns = angles[gaps.argmax()] - covered / 2 + 0.4 * covered * np.sin(turns)
            slope = np.clip(np.median(np.arctan2(down, np.hypot(x, z))), -1.2, 1.2)
            ways = np.column_stack([np.cos(turns), np.full(frames, np.tan(slope)), np.sin(turns)])
            ways = ways @ level * np.cos(slope)
            positions = centre + ways * (self.distance(centre) if self.looks_inward else 0.3 * self.spread)
            targets = [centre] * frames if self.looks_inward else positions + ways
            rotations = [looking_at(*pair, self.up) for pair in zip(targets, positions, strict=True)]
        lens = replace(self.cameras[0], centre=np.divide(self.cameras[0].size, 2), distortion=np.zeros(5))
        return [replace(lens, rotation=r, position=p) for r, p in zip(rotations, positions, strict=True)]
