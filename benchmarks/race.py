"""Error against wall time, for `configs/custom/potential.py size=small` and for MACE at two sizes.

Every run has one thread, the same training frames and the same held-out frames, and is timed from the start of its
process. MACE is the PyPI package `mace-torch`, in an environment of its own. Runs that the folder has are kept.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
from matplotlib.figure import Figure
from timing import ENVIRONMENT, outside_data

from nnet.console import table

HELD_OUT = 100  # the first frames of each test set
DATA = {"rmd17_ethanol": "md/rmd17_ethanol", "mlearn_si": "periodic/mlearn_si"}
MACE_SIZES = {"MACE default": [], "MACE small": ["--hidden_irreps=32x0e+32x1o", "--max_ell=2"]}
MACE_BATCH = {"rmd17_ethanol": 5, "mlearn_si": 2}
NNET = "nnet small"


class Point(NamedTuple):
    seconds: float
    forces: float  # MAE, in meV/Å
    energy: float  # MAE, in meV per structure


def write_split(name: str, folder: Path) -> None:
    """Both sides read the labels under MACE's default keys."""
    for source, frames, destination in (("train", ":", "train"), ("test", f":{HELD_OUT}", "val")):
        structures = ase.io.read(outside_data(f"data/atoms/{DATA[name]}/{source}.xyz"), frames)
        for atoms in structures:
            labels = atoms.calc.results
            atoms.calc = None
            atoms.arrays["REF_forces"] = labels.pop("forces")
            atoms.info |= {f"REF_{key}": value for key, value in labels.items()}
        ase.io.write(folder / f"{destination}.xyz", structures)


def watch(
    command: list[str], folder: Path, log: str, errors: Callable[[Any], tuple[float, float] | None], limit: float
) -> list[Point]:
    """Run a command for at most `limit` seconds, and note when each validation appears in its log of JSON lines."""
    points: list[Point] = []
    start = time.monotonic()
    seen = 0
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | ENVIRONMENT, stdout=output, stderr=output)
        while time.monotonic() - start < limit:
            status = process.poll()
            lines = "".join(path.read_text() for path in folder.glob(log)).split("\n")[:-1]
            found = filter(None, (errors(json.loads(line)) for line in lines[seen:]))
            points += [Point(time.monotonic() - start, 1000 * forces, 1000 * energy) for forces, energy in found]
            seen = len(lines)
            if status:
                raise SystemExit(f"{command[0]} failed. See {output.name}.")
            if status is not None:
                break
            time.sleep(1)
        process.kill()
        process.wait()
    return points


def run_mace(program: str, data: str, size: str, folder: Path, limit: float) -> list[Point]:
    command = [program, "--name=race", "--train_file=../train.xyz", "--valid_file=../val.xyz", "--E0s=average"]
    command += ["--device=cpu", "--default_dtype=float32", "--ema", "--ema_decay=0.99", "--amsgrad", "--seed=0"]
    command += [f"--batch_size={MACE_BATCH[data]}", "--max_num_epochs=1000", *MACE_SIZES[size]]
    return watch(
        command, folder, "results/*.txt", lambda x: (x["mae_f"], x["mae_e"]) if x["mode"] == "eval" else None, limit
    )


def run_nnet(folder: Path, limit: float) -> list[Point]:
    command = [sys.executable, str(Path(__file__).absolute().parents[1] / "main.py"), "--cpu", "--callback_path", "run"]
    command += ["-c", "configs/custom/potential.py", "size=small", "train=../train.xyz", "val=../val.xyz"]
    return watch(
        command,
        folder,
        "run/metrics.jsonl",
        lambda x: (x["forces_mae"], x["energy_mae"]) if x["split"] == "val" else None,
        limit,
    )


def summary(data: str, curves: dict[str, list[Point]], limit: float) -> list[list[str]]:
    """List each run's best validation, and nnet's first one that is as good as MACE's best in forces and energy."""
    best = {name: min(points, key=lambda point: point.forces) for name, points in curves.items()}
    rows = [[data, name, *(f"{value:.1f}" for value in point), ""] for name, point in best.items()]
    goal = min((best[name] for name in MACE_SIZES), key=lambda point: point.forces)
    arrival = next((each for each in curves[NNET] if each.forces <= goal.forces and each.energy <= goal.energy), None)
    if arrival is None:
        return [*rows, [data, "nnet, level with MACE", "never", "", "", ""]]
    cells = [*(f"{value:.1f}" for value in arrival), f"{arrival.seconds / limit:.0%}"]
    return [*rows, [data, "nnet, level with MACE", *cells]]


def plot(results: dict[str, dict[str, list[Point]]], path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, len(results), sharex=True, squeeze=False)
    for column, (data, curves) in zip(panels.T, results.items(), strict=True):
        for name, points in curves.items():
            minutes = [point.seconds / 60 for point in points]
            column[0].semilogy(minutes, [point.forces for point in points], ".-", label=name)
            column[1].semilogy(minutes, [point.energy for point in points], ".-")
        column[0].set(title=data, ylabel="force MAE, meV/Å")
        column[1].set(xlabel="minutes on one thread", ylabel="energy MAE, meV")
        column[0].legend(frameon=False)
        for axes in column:
            axes.grid(alpha=0.3, which="both")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs, their curves and race.png")
    parser.add_argument("--mace", default="mace_run_train", help="the path of MACE's training program")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--runners", nargs="+", choices=[*MACE_SIZES, NNET], default=[*MACE_SIZES, NNET])
    parser.add_argument("--data", nargs="+", choices=list(DATA), default=list(DATA))
    arguments = parser.parse_args()
    limit = 60 * arguments.minutes
    results: dict[str, dict[str, list[Point]]] = {data: {} for data in arguments.data}
    for runner in arguments.runners:
        for data in arguments.data:
            folder = arguments.folder / data / runner.replace(" ", "_")
            curve = folder.with_suffix(".json")
            if not curve.exists():
                folder.mkdir(parents=True)
                if not (folder.parent / "val.xyz").exists():
                    write_split(data, folder.parent)
                ours = runner == NNET
                points = run_nnet(folder, limit) if ours else run_mace(arguments.mace, data, runner, folder, limit)
                curve.write_text(json.dumps(points))
            results[data][runner] = [Point(*point) for point in json.loads(curve.read_text())]
    plot(results, arguments.folder / "race.png")
    if set(arguments.runners) == {*MACE_SIZES, NNET}:
        rows = [row for data, curves in results.items() for row in summary(data, curves, limit)]
        print(table([["", "", "seconds", "forces, meV/Å", "energy, meV", "of MACE's time"], *rows]))


if __name__ == "__main__":
    main()
