"""Tiny generated data, under the names that the manual gives to its reader's own."""

import ase.io
from proteins import labelled_folder, write_protein
from structures import rattled_crystals

from nnet.datasets.scenes.generated import write_scene


def crystals(count, seed):
    return rattled_crystals(count, seed, symbols="AuCu3")


def calculations(folder):
    for run in range(10):
        (folder / f"run{run}").mkdir(parents=True)
        ase.io.write(folder / f"run{run}/md.extxyz", crystals(3, seed=run))


def unlabelled_proteins(folder):
    for number, shape in enumerate(["helix", "sheet", "helix"]):
        write_protein(folder / f"new{number}.pdb", shape, seed=100 + number)


def measured_proteins(folder):
    names = [write_protein(folder / f"{number}.pdb", seed=number).name for number in range(20)]
    rows = [f"{name},{50 + number},{'01' * 10}" for number, name in enumerate(names)]
    (folder / "labels.csv").write_text("\n".join(["file,tm,site", *rows]))


STAND_INS = {
    "measured_proteins": measured_proteins,
    "my_calculations": calculations,
    "train.extxyz": lambda path: ase.io.write(path, crystals(24, seed=10)),
    "val.extxyz": lambda path: ase.io.write(path, crystals(6, seed=11)),
    "new_structures.extxyz": lambda path: ase.io.write(path, [atoms.copy() for atoms in crystals(3, seed=12)]),
    "my_proteins": labelled_folder,
    "new_proteins": unlabelled_proteins,
    "my_scene": lambda folder: write_scene(folder, {"train": 16, "val": 2, "test": 2}, 32),
    "my_photos": lambda folder: write_scene(folder, {"train": 3}, 32),
}
