"""Rays a second in training on the small lego, beside the recorded speed of Implicitron's NeRF, on one thread.

Both configs run as a user starts them, so a step includes drawing its rays, the optimiser, the average and the logs.
NeRF has the published size and 128 rays a step, as when the authors' speed was recorded. The grid has its defaults, and
is timed over its whole run. The authors' speed is scaled by this machine's rate of matrix products.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import outside_data, restart_on_one_thread, seconds

from nnet.console import table

AUTHORS_RATE = 72  # GFLOP/s
AUTHORS_RAYS = 50  # in a second
MATRIX = 2048
RUNS = {  # the config, rays in a step, steps
    "NeRF": ("nerf", 128, 20),
    "grid": ("grid", 4096, 1000),
}


def matrix_rate() -> float:
    matrix = torch.randn(MATRIX, MATRIX)
    return 2 * MATRIX**3 / min(seconds(lambda: matrix @ matrix) for _ in range(9)) / 1e9


def rays_a_second(config: str, rays: int, steps: int, device: str) -> float:
    """From the end of the first step to the end of the last, with no validation between."""
    with tempfile.TemporaryDirectory() as folder:
        words = [Path(__file__).parents[1] / "main.py", "-c", f"configs/scenes/{config}.py", "--callback_path", folder]
        words += [f"data={outside_data('data/scenes/lego')}", f"batch_size={rays}", "epochs=2", "--compile", "off"]
        words += ["--steps_per_epoch", steps // 2, "--max_steps", steps - 1]
        words += ["--step_log_period", 1, "--eval_period_epoch", 0]
        words += ["--cpu"] if device == "cpu" else ["--world_size", 1]
        subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL, check=True)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        first, *_, last = (line for line in lines if line["split"] == "train")
    return rays * (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    rows = [["network", "rays a step", "rays/s", "GFLOP/s", "Implicitron's NeRF, rays/s", "times theirs"]]
    for name, (config, rays, steps) in RUNS.items():
        before = matrix_rate()
        ours = rays_a_second(config, rays, steps, device)
        rate = max(before, matrix_rate())
        theirs = AUTHORS_RAYS * rate / AUTHORS_RATE
        compared = [f"{rate:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"] if device == "cpu" else [""] * 3
        rows.append([name, str(rays), f"{ours:,.0f}", *compared])
    print(table(rows))


if __name__ == "__main__":
    restart_on_one_thread()
    main()
