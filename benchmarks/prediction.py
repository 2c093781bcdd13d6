"""Time and memory of predicting one structure of 100 to 10,000 atoms, with each OC20 config's small network."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

from timing import restart_on_one_thread, seconds

from nnet.console import table

CONFIGS = ("equiformer", "equiformer_v2", "equiformer_v3")
CELLS = ((5, 5, 1), (5, 5, 10), (10, 10, 25))  # of four atoms each
ROUNDS = 3


def measure(config: str, cells: tuple[int, int, int]) -> tuple[int, float, float]:
    """Return the number of atoms, the seconds, and the growth of peak memory, in bytes, over a tiny prediction's."""
    import ase.build

    from nnet.experiments.loading import load_model

    model = load_model(f"configs/oc20/{config}.py")
    cell = ase.build.bulk("Cu", cubic=True)
    atoms = cell.repeat(cells)
    atoms.rattle(0.1, seed=0)
    model.predict([cell])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    first = seconds(lambda: model.predict([atoms]))
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    return len(atoms), min(first, *(seconds(lambda: model.predict([atoms])) for _ in range(ROUNDS))), grown


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [["", "atoms", "ms per atom", "kB per atom"]]
    for config in CONFIGS:
        for cells in CELLS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # for a peak of its own
                atoms, time, memory = pool.submit(measure, config, cells).result()
            rows.append([config, f"{atoms:,}", f"{1000 * time / atoms:.2f}", f"{memory / 1000 / atoms:.0f}"])
    print(f"Rattled copper on one CPU thread, with the graph; the best of {ROUNDS + 1}")
    print(table(rows))


if __name__ == "__main__":
    restart_on_one_thread()
    main()
