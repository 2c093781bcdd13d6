"""`sweep.json`, which lists the runs of a sweep, and the table of their results."""

import logging
import math
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from nnet.console import table
from nnet.errors import UserError
from nnet.files import atomic_write, write_json
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.checkpointing.run_folder import SWEEP, RunFolder, runs_of_sweep

log = logging.getLogger(__name__)


def progress_of(folder: Path) -> dict[str, Any] | None:
    """Return how far a run has come and its best validation, or None if it has no checkpoint."""
    last = RunFolder(folder).last()
    if last is None:
        return None
    checkpoint = read_checkpoint(last)
    kept = {name: checkpoint["training"][name] for name in ("finished", "total_steps", "best")}
    return kept | {"step": checkpoint["step"]}


def _rank(best: Mapping[str, Any] | None) -> float:
    return math.inf if best is None else best["value"] * (-1 if best.get("higher_is_better") else 1)


class SweepRecord:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / SWEEP
        # By folder: the `swept` options, all `options`, the `flags` that change the result, and `launches`.
        self.runs = runs_of_sweep(folder)

    def add(self, name: str, swept: Mapping[str, str], options: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
        launches = self.runs.get(name, {}).get("launches", [])
        self.runs[name] = {"swept": swept, "options": options, "flags": flags, "launches": launches}

    def launched(self, name: str, job: str | None = None) -> None:
        self.runs[name]["launches"].append({"time": datetime.now().astimezone().isoformat("T", "seconds"), "job": job})

    def write(self) -> None:
        write_json(self.path, {"runs": self.runs})

    def report(self, states: Mapping[str, str] | None = None) -> None:
        """Print the runs, best first, and keep the table in `sweep.txt`. `states` adds what checkpoints cannot tell."""
        rows = [self._row(name, (states or {}).get(name)) for name in self.runs]
        others = self._unswept_differences()
        for number, (_, cells) in enumerate(rows):
            cells += [values[number] for values in others.values()]
        rows.sort(key=lambda row: _rank(row[0]))
        metric = next((best["metric"] for best, _ in rows if best), "metric")
        text = table([["run", "state", f"best {metric}", "at step", *others], *(cells for _, cells in rows)])
        if any(RunFolder(self.folder / name).has_generated_data() for name in self.runs):
            text += "\nThese figures are from generated data."
        with atomic_write(self.folder / "sweep.txt") as file:
            file.write(text.encode() + b"\n")
        log.info("\nThe sweep in %s\n%s", self.folder, text)

    def _unswept_differences(self) -> dict[str, list[str]]:
        """Return each run's value of what differs between runs though their names do not show it."""
        runs = list(self.runs.values())
        values = [run["options"] | {f"--{name}": value for name, value in run["flags"].items()} for run in runs]
        names = dict.fromkeys(name for each in values for name in each if not all(name in run["swept"] for run in runs))
        columns = {name: [str(each.get(name, "")) for each in values] for name in names}
        return {name: column for name, column in columns.items() if len(set(column)) > 1}

    def _row(self, name: str, state: str | None) -> tuple[dict[str, Any] | None, list[str]]:
        try:
            progress = progress_of(self.folder / name)
        except UserError:
            return None, [name, "damaged", "", ""]
        if progress is None:
            return None, [name, state or "not started", "", ""]
        reached = "finished" if progress["finished"] else f"step {progress['step']:,} of {progress['total_steps']:,}"
        best = progress["best"]
        results = [f"{best['value']:.4g}", f"{best['step']:,}"] if best else ["", ""]
        return best, [name, f"{state}, {reached}" if state else reached, *results]
