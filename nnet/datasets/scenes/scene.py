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

from nnet.arithmetic import ceil_div
from nnet.batch_size import DefaultBatchSize
from nnet.datasets.scenes.bounds import SceneBounds, estimate_bounds
from nnet.datasets.scenes.capture import Capture, PosedImage, opened
from nnet.datasets.scenes.generated import generated_scene
from nnet.datasets.scenes.layouts import read_capture, with_splits
from nnet.datasets.scenes.pixels import PixelStore
from nnet.datasets.scenes.views import Sizing, View, load_view
from nnet.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_RAYS = DefaultBatchSize(4096)
RAYS_PER_BUNDLE = 128  # a bundle is one sample, the unit by which processes divide a batch
VIEWS_PER_BATCH = 8


class Bundle(NamedTuple):
    """Pixels drawn from all training views."""

    cameras: np.ndarray  # [rays, a camera's row]
    pixels: np.ndarray  # counted row by row in each one's image
    rgba: np.ndarray
    sequences: np.ndarray  # indices into `RayDataset.sequences`


class Scene:
    """Posed photographs of a scene, as random rays to train on and whole views to score.

    The layout is recognised from the folder: Blender's `transforms_train.json`, the `transforms.json` of Instant-NGP
    and nerfstudio, LLFF's `poses_bounds.npy`, a COLMAP model, or CO3D. If the layout holds out no views, every eighth
    image is both the validation and the test set. Nothing is opened until the first use.

    Args:
        data: The scene's folder, or its transforms file. With None, it is a small generated scene.
        batch_size: The number of rays in a global batch, a multiple of 128.
        downscale: The factor by which each side of the images is divided. With 0, it is the least whole number that
            brings the first image within `max_side`.
        max_side: The longest side of an image, in pixels, when `downscale` is 0.
        crop: If not 0, each view is first cut to the box around its mask and scaled to fit a square of this many
            pixels a side, as Implicitron does.
        subset: For CO3D, the set list to use. With neither this nor `sequence`, it is the first `manyview_dev` one.
        sequence: For CO3D, the one sequence to use. Without `subset`, all its frames are used.

    Attributes:
        training: The training set. A sample is a bundle of 128 random rays.
        validation: The validation set. A sample is a whole view.
        test: The test set. A sample is a whole view.
        generated: Whether this is the generated scene.

    Example:
        ```python
        scene = nnet.datasets.Scene("my_scene/", downscale=2)
        training_dataset = scene.training
        evaluation_dataset = scene.validation
        test_dataset = scene.test
        ```
    """

    def __init__(
        self,
        data: str | Path | None = None,
        *,
        batch_size: int = DEFAULT_RAYS,
        downscale: float = 0.0,
        max_side: int = 1600,
        crop: int = 0,
        subset: str | None = None,
        sequence: str | None = None,
    ) -> None:
        if downscale and not 1 <= downscale < math.inf:
            raise UserError(f"downscale is {downscale}. It divides each side: give 2 to halve them, or 1 to keep them.")
        if crop < 0 or max_side < 1:
            raise UserError("crop and max_side count pixels. Give positive numbers.")
        self._requested_sizing = Sizing(float(downscale), crop)
        self._max_side = max_side
        self._title = str(data or "the generated scene")
        self.generated = not data
        self._read_capture: Callable[[], Capture] = lambda: read_capture(
            Path(data).expanduser() if data else generated_scene(), subset, sequence
        )
        self.training = RayDataset(self, batch_size)
        self.validation = ViewDataset(self, "val")
        self.test = ViewDataset(self, "test")

    @cached_property
    def _capture(self) -> Capture:
        return with_splits(self._read_capture())

    @cached_property
    def _sizing(self) -> Sizing:
        if self._requested_sizing.downscale:
            return self._requested_sizing
        with opened(self._capture.sets["train"][0].image) as image:
            side = self._requested_sizing.crop or max(image.size)
        if (downscale := math.ceil(side / self._max_side)) > 1:
            log.info("Images of %d pixels a side get downscale=%d. downscale=1 keeps them whole.", side, downscale)
        return self._requested_sizing._replace(downscale=float(downscale))


class RayDataset(Dataset[Bundle]):
    """Bundles of rays through random pixels of the training views. Its `batch_size` counts bundles."""

    shuffle = False  # every sample is a fresh draw

    def __init__(self, scene: Scene, rays: int) -> None:
        if rays < RAYS_PER_BUNDLE or rays % RAYS_PER_BUNDLE:
            raise UserError(f"batch_size is {rays}. It counts rays: give a multiple of {RAYS_PER_BUNDLE}.")
        self._scene = scene
        bundles = rays // RAYS_PER_BUNDLE
        self.batch_size = DefaultBatchSize(bundles) if isinstance(rays, DefaultBatchSize) else bundles
        self.generated = scene.generated

    def with_batch_size(self, rays: int) -> "RayDataset":
        return RayDataset(self._scene, rays)

    @cached_property
    def _store(self) -> PixelStore:
        return PixelStore(self._scene._capture.sets["train"], self._scene._sizing)

    @cached_property
    def _sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """The names, and each view's index among them."""
        return np.unique([frame.sequence for frame in self._scene._capture.sets["train"]], return_inverse=True)

    def __len__(self) -> int:
        """As many rays as there are pixels, in whole batches."""
        return ceil_div(len(self._store.rgba), RAYS_PER_BUNDLE * self.batch_size) * self.batch_size

    def __getitem__(self, index: int) -> Bundle:
        store = self._store
        drawn = torch.randint(len(store.rgba), (RAYS_PER_BUNDLE,)).numpy()
        views = np.searchsorted(store.starts, drawn, side="right") - 1
        return Bundle(store.rows[views], drawn - store.starts[views], store.rgba[drawn], self._sequences[1][views])

    @property
    def sequences(self) -> list[str]:
        return self._sequences[0].tolist()

    def bounds(self) -> SceneBounds:
        return estimate_bounds(self._scene._capture, self._store, self._sequences[1])

    def __repr__(self) -> str:
        return f"{self._scene._title} ({len(self._store.cameras):,} views, {RAYS_PER_BUNDLE} rays a sample)"


class ViewDataset(Dataset[View]):
    """Whole views, each with the training view that was taken nearest to it."""

    batch_size = VIEWS_PER_BATCH

    def __init__(self, scene: Scene, split: str) -> None:
        self._scene = scene
        self._split = split
        self.generated = scene.generated

    @cached_property
    def _training(self) -> dict[str, list[PosedImage]]:
        sequences: dict[str, list[PosedImage]] = {}
        for frame in self._scene._capture.sets["train"]:
            sequences.setdefault(frame.sequence, []).append(frame)
        return sequences

    def __len__(self) -> int:
        return len(self._scene._capture.sets[self._split])

    def __getitem__(self, index: int) -> View:
        frame = self._scene._capture.sets[self._split][index]
        sizing = self._scene._sizing
        others = self._training[frame.sequence]
        distances = np.linalg.norm([other.camera.position - frame.camera.position for other in others], axis=1)
        nearest = others[distances.argmin()]
        return replace(load_view(frame, sizing), nearest=load_view(nearest, sizing, with_depth=False))

    def __repr__(self) -> str:
        return f"{self._scene._title} ({self._split})"
