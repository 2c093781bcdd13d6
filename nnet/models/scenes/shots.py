"""Which cameras `--mode prediction` renders, and at what size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnet.datasets.scenes.camera_path import camera_of, cameras_at
from nnet.datasets.scenes.nerfstudio_path import camera_path_in, read_camera_path
from nnet.datasets.scenes.sources import read_sources
from nnet.datasets.scenes.views import View
from nnet.errors import UserError
from nnet.geometry.camera_rigs import resampled
from nnet.geometry.cameras import Camera
from nnet.models.scenes.few_view import FewViewSynthesis
from nnet.models.scenes.view_synthesis import FLY_AROUND_FRAMES, ViewSynthesis

MAX_FRAMES = 100_000
MAX_SIDE = 16_384  # pixels


@dataclass(frozen=True)
class Shot:
    frames: int | None = None
    size: tuple[int, ...] = ()  # the width and the height, or the longer side alone, or nothing

    @classmethod
    def of(cls, frames: int | None = None, resolution: str | None = None) -> "Shot":
        if frames is not None and not 1 <= frames <= MAX_FRAMES:
            raise UserError(f"--frames is {frames}. Give from 1 to {MAX_FRAMES:,}.")
        if resolution is None:
            return cls(frames)
        sides = re.fullmatch(r"(\d{1,5})(?:\s*[x,]\s*(\d{1,5}))?", resolution.strip().lower())
        size = tuple(int(side) for side in sides.groups() if side) if sides else (0,)
        if not 1 <= min(size) <= max(size) <= MAX_SIDE:
            raise UserError(
                f"--resolution is {resolution}. Give pixels as 1280x720 or 1280, up to {MAX_SIDE:,} a side."
            )
        return cls(frames, size)

    def around(self, model: ViewSynthesis) -> list[View]:
        path = resampled([view.camera for view in model.fly_around()], self.frames or FLY_AROUND_FRAMES)
        return self._sized([View(f"camera {number}", camera) for number, camera in enumerate(path)])

    def listed_in(self, path: Path, model: ViewSynthesis) -> list[View]:
        """For a few-view model, the frames with images are the sources, and any others are the cameras to render."""
        content = camera_path_in(path)
        if isinstance(model, FewViewSynthesis):
            if content:
                raise UserError(f"{path} has no photographs, which a few-view model needs. Give a folder of them.")
            sources, _, targets = read_sources(path, model._sizing)
            if not targets:
                return self._sized(model._around(sources, self.frames or FLY_AROUND_FRAMES))
            views = [replace(camera_of(frame, path), sources=tuple(sources)) for frame in targets]
        elif content:
            matrices = (np.array(model._scene.get(name, np.eye(4))) for name in ("to_file", "from_original"))
            views = read_camera_path(content, path, *matrices)
        else:
            views = [replace(view, camera=model._upright(view.camera)) for view in cameras_at(path)]
        if self.frames is not None:
            raise UserError(
                f"--frames is for a fly-around, and {path} lists its own {len(views)} cameras. Leave it out."
            )
        return self._sized(views)

    def _sized(self, views: Sequence[View]) -> list[View]:
        return [replace(view, camera=self._resized(view.camera)) if self.size else view for view in views]

    def _resized(self, camera: Camera) -> Camera:
        """Scale the image to fit the size. Where the shapes differ, the camera sees more at two sides."""
        if len(self.size) == 1:
            width, height = (max(round(side * self.size[0] / max(camera.size)), 1) for side in camera.size)
        else:
            width, height = self.size
        scale = min(width / camera.size[0], height / camera.size[1])
        centre = (camera.centre - np.divide(camera.size, 2)) * scale + np.divide((width, height), 2)
        return replace(camera, focal=camera.focal * scale, centre=centre, size=(width, height))
