"""A scene as random rays to train on, and whole views to score."""

import logging
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from nnet.arithmetic import ceil_div
from nnet.batch_size import DefaultBatchSize
from nnet.datasets.scenes.bounds import SceneBounds, estimate_bounds
from nnet.datasets.scenes.capture import Capture, PosedImage, opened
from nnet.datasets.scenes.co3d_download import local_path
from nnet.datasets.scenes.generated import generated_scene
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.masks import MEANINGS, with_masks
from nnet.datasets.scenes.pixels import PixelStore, check_readable
from nnet.datasets.scenes.splits import by_sequence, with_splits
from nnet.datasets.scenes.views import Sizing, View, load_view, upright
from nnet.errors import UserError, one_of
from nnet.options import earlier_run

log = logging.getLogger(__name__)

DEFAULT_RAYS = DefaultBatchSize(4096)
RAYS_PER_BUNDLE = 128  # a bundle is one sample, the unit by which processes divide a batch
VIEWS_PER_BATCH = 8
MIN_USED = 1e-3  # the share of the pixels that masks must leave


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
        data: The scene's folder, or its transforms file, or `"co3d:toytruck"` to download a category of CO3D. With
            None, it is a small generated scene.
        batch_size: The number of rays in a global batch, a multiple of 128.
        downscale: The factor by which each side of the images is divided. With 0, it is the least whole number that
            brings an image within `max_side`.
        max_side: The longest side of an image, in pixels, when `downscale` is 0.
        crop: If not 0, each view is first cut to the box around its mask and scaled to fit a square of this many
            pixels a side, as Implicitron does.
        subset: For CO3D, the set list to use. With neither this nor `sequence`, it is the first `manyview_dev` one.
        sequence: For CO3D, the one sequence to use. Without `subset`, all its frames are used.
        masks: What black means in mask files: `"ignore"` those pixels, as nerfstudio and COLMAP do, or that they lie
            outside the `"object"`. `"none"` leaves the files unread. The default is the object in CO3D, and otherwise
            to ignore them.
        group_rays: Draw each bundle of rays from one sequence. An `ImplicitScene` with codes needs that to be quick.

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
        masks: str | None = None,
        group_rays: bool = False,
    ) -> None:
        if masks is not None:
            one_of("masks", masks, MEANINGS)
        self._requested_sizing = Sizing.checked(downscale, crop, max_side)
        self._data = data
        self._subset = subset
        self._sequence = sequence
        self._masks = masks
        self._group_rays = group_rays
        self._earlier = earlier_run()
        self._title = str(data or "the generated scene")
        self.generated = not data
        self.training = RayDataset(self, batch_size)
        self.validation = ViewDataset(self, "val")
        self.test = ViewDataset(self, "test")

    @cached_property
    def _capture(self) -> Capture:
        few_view = (self._subset or "").startswith("fewview")
        path = local_path(self._data, few_view) if self._data else generated_scene()
        capture = read_capture(path, self._subset, self._sequence)
        is_old = self._earlier.of_first_release  # it read only CO3D's masks, and counted only the images present
        if is_old and not self._masks:
            if any(frame.mask and frame.mask_kind != "co3d" for frame in capture.frames()):
                log.warning("%s: a run of nnet 0.1.0 does not use mask_path, unless masks= is given.", capture.source)
            capture = capture.with_frames(lambda x: x if x.mask_kind == "co3d" else replace(x, mask=None))
        else:
            capture = with_masks(capture, self._masks)
        return with_splits(capture, (self._earlier.split or {}).get("held_out", ()), count_missing=not is_old)

    @cached_property
    def _sizing(self) -> Sizing:
        sizing = self._requested_sizing
        if not self._earlier.of_first_release:
            return sizing
        with opened(next(self._capture.frames()).image) as image:  # its first image decided for all
            return replace(sizing, downscale=float(sizing.downscale_of(image.size)))


