"""Weights & Biases."""

import importlib.util
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nnet.errors import UserError, first_line
from nnet.files import atomic_write
from nnet.training.callback import Callback
from nnet.training.callbacks.loggers import scalars_of
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb needs the wandb package. Install it with `pip install wandb`.")


class WandBLogger(Callback):
    """Sends each line of `metrics.jsonl` to one W&B run, whose id is kept in the run folder.

    Once a run has begun, W&B may fail without ending it: a scheduler's SIGTERM also kills W&B's own process.
    """

    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        self.folder = folder
        self.remote: Any = None
        if folder.wandb_id.exists():
            with self._tolerated():
                self._connect(folder.wandb_id.read_text().strip(), config)
            return
        name = secrets.token_hex(8)
        try:
            self._connect(name, config)
        except Exception as error:
            raise UserError(
                f"W&B did not start: {first_line(error)}. Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        with atomic_write(folder.wandb_id) as file:
            file.write(name.encode() + b"\n")

    def _connect(self, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        self.remote = wandb.init(
            id=name,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "nnet"),
            name=os.environ.get("WANDB_NAME", "/".join(self.folder.path.absolute().parts[-2:])),
            dir=self.folder.path,
            settings=wandb.Settings(console="off"),
        )
        self.remote.config.update(dict(config), allow_val_change=True)
        # W&B's own step can only rise, and a resume may take steps again.
        self.remote.define_metric("*", step_metric="step")

    @contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.remote = None
            log.warning("W&B failed (%s). Until the next start, only the run folder gets the log.", first_line(error))

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        if self.remote:
            with self._tolerated():
                self.remote.log({"step": run.step, "epoch": run.epoch, **scalars_of(record)})

    def __enter__(self) -> "WandBLogger":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.remote:
            with self._tolerated():
                self.remote.finish(exit_code=int(kind is not None and issubclass(kind, Exception)))
