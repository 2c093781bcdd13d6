"""Logging to TensorBoard.

torch's `SummaryWriter` holds events back in a thread, where a kill loses them and a full disk prints a traceback.
"""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from nnet.training.callback import Callback
from nnet.training.callbacks.loggers import as_png, scalars_of
from nnet.training.trainer import Trainer


class TensorBoardLogger(Callback):
    def __init__(self, folder: Path, first_step: int, history: Sequence[Mapping[str, Any]]) -> None:
        """Start an event file that hides what earlier ones hold from `first_step` on, except the lines in `history`."""
        folder.mkdir(exist_ok=True)
        # Readers take the files in the order of their names, and the clocks of two nodes may disagree.
        number = len(list(folder.glob("events.out.tfevents.*"))) + 1
        self.path = folder / f"events.out.tfevents.{number:06d}.{int(time.time())}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": SessionLog.START})
        for record in history:
            if record["step"] == first_step:
                self._write_scalars(first_step, record)

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        self._write_scalars(run.step, record)

    def on_picture(self, run: Trainer, name: str, picture: np.ndarray) -> None:
        height, width = picture.shape[:2]
        image = {"height": height, "width": width, "colorspace": 3, "encoded_image_string": as_png(picture)}
        self._write(step=run.step, summary={"value": [{"tag": name, "image": image}]})

    def _write_scalars(self, step: int, record: Mapping[str, Any]) -> None:
        values = [{"tag": tag, "simple_value": x} for tag, x in scalars_of(record).items() if math.isfinite(x)]
        self._write(step=step, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
