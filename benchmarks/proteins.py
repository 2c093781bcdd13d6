"""Reading proteins, and a training step of GearNet, beside the recorded speed of the authors' code, on one thread.

Reading is of a folder of copies of one all-atom chain, from listing it to the finished cache, on one core.
A step is graphs, forward, loss, backward and AdamW: 6 x 512 with a head for 538 labels, on two chains.
The authors' seconds are scaled by this machine's rate of matrix products. On a GPU there is none to compare with.
"""

import argparse
import gzip
import os
import tempfile
from pathlib import Path
from statistics import median

import torch
from timing import outside_data, restart_on_one_thread, seconds

import nnet
from nnet.console import table
from nnet.datasets.proteins.sets import ProteinSet
from nnet.training.collate import to_device
from nnet.training.compile.blocks import compiled
from nnet.training.seeding import repeatable_sums

AUTHORS_RATE = 72  # GFLOP/s
AUTHORS_CHAINS = 9.2  # read in a second
AUTHORS_STEP = {"GearNet": 1.22, "GearNet-Edge": 15.3}  # seconds
CHAINS = {"PDB": "3eiy_stripped_no_ele.pdb", "mmCIF": "1GBT.cif.gz"}
COPIES = 1000
MATRIX = 2048


def reading() -> list[list[str]]:
    rows = [["format", "residues", "kB", "chains/s", "times theirs"]]
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    for kind, name in CHAINS.items():
        content = outside_data(f"data/proteins/awkward/{name}").read_bytes()
        content = gzip.decompress(content) if name.endswith(".gz") else content
        for title, saved in {kind: content, f"{kind}, gzipped": gzip.compress(content)}.items():
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as os.environ["NNET_CACHE"]:
                for number in range(COPIES):
                    Path(folder, str(number)).write_bytes(saved)
                proteins = ProteinSet.at(folder, 1)
                speed = COPIES / seconds(proteins.__len__)
                residues = len(proteins[0].pos)
                kilobytes = len(content) // 1000
                rows.append([title, str(residues), str(kilobytes), f"{speed:.0f}", f"{speed / AUTHORS_CHAINS:.0f}"])
    os.sched_setaffinity(0, cores)
    return rows


def stepping(name: str, device: torch.device, is_compiled: bool, rounds: int) -> list[str]:
    network = nnet.networks.GearNet(edge_messages=name == "GearNet-Edge")
    model = nnet.models.ProteinClassifier(network, 538, multi_label=True).to(device)
    optimizer = model.optimizer.build(model.named_parameters(), {})  # type: ignore[union-attr]
    matrix = torch.randn(MATRIX, MATRIX, device=device)
    samples = [
        nnet.datasets.read_protein(outside_data(f"data/proteins/ec/structures/{x}.pdb.gz"))
        for x in ("1A53-A", "1A81-A")
    ]
    for sample in samples:
        sample.y = torch.tensor([0])

    def step() -> None:
        optimizer.zero_grad()
        loss = model.losses(to_device(model.collate(list(map(model.preprocess, samples)), None), device))["labels"]
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU

    with repeatable_sums(device), compiled(model, is_compiled):
        step()
        step()
        # The two alternate, because a shared machine's speed drifts.
        times = [(seconds(step), seconds(lambda: (matrix @ matrix)[0, 0].item())) for _ in range(rounds)]
    ours = median(time for time, _ in times)
    rate = 2 * MATRIX**3 / min(time for _, time in times) / 1e9
    theirs = AUTHORS_STEP[name] * AUTHORS_RATE / rate
    compared = [f"{theirs:.3g}", f"{theirs / ours:.2f}"] if device.type == "cpu" else ["", ""]
    return [name, f"{ours:.3g}", f"{rate:.0f}", *compared]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    print(table(reading()), end="\n\n")
    steps = [
        stepping(name, torch.device(arguments.device), arguments.compile, arguments.rounds) for name in AUTHORS_STEP
    ]
    print(table([["network", "step, s", "GFLOP/s", "theirs, s", "speed-up"], *steps]))


if __name__ == "__main__":
    restart_on_one_thread()
    main()