class RayDataset(Dataset[Bundle]):
    """Bundles of rays through random pixels of the training views. Its `batch_size` counts bundles."""

    shuffle = False  # every sample is a fresh draw
    batch_unit = RAYS_PER_BUNDLE, "rays"

    def __init__(self, scene: Scene, rays: int) -> None:
        if rays < RAYS_PER_BUNDLE or rays % RAYS_PER_BUNDLE:
            raise UserError(f"batch_size is {rays}. It counts rays: give a multiple of {RAYS_PER_BUNDLE}.")
        self._scene = scene
        bundles = rays // RAYS_PER_BUNDLE
        self.batch_size = DefaultBatchSize(bundles) if isinstance(rays, DefaultBatchSize) else bundles
        self.generated = scene.generated

    def with_batch_size(self, rays: int) -> "RayDataset":
        return RayDataset(self._scene, rays)

    @property
    def capture(self) -> Capture:
        return self._scene._capture

    @property
    def chosen_sequence(self) -> str | None:
        return self._scene._sequence

    @property
    def stored_split(self) -> dict[str, Any] | None:
        return {"held_out": list(self.capture.held_out)} if self.capture.held_out else None

    @cached_property
    def _store(self) -> PixelStore:
        sets = self.capture.sets
        if len(sets["train"]) < 2:
            raise UserError(f"{self.capture.source} has {len(sets['train'])} images to train on. Give at least two.")
        store = PixelStore(sets["train"], self._scene._sizing)
        check_readable(sets["val"] + sets["test"])
        if not self._scene._requested_sizing.downscale:
            self._announce_downscale()
        return store

    def _announce_downscale(self) -> None:
        factors = set()
        for frame in self.capture.sets["train"][:: len(self.capture.sets["train"]) // 100 + 1]:
            with opened(frame.image) as image:
                factors.add(self._scene._sizing.downscale_of(image.size))
        if max(factors) > 1:
            listed = " or ".join(f"{factor:g}" for factor in sorted(factors))
            log.info("The images get downscale=%s. downscale=1 keeps them whole.", listed)

    @cached_property
    def _used_shares(self) -> np.ndarray:
        """The share of each view's pixels that no mask leaves out."""
        shares = np.array([1 - self._store.ignored_in(view).mean() for view in range(len(self._store.cameras))])
        if np.average(shares, weights=np.diff(self._store.starts)) < MIN_USED:
            raise UserError(
                f"{self.capture.source}: the masks are black nearly everywhere, so no pixels are left to train on. "
                "Make the pixels to use white."
            )
        return shares

    @cached_property
    def _sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """The names, and each view's index among them."""
        return np.unique([frame.sequence for frame in self.capture.sets["train"]], return_inverse=True)

    def __len__(self) -> int:
        """As many rays as there are pixels, in whole batches."""
        return ceil_div(len(self._store.rgba), RAYS_PER_BUNDLE * self.batch_size) * self.batch_size

    def __getitem__(self, index: int) -> Bundle:
        store = self._store
        if self._scene._group_rays or store.ignored is not None:
            drawn = self._draw_by_view()
        else:
            drawn = torch.randint(len(store.rgba), (RAYS_PER_BUNDLE,)).numpy()
        views = np.searchsorted(store.starts, drawn, side="right") - 1
        return Bundle(store.rows[views], drawn - store.starts[views], store.rgba[drawn], self._sequences[1][views])

    def _draw_by_view(self) -> np.ndarray:
        """Draw views by their numbers of used pixels, and then in each a pixel, again and again while it is ignored."""
        store = self._store
        sizes = np.diff(store.starts)
        weights = torch.from_numpy(sizes * self._used_shares)
        if self._scene._group_rays:
            sequences = torch.from_numpy(self._sequences[1])
            weights = weights * (sequences == sequences[torch.multinomial(weights, 1)])
        views = torch.multinomial(weights, RAYS_PER_BUNDLE, replacement=True).numpy()
        drawn = np.zeros(RAYS_PER_BUNDLE, dtype=int)
        left = np.arange(RAYS_PER_BUNDLE)
        while len(left):
            places = torch.rand(len(left), dtype=torch.float64).numpy() * sizes[views[left]]
            drawn[left] = store.starts[views[left]] + places.astype(int)
            left = left[:0] if store.ignored is None else left[store.ignored[drawn[left]]]
        return drawn

    @property
    def quarter_turns(self) -> int:
        """How often the first training frame's camera, as its layout lists it, is turned to make its image upright."""
        frame = self.capture.sets["train"][0]
        with opened(frame.image) as image:
            rotation = upright(frame, image)[0].rotation
        return next(n for n in range(4) if np.allclose(frame.camera.turned(n).rotation, rotation))

    @property
    def sequences(self) -> list[str]:
        return self._sequences[0].tolist()

    def bounds(self) -> SceneBounds:
        return estimate_bounds(self.capture, self._store, self._sequences[1])

    def __repr__(self) -> str:
        return f"{self._scene._title} ({len(self._store.cameras):,} views, {RAYS_PER_BUNDLE} rays a sample)"


class ViewDataset(Dataset[View]):
    """Whole views, each with the training view that was taken nearest to it, if the training images are there."""

    batch_size = VIEWS_PER_BATCH

    def __init__(self, scene: Scene, split: str) -> None:
        self._scene = scene
        self._split = split
        self.generated = scene.generated

    @cached_property
    def _training(self) -> dict[str, list[PosedImage]]:
        return by_sequence(self._scene._capture.sets["train"])

    @property
    def content_key(self) -> Hashable:
        frames = self._scene._capture.sets[self._split]
        return self._scene, *((frame.image, frame.camera.row().tobytes()) for frame in frames)

    def __len__(self) -> int:
        return len(self._scene._capture.sets[self._split])

    def __getitem__(self, index: int) -> View:
        frame = self._scene._capture.sets[self._split][index]
        sizing = self._scene._sizing
        others = self._training.get(frame.sequence)
        if not others:
            return load_view(frame, sizing)
        nearest = others[frame.camera.nearest([other.camera for other in others])]
        return replace(load_view(frame, sizing), nearest=load_view(nearest, sizing, with_depth=False))

    def __repr__(self) -> str:
        return f"{self._scene._title} ({self._split})"
