"""The folder that a run writes to."""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from nnet.errors import UserError
from nnet.files import atomic_write, locked, make_folder
from nnet.training.checkpointing.checkpoints import is_damaged

log = logging.getLogger(__name__)

CHECKPOINTS_KEPT = 3
SWEEP = "sweep.json"
ACTIVE_LEARNING = "active_learning"
DATE_FORMAT = "%Y-%m-%d_%H-%M-%S"
_CHECKPOINT = re.compile(r"checkpoints_epoch_\d+_step_(\d+)\.ckpt")
_OF_THE_MODEL = ("metrics.jsonl", "best.ckpt", "evaluation.json", "train_stats.pdf")
_RECORDS = ("run.json", "config.py", "log.txt", *_OF_THE_MODEL)
_CURVES = ("logs", "wandb", "wandb_id.txt")
_BESIDE_RECORDS = (*_CURVES, "results", "config_before_start_*.py", "*.ckpt.damaged")


def find_last_checkpoint(folder: str | Path) -> Path | None:
    """Return the `checkpoints_*.ckpt` with the highest step, or None if there is none.

    Args:
        folder: A run folder.
    """
    return next(reversed(RunFolder(Path(folder)).checkpoints()), None)


def move_aside(paths: Iterable[Path], folder: Path) -> Path:
    """Move files into a new `previous/<date>/` of a folder, and return that."""
    date = datetime.now().strftime(DATE_FORMAT)
    candidates = (folder / "previous" / (f"{date}_{number}" if number else date) for number in count())
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir(parents=True)
    for path in paths:
        path.rename(aside / path.name)
    return aside


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "best.ckpt"
        self.metrics = path / "metrics.jsonl"
        self.record = path / "run.json"
        self.results = path / "results"
        self.wandb_id = path / "wandb_id.txt"

    def claim(self) -> AbstractContextManager[None]:
        make_folder(self.path, "Choose another with --callback_path.")
        refusal = f"another run is training in {self.path}. Wait for it, or choose a folder with --callback_tag."
        return locked(self.path / ".lock", refusal)

    def checkpoint_path(self, epoch: int, step: int) -> Path:
        return self.path / f"checkpoints_epoch_{epoch}_step_{step}.ckpt"

    def checkpoints(self) -> list[Path]:
        """List the periodic checkpoints, oldest first."""
        matches = [(_CHECKPOINT.fullmatch(path.name), path) for path in self.path.glob("checkpoints_*")]
        return [
            path for _, path in sorted((int(match[1]), path) for match, path in matches if match and path.is_file())
        ]

    def last(self) -> Path | None:
        """Return the newest checkpoint that is not damaged."""
        paths = self.checkpoints()
        last = next((path for path in reversed(paths) if not is_damaged(path)), None)
        if paths and last is None:
            raise UserError(
                f"{paths[-1]} is truncated or damaged, and no earlier checkpoint is whole. Restore a copy, "
                f"or leave out --load_last and {'name the best with -i best' if self.best.exists() else 'start again'}."
            )
        return last

    def is_last(self, path: Path) -> bool:
        whole = (each for each in reversed(self.checkpoints()) if not is_damaged(each))
        return path.parent.samefile(self.path) and next(whole, Path()).name == path.name

    def _newer_than(self, path: Path) -> list[Path]:
        paths = self.checkpoints()
        names = [each.name for each in paths]
        return paths[names.index(path.name) + 1 :] if path.name in names else []

    def warn_of_damaged(self, last: Path) -> None:
        for path in filter(is_damaged, self._newer_than(last)):
            log.warning("%s is truncated or damaged. Using %s instead.", path, last.name)

    def set_aside_damaged(self, newer_than: Path) -> None:
        for path in self._newer_than(newer_than):
            path.rename(f"{path}.damaged")

    def find(self, name: str | Path) -> Path:
        """Resolve `-i`: a name inside this folder, with or without `.ckpt`, a path, or another run's folder."""
        for path in (self.path / name, self.path / f"{name}.ckpt", Path(name).expanduser()):
            if path.is_file():
                return path
        if last := RunFolder(Path(name).expanduser()).last():
            return last
        known = ", ".join(path.name for path in [*self.checkpoints(), self.best] if path.exists()) or "none"
        raise UserError(f"{name}: no such checkpoint, as a path or in {self.path}. That folder has: {known}.")

    def to_resume(self, name: str | Path | None, load_last: bool) -> Path | None:
        """With both, the named checkpoint only starts the run, so that a requeued job continues its own work."""
        last = self.last() if load_last else None
        return last or (None if name is None else self.find(name))

    def to_score(self, name: str | Path | None) -> Path | None:
        return self.last() if name is None else self.find(name)

    def prune(self) -> None:
        for path in self.checkpoints()[:-CHECKPOINTS_KEPT]:
            path.unlink()

    def move_old_run_aside(self, keep: Path | None = None) -> Path | None:
        """Move a run's files, and only those, into `previous/`: the folder may also hold tagged runs."""
        old = [*self.checkpoints(), *(self.path / name for name in _RECORDS if (self.path / name).exists())]
        old = [path for path in old if keep is None or not path.samefile(keep)]
        if not old:
            return None
        if self.record in old:
            old += [path for pattern in _BESIDE_RECORDS for path in self.path.glob(pattern)]
            old += [path.parent for path in self.path.glob(f"{ACTIVE_LEARNING}/loop.json")]  # not a tag of that name
        aside = move_aside(old, self.path)
        log.info("Moved the earlier run in %s to %s", self.path, aside)
        return aside

    def move_model_aside(self) -> None:
        """Make way for a model on more labels. The record of the run stays, and so do its labels."""
        old = [*self.checkpoints(), *filter(Path.exists, (self.path / name for name in (*_OF_THE_MODEL, *_CURVES)))]
        if old:
            log.info("Moved the model on the earlier labels to %s", move_aside(old, self.path))

    def read_record(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.record.read_bytes())) if self.record.exists() else {}
        except ValueError:
            raise UserError(f"{self.record} is not valid JSON. Restore it, or delete it.") from None

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the whole lines of `metrics.jsonl`: a kill may have cut the last one."""
        records = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            try:
                records.append(json.loads(line))
            except ValueError:
                continue
        return records

    def has_generated_data(self) -> bool:
        return self.metrics.exists() and b'"generated": true' in self.metrics.read_bytes()

    def write_metrics(self, records: Iterable[dict[str, Any]]) -> None:
        with atomic_write(self.metrics) as file:
            file.writelines(json.dumps(record).encode() + b"\n" for record in records)


def checkpoint_in(location: str | Path) -> Path:
    """Return a checkpoint file itself, or a run folder's best checkpoint, or its last if it was never validated."""
    folder = RunFolder(Path(location).expanduser())
    if not folder.path.is_dir():
        return folder.path
    path = folder.best if folder.best.is_file() else folder.last()
    if path is None and (runs := runs_of_sweep(folder.path)):
        raise UserError(f"{location} holds a sweep. Choose one of its runs, such as {folder.path / next(iter(runs))}.")
    if path is None:
        raise UserError(f"{location} holds no checkpoint. Give a run folder or a .ckpt file.")
    return path


def runs_of_sweep(folder: Path) -> dict[str, Any]:
    """Return the record of each run of a sweep by its folder's name, or nothing if this is no sweep's folder."""
    path = folder / SWEEP
    try:
        return dict(json.loads(path.read_bytes())["runs"]) if path.exists() else {}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or delete it: the runs are not affected.") from None


def sweep_folders(folder: Path) -> list[Path]:
    """Return the runs of a sweep, which must all have a checkpoint. A folder with a run of its own gives none."""
    if not folder.is_dir() or RunFolder(folder).last() or RunFolder(folder).best.is_file():
        return []
    runs = [folder / name for name in runs_of_sweep(folder)]
    if missing := [run.name for run in runs if RunFolder(run).last() is None]:
        raise UserError(
            f"the run {missing[0]} of the sweep in {folder} has no checkpoint. "
            "Repeat the sweep's command to finish it, or choose among the other runs."
        )
    return runs
