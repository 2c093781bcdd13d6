"""One training step of four published Equiformers, beside the recorded cost of the authors' code.

A step is graph, forward, loss, backward and AdamW, in training mode, in float32 on one thread. The authors' cost is
their seconds times the GFLOP/s of the machine that ran them, so it is scaled here by this machine's own rate.
It was recorded on CPUs only: on a GPU the table has no speed-up.
"""

import argparse
import json
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any, Literal, NamedTuple

from timing import outside_data, restart_on_one_thread, seconds

from nnet.console import table

MATRIX = 2048


class Size(NamedTuple):
    forces: Literal["direct", "gradient"] | None
    structures: str
    floor: float  # GFLOP of matrix products in a step, after the exact savings
    authors_memory: int  # MiB, at the peak


SIZES = {
    "v1_oc20": Size(None, "timing_slab.extxyz", 36, 2129),
    "v1_md17_l2": Size("gradient", "timing_ethanol8.extxyz", 12, 1633),
    "v2_31M": Size("direct", "timing_slab.extxyz", 317, 4136),
    "v3_oc20": Size("direct", "timing_slab.extxyz", 987, 7527),
}


class Result(NamedTuple):
    first_step: float
    step: float
    rate: float  # GFLOP/s
    memory: float  # MiB
    device: str


def training_step(name: str, device: str) -> tuple[Any, Callable[[], None]]:
    """Return a model, and a function that trains it for a step."""
    import ase.io
    import torch

    from nnet.datasets.atoms.frame import frame_from_atoms
    from nnet.datasets.atoms.labels import LabelKeys
    from nnet.datasets.atoms.sample import to_sample
    from nnet.models.atoms.force_field import ForceField
    from nnet.networks.atoms.equiformer import importer as v1
    from nnet.networks.atoms.equiformer_v2 import importer as v2
    from nnet.networks.atoms.equiformer_v3 import importer as v3
    from nnet.training.collate import to_device

    builders: dict[str, Callable[..., Any]] = {
        "v1_oc20": partial(v1.build_network, v1.OC20),
        "v1_md17": partial(v1.build_network, v1.MD17),
        "v2": v2.build_network,
        "v3": partial(v3.build_network, denoising=False),
    }
    reference = outside_data("reference/equiformer")
    published = json.loads((reference / "paper_sizes.json").read_text())[name]
    model = ForceField(builders[published["model"]](published["arguments"]), forces=SIZES[name].forces).to(device)
    optimizer = model.optimizer.build(model.named_parameters(), {})  # type: ignore[union-attr]
    structures = ase.io.read(reference / SIZES[name].structures, ":")
    samples = [to_sample(frame_from_atoms(atoms, LabelKeys()), name) for atoms in structures]
    for sample in samples:
        sample.energy = torch.zeros(1)
        sample.forces = torch.zeros_like(sample.pos)

    def step() -> None:
        optimizer.zero_grad()
        batch = to_device(model.collate(list(map(model.preprocess, samples)), None), torch.device(device))
        loss: Any = sum(model.losses(batch).values())
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU

    return model, step


def measure(name: str, is_compiled: bool, rounds: int, device: str) -> Result | None:
    import torch

    from nnet.training.compile.blocks import compiled
    from nnet.training.seeding import repeatable_sums

    if device == "cuda" and not torch.cuda.is_available():
        return None
    model, step = training_step(name, device)
    matrix = torch.randn(MATRIX, MATRIX, device=device)
    with repeatable_sums(torch.device(device)), compiled(model, is_compiled):
        first = seconds(step)
        step()
        # The two alternate, because a shared machine's speed drifts.
        times = [(seconds(step), seconds(lambda: (matrix @ matrix)[0, 0].item())) for _ in range(rounds)]
    typical = median(time for time, _ in times)
    rate = 2 * MATRIX**3 / min(time for _, time in times) / 1e9
    if device == "cuda":
        return Result(first, typical, rate, torch.cuda.max_memory_allocated() / 2**20, torch.cuda.get_device_name())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return Result(first, typical, rate, peak, torch.backends.cpu.get_cpu_capability())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--compile", nargs="+", choices=("off", "on"), default=("off", "on"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()

    rows = [["", "compiled", "first step, s", "step, s", "GFLOP/s", "speed-up", "step / floor", "MiB", "of theirs"]]
    for name in arguments.sizes:
        for choice in arguments.compile:
            # Each row has a process of its own. It inherits this one's peak memory, so this one imports no torch.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(measure, name, choice == "on", arguments.rounds, arguments.device).result()
            if result is None:
                print("Skipped: torch sees no GPU.")
                return
            costs = json.loads(outside_data("reference/equiformer/authors_cost.json").read_text())
            cost = result.step * result.rate
            theirs = costs.get(result.device)
            rows.append(
                [
                    name,
                    choice,
                    f"{result.first_step:.1f}",
                    f"{result.step:.3g}",
                    f"{result.rate:.0f}",
                    f"{theirs[name] / cost:.1f}" if theirs else "",
                    f"{cost / SIZES[name].floor:.1f}",
                    f"{result.memory:,.0f}",
                    f"{result.memory / SIZES[name].authors_memory:.0%}" if theirs else "",
                ]
            )
    assert result is not None
    print(f"{result.device}; against the authors' recorded cost and peak memory")
    print(table(rows))


if __name__ == "__main__":
    restart_on_one_thread()
    main()
