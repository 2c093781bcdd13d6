"""Active learning on Cu-Au with ASE's EMT as the teacher, against two other ways to spend the same labels.

Each part keeps its runs in the folder, and continues them.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import ase.build
import numpy as np
from ase import units
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin
from ase.md.nptberendsen import NPTBerendsen
from timing import seconds

from nnet.console import table
from nnet.simulation.active_learning.starts import closest_contact, rattled
from nnet.simulation.active_learning.store import Store, read_frames, write_frames
from nnet.simulation.calculator import Calculator

ROOT = Path(__file__).parents[1]
CONFIG = ROOT / "configs/custom/active_learning.py"
WITHOUT_THE_LOOP = """
del loop
training_dataset = nnet.datasets.Structures({!r}, batch_size=2)
evaluation_dataset = nnet.datasets.Structures({!r}, batch_size=2)
"""
LABELS = 150
STEP = 4 * units.fs
TEMPERATURES = {"crystal": 300, "melt": 1500}  # K


def crystal() -> ase.Atoms:
    atoms = ase.build.bulk("Cu", a=3.86, cubic=True)
    atoms.symbols[[0, 1]] = "Au"
    return atoms


def train(config: Path, run: Path, seed: int, *words: object) -> None:
    command = [sys.executable, ROOT / "main.py", "-c", config, *words]
    command += ["--callback_path", run, "--seed", seed, "--load_last", "--cpu"]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def labelled(atoms: ase.Atoms) -> ase.Atoms:
    frame = ase.Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True, calculator=EMT())
    results = {"energy": frame.get_potential_energy(), "forces": frame.get_forces(), "stress": frame.get_stress()}
    frame.calc = SinglePointCalculator(frame, **results)
    return frame


def teachers_frames(folder: Path, phase: str) -> list[ase.Atoms]:
    """Return 50 frames, 0.1 ps apart, of EMT's own dynamics of 108 atoms at zero pressure."""
    path = folder / f"{phase}.extxyz"
    if not path.exists():
        atoms = crystal().repeat(3)
        atoms.calc = EMT()
        generator = np.random.default_rng(0)
        final = TEMPERATURES[phase]
        for temperature in (3000 if phase == "melt" else final, final):
            Langevin(atoms, STEP, temperature_K=temperature, friction=0.1, fixcm=False, rng=generator).run(50)
            barostat = {"pressure_au": 0.0, "compressibility_au": 1 / (100 * units.GPa), "taup": 50 * STEP}
            NPTBerendsen(atoms, STEP, temperature_K=temperature, taut=25 * STEP, **barostat).run(300)
        dynamics = Langevin(atoms, STEP, temperature_K=final, friction=0.02, fixcm=False, rng=generator)
        frames = []
        for _ in range(50):
            dynamics.run(25)
            frames.append(labelled(atoms))
        write_frames(path, frames)
    return read_frames(path)


def loop(folder: Path, seed: int) -> None:
    crystal().write(start := folder / f"start_{seed}.cif")
    words = f"structures={start}", "teacher=ase.calculators.emt:EMT", f"labels={LABELS}"
    taken = seconds(lambda: train(CONFIG, folder / f"chosen_{seed}", seed, *words))
    print(f"Seed {seed}: the command took {taken / 60:.1f} minutes.")


def others(folder: Path, seed: int) -> None:
    """Keep the loop's first copies, held-out set and recipe, and replace the frames that it chose."""
    store = Store(folder / f"chosen_{seed}")
    generator = np.random.default_rng(seed)
    (start,) = read_frames(store.structures)
    first, *later = store.rounds()
    sets = {"rattled": first.frames(), "random": first.frames()}
    for each in later:
        count = sum(not frame.info["held_out"] for frame in each.frames())
        explored = [frame for path in each.trajectories("explored_*") for frame in read_frames(path)[1:]]
        sets["rattled"] += [rattled(start, generator) for _ in range(count)]
        sets["random"] += [explored[place] for place in generator.permutation(len(explored))[:count]]
    for name, frames in sets.items():
        write_frames(data := folder / f"{name}_{seed}.extxyz", map(labelled, frames))
        config = folder / f"{name}_{seed}.py"
        config.write_text(CONFIG.read_text() + WITHOUT_THE_LOOP.format(str(data), str(store.held_out)))
        train(config, folder / f"{name}_{seed}", seed)


def errors(folder: Path, seed: int) -> None:
    rows = [[f"seed {seed}", "phase", "force MAE, meV/Å", "of the mean force", "99th percentile", "meV/atom"]]
    for run in (folder / f"{name}_{seed}" for name in ("chosen", "random", "rattled")):
        if not (run / "best.ckpt").exists():
            continue
        calculator = Calculator(run, device="cpu")
        for phase in TEMPERATURES:
            frames = teachers_frames(folder, phase)
            forces = np.concatenate([each.get_forces() for each in frames])
            wrong = np.concatenate([calculator.get_forces(each) for each in frames]) - forces
            energies = [(calculator.get_potential_energy(each) - each.get_potential_energy()) / 108 for each in frames]
            mae = np.abs(wrong).mean()
            tail = np.percentile(np.linalg.norm(wrong, axis=1), 99)
            figures = f"{1000 * mae:.2f}", f"{mae / np.abs(forces).mean():.2%}", f"{1000 * tail:.1f}"
            rows.append([run.name, phase, *figures, f"{1000 * np.abs(energies).mean():.2f}"])
    print(table(rows))


def dynamics(folder: Path, seed: int) -> None:
    rows = [[f"seed {seed}, 20 ps", "mean K", "closest contact", "RMS displacement, Å", "last force MAE, meV/Å"]]
    for phase, temperature in TEMPERATURES.items():
        atoms = teachers_frames(folder, phase)[-1]
        start = atoms.get_positions()
        atoms.calc = Calculator(folder / f"chosen_{seed}", device="cpu")
        generator = np.random.default_rng(seed)
        run = Langevin(atoms, STEP, temperature_K=temperature, friction=0.05, fixcm=False, rng=generator)
        seen = []
        for _ in range(100):
            run.run(50)
            seen.append((atoms.get_temperature(), closest_contact(atoms)))
        temperatures, contacts = np.array(seen).T
        moved = np.sqrt((atoms.positions - start).var(axis=0).sum())
        mae = np.abs(atoms.get_forces() - labelled(atoms).get_forces()).mean()
        rows.append([phase, f"{temperatures.mean():.0f}", f"{contacts.min():.2f}", f"{moved:.2f}", f"{1000 * mae:.1f}"])
    print(table(rows))


def main() -> None:
    parts = {part.__name__: part for part in (loop, others, errors, dynamics)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for seed in arguments.seeds:
        for name in arguments.parts:
            parts[name](arguments.folder, seed)


if __name__ == "__main__":
    main()
