"""A small generated stand-in for OC20: adsorbates on rattled metal slabs, labelled by ASE's EMT, not by DFT."""

import logging
import lzma
from pathlib import Path

import ase
import ase.build
import ase.io
import numpy as np
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.optimize import BFGS

from nnet.console import Progress
from nnet.datasets.atoms.labels import RELAXED_ENERGY, RELAXED_POSITIONS
from nnet.files import atomic_folder, cache_entry, cache_folder
from nnet.subprocesses import in_parallel

log = logging.getLogger(__name__)

VERSION = 1  # part of the cache folder's name: raise it with any change below
STRUCTURES = {"s2ef": {"train": 800, "val": 100}, "is2re": {"train": 320, "val": 60}}
RELAXED_FORCE = 0.05  # eV/Å
MAX_STEPS = 200
LATTICE_CONSTANTS = {"Ni": 3.49, "Cu": 3.59, "Pd": 3.88, "Pt": 3.92, "Ag": 4.06, "Au": 4.06}  # Å
# Heights above the first atom, in Å.
ADSORBATES = {"H": [0.0], "C": [0.0], "N": [0.0], "O": [0.0], "CO": [0.0, 1.15], "OH": [0.0, 0.98], "NH": [0.0, 1.03]}


def sample_folder(task: str, split: str) -> Path:
    """Return the folder of one part, generating it on first use. Both tasks start from the same structures."""
    folder = cache_folder() / "oc20" / f"generated_{task}_sample_{VERSION}" / split
    with cache_entry(folder) as missing:
        if missing:
            count = STRUCTURES[task][split]
            first = 0 if split == "train" else STRUCTURES["s2ef"]["train"]
            log.info("Generating the sample's %d %s structures with EMT in %s", count, split, folder)
            write = _write_shard if task == "s2ef" else _write_relaxations
            with atomic_folder(folder, "generating") as partial, Progress("generating", count, "structure") as progress:
                write(partial, range(first, first + count), progress)
    return folder


def _write_shard(folder: Path, systems: range, progress: Progress) -> None:
    """Write the format of the official downloads."""
    slab_energies: dict[tuple[str, str], float] = {}
    with (
        lzma.open(folder / "0.extxyz.xz", "wt", preset=1) as frames,
        lzma.open(folder / "0.txt.xz", "wt") as references,
    ):
        for system in systems:
            atoms, reference = generate(system, slab_energies)
            ase.io.write(frames, atoms, format="extxyz")
            references.write(f"random{system},frame0,{reference:.8f}\n")
            progress.update()


def _write_relaxations(folder: Path, systems: range, progress: Progress) -> None:
    with (folder / "relaxations.extxyz").open("w") as file:
        for atoms in in_parallel(relaxation, systems):
            ase.io.write(file, atoms, format="extxyz")
            progress.update()


def relaxation(system: int) -> ase.Atoms:
    """Return an initial structure, labelled with its relaxed positions and their adsorption energy."""
    atoms, reference = generate(system, {})
    relaxed = atoms.copy()
    atoms.calc = None
    relaxed.calc = EMT()
    BFGS(relaxed, logfile=None).run(RELAXED_FORCE, MAX_STEPS)
    atoms.info = {"sid": system, RELAXED_ENERGY: relaxed.get_potential_energy() - reference}
    atoms.new_array(RELAXED_POSITIONS, relaxed.positions)
    return atoms


def generate(system: int, slab_energies: dict[tuple[str, str], float]) -> tuple[ase.Atoms, float]:
    """Return a labelled structure, and the energy of its clean slab plus its adsorbate in the gas."""
    random = np.random.default_rng(system)
    metal = str(random.choice(list(LATTICE_CONSTANTS)))
    facet = str(random.choice(["fcc111", "fcc100"]))
    slab = getattr(ase.build, facet)(metal, (2, 2, 3), a=LATTICE_CONSTANTS[metal], vacuum=8.0, periodic=True)
    if (metal, facet) not in slab_energies:
        slab_energies[metal, facet] = EMT().get_potential_energy(slab)
    formula = str(random.choice(list(ADSORBATES)))
    adsorbate = ase.Atoms(formula, [(0, 0, height) for height in ADSORBATES[formula]], tags=[2] * len(formula))
    reference = slab_energies[metal, facet] + EMT().get_potential_energy(adsorbate)

    slab.set_tags(slab.get_tags() == 1)  # ASE numbers the layers from the top
    adsorbate.rotate(random.uniform(0, 40), [*random.normal(size=2), 0.0])
    site = random.uniform(size=2) @ slab.cell[:2]
    adsorbate.translate([site[0], site[1], slab.positions[:, 2].max() + random.uniform(1.7, 2.3)])
    atoms = slab + adsorbate
    atoms.info = {}
    free = atoms.get_tags() > 0
    atoms.positions[free] += random.normal(scale=random.uniform(0.03, 0.12), size=(free.sum(), 3))

    atoms.calc = EMT()
    labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    atoms.set_constraint(FixAtoms(mask=~free))
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms, reference
