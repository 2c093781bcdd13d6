"""Cameras to render from, without images."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from torch.utils.data import Dataset

from nnet.datasets.scenes.capture import opened
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.views import View
from nnet.errors import UserError
from nnet.geometry.cameras import Camera


class CameraPath(Dataset[View]):
    """The cameras are asked for on first use: a model knows its own only once it has its weights."""

    batch_size = 1

    def __init__(self, title: str, cameras: Callable[[], Sequence[Camera]]) -> None:
        self._title, self._find = title, cameras

    @classmethod
    def at(cls, path: Path) -> "CameraPath":
        """Return every camera that a layout lists, at the size of its image if that is there."""

        def cameras() -> list[Camera]:
            found = []
            for frame in {x.name: x for frames in read_capture(path).sets.values() for x in frames}.values():
                if frame.image.is_file():
                    with opened(frame.image) as image:
                        found.append(frame.camera.resized(image.size))
                elif frame.camera.size == (1, 1):
                    raise UserError(f"{path}: {frame.name} has neither an image nor a size. Give w and h.")
                else:
                    found.append(frame.camera)
            return found

        return cls(str(path), cameras)

    @cached_property
    def _cameras(self) -> Sequence[Camera]:
        return self._find()

    def __len__(self) -> int:
        return len(self._cameras)

    def __getitem__(self, index: int) -> View:
        return View(f"camera {index}", self._cameras[index])

    def __repr__(self) -> str:
        return self._title
