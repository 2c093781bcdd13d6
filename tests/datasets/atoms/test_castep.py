"""CASTEP's main output, on generated look-alikes."""

import numpy as np
import pytest
from ase.units import GPa
from mutations import assert_no_silent_change

from nnet import UserError
from nnet.datasets import Structures

START = """ | Welcome to Academic Release CASTEP version 16.1 |
 output         energy unit                     : eV
                                      Unit Cell
        Real Lattice(A)                      Reciprocal Lattice(1/A)
   4.0000000   0.0000000   0.0000000        1.5707963   0.0000000   0.0000000
   0.0000000   5.0000000   0.0000000        0.0000000   1.2566371   0.0000000
   0.0000000   0.0000000   6.0000000        0.0000000   0.0000000   1.0471976

                         Total number of ions in cell =    2
"""
DONE = "Total time          =      9.33 s\n"


def coordinates(x):
    return f"""                                     Cell Contents
            x  Element    Atom        Fractional coordinates of atoms  x
            x----------------------------------------------------------x
            x  O            1         {x:.6f}   0.000000   0.000000   x
            x  Ti:a         1         0.000000   0.000000   0.000000   x
            xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx
"""


def derivatives(size):
    return f"""
 *********************************** Forces ***********************************
 *                   x                    y                    z              *
 * O         1     {size:8.5f}              0.00000              0.00000         *
 * Ti:a      1      0.00000(cons'd)      0.00000(cons'd)      0.00000(cons'd) *
 *                                                                            *

 ***************** Stress Tensor *****************
 *  x     {size:9.6f}      0.000000      0.000000  *
 *  y      0.000000      0.000000      0.000000  *
 *  z      0.000000      0.000000      0.000000  *
 *                                               *
 *  Pressure:    0.1000                          *
"""


def step(x, energy, more=""):
    return coordinates(x) + f"Final energy =  {energy:.9f}     eV\n" + more + derivatives(x)


ITERATION = " Starting DMD iteration          1 ...\n"
STEPS = ITERATION.join([step(0.3, -1), step(0.4, -2), step(0.5, -3)])
DAMPED = START + STEPS + " DMD: Final Configuration:\n" + coordinates(0.5) + derivatives(0.5) + DONE


def read(folder, text):
    (folder / "run.castep").write_text(text)
    return list(Structures(folder))


def test_a_relaxation_by_damped_dynamics_gives_each_step_once(tmp_path, messages):
    samples = read(tmp_path, DAMPED)
    found = [[each.energy.item(), each.pos[0, 0], each.forces[0, 0], each.stress.max() / GPa] for each in samples]
    np.testing.assert_allclose(found, [[-1, 1.2, 0.3, 0.3], [-2, 1.6, 0.4, 0.4], [-3, 2, 0.5, 0.5]], atol=1e-6)
    assert samples[0].atomic_numbers.tolist() == [8, 22] and samples[0].fixed.tolist() == [False, True]
    assert not messages.warnings


@pytest.mark.parametrize(
    ("more", "energy"),
    [
        ("Dispersion corrected final energy* =  -1.500000000     eV\n", -1.5),
        ("Final free energy (E-TS)    =  -1.5     eV\nNB est. 0K energy (E-0.5TS)      =  -1.25     eV\n", -1.25),
    ],
)
def test_the_energy_includes_dispersion_and_is_extrapolated_for_a_metal(tmp_path, more, energy):
    (sample,) = read(tmp_path, START + step(0.3, -1, more) + DONE)
    assert float(sample.energy) == energy


def test_the_estimate_for_the_first_guess_is_no_energy(tmp_path, messages):
    estimate = "NB est. 0K energy (E-0.5TS)      =  {}     eV\n".format
    steps = [step(x, -1, estimate(-x)).replace("Final energy", estimate(102.5) + "Final energy") for x in (0.25, 0.5)]
    samples = read(tmp_path, START + ITERATION.join(steps) + DONE)
    assert [float(each.energy) for each in samples] == [-0.25, -0.5] and not messages.warnings


def test_the_trajectory_beside_an_output_is_not_read_again(tmp_path, messages):
    (tmp_path / "run.geom").write_text(" BEGIN header\n\n END header\n")
    assert len(read(tmp_path, DAMPED)) == 3 and not messages.warnings
    assert len(read(tmp_path, DAMPED.replace(derivatives(0.3), ""))) == 3
    assert "Its .geom or .md file has them" in messages.text


def test_of_appended_runs_the_last_is_read_also_if_it_is_cut(tmp_path, messages):
    samples = read(tmp_path, START + step(0.2, -9) + DONE + START + STEPS[:-300])
    assert [float(each.energy) for each in samples] == [-1, -2]
    assert "only the last is read" in messages.text and "it has 2 complete frames" in messages.text


def test_other_units_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"run\.castep.*output energy unit : Ha"):
        read(tmp_path, DAMPED.replace(": eV", ": Ha"))


def test_a_run_with_a_pair_potential_is_refused(tmp_path):
    with pytest.raises(UserError, match="uses a pair potential"):
        read(tmp_path, START + "   ******     PairParams     ******\n" + STEPS + DONE)


def test_no_mutation_changes_a_frame_in_silence(tmp_path, messages):
    (tmp_path / "run.castep").write_text(DAMPED)
    assert_no_silent_change(tmp_path / "run.castep", tmp_path, messages)
