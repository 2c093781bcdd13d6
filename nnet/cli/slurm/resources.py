"""What `--submit` asks of SLURM."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nnet.arithmetic import ceil_div
from nnet.errors import UserError, whole_number

FLAGS = ("partition", "nodes", "gpus", "memory", "time", "slurm")
CORES_PER_GPU = 5  # a rank and its four loader workers
LONGEST_WARNING = 120  # seconds before the time limit
_SET_BY_NNET = ("output", "error", "ntasks", "ntasks-per-node", "array", "open-mode", "no-requeue")
_OWN_FLAG = {"partition": "partition", "nodes": "nodes", "gpus": "gpus", "mem": "memory", "time": "time"}


@dataclass(frozen=True)
class Resources:
    partition: str | None
    nodes: int
    gpus: int  # per node
    cores: int  # per node
    memory: str | None  # per node, as sbatch takes it
    seconds: int | None
    extra: dict[str, str | bool]

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Resources | None":
        if not flags.get("submit"):
            if typed := [name for name in FLAGS if name in flags]:
                raise UserError(f"--{typed[0]} describes a job. Add --submit, or leave it out.")
            return None
        nodes = whole_number("--nodes", flags.get("nodes", 1), 1)
        world_size = whole_number("--world_size", flags.get("world_size", nodes), 1)
        if world_size % nodes:
            raise UserError(f"--world_size counts the processes on all nodes. Give a multiple of {nodes}.")
        gpus = whole_number("--gpus", flags.get("gpus", 0 if flags.get("cpu") else world_size // nodes), 0)
        return cls(
            _one_line("--partition", flags["partition"]) if "partition" in flags else None,
            nodes,
            gpus,
            CORES_PER_GPU * gpus or world_size // nodes,
            _memory(flags["memory"]) if "memory" in flags else None,
            _seconds(flags["time"]) if "time" in flags else None,
            dict(map(_parameter, flags.get("slurm", ()))),
        )

    @property
    def warning_seconds(self) -> int:
        if chosen := re.search(r"@(\d+)$", str(self.extra.get("signal"))):
            return int(chosen[1])
        return min(LONGEST_WARNING, self.seconds // 3) if self.seconds else LONGEST_WARNING

    def sbatch_parameters(self) -> dict[str, str | int | bool]:
        """One task per node, which starts a process per GPU. A parameter of the user's replaces a default of ours."""
        ours: dict[str, Any] = {
            "partition": self.partition,
            "nodes": self.nodes,
            "ntasks-per-node": 1,
            "gpus-per-node": None if self.extra.keys() & {"gres", "gpus-per-task"} else self.gpus,
            "cpus-per-task": None if "cpus-per-gpu" in self.extra else self.cores,
            "mem": self.memory,
            "time": self.seconds and "{}:{:02}:00".format(*divmod(ceil_div(self.seconds, 60), 60)),
            "signal": f"USR2@{self.warning_seconds}",
            "requeue": True,
        }
        return {name: value for name, value in ours.items() if value} | self.extra


def _seconds(text: str) -> int:
    """Read a time as sbatch does, or a number with a unit."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h|d)", text.strip().lower()):
        seconds = round(float(match[1]) * units[match[2][0]])
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip()):
        parts = [int(part) for part in match[2].split(":")]
        order = "hms" if match[1] or len(parts) == 3 else "ms"
        seconds = int(match[1] or 0) * units["d"] + sum(n * units[unit] for n, unit in zip(parts, order, strict=False))
    else:
        seconds = 0
    if not seconds:
        raise UserError(f"--time {text}: give minutes, HH:MM:SS, D-HH:MM:SS, or a number with a unit, such as 12h.")
    return seconds


def _memory(text: str) -> str:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([MGT])I?B?)?", text.strip().upper())
    if not match:
        raise UserError(f"--memory {text}: give the gigabytes per node, such as 64, or a size such as 500M.")
    return f"{round(float(match[1]) * 1024 ** 'MGT'.index(match[2] or 'G'))}M"


def _parameter(text: str) -> tuple[str, str | bool]:
    name, equals, value = _one_line("--slurm", text).lstrip("-").partition("=")
    name = name.replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise UserError(f"--slurm {text}: give a long option of sbatch as name=value, such as account=lab.")
    if name in _OWN_FLAG:
        raise UserError(f"--slurm {text}: use --{_OWN_FLAG[name]} for this.")
    if name in _SET_BY_NNET:
        raise UserError(f"--slurm {text}: nnet sets this itself. Leave it out, or write a job script.")
    return name, value if equals else True


def _one_line(flag: str, text: str) -> str:
    """A line break would end the job script's comment, and the shell would run what follows."""
    if not text.isprintable():
        raise UserError(f"{flag} {text!r} has a line break or another control character. Remove it.")
    return text
