"""How many real OC20 structures one loader worker delivers a second, graphs included, in each format.

The peer reads the raw shards without converting them: ASE's reader, then vesin's neighbour list and nothing more.
"""

import io
import lzma
import time
from functools import partial

import ase.io
import vesin
from timing import outside_data, restart_on_one_thread, seconds

from nnet.console import table
from nnet.datasets.atoms.structures import Structures
from nnet.experiments.loading import load_model
from nnet.models.model import Model
from nnet.training.data.loaders import training_loader
from nnet.training.distributed.context import DistributedContext
from nnet.training.settings import Settings

FORMATS = {
    "official LMDB (S2EF)": "s2ef_val_20",
    "official LMDB (IS2RE)": "is2re_val_20",
    "raw shards, converted": "repacked/raw/train",
    "aselmdb": "repacked/aselmdb/train_every4th.aselmdb",
}
BATCHES = 300
PEER_FRAMES = 1000


def measure(model: Model, dataset: Structures) -> tuple[float, float]:
    """Return structures a second, and their mean number of atoms."""
    loader = training_loader(dataset, model, Settings(num_workers=1), DistributedContext())
    loader.sampler.stop = BATCHES + 1
    loader.load(0)  # starts the worker
    structures = atoms = 0.0
    start = time.perf_counter()
    for step in range(1, BATCHES + 1):
        graph = loader.load(step).micro_batches[0].batch.graph
        structures += graph.structures
        atoms += graph.atoms
    return structures / (time.perf_counter() - start), atoms / structures


def peer(path: str, cutoff: float) -> None:
    with lzma.open(path, "rt") as file:  # ASE seeks backwards, which is very slow in a compressed file
        text = io.StringIO(file.read())
    for atoms in ase.io.read(text, f":{PEER_FRAMES}", "extxyz"):
        vesin.ase_neighbor_list("ijD", atoms, cutoff)


def main() -> None:
    folder = outside_data("data/atoms/oc20")
    model = load_model("configs/oc20/equiformer.py", size="paper")
    rows = [["", "atoms", "structures/s"]]
    for name, path in FORMATS.items():
        rate, atoms = measure(model, Structures(folder / path, batch_size=8, shuffle=True))
        rows.append([name, f"{atoms:.0f}", f"{rate:.0f}"])
    shard = str(folder / "repacked/raw/train/0.extxyz.xz")
    rows.append(["peer: ASE and vesin on raw shards", "", f"{PEER_FRAMES / seconds(partial(peer, shard, 5.0)):.0f}"])
    print("One worker, batches of 8, cutoff 5 Å")
    print(table(rows))


if __name__ == "__main__":
    restart_on_one_thread()
    main()
