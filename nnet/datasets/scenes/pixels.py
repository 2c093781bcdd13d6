"""The pixels of all training views in one file of the cache, which every process maps. Their cameras come last."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from nnet.console import Progress
from nnet.datasets.scenes.capture import PosedImage
from nnet.datasets.scenes.views import Sizing, load_view
from nnet.errors import UserError
from nnet.files import atomic_write, cache_entry, cache_folder, version_of
from nnet.geometry.cameras import ROW, Camera
from nnet.subprocesses import in_parallel

log = logging.getLogger(__name__)

FORMAT = 1


class PixelStore:
    """`rgba` holds every view's pixels end to end, `starts` where each view begins, and `rows` each one's camera."""

    def __init__(self, frames: Sequence[PosedImage], sizing: Sizing) -> None:
        versions = [
            (version_of(frame.image), frame.mask and version_of(frame.mask), frame.camera.row().tolist())
            for frame in frames
        ]
        digest = hashlib.sha256(repr((FORMAT, sizing, versions)).encode(errors="surrogateescape")).hexdigest()
        path = cache_folder() / "scenes" / f"{digest[:32]}.pixels"
        with cache_entry(path) as missing:
            if missing:
                log.info("Reading %s images into %s", f"{len(frames):,}", path.parent)
                with atomic_write(path) as file, Progress("reading", len(frames), "image") as progress:
                    rows = []
                    for view in in_parallel(partial(load_view, sizing=sizing, with_depth=False), frames):
                        assert view.rgba is not None
                        file.write(view.rgba.tobytes())
                        rows.append(view.camera.row())
                        progress.update()
                    file.write(np.array(rows, dtype="<f8").tobytes())
        pixels = max(path.stat().st_size - 8 * ROW * len(frames), 0) // 4
        self.rows = np.fromfile(path, "<f8", ROW * len(frames), offset=4 * pixels)
        if not pixels or (self.rows[16::ROW] * self.rows[17::ROW]).sum() != pixels:
            raise UserError(f"{path}, a part of the cache, is damaged. Delete it, and it is made again.")
        self.rows = self.rows.reshape(-1, ROW)
        self.cameras = list(map(Camera.of_row, self.rows))
        self.starts = np.cumsum([0, *(camera.size[0] * camera.size[1] for camera in self.cameras)])
        self.rgba = np.asarray(np.memmap(path, np.uint8, "r", shape=(pixels, 4)))

    def image(self, view: int) -> np.ndarray:
        return self.rgba[self.starts[view] : self.starts[view + 1]].reshape(-1, self.cameras[view].size[0], 4)
