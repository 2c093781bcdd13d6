"""A render or a photograph as planes, and as something to look at: [height, width, 3] of bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.datasets.scenes.views import View

MIN_OPACITY = 1e-3


class Picture(NamedTuple):
    colour: np.ndarray  # over black
    mask: np.ndarray
    depth: np.ndarray | None  # z. In a render it is weighted as the colour is, so it shrinks with the opacity
    normal: np.ndarray | None = None  # in the world's axes

    @property
    def surface_depth(self) -> np.ndarray:
        """A render's depth divided by its opacity, and 0 where it shows nothing."""
        assert self.depth is not None
        return self.depth / np.maximum(self.mask, MIN_OPACITY) * (self.mask >= MIN_OPACITY)

    @classmethod
    def of(cls, view: View) -> "Picture":
        assert view.rgba is not None
        rgba = view.rgba.astype(np.float32) / 255
        return cls(rgba[:, :, :3] * rgba[:, :, 3:], rgba[:, :, 3], view.depth)

    def over(self, background: Sequence[float]) -> np.ndarray:
        return self.colour + (1 - self.mask[:, :, None]) * np.array(background, dtype=np.float32)


def to_bytes(image: np.ndarray) -> np.ndarray:
    return (255 * np.nan_to_num(image).clip(0, 1)).round().astype(np.uint8)


def depth_picture(depth: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Near is yellow, far is blue, and nothing is white."""
    from matplotlib import colormaps

    nearness = mask / np.maximum(depth, 1e-12)
    far, near = np.quantile(nearness[mask > 0.5], [0.02, 0.98]) if (mask > 0.5).any() else (0, 1)
    colours = colormaps["viridis"]((nearness - far) / max(near - far, 1e-12))[:, :, :3]
    return to_bytes(1 + (colours - 1) * mask[:, :, None])
