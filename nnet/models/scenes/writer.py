"""The files that `--mode prediction` writes for a scene: each camera's image, mask and depth, and two animations."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from nnet.datasets.scenes.camera_path import CameraPath
from nnet.datasets.scenes.nerfstudio_path import frame_rate
from nnet.errors import UserError, optional_module
from nnet.inference.prediction import PREDICTION, PredictionWriter
from nnet.inference.runner import InferenceResults
from nnet.models.scenes.few_view import FewViewSynthesis
from nnet.models.scenes.shots import Shot
from nnet.models.scenes.view_files import save_array, save_png
from nnet.models.scenes.view_synthesis import ViewSynthesis
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)

FRAMES = "frames"
GIF = "fly_around.gif"
MP4 = "fly_around.mp4"
FRAMES_A_SECOND = 20
MAX_IN_GIF = 640  # pixels a side


class SceneWriter(PredictionWriter[ViewSynthesis]):
    outputs = (FRAMES, "masks", "depths", "normals", GIF, MP4)
    batch_size = 1  # an image is many rays already, and a signal should not wait for several
    flags = ("frames", "resolution")

    @staticmethod
    def default_inputs(model: ViewSynthesis, **flags: Any) -> Mapping[str, Dataset]:
        if isinstance(model, FewViewSynthesis) and not flags:  # it renders its test set
            return {}
        return {"fly_around": CameraPath("a path around the scene", partial(Shot.of(**flags).around, model))}

    @staticmethod
    def open_inputs(model: ViewSynthesis, path: str | Path, **flags: Any) -> Mapping[str, Dataset]:
        path = Path(path).expanduser()
        return {"input": CameraPath(str(path), partial(Shot.of(**flags).listed_in, path, model), frame_rate(path))}

    def records(self, numbers: Sequence[int], samples: list[Any]) -> list[str]:
        """Save each view's files at once. Its record is the name of its image."""
        folder = self.runner.staging(PREDICTION)
        names = [f"{number:04d}.png" for number in numbers]
        for name, row in zip(names, self.model.predictions(samples), strict=True):
            save_png(row["image"], folder / FRAMES / name)
            if "mask" in row:  # a subclass may predict other things
                save_png(row["mask"], folder / "masks" / name)
            if "surface_depth" in row:
                save_array(row["surface_depth"], (folder / "depths" / name).with_suffix(".npy"))
            if "normal" in row:
                save_png((row["normal"] + 1) / 2, folder / "normals" / name)
        return names

    def write(self, results: InferenceResults) -> None:
        frames = [results.folder / FRAMES / file for name in self.runner.datasets for file in results.records(name)]
        rate = getattr(self.runner.datasets.get("input"), "frame_rate", None) or FRAMES_A_SECOND
        write_gif(frames, rate, results.folder / GIF)
        try:
            write_mp4(frames, rate, results.folder / MP4)
        except UserError as error:
            log.warning("%s", error)


def _fitted(frames: Sequence[Path], size: tuple[int, int]) -> Iterator[Image.Image]:
    for file in frames:
        with Image.open(file) as image:
            yield ImageOps.pad(image, size)


def write_gif(frames: Sequence[Path], rate: float, path: Path) -> None:
    with Image.open(frames[0]) as first:
        first.thumbnail((MAX_IN_GIF, MAX_IN_GIF))
        images = _fitted(frames, first.size)
    next(images).save(path, save_all=True, append_images=images, duration=round(1000 / rate), loop=0)


def write_mp4(frames: Sequence[Path], rate: float, path: Path) -> None:
    ffmpeg = optional_module("imageio_ffmpeg", "the MP4", "imageio-ffmpeg")
    with Image.open(frames[0]) as first:
        width, height = (side + side % 2 for side in first.size)  # players need even sides
    video = ffmpeg.write_frames(str(path), (width, height), fps=rate, quality=8, macro_block_size=2)
    with closing(video):
        video.send(None)
        for image in _fitted(frames, (width, height)):
            video.send(image.tobytes())
