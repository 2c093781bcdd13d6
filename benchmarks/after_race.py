"""What the two models of `race.py` are good for: dynamics, silicon's lattice constant, and fine-tuning on 50 frames."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import ase.build
import ase.io
import numpy as np
from ase import units
from ase.filters import FrechetCellFilter
from ase.md import Langevin
from ase.optimize import BFGS
from timing import md17_ethanol, outside_data, restart_on_one_thread

from nnet.console import table
from nnet.simulation.calculator import Calculator
from nnet.simulation.report.probes import run_nve

TEMPERATURE = 300  # K
PICOSECONDS = 20
SILICON = 5.47  # Å, of the data's functional


def drift(name: str, calculator: Calculator, atoms: ase.Atoms, time_step: float) -> list[str]:
    atoms.calc = calculator
    thermostat = {"temperature_K": TEMPERATURE, "friction": 0.1, "fixcm": False, "rng": np.random.default_rng(0)}
    Langevin(atoms, time_step * units.fs, **thermostat).run(1000)
    run = run_nve(calculator, atoms, round(1000 * PICOSECONDS / time_step), time_step, TEMPERATURE)
    energies = (f"{1000 * value:.4f}" for value in (run.drift, np.ptp(run.energies)))
    return [name, f"{time_step}", f"{run.times[-1]:.1f}", f"{run.temperatures.mean():.0f}", *energies]


def ethanol(folder: Path) -> None:
    molecule = ase.io.read(outside_data("data/atoms/md/rmd17_ethanol/test.xyz"), 0)
    show(drift("ethanol", Calculator(folder / "rmd17_ethanol/nnet_small/run", device="cpu"), molecule, 0.5))


def silicon(folder: Path) -> None:
    crystal = ase.build.bulk("Si", a=5.3, cubic=True)
    crystal.calc = calculator = Calculator(folder / "mlearn_si/nnet_small/run", device="cpu")
    BFGS(FrechetCellFilter(crystal), logfile=None).run(1e-3)
    constant = crystal.cell[0, 0]
    print(f"Silicon's lattice constant is {constant:.4f} Å, {constant / SILICON - 1:+.2%} from {SILICON}.")
    show(drift("64 atoms of silicon", calculator, crystal.repeat(2), 2.0))


def show(row: list[str]) -> None:
    print(table([["", "step, fs", "ps", "mean K", "drift, meV per atom", "range"], row]))


def fine_tuning(folder: Path) -> None:
    """Fine-tune the model of rMD17 on frames of the original MD17, whose energies come from another DFT code."""
    own = folder / "fine_tuning"
    own.mkdir(exist_ok=True)
    for name, numbers in {"train": range(0, 1500, 30), "val": range(1600, 2000, 4)}.items():
        ase.io.write(own / f"{name}.xyz", md17_ethanol(numbers))
    rows = [["50 frames", "forces, meV/Å", "energy, meV"]]
    for name, words in {"scratch": [], "fine-tuned": [f"pretrained={folder}/rmd17_ethanol/nnet_small/run"]}.items():
        command = [sys.executable, str(Path(__file__).parents[1] / "main.py"), "-c", "configs/custom/potential.py"]
        command += [f"train={own}/train.xyz", f"val={own}/val.xyz", "size=small", *words]
        command += ["--cpu", "--callback_path", str(own / name)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        last = json.loads((own / name / "metrics.jsonl").read_text().splitlines()[-1])
        rows.append([name, *(f"{1000 * last[key]:.1f}" for key in ("forces_mae", "energy_mae"))])
    print(table(rows))


def main() -> None:
    parts = {part.__name__: part for part in (ethanol, silicon, fine_tuning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the one given to race.py")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.folder)


if __name__ == "__main__":
    restart_on_one_thread()
    main()
