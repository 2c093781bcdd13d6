"""A scene as random rays to train on, and whole views to score."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from nnet.datasets.scenes.capture import Capture, Frame, opened
from nnet.datasets.scenes.generated import generated_scene
from nnet.datasets.scenes.layouts import read_capture, with_splits
from nnet.datasets.scenes.pixels import PixelStore
from nnet.datasets.scenes.views import Sizing, View, load_view
from nnet.errors import UserError
from nnet.geometry.camera_rigs import Rig
from nnet.geometry.cameras import Camera
from nnet.geometry.spaces import Box, Space
from nnet.geometry.visual_hull import hull_bounds

log = logging.getLogger(__name__)

BUNDLE = 128  # rays in a sample. Processes divide a batch by samples
VIEWS_AT_ONCE = 8
MOST_SURVEYED = 48  # views of a sequence, and sequences
BLANK = 0.05  # the least share of transparent pixels, in views of an object
# Against a colour far from theirs, the quickest gain is a fog just before the cameras, which training never clears.
BEHIND_PHOTOGRAPHS = (0.5, 0.5, 0.5)


class Bundle(NamedTuple):
    """Pixels drawn from all training views."""

    cameras: np.ndarray  # [rays, a camera's row]
    pixels: np.ndarray  # counted row by row in each one's image
    rgba: np.ndarray
    sequences: np.ndarray  # places in `Survey.sequences`


class Survey(NamedTuple):
    """What a model takes from the training views before it starts."""

    space: Space
    sequences: list[str]
    background: tuple[float, float, float]
    cameras: list[Camera]  # of the first sequence


class Scene:
    """`data` as the sets `training`, `validation` and `test`. The layout is told from the folder; None is generated.

    `batch_size` counts rays. `downscale` divides the sides of each image; 0 takes the least whole number that brings
    them within `max_side`. `crop` cuts each view to its mask and scales it to fit a square of that side, as
    Implicitron does. `subset` and `sequence` choose from a category of CO3D.
    """

    def __init__(
        self,
        data: str | Path | None = None,
        *,
        batch_size: int = 4096,
        downscale: float = 0.0,
        max_side: int = 1600,
        crop: int = 0,
        subset: str | None = None,
        sequence: str | None = None,
    ) -> None:
        if batch_size < BUNDLE or batch_size % BUNDLE:
            raise UserError(f"batch_size is {batch_size}. It counts rays: give a multiple of {BUNDLE}.")
        if downscale and not 1 <= downscale < math.inf:
            raise UserError(f"downscale is {downscale}. It divides each side: give 2 to halve them, or 1 to keep them.")
        if crop < 0 or max_side < 1:
            raise UserError("crop and max_side count pixels. Give positive numbers.")
        self._sizing, self._max_side = Sizing(float(downscale), crop), max_side
        self.title, self.generated = str(data or "the generated scene"), not data
        self._find: Callable[[], Capture] = lambda: read_capture(
            Path(data).expanduser() if data else generated_scene(), subset, sequence
        )
        self.training, self.validation, self.test = Rays(self, batch_size), Views(self, "val"), Views(self, "test")

    @cached_property
    def capture(self) -> Capture:
        return with_splits(self._find())

    @cached_property
    def sizing(self) -> Sizing:
        if self._sizing.downscale:
            return self._sizing
        with opened(self.capture.sets["train"][0].image) as image:
            side = self._sizing.crop or max(image.size)
        if (downscale := math.ceil(side / self._max_side)) > 1:
            log.info("Images of %d pixels a side get downscale=%d. downscale=1 keeps them whole.", side, downscale)
        return self._sizing._replace(downscale=float(downscale))


class Rays(Dataset[Bundle]):
    shuffle = False  # every sample is a fresh draw

    def __init__(self, scene: Scene, rays: int) -> None:
        self._scene, self.batch_size, self.generated = scene, rays // BUNDLE, scene.generated

    @cached_property
    def _store(self) -> PixelStore:
        return PixelStore(self._scene.capture.sets["train"], self._scene.sizing)

    @cached_property
    def _sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """The names, and each view's place among them."""
        return np.unique([frame.sequence for frame in self._scene.capture.sets["train"]], return_inverse=True)

    def __len__(self) -> int:
        """As many rays as there are pixels, in whole batches."""
        return -(-len(self._store.rgba) // (BUNDLE * self.batch_size)) * self.batch_size

    def __getitem__(self, index: int) -> Bundle:
        store = self._store
        drawn = torch.randint(len(store.rgba), (BUNDLE,)).numpy()
        views = np.searchsorted(store.starts, drawn, side="right") - 1
        return Bundle(store.rows[views], drawn - store.starts[views], store.rgba[drawn], self._sequences[1][views])

    def survey(self) -> Survey:
        capture, store, (names, places) = self._scene.capture, self._store, self._sequences
        groups = [_spread(np.flatnonzero(places == place).tolist()) for place in _spread(range(len(names)))]
        rig = Rig([store.cameras[view] for views in groups for view in views])
        if (store.rgba[:: len(store.rgba) // 100_003 + 1, 3] < 128).mean() < BLANK:
            space, background = rig.space_of_photographs(capture.depths), BEHIND_PHOTOGRAPHS
        else:
            hulls = [
                hull_bounds([store.cameras[x] for x in views], [store.image(x)[:, :, 3] > 0 for x in views])
                for views in groups
            ]
            if not (found := [hull for hull in hulls if hull is not None]):
                raise UserError(
                    f"{capture.source}: no point lies inside the masks of all views, so the cameras do not fit "
                    "the images. Check the poses' convention (docs/scene-data.md)."
                )
            background, low, high = capture.background, np.min(found, axis=(0, 1)), np.max(found, axis=(0, 1))
            pixels = (high - low) * rig.focal / rig.distance((low + high) / 2)
            space = Box(((low + high) / 2).tolist(), np.diag(2 / (high - low)).tolist(), pixels.tolist())
        return Survey(space, names.tolist(), background, [store.cameras[view] for view in groups[0]])

    def __repr__(self) -> str:
        return f"{self._scene.title} ({len(self._store.cameras):,} views, {BUNDLE} rays a sample)"


def _spread(items: Sequence[int]) -> Sequence[int]:
    return items[:: -(-len(items) // MOST_SURVEYED)]


class Views(Dataset[View]):
    """Whole views, each with the training view that was taken nearest to it."""

    batch_size = VIEWS_AT_ONCE

    def __init__(self, scene: Scene, split: str) -> None:
        self._scene, self._split, self.generated = scene, split, scene.generated

    @cached_property
    def _training(self) -> dict[str, list[Frame]]:
        sequences: dict[str, list[Frame]] = {}
        for frame in self._scene.capture.sets["train"]:
            sequences.setdefault(frame.sequence, []).append(frame)
        return sequences

    def __len__(self) -> int:
        return len(self._scene.capture.sets[self._split])

    def __getitem__(self, index: int) -> View:
        frame, sizing = self._scene.capture.sets[self._split][index], self._scene.sizing
        others = self._training[frame.sequence]
        nearest = others[np.linalg.norm([x.camera.position - frame.camera.position for x in others], axis=1).argmin()]
        return replace(load_view(frame, sizing), nearest=load_view(nearest, sizing, with_depth=False))

    def __repr__(self) -> str:
        return f"{self._scene.title} ({self._split})"
