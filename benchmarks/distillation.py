"""Silicon's lattice constant, elastic constants and time per step, from a run folder or from a teacher.

With a teacher's name it needs only ASE, so the teacher's own environment can run it:

    python benchmarks/distillation.py callbacks/custom/active_learning
    ENV/bin/python benchmarks/distillation.py sevenn.calculator:SevenNetCalculator
"""

import argparse
import pkgutil
from pathlib import Path
from typing import Any

import ase.build
import numpy as np
from ase import units
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from timing import restart_on_one_thread, seconds

STRAIN = 0.01
SECONDS = 15.0  # of timed calls


def elastic_constants(crystal: ase.Atoms, calculator: Any) -> dict[str, float]:
    """Return them in GPa, from central differences of the stress, with relaxed atoms."""

    def slope(row: int, column: int) -> np.ndarray:
        stresses = []
        for sign in (1, -1):
            deformation = np.eye(3)
            deformation[row, column] += sign * STRAIN / 2
            deformation[column, row] += sign * STRAIN / 2
            atoms = crystal.copy()
            atoms.set_cell(atoms.cell.array @ deformation, scale_atoms=True)
            atoms.calc = calculator
            BFGS(atoms, logfile=None).run(1e-4, steps=100)
            stresses.append(atoms.get_stress())
        return np.asarray((stresses[0] - stresses[1]) / (2 * STRAIN) / units.GPa)

    stretched = slope(0, 0)
    return {"C11": stretched[0], "C12": stretched[1], "C44": slope(1, 2)[3]}


def step_time(crystal: ase.Atoms, calculator: Any) -> float:
    atoms = crystal.repeat(3)
    atoms.rattle(0.05, seed=0)
    atoms.calc = calculator
    times: list[float] = []
    while len(times) < 7 or sum(times[3:]) < SECONDS:  # the first three warm it up
        atoms.rattle(0.002, seed=len(times))
        times.append(seconds(atoms.get_forces))
    return float(np.median(times[3:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a run folder, or MODULE:NAME of an ASE calculator")
    model = parser.parse_args().model
    if Path(model).exists():
        import nnet

        calculator = nnet.Calculator(model, device="cpu", compile="on")
    else:
        calculator = pkgutil.resolve_name(model)()
    crystal = ase.build.bulk("Si", a=5.45, cubic=True)
    crystal.calc = calculator
    BFGS(FrechetCellFilter(crystal, hydrostatic_strain=True), logfile=None).run(1e-4, steps=100)
    print(f"lattice constant {crystal.cell[0, 0]:.4f} Å")
    for name, value in elastic_constants(crystal, calculator).items():
        print(f"{name} {value:.1f} GPa")
    print(f"216 atoms: {1000 * step_time(crystal, calculator):.1f} ms a step on one thread")


if __name__ == "__main__":
    restart_on_one_thread()
    main()
