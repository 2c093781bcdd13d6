"""One training step of Equiformer's OC20 network, beside the recorded cost of the authors' code.

A step is graph, forward, loss, backward and AdamW, in training mode, in float32 on one thread. The authors' cost is
their seconds times the GFLOP/s of the machine that ran them, so it is scaled here by this machine's own rate.
"""

import argparse
import json
from statistics import median

import ase.io
import torch
from timing import outside_data, restart_on_one_thread, seconds

from nnet.console import table
from nnet.datasets.frame import LabelKeys, frame_from_atoms
from nnet.datasets.sample import to_sample
from nnet.models.force_field import ForceField
from nnet.networks.equiformer.importer import OC20, build_network
from nnet.training.compilation import compiled
from nnet.training.randomness import repeatable_sums

SIZE = "v1_oc20"
MATRIX = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager_only", action="store_true", help="skip the compiled row, which takes minutes")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    reference = outside_data("reference/equiformer")
    processor = torch.backends.cpu.get_cpu_capability()
    costs = json.loads((reference / "authors_cost.json").read_text())
    if processor not in costs:
        raise SystemExit(f"The authors' cost is recorded for {', '.join(costs)}, and this processor is {processor}.")
    sizes = json.loads((reference / "paper_sizes.json").read_text())
    model = ForceField(build_network(OC20, sizes[SIZE]["arguments"]), forces=None)
    optimizer = model.optimizer.build(model.parameters())
    sample = to_sample(frame_from_atoms(ase.io.read(reference / "timing_slab.extxyz"), LabelKeys()), "the slab")
    sample.energy = torch.zeros(1)
    matrix = torch.randn(MATRIX, MATRIX)

    def step() -> None:
        optimizer.zero_grad()
        model.losses(model.collate([model.preprocess(sample)], None))["energy"].backward()
        optimizer.step()

    rows = [["", "first step, s", "step, s", "GFLOP/s", "authors' step at that rate, s", "speed-up"]]
    for name in ["eager"] if arguments.eager_only else ["eager", "compiled"]:
        with repeatable_sums(torch.device("cpu")), compiled(model, name == "compiled"):
            first = seconds(step)
            step()
            # The two alternate, because a shared machine's speed drifts.
            rounds = [(seconds(step), seconds(lambda: matrix @ matrix)) for _ in range(arguments.rounds)]
        ours = median(time for time, _ in rounds)
        rate = 2 * MATRIX**3 / min(time for _, time in rounds) / 1e9
        theirs = costs[processor][SIZE] / rate
        rows.append([name, f"{first:.1f}", f"{ours:.2f}", f"{rate:.0f}", f"{theirs:.2f}", f"{theirs / ours:.1f}"])
    edges = model.cost(model.preprocess(sample))
    print(f"{SIZE}, {len(sample.pos)} atoms, {edges} edges, {processor}; against the authors' recorded cost")
    print(table(rows))


if __name__ == "__main__":
    restart_on_one_thread()
    main()
