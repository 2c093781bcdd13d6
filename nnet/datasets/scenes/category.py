"""Many objects of a kind, for models that render an unseen one from a few photographs."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from nnet.batch_size import DefaultBatchSize
from nnet.datasets.scenes.capture import BLACK, Capture
from nnet.datasets.scenes.co3d import categories_in
from nnet.datasets.scenes.co3d_download import local_path
from nnet.datasets.scenes.episodes import CapturedObjects, Episode, GeneratedObjects, Objects
from nnet.datasets.scenes.generated_category import SIDE
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.masks import with_masks
from nnet.datasets.scenes.splits import with_splits
from nnet.datasets.scenes.views import Sizing, View, load_view
from nnet.errors import UserError, whole_number
from nnet.options import earlier_run

DEFAULT_TARGETS = DefaultBatchSize(1)
DEFAULT_SUBSET = "fewview_dev"
VIEWS_PER_BATCH = 10


class TrainingEpisode(NamedTuple):
    """Its images are decoded only by `target`, so that knowing the data set by its samples decodes none."""

    episode: Episode
    centre: np.ndarray
    sizing: Sizing
    rays: int

    def target(self, with_depth: bool = False) -> View:
        """Return the target view, which carries its sources."""
        target, *sources = (
            frame if isinstance(frame, View) else load_view(frame, self.sizing, with_depth and number == 0)
            for number, frame in enumerate(self.episode.frames)
        )
        name = self.episode.name or target.name
        return replace(target, name=name, sources=tuple(sources), groups=self.episode.groups, centre=self.centre)


class Category:
    """Masked photographs of many objects of a kind, for `FewViewSynthesis`.

    A sample is a target view of one object, with some other views of it as sources. The test set follows CO3D's
    `eval_batches`, whose sequences training has not seen. Nothing is opened until the first use.

    Args:
        data: The folder of a CO3D category, or `"co3d:toytruck"` to download one. A single scene of any layout serves
            too, with its training views as the sources. With None, it is a generated category of spheres.
        batch_size: The number of targets in a global batch.
        rays: The number of random rays of each target.
        max_sources: A training target has from 1 to this many sources.
        downscale: As for `Scene`.
        max_side: As for `Scene`.
        crop: As for `Scene`.
        subset: For CO3D, the set list to use. The default is `"fewview_dev"`.

    Attributes:
        training: The training set.
        validation: The validation set. A sample is a whole view with its `sources`.
        test: The test set, of the same kind.
        generated: Whether this is the generated category.

    Example:
        ```python
        category = nnet.datasets.Category(rays=256, max_sources=5)
        training_dataset = category.training
        evaluation_dataset = category.validation
        test_dataset = category.test
        ```
    """

    def __init__(
        self,
        data: str | Path | None = None,
        *,
        batch_size: int = DEFAULT_TARGETS,
        rays: int = 800,
        max_sources: int = 9,
        downscale: float = 0.0,
        max_side: int = 1600,
        crop: int = 0,
        subset: str | None = None,
    ) -> None:
        self._sizing = Sizing.checked(downscale, crop, max_side if data else SIDE)
        if not data and (subset or crop or downscale > 1):
            raise UserError("subset=, crop= and downscale= do not apply to the generated category. Give data= too.")
        self._data = data
        self._subset = subset
        self._earlier_split = earlier_run().split or {}
        self._title = str(data or "the generated category")
        self.generated = not data
        rays = whole_number("rays", rays, 1)
        self.training = EpisodeDataset(self, batch_size, rays, whole_number("max_sources", max_sources, 1))
        self.validation = TargetDataset(self, "val")
        self.test = TargetDataset(self, "test")

    @cached_property
    def _capture(self) -> Capture | None:
        if not self._data:
            return None
        path = local_path(self._data, few_view=not (self._subset or "").startswith("manyview"))
        subset = self._subset or (DEFAULT_SUBSET if path.is_dir() and categories_in(path) else None)
        capture = with_masks(read_capture(path, subset), "object")
        return with_splits(capture, self._earlier_split.get("held_out", ()), keep_unseen=True)

    @cached_property
    def _objects(self) -> Objects:
        return GeneratedObjects() if self._capture is None else CapturedObjects(self._capture)


class EpisodeDataset(Dataset[TrainingEpisode]):
    shuffle = False  # every sample is a fresh draw

    def __init__(self, category: Category, batch_size: int, rays: int, max_sources: int) -> None:
        self._category = category
        self._rays = rays
        self.sizing = category._sizing
        self._max_sources = max_sources
        self.batch_size = batch_size
        self.generated = category.generated

    @property
    def background(self) -> Sequence[float]:
        return self._category._capture.background if self._category._capture else BLACK

    @property
    def stored_split(self) -> dict[str, Any] | None:
        capture = self._category._capture
        return {"held_out": list(capture.held_out)} if capture and capture.held_out else None

    def __len__(self) -> int:
        return self._category._objects.training_views

    def __getitem__(self, index: int) -> TrainingEpisode:
        views = int(torch.randint(2, self._max_sources + 2, ()))
        objects = self._category._objects
        return TrainingEpisode(objects.draw(views), objects.centre, self.sizing, self._rays)

    def __repr__(self) -> str:
        return f"{self._category._title} ({self._rays} rays and 1 to {self._max_sources} sources a sample)"


class TargetDataset(Dataset[View]):
    """Whole views, each with its sources. The nearest of those is its baseline."""

    batch_size = VIEWS_PER_BATCH

    def __init__(self, category: Category, split: str) -> None:
        self._category = category
        self._split = split
        self.generated = category.generated

    @cached_property
    def _episodes(self) -> Sequence[Episode]:
        return self._category._objects.held_out(self._split)

    @property
    def content_key(self) -> Hashable:
        return self._category, *(tuple(frame.name for frame in each.frames) for each in self._episodes)

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, index: int) -> View:
        category = self._category
        episode = TrainingEpisode(self._episodes[index], category._objects.centre, category._sizing, rays=0)
        target = episode.target(with_depth=True)
        return replace(target, nearest=target.sources[target.camera.nearest([x.camera for x in target.sources])])

    def __repr__(self) -> str:
        return f"{self._category._title} ({self._split})"
