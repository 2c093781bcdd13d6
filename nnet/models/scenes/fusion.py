"""Depth maps fused into a truncated signed distance (Curless and Levoy 1996)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from nnet.geometry.cameras import Camera
from nnet.models.scenes.pictures import Picture

TRUNCATION = 3  # cells
CELLS_AT_ONCE = 2**17


class Lattice(NamedTuple):
    corner: np.ndarray  # the centre of the first cell
    cell: float
    shape: tuple[int, ...]

    @classmethod
    def spanning(cls, low: np.ndarray, high: np.ndarray, cell: float) -> "Lattice":
        return cls(low, cell, tuple(np.ceil((high - low) / cell).astype(int) + 1))

    def offsets(self) -> Iterator[np.ndarray]:
        """Yield every cell's centre less `corner`, in parts of [cells, 3]."""
        count = int(np.prod(self.shape))
        for start in range(0, count, CELLS_AT_ONCE):
            numbers = np.arange(start, min(start + CELLS_AT_ONCE, count))
            yield self.cell * np.column_stack(np.unravel_index(numbers, self.shape))


def fused(lattice: Lattice, cameras: Sequence[Camera], pictures: Sequence[Picture]) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's mean distance in front of the surface, from -1 to 1, and whether any view measured it.

    A cell that every view has far behind its surface is inside. One that lies in no image is outside.
    """
    depths = [torch.from_numpy(np.where(x.mask >= 0.5, x.surface_depth, np.inf)).float().flatten() for x in pictures]
    values, measured = [], []
    for offsets in lattice.offsets():
        points = torch.from_numpy(offsets.T).float().contiguous()
        total, count = torch.zeros(2, points.shape[1])
        in_some_image = torch.zeros(points.shape[1], dtype=torch.bool)
        for camera, depth in zip(cameras, depths, strict=True):
            (fx, fy), (cx, cy), (width, height) = camera.focal, camera.centre, camera.size
            projection = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]) @ camera.rotation
            shift = projection @ (lattice.corner - camera.position)
            x, y, z = torch.from_numpy(projection).float() @ points + torch.from_numpy(shift).float()[:, None]
            column, row = x / z, y / z
            in_image = (z > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
            in_front = (depth[(row.long() * width + column.long()) * in_image] - z) / (TRUNCATION * lattice.cell)
            counts = in_image & (in_front > -1)
            total += in_front.clamp(-1, 1) * counts
            count += counts
            in_some_image |= in_image
        values.append(torch.where(count > 0, total / count, 1 - 2.0 * in_some_image))
        measured.append(count > 0)
    return torch.cat(values).numpy().reshape(lattice.shape), torch.cat(measured).numpy().reshape(lattice.shape)
