"""A compiled training step of `configs/custom/potential.py` through the whole loop, on one thread.

Each run is the command line in a process of its own. The step includes loading, the optimiser and the EMA.
With `--against`, runs of another checkout of nnet alternate with ours.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import ase.io
import numpy as np
from timing import outside_data, restart_on_one_thread

from nnet.console import table


class Case(NamedTuple):
    path: str
    atoms: int
    batch_size: int
    steps: int


CASES = {
    "small": Case("data/atoms/md/rmd17_ethanol/train.xyz", atoms=9, batch_size=7, steps=710),
    "medium": Case("data/atoms/periodic/mlearn_si/train.xyz", atoms=64, batch_size=2, steps=150),
}
PERIOD = 10  # steps between two readings of the clock


def run(checkout: Path, size: str, data: Path, folder: Path, choice: str, recipe: str | None) -> tuple[float, float]:
    """Return the seconds of the first step, and the median of the later ones."""
    case = CASES[size]
    command = [sys.executable, checkout / "main.py", "-c", "configs/custom/potential.py", f"size={size}", "--cpu"]
    command += [f"train={data}", f"val={data}", f"batch_size={case.batch_size}", "--compile", choice]
    command += ["--max_steps", case.steps, "--step_log_period", PERIOD, "--callback_path", folder]
    command += ["--eval_period_epoch", 0, "--saving_period_epoch", 0, "epochs=100"]
    command += [f"recipe={recipe}"] if recipe else []
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=environment, cwd=folder.parent)
    clock = [json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return clock[0], float(np.median(np.diff(clock[1:]))) / PERIOD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--against", type=Path, help="the folder of another checkout")
    parser.add_argument("--compile", choices=("on", "off"), default="on")
    parser.add_argument("--recipe", help="for our checkout: 1 is the network and optimiser of nnet 0.1.0")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = [Path(__file__).parents[1].resolve(), *([arguments.against.resolve()] if arguments.against else [])]

    rows = [["size", "checkout", "first step, s", "after a restart, s", "step, ms", "ours is faster by"]]
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "data.xyz")
            frames = ase.io.read(outside_data(CASES[size].path), ":")
            ase.io.write(data, [atoms for atoms in frames if len(atoms) == CASES[size].atoms])
            rounds = [
                [
                    run(checkout, size, data, Path(scratch, "run"), arguments.compile, recipe)
                    for checkout, recipe in zip(checkouts, (arguments.recipe, None), strict=False)
                ]
                for _ in range(arguments.rounds)
            ]
        steps = [median(step for _, step in own) for own in zip(*rounds, strict=True)]
        for checkout, step, first, last in zip(checkouts, steps, rounds[0], rounds[-1], strict=True):
            rows.append([size, checkout.name, f"{first[0]:.0f}", f"{last[0]:.0f}", f"{1000 * step:.1f}"])
            rows[-1].append(f"{step / steps[0]:.2f}")
    print(table(rows))
    print("The first step starts from what TORCHINDUCTOR_CACHE_DIR holds. Name an empty folder to time compiling.")


if __name__ == "__main__":
    restart_on_one_thread()
    main()
