"""Silicon in the LAMMPS of `make lammps`: a step on one rank and on two, beside the calculator's.

With `--model`, a potential that was trained on silicon also runs 10 ps at constant energy.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import ase.io
import numpy as np
from dynamics import ROOT, Contender, nnet_model, structure
from timing import restart_on_one_thread

from nnet.console import table

PROGRAMS = ROOT / ".lammps/bin"
START = """
units metal
read_data silicon.data
variable nnet_compile string on
include results/export/lammps.in
fix move all nve
"""
NVE = """
velocity all create 1200 1
run 1000
fix energy all print 10 "$(etotal/atoms:%.12f)" file energy.txt screen no
run 10000
"""


def prepare(folder: Path, checkpoint: Path, name: str) -> None:
    command = [sys.executable, str(ROOT / "main.py"), "-c", "configs/custom/potential.py", "--mode", "export"]
    subprocess.run([*command, "-i", str(checkpoint), "--callback_path", str(folder)], check=True, capture_output=True)
    ase.io.write(folder / "silicon.data", structure(name), format="lammps-data", masses=True)


def run(folder: Path, script: str, ranks: int) -> float:
    """Return the seconds of a step in the script's last run."""
    (folder / "in.test").write_text(START + script)
    launcher = [str(PROGRAMS / "mpirun"), "--allow-run-as-root", "--oversubscribe", "-np", str(ranks)]
    environment = os.environ | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        [*launcher, "lmp", "-in", "in.test"], cwd=folder, env=environment, text=True, capture_output=True
    )
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
    seconds, steps = re.findall(r"Loop time of (\S+) on \d+ procs for (\d+) steps", result.stdout)[-1]
    return float(seconds) / int(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", choices=("small", "medium"), default=("small", "medium"))
    parser.add_argument("--model", type=Path, help="a checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = [["4,096 atoms", "calculator, ms", "one rank", "two ranks", "one / calculator", "one / two"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for size in arguments.sizes:
            nnet_model(size).save(folder / "model.ckpt")
            prepare(folder, folder / "model.ckpt", "Si8")
            calculator = Contender(size, "on")
            rounds = [
                [calculator.seconds("Si8"), *(run(folder, "run 1\nrun 5\n", ranks) for ranks in (1, 2))]
                for _ in range(arguments.rounds)
            ]
            bare, one, two = map(median, zip(*rounds, strict=True))
            rows.append([size, *(f"{1000 * x:.0f}" for x in (bare, one, two)), f"{one / bare:.2f}", f"{one / two:.2f}"])
        print(table(rows))
        if arguments.model:
            prepare(folder, arguments.model.absolute(), "Si2")
            run(folder, NVE, ranks=2)
            energies = 1000 * np.loadtxt(folder / "energy.txt")
            drift = np.polyfit(np.linspace(0, 1, len(energies)), energies, 1)[0]
            print(f"10 ps of 64 atoms on two ranks: drift {drift:.2g}, range {np.ptp(energies):.2g} meV per atom.")


if __name__ == "__main__":
    restart_on_one_thread()
    main()
