"""Small generated structures, labelled by EMT."""

import ase.build
import numpy as np
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms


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
