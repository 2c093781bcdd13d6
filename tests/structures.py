"""Small generated structures, labelled by EMT."""

import pickle

import ase.build
import lmdb
import numpy as np
import torch
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.optimize import BFGS
from torch_geometric.data import Data


def labelled_slabs(count, seed=0, metals=("Cu", "Pt")):
    """Return slabs of several sizes with an adsorbate, OC20's tags and a fixed bottom layer."""
    random = np.random.default_rng(seed)
    slabs = []
    for number in range(count):
        atoms = ase.build.fcc100(metals[number % len(metals)], (1 + number % 3, 1, 2), vacuum=6.0, periodic=True)
        ase.build.add_adsorbate(atoms, "OH"[number // 2 % 2], 1.8)
        atoms.info = {}
        atoms.set_tags([*(atoms.get_tags()[:-1] == 1), 2])
        atoms.positions += random.normal(scale=0.1, size=(len(atoms), 3))
        atoms.calc = EMT()
        labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
        atoms.set_constraint(FixAtoms(mask=atoms.get_tags() == 0))
        atoms.calc = SinglePointCalculator(atoms, **labels)
        slabs.append(atoms)
    return slabs


def relaxations(count, seed=0):
    """Return IS2RE structures: initial positions, with the relaxed positions and energy as labels."""
    structures = labelled_slabs(count, seed)
    for number, atoms in enumerate(structures):
        relaxed, atoms.calc = atoms.copy(), None
        relaxed.calc = EMT()
        BFGS(relaxed, logfile=None).run(0.1, 10)
        atoms.info = {"sid": 100 * seed + 8 + number, "y_relaxed": relaxed.get_potential_energy()}
        atoms.new_array("pos_relaxed", relaxed.positions)
    return structures


def write_lmdb(path, structures, labelled=False, **fields):
    """Write OC20's layout. Each of `fields` has a value per structure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(path), subdir=False, lock=False) as database, database.begin(write=True) as transaction:
        for number, atoms in enumerate(structures):
            arrays = {"atomic_numbers": atoms.numbers, "pos": atoms.positions, "cell": atoms.cell.array[None]}
            arrays |= {"tags": atoms.get_tags(), "fixed": atoms.get_tags() == 0}
            arrays |= {"pos_relaxed": atoms.arrays["pos_relaxed"]} if labelled else {}
            record = Data(**{name: torch.tensor(value, dtype=torch.float32) for name, value in arrays.items()})
            record.update({name: values[number] for name, values in fields.items()})
            record.update({"y_relaxed": float(atoms.info["y_relaxed"])} if labelled else {})
            transaction.put(str(number).encode(), pickle.dumps(record))


def tiny_equiformer(**changes):
    import nnet

    arguments = {
        "blocks": 2,
        "features": "8x0e+4x1e",
        "head_features": "4x0e+2x1e",
        "heads": 2,
        "hidden_features": "8x0e+4x1e",
        "output_features": "8x0e+4x1e",
        "cutoff": 4.0,
        "basis": "exp",
        "basis_size": 8,
        "radial_widths": (8,),
        "tags": False,
    }
    return nnet.networks.Equiformer(**arguments | changes)


def with_labels(atoms, **labels):
    """Return a copy with EMT's labels, and `labels` in their place."""
    atoms = atoms.copy()
    atoms.calc = EMT()
    found = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces(apply_constraint=False)}
    found |= {"stress": atoms.get_stress()} if atoms.pbc.all() else {}
    atoms.calc = SinglePointCalculator(atoms, **found | labels)
    return atoms


def rattled_crystals(count, seed=0, symbols="Cu4", spread=0.12):
    """Return strained fcc cells of four atoms. Each is shifted, so that none continues the one before."""
    random, crystals = np.random.default_rng(seed), []
    for number in range(count):
        atoms = ase.build.bulk("Cu", a=3.7, cubic=True)
        atoms.symbols = symbols
        atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(scale=0.015, size=(3, 3))), scale_atoms=True)
        atoms.positions += random.normal(scale=spread, size=(4, 3)) + 0.9 * (number % 2)
        crystals.append(with_labels(atoms))
    return crystals


def trajectory(count, seed=0):
    """Return a random walk of one crystal's atoms."""
    frames, random = rattled_crystals(1, seed), np.random.default_rng(seed)
    while len(frames) < count:
        moved = frames[-1].copy()
        moved.positions += random.normal(scale=0.015, size=(4, 3))
        frames.append(with_labels(moved))
    return frames
