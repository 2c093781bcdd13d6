"""The files that `--mode prediction` writes for a scene: a PNG per camera, and an animation of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from nnet.datasets.scenes.camera_path import CameraPath
from nnet.files import atomic_write
from nnet.inference.prediction import PREDICTION, PredictionWriter
from nnet.inference.runner import InferenceResults
from nnet.models.scenes.pictures import to_bytes
from nnet.models.scenes.view_synthesis import ViewSynthesis
from nnet.training.protocol import Dataset

FRAMES = "frames"
ANIMATION = "fly_around.gif"
MILLISECONDS_A_FRAME = 50
MAX_ANIMATED = 640  # pixels a side


class SceneWriter(PredictionWriter[ViewSynthesis]):
    outputs = (FRAMES, ANIMATION)
    batch_size = 1  # an image is many rays already, and a signal should not wait for several

    @staticmethod
    def default_inputs(model: ViewSynthesis) -> Mapping[str, Dataset]:
        return {"fly_around": CameraPath("a path around the scene", model.fly_around)}

    @staticmethod
    def open_inputs(model: ViewSynthesis, path: str | Path) -> Mapping[str, Dataset]:
        return {"input": CameraPath.at(Path(path).expanduser())}

    def records(self, numbers: Sequence[int], samples: list[Any]) -> list[str]:
        """Save each image at once. Its record is the file's name."""
        folder = self.runner.staging(PREDICTION) / FRAMES
        folder.mkdir(exist_ok=True)
        names = [f"{number:04d}.png" for number in numbers]
        for name, row in zip(names, self.model.predictions(samples), strict=True):
            with atomic_write(folder / name) as file:
                Image.fromarray(to_bytes(row["image"])).save(file, "PNG")
        return names

    def write(self, results: InferenceResults) -> None:
        frames = [results.folder / FRAMES / file for name in self.runner.datasets for file in results.records(name)]
        write_animation(frames, results.folder / ANIMATION)


def write_animation(frames: Sequence[Path], path: Path) -> None:
    def opened(file: Path) -> Image.Image:
        with Image.open(file) as image:
            return ImageOps.pad(image, size)

    with Image.open(frames[0]) as first:
        first.thumbnail((MAX_ANIMATED, MAX_ANIMATED))
        size = first.size
    opened(frames[0]).save(
        path, save_all=True, append_images=map(opened, frames[1:]), duration=MILLISECONDS_A_FRAME, loop=0
    )
