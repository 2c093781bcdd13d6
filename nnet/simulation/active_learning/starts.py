"""The structures that a loop starts from, and their rattled and strained copies."""

import logging
from pathlib import Path

import ase
import numpy as np
from ase.data import covalent_radii

from nnet.datasets.atoms.checks.frames import close_atoms
from nnet.datasets.atoms.sample import frame_of, origin_of
from nnet.datasets.atoms.structures import Structures
from nnet.errors import UserError
from nnet.geometry.neighbours import find_neighbours
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.output_atoms import to_atoms

log = logging.getLogger(__name__)

MAX_STRUCTURES = 10_000
RATTLES = (0.004, 0.08)  # the least and the largest standard deviation, as a share of a typical bond
STRETCH = 0.04  # the largest change of all lengths
SHEAR = 0.02  # the largest standard deviation of a component of the strain
CLOSEST_IN_A_COPY = 0.75  # of the structure's own closest contact
VACUUM = 5.5  # Å without an atom
FAR = 2.0  # times the sum of two covalent radii
# What a file says of one geometry, and would be wrong for another.
_STALE = ("momenta", "spacegroup", "spacegroup_kinds", "unit_cell", "occupancy")
_OURS = ("frame", "round", "held_out", "spread", "stopped")


def read_starts(path: str | Path, model: ForceField, min_atoms: int) -> list[ase.Atoms]:
    """Return the structures with their constraints and inputs, such as magnetic moments, and without any results."""
    dataset = Structures(path).inputs_at(path)["input"]
    if len(dataset) > MAX_STRUCTURES:
        raise UserError(f"{path} has {len(dataset):,} structures, and the limit is {MAX_STRUCTURES:,}. Give fewer.")
    starts = []
    has_labels = False
    for index in range(len(dataset)):
        sample = dataset[index]
        frame = frame_of(sample)
        assert frame is not None
        has_labels |= frame.energy is not None
        if overlap := close_atoms(frame):
            raise UserError(f"{origin_of(sample)}: {overlap}. Check its units, and give an ordered structure.")
        atoms = to_atoms(sample, {}, model)
        if len(atoms) == 1 and not atoms.pbc.any():
            raise UserError(f"{origin_of(sample)} is one atom without a periodic cell. Give its cell, or remove it.")
        for values in (atoms.info, atoms.arrays):
            for name in [name for name in values if name in (*_STALE, *_OURS) or name.startswith("REF_")]:
                del values[name]
        starts.append(_supercell(atoms, min_atoms))
        if len(starts[-1]) > len(atoms) and (frame.charge or (frame.spin or 0) > 1):
            raise UserError(
                f"{origin_of(sample)} has a total charge or spin, which would be wrong for a repeated cell. "
                "Give the cell that you want labelled, with min_atoms=1."
            )
    if has_labels:
        log.info("Only the geometries of %s are used. To train on its labels too, also give it as data=.", path)
    return starts


def bulk_axes(atoms: ase.Atoms) -> np.ndarray:
    """Return whether each axis is periodic and crosses no vacuum, as that around a molecule or above a slab."""
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0)
    heights = 1 / np.linalg.norm(atoms.cell.complete().reciprocal(), axis=1)
    return np.asarray(atoms.pbc & (gaps * heights < VACUUM))


def _supercell(atoms: ase.Atoms, min_atoms: int) -> ase.Atoms:
    """Repeat the shortest axis until there are enough atoms."""
    repeats = np.ones(3, dtype=int)
    axes = bulk_axes(atoms)
    while axes.any() and len(atoms) * repeats.prod() < min_atoms:
        repeats[np.argmin(np.where(axes, atoms.cell.lengths() * repeats, np.inf))] += 1
    return atoms.repeat(repeats) if repeats.prod() > 1 else atoms


def closest_contact(atoms: ase.Atoms) -> float:
    """Return the shortest distance as a share of the sum of the two covalent radii, or `FAR`."""
    radii = covalent_radii[atoms.numbers]
    edges = find_neighbours(atoms.positions, atoms.cell.array, atoms.pbc, 2 * FAR * radii.max(), None)
    shares = np.linalg.norm(edges.vectors, axis=1) / (radii[edges.source] + radii[edges.target])
    return float(shares.min(initial=FAR))


def strained(start: ase.Atoms, generator: np.random.Generator, size: float = 1.0) -> ase.Atoms:
    """Return a copy with a random strain along its bulk axes."""
    atoms = start.copy()
    if (axes := bulk_axes(atoms)).any():
        shear = generator.normal(0, SHEAR, (3, 3))
        strain = size * (generator.uniform(-STRETCH, STRETCH) * np.eye(3) + (shear + shear.T) / 2)
        periodic = atoms.cell.array[axes]
        projection = np.linalg.pinv(periodic) @ periodic
        deformation = np.eye(3) + projection @ strain @ projection
        atoms.set_cell(atoms.cell.array @ deformation, apply_constraint=False)
        atoms.positions = atoms.positions @ deformation
    return atoms


def rattled(start: ase.Atoms, generator: np.random.Generator) -> ase.Atoms:
    """Return a strained and rattled copy. Slight ones are as common as strong ones, for phonons and elasticity."""
    contact = closest_contact(start)
    bond = 2 * covalent_radii[start.numbers].mean() * contact
    deviation = bond * np.exp(generator.uniform(*np.log(RATTLES)))
    size = generator.uniform(0.1, 1)
    while True:
        atoms = strained(start, generator, size)
        atoms.set_positions(atoms.positions + generator.normal(0, deviation, (len(atoms), 3)))
        if closest_contact(atoms) > CLOSEST_IN_A_COPY * contact:
            atoms.info["config_type"] = "rattled"
            return atoms
        deviation *= 0.9
        size *= 0.9
