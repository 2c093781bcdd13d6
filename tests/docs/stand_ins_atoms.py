"""Generated stand-ins for the manual's pages on properties and molecules. The numbers are EMT's or made up."""

import ase.build
import ase.io
import numpy as np
from ase.calculators.emt import EMT
from generated_labels import polar_molecules
from structures import rattled_crystals


def cifs_with_gaps(folder):
    folder.mkdir()
    rows = ["name,gap"]
    for number, atoms in enumerate(rattled_crystals(20, symbols="AuCu3")):
        ase.io.write(folder / f"crystal{number}.cif", atoms)
        rows.append(f"crystal{number},{atoms.get_volume() / 50:.3f}")
    (folder / "id_prop.csv").write_text("\n".join(rows))


def rattled_ethanols(count):
    molecules = [ase.build.molecule("CH3CH2OH", calculator=EMT()) for _ in range(count)]
    for seed, atoms in enumerate(molecules):
        atoms.rattle(0.05, seed=seed)
    return molecules


def molecules_with_gaps(path):
    molecules = rattled_ethanols(30)
    for atoms in molecules:
        atoms.info["gap"] = atoms.get_distance(0, 1) / 5
    ase.io.write(path, molecules)


def md17_trajectory(path):
    frames = rattled_ethanols(40)
    np.savez(
        path,
        z=frames[0].numbers,
        R=[atoms.positions for atoms in frames],
        E=[atoms.get_potential_energy() for atoms in frames],
        F=[atoms.get_forces() for atoms in frames],
        e_unit="eV",
        r_unit="Ang",
    )


def molecules_with_charges(path):
    molecules = polar_molecules(24)
    for number, atoms in enumerate(molecules):
        atoms.info["charge"] = number % 2
    ase.io.write(path, molecules)


STAND_INS = {
    "start.cif": lambda path: ase.io.write(path, ase.build.bulk("AuCu", "cesiumchloride", a=3.1)),
    "molecules.extxyz": molecules_with_charges,
    "pbe.extxyz": lambda path: ase.io.write(path, rattled_crystals(20)),
    "ccsd.extxyz": lambda path: ase.io.write(path, rattled_crystals(10, seed=1)),
    "my_cifs": cifs_with_gaps,
    "my_qm9.extxyz": molecules_with_gaps,
    "my_md17.npz": md17_trajectory,
}
