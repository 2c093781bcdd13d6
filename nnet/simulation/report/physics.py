"""The sections of a report that need no labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import ase
import numpy as np
from ase.calculators.calculator import Calculator

from nnet.inference.html import Section, Verdict, grade, panels
from nnet.simulation.report import probes

CONTACT = 0.55  # of the sum of two covalent radii: nothing binds below it
ROTATION_TOLERANCE = 0.001  # of the size of the forces
GRADIENT_TOLERANCE = 0.01  # of the size of the forces
GOOD_DRIFT = 1e-3  # eV per atom
POOR_DRIFT = 1e-2  # eV per atom


def dimers(calculator: Calculator, pairs: Sequence[tuple[int, int]], cutoff: float, info: Mapping[str, Any]) -> Section:
    """Check that each pair of elements repels at close range. `info` holds what the model must be told."""
    curves = [probes.dimer(calculator, pair, cutoff, info) for pair in pairs]
    figure, all_axes = panels(len(curves))
    holes, soft = [], []
    for axes, curve in zip(all_axes, curves, strict=True):
        close = curve.distances < CONTACT * curve.bond
        if not curve.energies[close].min() > curve.energies[~close].min():
            holes.append(curve.name)
        elif np.diff(curve.energies[close]).max() > 0:
            soft.append(curve.name)
        axes.axvspan(0, CONTACT * curve.bond, color="0.92")
        axes.plot(curve.distances, curve.energies, color="C3" if curve.name in holes else "C0")
        axes.set_yscale("symlog", linthresh=10, linscale=3)
        axes.set_yticks([-1000, -100, -10, -5, 0, 5, 10, 100, 1000])
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = np.nanmin(curve.energies), np.nanmax(curve.energies)
        axes.set(
            title=curve.name, xlabel="distance, Å", ylabel="energy, eV", xlim=0, ylim=(1.1 * low - 1, 1.1 * high + 1)
        )
    verdict: Verdict = "fail" if holes else "caution" if soft else "pass"
    cure = "so hot dynamics may collapse. Add frames with close contacts, or train with physical_limits."
    finding = {
        "pass": "Every pair repels at close range.",
        "caution": f"The repulsion of {', '.join(soft)} does not rise steadily, {cure}",
        "fail": f"The energy of {', '.join(holes)} is lowest when the atoms overlap, {cure}",
    }[verdict]
    rule = (
        f"The energy must rise steadily in the grey range, below {CONTACT:.0%} of a covalent bond. "
        "The rest of a curve is an extrapolation, unless the training set has dimers. "
        "Beyond 10 eV the axis is logarithmic."
    )
    return Section("dimers", "Dimer curves", verdict, finding, rule, figure)


def rotation(calculator: Calculator, structures: Sequence[ase.Atoms], dtype: str = "float64") -> Section:
    """Check that the forces turn with a structure."""
    energy, forces = probes.rotation_errors(calculator, structures)
    verdict = grade(forces, ROTATION_TOLERANCE, 50 * ROTATION_TOLERANCE)
    finding = (
        f"A rotation changes forces by {forces:.1e} of their size, and energies by {1000 * energy:.1e} meV per atom."
    )
    if verdict != "pass":
        finding += " Results depend on how a structure is oriented."
    rule = f"Passes below {ROTATION_TOLERANCE:.0e}, over {len(structures)} frames, in {dtype}."
    return Section("rotation", "Rotation", verdict, finding, rule)


def gradient(calculator: Calculator, structures: Sequence[ase.Atoms], dtype: str = "float64") -> Section:
    """Check the forces against finite differences of the energy."""
    forces, slopes = probes.forces_and_slopes(calculator, structures, probes.FINITE_DIFFERENCE_STEPS[dtype])
    error = probes.relative_error(forces - slopes, forces)
    figure, (axes,) = panels(1)
    axes.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    axes.plot(slopes, forces, ".")
    axes.set(xlabel="minus the slope of the energy, eV/Å", ylabel="force, eV/Å")
    passed = error < GRADIENT_TOLERANCE
    finding = f"Forces are the gradient of the energy, to {error:.1e} of their size."
    if not passed:
        finding = f"Forces differ from the gradient of the energy by {error:.0%}. For dynamics, use forces=gradient."
    rule = f"Passes below {GRADIENT_TOLERANCE:.0%}, over {len(forces)} components, by finite differences in {dtype}."
    return Section("gradient", "Forces against energy", "pass" if passed else "fail", finding, rule, figure)


def dynamics(calculator: Calculator, atoms: ase.Atoms, origin: str, steps: int, seconds: float = math.inf) -> Section:
    """Check that molecular dynamics conserves the total energy."""
    run = probes.run_nve(calculator, atoms, steps, probes.time_step(atoms), seconds=seconds)
    figure, (energy, temperature) = panels(2)
    energy.plot(run.times, 1000 * run.energies, linewidth=0.8)
    energy.set(xlabel="time, ps", ylabel="total energy, meV per atom")
    temperature.plot(run.times, run.temperatures, linewidth=0.8)
    temperature.set(xlabel="time, ps", ylabel="temperature, K")
    drift = abs(run.drift)
    verdict: Verdict = "fail" if run.blew_up or drift > POOR_DRIFT else "caution" if drift > GOOD_DRIFT else "pass"
    if run.blew_up:
        finding = f"The run blew up after {run.times[-1]:.3g} ps."
    else:
        finding = f"The total energy drifts by {1000 * drift:.2g} meV per atom in {run.times[-1]:.3g} ps."
    if verdict != "pass":
        finding += " Do not trust dynamics with this model."
    elif len(run.times) <= steps:
        finding += f" It stopped after {seconds / 60:g} minutes; --md_steps {steps} runs it to the end."
    rule = (
        f"Passes below {1000 * GOOD_DRIFT:.0f} meV per atom. Constant energy, "
        f"in steps of {probes.time_step(atoms)} fs, with velocities for 300 K, from {origin}."
    )
    return Section("dynamics", "Energy drift", verdict, finding, rule, figure)
