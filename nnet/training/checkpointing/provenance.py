"""`config.py` and `run.json`: what was run, with what, and where."""

import platform
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from nnet import __version__
from nnet.files import atomic_write, write_json
from nnet.training.checkpointing.run_folder import RunFolder

LIBRARIES = ["torch", "torch-geometric", "numpy", "ase"]


@dataclass(frozen=True)
class Provenance:
    """What the command line knows about a run. Empty for `model.fit` in a script."""

    config: Path | None = None
    source: bytes = b""
    options: dict[str, Any] = field(default_factory=dict)  # every option's value
    flags: dict[str, Any] = field(default_factory=dict)  # those typed
    remembered: dict[str, Any] = field(default_factory=dict)  # what later commands reapply
    has_folder: bool = False  # whether the folder's files are this run's even before its first checkpoint

    def write(self, folder: RunFolder, step: int, devices: list[str]) -> None:
        """Record this start. Earlier starts of the same run stay listed, and keep their configs."""
        earlier = folder.read_record()
        history = [*earlier.pop("earlier_starts", []), earlier] if earlier else []
        copy = folder.path / "config.py"
        if self.config is not None and not (copy.exists() and copy.read_bytes() == self.source):
            if copy.exists():
                copy.rename(folder.path / f"config_before_start_{len(history) + 1}.py")
            with atomic_write(copy) as file:
                file.write(self.source)
        record = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "first_step": step + 1,
            "command": sys.argv,
            "config": self.config and str(self.config.absolute()),
            "options": self.options,
            "flags": self.flags,
            "remembered": self.remembered,
            "versions": _versions(),
            "git_commit": _git_commit(self.config.parent if self.config else Path.cwd()),
            "devices": devices,
            "threads": torch.get_num_threads(),
            "earlier_starts": history,
        }
        write_json(folder.record, record)


def _versions() -> dict[str, str]:
    libraries = {name: package.version for name in LIBRARIES for package in metadata.distributions(name=name)}
    return {"nnet": __version__, "python": platform.python_version(), **libraries}


def _git_commit(folder: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
