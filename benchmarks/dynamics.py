"""The time of ASE's `get_forces()` after a small move, on one thread in float32, with random weights.

Each calculator has a process of its own, and they take turns. Sizes of networks are compared, not their accuracies.
`--against` adds another checkout's calculator, and `--mace` adds mace-torch from the Python of its own environment.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import ase.build
import numpy as np
from timing import restart_on_one_thread

ROOT = Path(__file__).parents[1].resolve()
CUTOFF = 5.0
SECONDS = 1.0  # of calls in a turn, but at least one call
MACE_ATOMS = 300  # beyond this, MACE takes gigabytes


def structure(name: str) -> ase.Atoms:
    """`name` is "ethanol", "water", or "Si" and the number of cubic cells along an edge."""
    if name == "ethanol":
        molecule = ase.build.molecule("CH3CH2OH")
        molecule.rattle(0.05)
        return molecule
    if name == "water":
        box = ase.Atoms(cell=[12.42] * 3, pbc=True)
        random = np.random.default_rng(0)
        for place in np.ndindex(4, 4, 4):
            molecule = ase.build.molecule("H2O")
            molecule.euler_rotate(*random.uniform(0, 360, 3))
            molecule.translate(np.array(place) * 12.42 / 4)
            box += molecule
        return box
    crystal = ase.build.bulk("Si", cubic=True).repeat(int(name.removeprefix("Si")))
    crystal.rattle(0.05)
    return crystal


def nnet_model(size: str) -> Any:
    from functions import load_model

    model: Any = load_model("configs/custom/potential.py", size=size)
    model.network.calibrate(mean_degree=30, mean_atoms=64)
    return model


def mace_calculator(elements: list[int], compile_mode: str, irreps: str = "64x0e+64x1o", max_ell: str = "3") -> Any:
    """MACE, with the other defaults of its training program."""
    from importlib import import_module

    modules, o3, torch = (import_module(name) for name in ("mace.modules", "e3nn.o3", "torch"))
    model = modules.ScaleShiftMACE(
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=int(max_ell),
        interaction_cls=modules.interaction_classes["RealAgnosticResidualInteractionBlock"],
        interaction_cls_first=modules.interaction_classes["RealAgnosticInteractionBlock"],
        num_interactions=2,
        num_elements=len(elements),
        hidden_irreps=o3.Irreps(irreps),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(elements)),
        avg_num_neighbors=30,
        atomic_numbers=elements,
        correlation=3,
        gate=torch.nn.functional.silu,
    )
    options = {"compile_mode": compile_mode} if compile_mode else {}
    return import_module("mace.calculators").MACECalculator(models=[model], default_dtype="float32", **options)


def serve(kind: str, setting: str) -> None:
    """Answer each structure's name with the seconds of a call, and the peak memory so far.

    `kind` is a size of ours, or "mace", which its irreps and `max_ell` may follow.
    """
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    is_mace = kind.startswith("mace")
    calculator = None
    if not is_mace:
        import nnet

        compile_setting: Any = setting
        calculator = nnet.Calculator(nnet_model(kind), device="cpu", compile=compile_setting)
    warm: dict[str, Any] = {}
    for name in map(str.strip, sys.stdin):
        atoms = structure(name)
        if is_mace and name not in warm:  # its cost grows with its elements, so it gets only these
            calculator = mace_calculator(np.unique(atoms.numbers).tolist(), setting, *kind.split()[1:])
        atoms.calc = warm.get(name, calculator)
        for _ in range(0 if name in warm else 3 if len(atoms) < 1000 else 1):
            atoms.positions += 1e-4
            atoms.get_forces()
        warm[name] = atoms.calc
        times: list[float] = []
        while sum(times) < SECONDS:
            atoms.positions += 1e-4
            start = time.perf_counter()
            atoms.get_forces()
            times.append(time.perf_counter() - start)
        print(json.dumps([median(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]), file=answers)


class Contender:
    def __init__(self, kind: str, setting: str, checkout: Path = ROOT, python: str = sys.executable) -> None:
        self.is_mace = kind.startswith("mace")
        environment = os.environ if self.is_mace else os.environ | {"PYTHONPATH": str(checkout)}
        command = [python, os.path.abspath(__file__), "--serve", kind, setting]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True, cwd=checkout
        )
        self.peak = 0

    def seconds(self, name: str) -> float:
        assert self._process.stdin and self._process.stdout
        print(name, file=self._process.stdin, flush=True)
        seconds, self.peak = json.loads(self._process.stdout.readline())
        return float(seconds)


def plot(times: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, row in times.items():
        points = sorted((len(structure(name)), seconds) for name, seconds in row.items() if name.startswith("Si"))
        axes.loglog([atoms for atoms, _ in points], [atoms / seconds for atoms, seconds in points], "o-", label=label)
    axes.set(
        xlabel="silicon atoms", ylabel="atom steps per second", title="One thread. Sizes are compared, not accuracies"
    )
    axes.grid(which="both", alpha=0.2)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("structures", nargs="*", default=["ethanol", "Si1", "Si2", "Si3", "water", "Si4", "Si8"])
    parser.add_argument("--sizes", nargs="+", choices=("small", "medium"), default=("small", "medium"))
    parser.add_argument("--against", type=Path, help="the folder of another checkout")
    parser.add_argument("--mace", help="a Python that has mace-torch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("dynamics.png"))
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve)
        return
    from nnet.console import table

    contenders = {f"nnet {size}": Contender(size, "on") for size in arguments.sizes}
    if arguments.against:
        other = arguments.against.resolve()
        contenders |= {f"{other.name} {size}": Contender(size, "on", other) for size in arguments.sizes}
    if arguments.mace:
        contenders["MACE eager"] = Contender("mace", "", python=arguments.mace)
        contenders["MACE compiled"] = Contender("mace", "default", python=arguments.mace)
    times: dict[str, dict[str, float]] = {label: {} for label in contenders}
    rows = [["ms per call", "atoms", *contenders]]
    for name in arguments.structures:
        atoms = len(structure(name))
        able = {label: each for label, each in contenders.items() if atoms <= MACE_ATOMS or not each.is_mace}
        rounds = [[each.seconds(name) for each in able.values()] for _ in range(arguments.rounds)]
        for label, own in zip(able, zip(*rounds, strict=True), strict=True):
            times[label][name] = median(own)
        rows.append(
            [name, f"{atoms:,}", *(f"{1000 * row[name]:,.2f}" if name in row else "" for row in times.values())]
        )
    print(table([*rows, ["peak, GB", "", *(f"{each.peak / 1e9:.2f}" for each in contenders.values())]]))
    print(f"Sizes of networks are compared, not accuracies. The plot is {arguments.plot}.")
    plot(times, arguments.plot)


if __name__ == "__main__":
    restart_on_one_thread()
    main()
