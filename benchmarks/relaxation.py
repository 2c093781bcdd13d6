"""32 generated slabs relaxed in a batch, beside ASE's L-BFGS on one after another, with the same small network."""

import argparse
from functools import partial

import ase
import numpy as np
from ase.optimize import LBFGS
from timing import restart_on_one_thread, seconds

from nnet.console import table
from nnet.datasets.atoms.oc20.generated import STRUCTURES, generate
from nnet.experiments.loading import load, load_datasets, load_model
from nnet.simulation.calculator import Calculator
from nnet.simulation.relaxation.lbfgs import MEMORY
from nnet.simulation.relaxation.relax import RelaxationSettings, relax

CONFIG = "configs/oc20/equiformer.py"
COUNT = 32
ROUNDS = 2


def through_ase(calculator: Calculator, initial: ase.Atoms) -> ase.Atoms:
    atoms = initial.copy()
    atoms.calc = calculator
    optimiser = LBFGS(atoms, maxstep=RelaxationSettings.max_move, memory=MEMORY, logfile=None)
    atoms.info = {
        "converged": optimiser.run(RelaxationSettings.fmax, RelaxationSettings.steps),
        "steps": optimiser.nsteps,
    }
    return atoms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help=f"a run on the sample (default: train {CONFIG} here)")
    if run := parser.parse_args().run:
        model = load(run)
    else:
        model = load_model(CONFIG)
        model.fit(load_datasets(CONFIG)[0], epochs=4)
    unseen = [generate(STRUCTURES["s2ef"]["train"] + number, {})[0] for number in range(COUNT)]
    ways = {
        "ASE, one by one": lambda: [through_ase(Calculator(model, device="cpu"), each) for each in unseen],
        "nnet": lambda: relax(model, unseen),
    }
    results: dict[str, list[ase.Atoms]] = {}

    def keep_result(name: str) -> None:
        results[name] = ways[name]()

    times = [[seconds(partial(keep_result, name)) for name in ways] for _ in range(ROUNDS)]
    best = np.min(times, axis=0)

    rows = [["", "seconds", "speed-up", "steps", "converged"]]
    for (name, structures), time in zip(results.items(), best, strict=True):
        totals = (str(sum(each.info[key] for each in structures)) for key in ("steps", "converged"))
        rows.append([name, f"{time:.1f}", f"{best[0] / time:.1f}", *totals])
    print(f"\nOne CPU thread; the best of {ROUNDS} alternating rounds\n{table(rows)}")
    pairs = zip(*results.values(), strict=True)
    apart = [np.abs(theirs.positions - ours.positions).max() for theirs, ours in pairs if ours.info["converged"]]
    print(f"Converged structures differ by a median of {np.median(apart):.1e} Å, and at most {max(apart):.1e} Å.")


if __name__ == "__main__":
    restart_on_one_thread()
    main()
