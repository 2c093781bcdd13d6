"""What the loop costs over a bare PyTorch loop, and what a second process gains: size=small on the generated sample."""

import copy
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from timing import restart_on_one_thread, run_oc20

from nnet.cli.loading import load_datasets, load_model
from nnet.console import table
from nnet.training.callback import Callback
from nnet.training.run_folder import RunFolder

CONFIG = "configs/oc20/equiformer.py"
STEPS, WARM_UP = 400, 10
STRUCTURES_PER_TIMING, REPEATS = 768, 3


def bare_loop(model: Any, dataset: Any) -> Iterator[None]:
    """Take a step at each `next`, with the same network, losses, optimiser, clipping and moving average."""
    parameters = list(model.parameters())
    optimizer, average = model.optimizer.build(parameters), [each.detach().clone() for each in parameters]
    loader = torch.utils.data.DataLoader(
        dataset, dataset.batch_size, collate_fn=lambda samples: model.collate([*map(model.preprocess, samples)], None)
    )
    while True:
        for batch in loader:
            optimizer.zero_grad()
            losses = model.losses(batch)
            (losses["energy"] / batch.graph.structures + losses["forces"] / batch.free.sum()).backward()
            torch.nn.utils.clip_grad_norm_(parameters, model.clip_norm, foreach=True)
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(average, parameters, 0.001)
            yield


class Alternate(Callback):
    """Follows each of our steps with the bare loop's on the same batch, so that both meet the same machine."""

    def __init__(self, steps: Iterator[None]) -> None:
        self.steps, self.times = steps, list[tuple[float, float]]()
        self.last = time.perf_counter()

    def after_step(self, run: Any) -> None:
        middle, repeatable = time.perf_counter(), torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(False)
        next(self.steps)
        torch.use_deterministic_algorithms(repeatable, warn_only=True)
        end = time.perf_counter()
        self.times.append((middle - self.last, end - middle))
        self.last = time.perf_counter()


def overhead(folder: Path) -> None:
    model, (dataset, _) = load_model(CONFIG).set_ema(0.999), load_datasets(CONFIG)
    dataset.shuffle = False
    model.prepare(dataset)
    timer = Alternate(bare_loop(copy.deepcopy(model), dataset))
    model.fit(dataset, callbacks=[timer], epochs=100, max_steps=STEPS, callback_path=folder, compile="off")
    ours, bare = (1000 * statistics.mean(column) for column in zip(*timer.times[WARM_UP:], strict=True))
    print(f"\nBatches of {dataset.batch_size}, one thread, the mean of {STEPS - WARM_UP} steps")
    rows = [["bare PyTorch loop", f"{bare:.2f}", ""], ["nnet", f"{ours:.2f}", f"{ours / bare - 1:+.1%}"]]
    print(table([["", "step, ms", ""], *rows]))


def step_seconds(folder: Path, processes: int, batch_size: int) -> float:
    steps = STRUCTURES_PER_TIMING // batch_size
    run_oc20(
        folder, "--world_size", processes, f"batch_size={batch_size}", "--max_steps", steps, "--step_log_period", 2
    )
    first, *_, last = RunFolder(folder).read_metrics()[1:]
    return (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])


def scaling(folder: Path) -> None:
    rows = [["batch_size", "one process, ms", "two, ms", "speed-up"]]
    for batch_size in (4, 16, 64):
        times = [[1000 * step_seconds(folder, count, batch_size) for count in (1, 2)] for _ in range(REPEATS)]
        one, two = map(statistics.median, zip(*times, strict=True))
        rows.append([str(batch_size), f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}"])
    print(f"\nA step on one thread per process, the median of {REPEATS} alternating runs")
    print(table(rows))


if __name__ == "__main__":
    restart_on_one_thread()
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch, "overhead"))
        scaling(Path(scratch, "scaling"))
