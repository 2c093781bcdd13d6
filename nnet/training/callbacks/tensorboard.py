"""Writing TensorBoard's event files.

torch's `SummaryWriter` holds events back in a thread, where a kill loses them and a full disk prints a traceback.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardWriter:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Start a file that hides what earlier ones hold from `first_step` on."""
        folder.mkdir(exist_ok=True)
        # Readers take the files in the order of their names, and the clocks of two nodes may disagree.
        number = len(list(folder.glob("events.out.tfevents.*"))) + 1
        self.path = folder / f"events.out.tfevents.{number:06d}.{int(time.time())}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": SessionLog.START})

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]})

    def add_picture(self, step: int, tag: str, png: bytes, height: int, width: int) -> None:
        image = {"height": height, "width": width, "colorspace": 3, "encoded_image_string": png}
        self._write(step=step, summary={"value": [{"tag": tag, "image": image}]})

    def _write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
