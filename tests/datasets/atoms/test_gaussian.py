"""Gaussian's logs, on generated look-alikes."""

from pathlib import Path

import numpy as np
import pytest
from ase.units import Bohr, Hartree
from mutations import assert_no_silent_change

from nnet import UserError
from nnet.datasets import Structures

CASES = Path(__file__).parent / "cases"
RULE = " " + "-" * 69 + "\n"
START = """ Entering Gaussian System, Link 0=g16
 Charge =  0 Multiplicity = 1
 F       0.00000    0.00000    0.00000
 H       0.90000    0.00000    0.00000

 Standard basis: 6-31G (6D, 7F)
 NAtoms=    2 NActive=    2
"""
DONE = " 1\\1\\GINC-NODE\\FOpt\\RHF\n Normal termination of Gaussian 16\n"
NEXT_JOB = " Link1:  Proceeding to internal job step number  2.\n Standard basis: 6-31G (6D, 7F)\n"
MP2 = """     alpha-beta  T2 =       0.1000000000D-01 E2=     -0.1000000000D+00
 E2 =    -0.5000000000D+00 EUMP2 =    -0.15000000000000D+01
"""
EXCITED = (
    " This state for optimization and/or second-order correction.\n Total Energy, E(TD-HF/TD-DFT) =  -0.750000000\n"
)


def orientation(name, hydrogen):
    return f"""                         {name} orientation:
{RULE} Center     Atomic      Atomic             Coordinates (Angstroms)
{RULE}      1          9           0        0.000000    0.000000    0.000000
      2          1           0    {"".join(f"{x:12.6f}" for x in hydrogen)}
{RULE}"""


def structure(length, has_input=True):
    return orientation("Input", [length, 0, 0]) * has_input + orientation("Standard", [0, 0, length])


def scf(energy, method="RHF"):
    return f" SCF Done:  E({method}) =  {energy:.10f}     A.U. after   10 cycles\n"


def forces(size):
    return f""" ***** Axes restored to original set *****
{RULE} Center     Atomic                   Forces (Hartrees/Bohr)
{RULE}      1        9       {-size:15.9f}    0.000000000    0.000000000
      2        1       {size:15.9f}    0.000000000    0.000000000
{RULE}"""


def step(length, energy, has_input=True):
    return structure(length, has_input) + scf(energy) + forces(length / 100)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "job.log").write_text(text)
        return list(Structures(tmp_path / "job.log"))

    return read


def energies(samples):
    return [round(float(sample.energy) / Hartree, 5) for sample in samples]


def test_a_log_is_found_in_a_folder_and_its_echoed_input_orients_the_forces():
    (sample,) = Structures(CASES / "gaussian_standard_orientation")
    assert float(sample.energy) == pytest.approx(1.977783, abs=1e-6)
    np.testing.assert_allclose(sample.pos, [[0.1, 0.2, 0.3], [1.15, 0.2, 0.3], [-0.2, 1.2, 0.3]], atol=1e-6)
    np.testing.assert_allclose(sample.forces[0], [-1.308787, -1.993785, 0], atol=1e-6)


def test_later_steps_without_an_input_orientation_are_left_out(read, messages):
    assert energies(read(START + step(0.9, -1, False) + step(1.0, -2, False) + DONE)) == [-1]
    assert "Geom=PrintInputOrient" in messages.text


def test_forces_whose_axes_were_not_restored_go_with_the_orientation_in_which_they_exert_no_torque(read):
    turned = orientation("Input", [0, 0, 0.9]) + orientation("Standard", [0.9, 0, 0])
    (sample,) = read(START + turned + scf(-1) + forces(0.01).partition("\n")[2] + DONE)
    np.testing.assert_allclose(sample.pos[1], [0.9, 0, 0], atol=1e-6)


def test_a_log_whose_orientation_cannot_be_recovered_is_refused(read):
    with pytest.raises(UserError, match=r"job\.log.*Geom=PrintInputOrient"):
        read(START + step(1.0, -1, False) + DONE)


@pytest.mark.parametrize(
    ("lines", "energy"),
    [
        (MP2, -1.5),
        (" E2(B2PLYP) =    -0.2500000000D+00 E(B2PLYP) =    -0.12500000000000D+01\n", -1.25),
        (EXCITED, -0.75),
        (MP2 + " DE(Corr)= -0.60000000     E(CORR)=     -1.60000000     Delta=-3.16D-08\n", -1.6),
        (scf(-7, "RPM6") + " ONIOM: extrapolated energy =    -3.000000000000\n", -3),
        (scf(-7) + " Counterpoise corrected energy =    -4.000000000000\n", -4),
    ],
)
def test_the_energy_is_that_of_the_method_whose_forces_are_printed(read, lines, energy):
    (sample,) = read(START + structure(0.9) + scf(-1) + lines + forces(0.01) + DONE)
    assert energies([sample]) == [energy]
    np.testing.assert_allclose(sample.pos[1], [0.9, 0, 0], atol=1e-6)
    np.testing.assert_allclose(sample.forces[1], [0.01 * Hartree / Bohr, 0, 0], atol=1e-6)


def test_a_spectrum_without_forces_gives_the_ground_state(read, messages):
    assert energies(read(START + structure(0.9) + scf(-1) + EXCITED + DONE)) == [-1]
    assert "ground state" in messages.text


def test_later_jobs_are_read_unless_they_repeat_a_structure_or_change_the_method(read, messages):
    optimisation = START + step(0.9, -1) + step(1.0, -2) + structure(1.0) + DONE
    jobs = [step(1.0, -2.00000001), step(1.1, -3), structure(1.2) + scf(-1) + MP2 + forces(0.01)]
    assert energies(read(optimisation + "".join(NEXT_JOB + job + DONE for job in jobs))) == [-1, -2, -3]
    assert len(messages.warnings) == 1 and "another method" in messages.text


def test_displaced_cycles_of_numerical_derivatives_are_not_the_energy(read, messages):
    (sample,) = read(START + step(0.9, -1) + scf(-1.1) + forces(0.5) + DONE)
    assert energies([sample]) == [-1] and float(sample.forces.max()) == pytest.approx(0.009 * Hartree / Bohr)
    assert "numerical derivatives" in messages.text


def test_an_scf_that_did_not_converge_is_left_out(read, messages):
    failed = " >>>>>>>>>> Convergence criterion not met.\n" + scf(-2) + " Convergence failure -- run terminated.\n"
    assert energies(read(START + step(0.9, -1) + structure(1.0) + failed)) == [-1]
    assert "SCF did not converge" in messages.text and "did not finish" in messages.text


def test_no_mutation_changes_a_frame_in_silence(tmp_path, messages):
    steps = [structure(x) + scf(-x) + MP2.replace("-0.15", f"-{x:.2f}") + forces(x / 100) for x in (0.9, 0.8, 0.7)]
    (tmp_path / "job.log").write_text(START + "".join(steps) + DONE)
    assert_no_silent_change(tmp_path / "job.log", tmp_path, messages)
