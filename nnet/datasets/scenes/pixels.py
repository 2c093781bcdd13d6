"""The pixels of all training views in one file of the cache, which every process maps. Their cameras come last."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from nnet.console import Progress
from nnet.datasets.scenes.capture import PosedImage
from nnet.datasets.scenes.views import Sizing, load_view
from nnet.errors import UserError
from nnet.files import atomic_write, cache_entry, cache_folder, version_of
from nnet.geometry.cameras import ROW, Camera
from nnet.subprocesses import in_parallel

log = logging.getLogger(__name__)

FORMAT = 2


def _cache_path(frames: Sequence[PosedImage], sizing: Sizing, suffix: str) -> Path:
    versions = [
        (version_of(x.image), x.mask and version_of(x.mask), x.mask_kind, x.camera.row().tolist()) for x in frames
    ]
    digest = hashlib.sha256(repr((FORMAT, sizing, versions)).encode(errors="surrogateescape")).hexdigest()
    return cache_folder() / "scenes" / f"{digest[:32]}{suffix}"


def check_readable(frames: Sequence[PosedImage]) -> None:
    """Decode frames once, so that a damaged one stops a run at its start and not hours later."""
    frames = list({(frame.image, frame.mask): frame for frame in frames}.values())
    path = _cache_path(frames, Sizing(), ".checked")
    with cache_entry(path) as missing:
        if missing:
            with Progress("checking", len(frames), "image") as progress:
                for _ in in_parallel(_check, frames):
                    progress.update()
            path.touch()


def _check(frame: PosedImage) -> None:
    load_view(frame, Sizing())


def _write_store(path: Path, frames: Sequence[PosedImage], sizing: Sizing, ignores: bool) -> None:
    log.info("Reading %s images into %s", f"{len(frames):,}", path.parent)
    with (
        atomic_write(path) as file,
        atomic_write(path.with_suffix(".ignored")) as ignored,
        Progress("reading", len(frames), "image") as progress,
    ):
        rows = []
        for view in in_parallel(partial(load_view, sizing=sizing, with_depth=False), frames):
            assert view.rgba is not None
            file.write(view.rgba.tobytes())
            if ignores:
                ignored.write(bytes(view.rgba.size // 4) if view.ignored is None else view.ignored.tobytes())
            rows.append(view.camera.row())
            progress.update()
        file.write(np.array(rows, dtype="<f8").tobytes())


class PixelStore:
    """`rgba` holds every view's pixels end to end, `starts` where each view begins, and `rows` each one's camera.

    `ignored` says of each pixel whether a mask leaves it out, and is None without such masks.
    """

    def __init__(self, frames: Sequence[PosedImage], sizing: Sizing) -> None:
        path = _cache_path(frames, sizing, ".pixels")
        ignores = any(frame.mask and frame.mask_kind == "ignore" for frame in frames)
        with cache_entry(path) as missing:
            if missing:
                _write_store(path, frames, sizing, ignores)
        pixels = max(path.stat().st_size - 8 * ROW * len(frames), 0) // 4
        self.rows = np.fromfile(path, "<f8", ROW * len(frames), offset=4 * pixels)
        flags = path.with_suffix(".ignored")
        lacks_flags = ignores and not (flags.is_file() and flags.stat().st_size == pixels)
        if not pixels or (self.rows[16::ROW] * self.rows[17::ROW]).sum() != pixels or lacks_flags:
            raise UserError(f"{path}, a part of the cache, is damaged. Delete it, and it is made again.")
        self.rows = self.rows.reshape(-1, ROW)
        self.cameras = list(map(Camera.of_row, self.rows))
        self.starts = np.cumsum([0, *(camera.size[0] * camera.size[1] for camera in self.cameras)])
        self.rgba = np.asarray(np.memmap(path, np.uint8, "r", shape=(pixels, 4)))
        self.ignored = np.asarray(np.memmap(flags, bool, "r")) if ignores else None

    def image(self, view: int) -> np.ndarray:
        return self.rgba[self.starts[view] : self.starts[view + 1]].reshape(-1, self.cameras[view].size[0], 4)

    def ignored_in(self, view: int) -> np.ndarray:
        shape = self.cameras[view].size[::-1]
        if self.ignored is None:
            return np.zeros(shape, dtype=bool)
        return self.ignored[self.starts[view] : self.starts[view + 1]].reshape(shape)
