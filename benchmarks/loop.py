"""What the loop costs over a bare PyTorch loop, and what a second process gains: size=small on the generated sample."""

import copy
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from timing import restart_on_one_thread, run_oc20

from nnet.console import table
from nnet.experiments.loading import load_datasets, load_model
from nnet.training.callback import Callback
from nnet.training.checkpointing.run_folder import RunFolder

CONFIG = "configs/oc20/equiformer.py"
STEPS = 400
WARM_UP = 10
STEPS_BY_BATCH_SIZE = {16: 30, 80: 10}  # sizes that divide the sample's 800 structures
REPEATS = 3


def bare_loop(model: Any, dataset: Any) -> Iterator[None]:
    """Take a step at each `next`, with the same network, losses, optimiser, clipping and moving average."""
    parameters = list(model.parameters())
    optimizer = model.optimizer.build(model.named_parameters(), {})
    average = [each.detach().clone() for each in parameters]
    loader = torch.utils.data.DataLoader(
        dataset, dataset.batch_size, collate_fn=lambda samples: model.collate([*map(model.preprocess, samples)], None)
    )
    while True:
        for batch in loader:
            optimizer.zero_grad()
            losses = model.losses(batch)
            (losses["energy"] / batch.graph.structures + losses["forces"] / batch.free.sum()).backward()
            for unused in (each for each in parameters if each.grad is None):
                unused.grad = torch.zeros_like(unused)
            torch.nn.utils.clip_grad_norm_(parameters, model.clip_norm, foreach=True)
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(average, parameters, 0.001)
            yield


class Alternate(Callback):
    """Follows each of our steps with the bare loop's on the same batch, so that both see the same load."""

    def __init__(self, steps: Iterator[None]) -> None:
        self.steps = steps
        self.times: list[tuple[float, float]] = []
        self.last = time.perf_counter()

    def after_step(self, run: Any) -> None:
        middle = time.perf_counter()
        repeatable = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(False)
        next(self.steps)
        torch.use_deterministic_algorithms(repeatable, warn_only=True)
        end = time.perf_counter()
        self.times.append((middle - self.last, end - middle))
        self.last = time.perf_counter()


def overhead(folder: Path) -> None:
    model = load_model(CONFIG).set_ema(0.999)
    dataset: Any = load_datasets(CONFIG)[0]
    dataset.shuffle = False
    model.prepare(dataset)
    timer = Alternate(bare_loop(copy.deepcopy(model), dataset))
    model.fit(dataset, callbacks=[timer], epochs=100, max_steps=STEPS, callback_path=folder, compile="off")
    ours, bare = (1000 * statistics.mean(column) for column in zip(*timer.times[WARM_UP:], strict=True))
    print(f"\nBatches of {dataset.batch_size}, one thread, the mean of {STEPS - WARM_UP} steps")
    rows = [["bare PyTorch loop", f"{bare:.2f}", ""], ["nnet", f"{ours:.2f}", f"{ours / bare - 1:+.1%}"]]
    print(table([["", "step, ms", ""], *rows]))


def step_seconds(folder: Path, processes: int, batch_size: int, steps: int) -> float:
    only_steps = "--eval_period_epoch", 0, "--saving_period_epoch", 0, "--step_log_period", 1, "--max_steps", steps
    run_oc20(folder, "--world_size", processes, f"batch_size={batch_size}", "epochs=100", *only_steps)
    ends = [line["seconds"] for line in RunFolder(folder).read_metrics()]
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def three_ways(folder: Path, batch_size: int, steps: int) -> list[float]:
    """Time one process, two, and two unconnected runs with half the batch each, which is the most to hope for."""
    together = [step_seconds(folder / "together", processes, batch_size, steps) for processes in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        apart = pool.map(lambda name: step_seconds(folder / name, 1, batch_size // 2, steps), "ab")
        return [*together, max(apart)]


def scaling(folder: Path) -> None:
    rows = [["batch_size", "one process, ms", "two, ms", "speed-up", "that of two unconnected runs"]]
    for batch_size, steps in STEPS_BY_BATCH_SIZE.items():
        times = [three_ways(folder, batch_size, steps) for _ in range(REPEATS)]
        one, two, apart = (1000 * min(column) for column in zip(*times, strict=True))  # other load only slows a run
        rows.append([str(batch_size), f"{one:.0f}", f"{two:.0f}", f"{one / two:.2f}", f"{one / apart:.2f}"])
    print(f"\nA step on one thread per process: the median of a run, and the best of {REPEATS} alternating runs")
    print(table(rows))


if __name__ == "__main__":
    restart_on_one_thread()
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch, "overhead"))
        scaling(Path(scratch, "scaling"))
