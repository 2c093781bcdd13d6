"""Cameras to render from, without images."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from torch.utils.data import Dataset

from nnet.datasets.scenes.capture import PosedImage, opened
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.views import View, upright
from nnet.errors import UserError


class CameraPath(Dataset[View]):
    """The cameras are asked for on first use: a model knows its own only once it has its weights."""

    batch_size = 1

    def __init__(self, title: str, views: Callable[[], Sequence[View]], frame_rate: float | None = None) -> None:
        self.frame_rate = frame_rate  # a second, if the cameras' file states one
        self._title = title
        self._find = views

    @cached_property
    def _views(self) -> Sequence[View]:
        return self._find()

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: int) -> View:
        return self._views[index]

    def __repr__(self) -> str:
        return self._title


def cameras_at(path: Path) -> list[View]:
    """Return every camera that a layout lists, at the size of its image if that is there."""
    found: list[View] = []
    for frames in read_capture(path).sets.values():
        earlier = {view.name for view in found}  # two splits may list one frame
        found += [camera_of(frame, path) for frame in frames if frame.name not in earlier]
    return found


def camera_of(frame: PosedImage, path: Path) -> View:
    if frame.image.is_file():
        with opened(frame.image) as image:
            return View(frame.name, upright(frame, image)[0], frame.sequence)
    if frame.camera.size == (1, 1):
        raise UserError(f"{path}: {frame.name} has neither an image nor a size. Give w and h.")
    return View(frame.name, frame.camera, frame.sequence)
