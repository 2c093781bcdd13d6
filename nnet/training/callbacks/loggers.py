"""The callbacks that log to the console, `log.txt`, `metrics.jsonl` and the curves."""

import io
import json
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

import numpy as np

from nnet.console import Progress
from nnet.files import atomic_write
from nnet.training.callback import Callback
from nnet.training.callbacks.plots import BOOKKEEPING, plot_curves
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PLOTS = 300


class _LogFile(logging.FileHandler):
    """A copy of the console. If the disk is full, the files that matter more will say so."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class TextLog(MemoryHandler):
    """Holds messages back until `write_to`, so that a start that is refused leaves the folder's log as it was."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def write_to(self, path: Path) -> None:
        self.target = _LogFile(path, encoding="utf-8")
        self.target.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self.flush()


@contextmanager
def text_log() -> Iterator[TextLog]:
    handler = TextLog()
    logging.getLogger("nnet").addHandler(handler)
    try:
        yield handler
    except Exception as error:
        handler.handle(logging.makeLogRecord({"msg": f"Stopped by {error!r}", "levelno": logging.ERROR}))
        raise
    finally:
        logging.getLogger("nnet").removeHandler(handler)
        if handler.target is not None:
            handler.target.close()
        handler.close()


class ConsoleLogger(Callback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def after_step(self, run: Trainer) -> None:
        self.progress.title = f"epoch {run.epoch}/{run.position.epochs}"
        self.progress.update(run.step - self.progress.done)

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        note = " (generated data)" if record.get("generated") else ""
        if record["split"] == "train" and "loss" in record:
            self.progress.status = f"loss {record['loss']:.4g}{note}"
            return
        if values := run.model._display().line(record, run.model.main_metric):
            log.info("epoch %d, step %d, %s%s: %s", run.epoch, run.step, record["split"], note, values)

    def on_end(self, run: Trainer) -> None:
        self.progress.write_line()


def scalars_of(record: Mapping[str, Any]) -> dict[str, float]:
    """Name a line's numbers as TensorBoard and W&B show them."""
    group = f"{record['split']}_generated" if record.get("generated") else record["split"]
    numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
    return {f"{group}/{name}": value for name, value in numbers.items() if name not in BOOKKEEPING}


def as_png(picture: np.ndarray) -> bytes:
    from PIL import Image

    encoded = io.BytesIO()
    Image.fromarray(picture).save(encoded, "PNG")
    return encoded.getvalue()


class MetricsLogger(Callback):
    """Writes `metrics.jsonl`, `train_stats.pdf` and the pictures in `results/`."""

    def __init__(self, folder: RunFolder, history: Sequence[dict[str, Any]]) -> None:
        """Continue from the lines in `history`. Whatever else was logged is dropped."""
        self.folder = folder
        self.last_plot = time.monotonic()
        folder.write_metrics(history)

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        with self.folder.metrics.open("a") as file:
            file.write(json.dumps(plain) + "\n")
        if time.monotonic() - self.last_plot > SECONDS_BETWEEN_PLOTS:
            self._plot(run)

    def on_picture(self, run: Trainer, name: str, picture: np.ndarray) -> None:
        folder = self.folder.results / "pictures"
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / f"{name.replace('/', '_')}_step_{run.step:07d}.png") as file:
            file.write(as_png(picture))

    def on_end(self, run: Trainer) -> None:
        self._plot(run)

    def _plot(self, run: Trainer) -> None:
        plot_curves(self.folder.read_metrics(), run.model.units, self.folder.path / "train_stats.pdf")
        self.last_plot = time.monotonic()
