"""Episodes: a target view of an object, and the source views from which it is to be rendered."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import cycle
from pathlib import PurePosixPath
from typing import NamedTuple, Protocol

import numpy as np
import torch

from nnet.datasets.scenes.capture import Capture, PosedImage
from nnet.datasets.scenes.co3d import evaluation_batches
from nnet.datasets.scenes.generated_category import HELD_OUT, TRAINING, generated_views
from nnet.datasets.scenes.pixels import check_readable
from nnet.datasets.scenes.splits import by_sequence
from nnet.datasets.scenes.views import View
from nnet.errors import UserError
from nnet.geometry.camera_rigs import Rig

log = logging.getLogger(__name__)

SOURCE_COUNTS = (1, 3, 5, 7, 9)  # as in CO3D's evaluation


class Episode(NamedTuple):
    frames: Sequence[PosedImage | View]  # the target, then the sources
    name: str = ""
    groups: tuple[str, ...] = ()  # as in `View`


class Objects(Protocol):
    """Where episodes come from."""

    @property
    def training_views(self) -> int: ...

    @property
    def centre(self) -> np.ndarray:
        """Where every object lies."""

    def draw(self, views: int) -> Episode:
        """Return at most so many distinct views of a training object, by torch's generator."""

    def held_out(self, split: str) -> Sequence[Episode]: ...


def _named(frames: Sequence[PosedImage | View], groups: Sequence[str] = ()) -> Episode:
    """One target may be scored from several sets of sources, so they are part of its name."""
    sources = "1_source" if len(frames) == 2 else f"{len(frames) - 1}_sources"
    target = PurePosixPath(frames[0].name)
    return Episode(frames, str(target.with_name(f"{target.stem}_from_{sources}")), (sources, *groups))


class GeneratedObjects:
    training_views = len(TRAINING)
    centre = np.zeros(3)

    def draw(self, views: int) -> Episode:
        return Episode(generated_views(TRAINING[int(torch.randint(len(TRAINING), ()))], views))

    def held_out(self, split: str) -> list[Episode]:
        objects = [generated_views(number, 1 + max(SOURCE_COUNTS)) for number in HELD_OUT[split]]
        return [_named(views[: 1 + count]) for views in objects for count in SOURCE_COUNTS]


class CapturedObjects:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._known = by_sequence(capture.sets["train"])

    @cached_property
    def _sequences(self) -> list[list[PosedImage]]:
        sequences = [frames for frames in self._known.values() if len(frames) > 1]
        if not sequences:
            raise UserError(f"{self._capture.source} has no training sequence with two images. Check the paths.")
        if single := [name for name, frames in self._known.items() if len(frames) == 1]:
            log.warning("%d sequences, such as %s, have one training view and are left out.", len(single), single[0])
        check_readable(list(self._capture.frames()))
        return sequences

    @cached_property
    def centre(self) -> np.ndarray:
        """CO3D puts its objects at the origin. A single scene lies where its cameras look."""
        return np.zeros(3) if self._capture.subset else Rig([frame.camera for frame in self._capture.frames()]).focus

    @property
    def training_views(self) -> int:
        return sum(map(len, self._sequences))

    def draw(self, views: int) -> Episode:
        frames = self._sequences[int(torch.randint(len(self._sequences), ()))]
        return Episode([frames[index] for index in torch.randperm(len(frames))[:views].tolist()])

    def held_out(self, split: str) -> list[Episode]:
        """The test follows CO3D's `eval_batches` where there are some. Otherwise each frame is a target once."""
        frames = self._capture.sets[split]
        others = by_sequence(frames)
        batches = (split == "test" and evaluation_batches(self._capture)) or [[frame] for frame in frames]
        generator = np.random.default_rng(0)
        for batch, count in zip(batches, cycle(SOURCE_COUNTS)):
            target = batch[0]
            if len(batch) == 1:
                known = self._known.get(target.sequence) or others[target.sequence]
                known = [frame for frame in known if frame.image != target.image]
                batch.extend(known[index] for index in generator.permutation(len(known))[:count])
        if alone := [batch[0].name for batch in batches if len(batch) == 1]:
            log.warning("%d held-out views, such as %s, have no source and are left out.", len(alone), alone[0])
        kinds = ["seen" if batch[0].sequence in self._known else "unseen" for batch in batches]
        is_mixed = len(set(kinds)) > 1
        episodes: dict[str, Episode] = {}
        for number, (batch, kind) in enumerate(zip(batches, kinds, strict=True)):
            if len(batch) > 1:
                episode = _named(batch, [f"{kind}_sequences"] if is_mixed else [])
                name = f"{episode.name}_batch_{number}" if episode.name in episodes else episode.name
                episodes[name] = episode._replace(name=name)
        return list(episodes.values())
