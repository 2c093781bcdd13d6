"""Kills a run at many random moments, and compares its end with that of an uninterrupted run, bit for bit."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import torch

from nnet.console import table
from nnet.datasets.atoms.oc20.generated import generate
from nnet.training.checkpointing.run_folder import RunFolder

CONFIG = Path(__file__).absolute().with_name("chaos_config.py")
# The longest delay, in seconds, between the start of a phase and the kill. That of start-up is measured.
PHASES = {"start-up": None, "step": 0.1, "save": 0.001, "validation": 0.02}
SIGNALS = (signal.SIGKILL, signal.SIGTERM)
SECONDS_TO_END = 30


class Kill(NamedTuple):
    phase: str
    signal: signal.Signals
    left_half_a_file: bool


# Starts nnet with the given arguments in a new process group, and returns something like a `subprocess.Popen`.
Start = Callable[..., Any]


def train_with_kills(start: Start, folder: Path, kills: int, seed: int, flags: Sequence[str] = ()) -> list[Kill]:
    """Train `folder`/whole without interruption, and `folder`/killed with `kills` kills and resumes."""
    frames = [generate(system, {})[0] for system in range(23)]
    ase.io.write(folder / "train.extxyz", frames)
    ase.io.write(folder / "val.extxyz", frames[:10])
    words = "-c", str(CONFIG), f"epochs={2 * kills}", "--load_last", *flags, "--callback_path"
    phases = folder / "phases.txt"
    rng = random.Random(seed)
    done = []

    _finish(start(*words, "whole", "--max_steps", "4"))  # fills the caches, so that the next start is a typical one
    (folder / "whole").rename(folder / "warm-up")
    phases.write_text("")
    began = time.monotonic()
    process = start(*words, "whole")
    _wait_for(process, phases, "step", 1)
    start_up = time.monotonic() - began
    _finish(process)

    plan = [(list(PHASES)[number % len(PHASES)], SIGNALS[number // len(PHASES) % 2]) for number in range(kills)]
    for phase, number in rng.sample(plan, kills):
        phases.write_text("")
        half_written = set((folder / "killed").glob(".*.partial"))
        process = start(*words, "killed")
        if phase == "start-up":
            _wait_for(process, phases, "step", 1, seconds=rng.uniform(0.02, start_up))
        else:
            _wait_for(process, phases, phase, rng.randint(1, 3))
            time.sleep(rng.uniform(0, PHASES[phase] or 0))
        rng.choice([os.kill, os.killpg])(process.pid, number)  # a scheduler may signal one process, or all
        status = _wait_until_gone(process)
        if status not in (-number, 128 + number):
            raise RuntimeError(f"{number.name} in the phase '{phase}' gave the exit status {status}")
        done.append(Kill(phase, number, bool(set((folder / "killed").glob(".*.partial")) - half_written)))
    _finish(start(*words, "killed"))
    return done


def _wait_for(process: Any, phases: Path, phase: str, times: int, seconds: float = 1800) -> None:
    deadline = time.monotonic() + seconds
    while phases.read_text().count(phase) < times and time.monotonic() < deadline:
        if process.poll() is not None:
            raise RuntimeError(f"the run ended with status {process.poll()} before the phase '{phase}'")
        time.sleep(0.0005)


def _finish(process: Any) -> None:
    if _wait_until_gone(process):
        raise RuntimeError(f"a run that was left alone ended with status {process.poll()}")


def _wait_until_gone(process: Any) -> int:
    while process.poll() is None:
        time.sleep(0.05)
    deadline = time.monotonic() + SECONDS_TO_END
    while _live_processes(process.pid):
        if time.monotonic() > deadline:
            os.killpg(process.pid, signal.SIGKILL)
            raise RuntimeError(f"a process outlived its run by {SECONDS_TO_END} s")
        time.sleep(0.05)
    return process.poll()


def _live_processes(group: int) -> list[int]:
    rows = map(str.split, subprocess.check_output(["/bin/ps", "-e", "-o", "pid=,pgid=,stat="], text=True).splitlines())
    return [int(pid) for pid, its_group, state in rows if int(its_group) == group and "Z" not in state]


def same_ends(folders: Sequence[Path]) -> dict[str, bool]:
    runs = [RunFolder(folder) for folder in folders]
    last = [torch.load(run.checkpoints()[-1]) for run in runs]
    logs = [[line | {"seconds": 0} for line in run.read_metrics()] for run in runs]
    return {
        "weights": _equal(*(each["weights"] for each in last)),
        "EMA": _equal(*(each["ema"]["weights"] for each in last)),
        "best": _equal(*(torch.load(run.best)["weights"] for run in runs)),
        "log": logs[0] == logs[1],
    }


def _equal(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def _start(folder: Path, *words: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, str(CONFIG.parents[1] / "main.py"), *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NNET_CACHE": str(folder / "cache")}
    with (folder / "output.txt").open("a") as output:
        return subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", nargs="+", default=["1", "2"])
    parser.add_argument("--compile", nargs="+", default=["off", "on"])
    parser.add_argument("--network", choices=["equiformer", "pairs", "gaunt"], help="default: pairs when compiled")
    arguments = parser.parse_args()
    rows = []
    passed = True
    for compiled, processes in product(arguments.compile, arguments.processes):
        folder = Path(tempfile.mkdtemp(prefix="nnet-chaos-"))
        print(f"--world_size {processes} --compile {compiled}: the runs and their output are in {folder}", flush=True)
        network = arguments.network or ("pairs" if compiled == "on" else "equiformer")
        flags = "--cpu", "--world_size", processes, "--compile", compiled, f"network={network}"
        kills = train_with_kills(partial(_start, folder), folder, arguments.kills, arguments.seed, flags)
        same = same_ends([folder / "whole", folder / "killed"])
        counts = Counter(name for kill in kills for name in (kill.phase, kill.signal.name))
        row: dict[str, Any] = {"network": network, "processes": processes, "compile": compiled}
        row |= {name: counts[name] for name in (*PHASES, *(number.name for number in SIGNALS))}
        row["mid-write"] = sum(kill.left_half_a_file for kill in kills)
        rows.append(row | {name: "same" if equal else "DIFFERENT" for name, equal in same.items()})
        passed &= all(same.values())
        print(table([list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]), flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
