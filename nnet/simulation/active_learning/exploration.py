"""Dynamics with a committee, stopped before it turns unphysical."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import ase
import numpy as np
from ase import units
from ase.md.langevin import Langevin
from ase.md.md import MolecularDynamics
from ase.md.nptberendsen import NPTBerendsen

from nnet.errors import UserError
from nnet.simulation.active_learning.starts import bulk_axes, closest_contact
from nnet.simulation.active_learning.store import write_frames
from nnet.simulation.calculator import Calculator

STEPS_BETWEEN_FRAMES = 20
STEPS_BETWEEN_SCALINGS = 5
THERMOSTAT_STEPS = 50  # the time constants, in steps
BAROSTAT_STEPS = 100
BULK_MODULUS = 100 * units.GPa  # a guess, which only sets how quickly the volume follows
# A trajectory stops at any of these.
CLOSEST = 0.65  # of the sum of two covalent radii, or of the start's closest contact if that is less
HOTTEST = 5.0  # times its temperature, or times that of a room
VOLUMES = (0.4, 2.0)  # times the start's
LARGEST_SPREAD = 1.0  # eV/Å, or the frame's RMS force if that is more


class Condition(NamedTuple):
    temperature: float  # K
    pressure: float | None  # GPa. None keeps the cell

    def __str__(self) -> str:
        return f"{self.temperature:g}K" + ("" if self.pressure is None else f"_{self.pressure:g}GPa")


@dataclass(frozen=True)
class Members:
    """How a worker opens a round's committee."""

    folders: Sequence[Path]
    config: Path | None
    device: str
    compile: Literal["on", "off"]

    def calculator(self, member: int | None = None) -> Calculator:
        folders = self.folders if member is None else [self.folders[member % len(self.folders)]]
        return Calculator(folders, config=self.config, device=self.device, compile=self.compile)


@dataclass(frozen=True)
class Trajectory:
    path: Path
    structure: ase.Atoms  # the user's, which says what is physical
    start: ase.Atoms
    condition: Condition
    steps: int
    seed: int


def cell_can_change(atoms: ase.Atoms) -> bool:
    return bool(bulk_axes(atoms).all()) and not atoms.constraints


def time_step(atoms: ase.Atoms) -> float:
    """Return a step in fs that suits the lightest atom: 0.5 for hydrogen, 2 for oxygen, and at most 4."""
    return min(0.5 * float(np.sqrt(atoms.get_masses().min())), 4.0)


def force_spreads(committee: Calculator, atoms: ase.Atoms) -> np.ndarray:
    """Return the length of the standard deviation of each atom's force, in eV/Å."""
    return np.asarray(np.linalg.norm(committee.get_property("forces_std", atoms), axis=1))


def explore(members: Members, trajectory: Trajectory) -> None:
    """Write the start, with `stopped` if the dynamics ended early, and then frames with their largest `spread`.

    One member drives, and all judge each frame.
    """
    generator = np.random.default_rng(trajectory.seed)
    atoms = trajectory.start.copy()
    atoms.calc = members.calculator(trajectory.seed)
    atoms.get_forces()  # an error here is no fault of the dynamics
    committee = members.calculator()
    dynamics = _dynamics(atoms, trajectory.condition, generator)
    frames = [trajectory.start.copy()]
    stopped = ""
    while not stopped and dynamics.nsteps < trajectory.steps:
        try:
            dynamics.run(min(STEPS_BETWEEN_FRAMES, trajectory.steps - dynamics.nsteps))
            stopped = _unphysical(atoms, trajectory)
        except UserError:  # two atoms met, or one left for infinity
            stopped = "it blew up"
        if stopped:
            break
        frame = atoms.copy()
        del frame.arrays["momenta"]
        frame.wrap()
        spread = force_spreads(committee, frame).max()
        frame.info |= {"spread": float(spread), "config_type": str(trajectory.condition)}
        frames.append(frame)
        if spread > max(LARGEST_SPREAD, np.sqrt(3 * np.mean(atoms.get_forces() ** 2))):
            stopped = "the members disagreed"
    if stopped:
        frames[0].info["stopped"] = stopped
    write_frames(trajectory.path, frames)


def _dynamics(atoms: ase.Atoms, condition: Condition, generator: np.random.Generator) -> MolecularDynamics:
    temperature, pressure = condition
    widths = np.sqrt(atoms.get_masses() * units.kB * temperature)
    atoms.set_momenta(generator.standard_normal((len(atoms), 3)) * widths[:, None])
    step = time_step(atoms) * units.fs
    friction = 1 / (THERMOSTAT_STEPS * step)
    dynamics = Langevin(atoms, step, temperature_K=temperature, friction=friction, fixcm=False, rng=generator)
    if pressure is not None:  # only this class's barostat is used: its own step takes the forces twice
        coupling = {"taup": BAROSTAT_STEPS * step, "compressibility_au": 1 / BULK_MODULUS}
        period = STEPS_BETWEEN_SCALINGS * step
        barostat = NPTBerendsen(atoms, period, temperature_K=temperature, pressure_au=pressure * units.GPa, **coupling)
        dynamics.attach(barostat.scale_positions_and_cell, STEPS_BETWEEN_SCALINGS)
    return dynamics


def _unphysical(atoms: ase.Atoms, trajectory: Trajectory) -> str:
    if not atoms.get_temperature() < HOTTEST * max(trajectory.condition.temperature, 300):  # NaN counts too
        return "it overheated"
    if atoms.pbc.all() and not VOLUMES[0] < atoms.get_volume() / trajectory.structure.get_volume() < VOLUMES[1]:
        return "its volume ran away"
    if closest_contact(atoms) < CLOSEST * min(closest_contact(trajectory.structure), 1):
        return "two atoms came too close"
    return ""
