"""A scene as random rays to train on, and whole views to score."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from nnet.datasets.scenes.bounds import SceneBounds, estimate_bounds
from nnet.datasets.scenes.capture import Capture, PosedImage, opened
from nnet.datasets.scenes.generated import generated_scene
from nnet.datasets.scenes.layouts import read_capture, with_splits
from nnet.datasets.scenes.pixels import PixelStore
from nnet.datasets.scenes.views import Sizing, View, load_view
from nnet.errors import UserError

log = logging.getLogger(__name__)

BUNDLE = 128  # rays in a sample. Processes divide a batch by samples
VIEWS_AT_ONCE = 8


class Bundle(NamedTuple):
    """Pixels drawn from all training views."""

    cameras: np.ndarray  # [rays, a camera's row]
    pixels: np.ndarray  # counted row by row in each one's image
    rgba: np.ndarray
    sequences: np.ndarray  # places in `RayDataset.sequences`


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
        self._asked, self._max_side = Sizing(float(downscale), crop), max_side
        self._title, self.generated = str(data or "the generated scene"), not data
        self._find: Callable[[], Capture] = lambda: read_capture(
            Path(data).expanduser() if data else generated_scene(), subset, sequence
        )
        self.training, self.validation, self.test = (
            RayDataset(self, batch_size),
            ViewDataset(self, "val"),
            ViewDataset(self, "test"),
        )

    @cached_property
    def _capture(self) -> Capture:
        return with_splits(self._find())

    @cached_property
    def _sizing(self) -> Sizing:
        if self._asked.downscale:
            return self._asked
        with opened(self._capture.sets["train"][0].image) as image:
            side = self._asked.crop or max(image.size)
        if (downscale := math.ceil(side / self._max_side)) > 1:
            log.info("Images of %d pixels a side get downscale=%d. downscale=1 keeps them whole.", side, downscale)
        return self._asked._replace(downscale=float(downscale))


class RayDataset(Dataset[Bundle]):
    shuffle = False  # every sample is a fresh draw

    def __init__(self, scene: Scene, rays: int) -> None:
        self._scene, self.batch_size, self.generated = scene, rays // BUNDLE, scene.generated

    @cached_property
    def _store(self) -> PixelStore:
        return PixelStore(self._scene._capture.sets["train"], self._scene._sizing)

    @cached_property
    def _sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """The names, and each view's place among them."""
        return np.unique([frame.sequence for frame in self._scene._capture.sets["train"]], return_inverse=True)

    def __len__(self) -> int:
        """As many rays as there are pixels, in whole batches."""
        return -(-len(self._store.rgba) // (BUNDLE * self.batch_size)) * self.batch_size

    def __getitem__(self, index: int) -> Bundle:
        store = self._store
        drawn = torch.randint(len(store.rgba), (BUNDLE,)).numpy()
        views = np.searchsorted(store.starts, drawn, side="right") - 1
        return Bundle(store.rows[views], drawn - store.starts[views], store.rgba[drawn], self._sequences[1][views])

    @property
    def sequences(self) -> list[str]:
        return self._sequences[0].tolist()

    def bounds(self) -> SceneBounds:
        return estimate_bounds(self._scene._capture, self._store, self._sequences[1])

    def __repr__(self) -> str:
        return f"{self._scene._title} ({len(self._store.cameras):,} views, {BUNDLE} rays a sample)"


class ViewDataset(Dataset[View]):
    """Whole views, each with the training view that was taken nearest to it."""

    batch_size = VIEWS_AT_ONCE

    def __init__(self, scene: Scene, split: str) -> None:
        self._scene, self._split, self.generated = scene, split, scene.generated

    @cached_property
    def _training(self) -> dict[str, list[PosedImage]]:
        sequences: dict[str, list[PosedImage]] = {}
        for frame in self._scene._capture.sets["train"]:
            sequences.setdefault(frame.sequence, []).append(frame)
        return sequences

    def __len__(self) -> int:
        return len(self._scene._capture.sets[self._split])

    def __getitem__(self, index: int) -> View:
        frame, sizing = self._scene._capture.sets[self._split][index], self._scene._sizing
        others = self._training[frame.sequence]
        nearest = others[np.linalg.norm([x.camera.position - frame.camera.position for x in others], axis=1).argmin()]
        return replace(load_view(frame, sizing), nearest=load_view(nearest, sizing, with_depth=False))

    def __repr__(self) -> str:
        return f"{self._scene._title} ({self._split})"
