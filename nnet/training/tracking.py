"""Weights & Biases."""

import importlib.util
import os
import secrets
from collections.abc import Mapping
from typing import Any

from nnet.errors import UserError, first_line
from nnet.files import atomic_write
from nnet.training.callback import Callback
from nnet.training.logs import scalars_of
from nnet.training.run_folder import RunFolder
from nnet.training.trainer import Trainer


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb needs the wandb package. Install it with `pip install wandb`.")


class WandB(Callback):
    """Sends each line of `metrics.jsonl` to one W&B run, whose id is kept in the run folder."""

    def __init__(self, folder: RunFolder, config: Mapping[str, Any]) -> None:
        import wandb

        if not folder.wandb_id.exists():
            with atomic_write(folder.wandb_id) as file:
                file.write(secrets.token_hex(8).encode() + b"\n")
        try:
            self.remote = wandb.init(
                id=folder.wandb_id.read_text().strip(),
                resume="allow",
                project=os.environ.get("WANDB_PROJECT", "nnet"),
                name=os.environ.get("WANDB_NAME", "/".join(folder.path.absolute().parts[-2:])),
                dir=folder.path,
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start: {first_line(error)}. Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self.remote.config.update(dict(config), allow_val_change=True)
        # W&B's own step can only rise, and a resume may take steps again.
        self.remote.define_metric("*", step_metric="step")

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        self.remote.log({"step": run.step, "epoch": run.epoch, **scalars_of(record)})

    def __enter__(self) -> "WandB":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.remote.finish(exit_code=int(kind is not None and issubclass(kind, Exception)))
