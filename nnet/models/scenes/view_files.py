"""The files that a render becomes."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from nnet.files import atomic_write, make_folder, write_json
from nnet.models.scenes.pictures import to_bytes
from nnet.training.distributed.context import DistributedContext

CURE = "Choose another with --callback_path."


def save_png(image: np.ndarray, path: Path) -> None:
    """`image` has values from 0 to 1."""
    make_folder(path.parent, CURE)
    with atomic_write(path) as file:
        Image.fromarray(to_bytes(image)).save(file, "PNG")


def save_array(values: np.ndarray, path: Path) -> None:
    make_folder(path.parent, CURE)
    with atomic_write(path) as file:
        np.save(file, values)


class ScoredViews:
    """An evaluation's renders under their views' names, and `scores.json` with each one's scores."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scores: dict[str, dict[str, float]] = {}

    def add(self, name: str, image: np.ndarray, scores: Mapping[str, float]) -> None:
        inside = Path(*(part for part in PurePosixPath(name).parts if part.strip("/.")))  # a name may lead anywhere
        is_png = inside.suffix.lower() == ".png"
        save_png(image, self._folder / (inside if is_png else f"{inside}.png"))
        self._scores[name] = dict(scores)

    @classmethod
    @contextmanager
    def in_folder(cls, folder: Path) -> Iterator["ScoredViews"]:
        """Every process enters this. The folder of an earlier evaluation is replaced, as its `evaluation.json` is."""
        distributed = DistributedContext.current()
        if distributed.is_main:
            shutil.rmtree(folder, ignore_errors=True)
        distributed.barrier()
        views = cls(folder)
        yield views
        scores = {name: own for each in distributed.all_gather(views._scores) for name, own in each.items()}
        if distributed.is_main:
            make_folder(folder, CURE)
            write_json(folder / "scores.json", dict(sorted(scores.items())))
