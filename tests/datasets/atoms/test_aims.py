"""The output of FHI-aims, on generated look-alikes."""

from pathlib import Path

import numpy as np
import pytest
from mutations import assert_no_silent_change

from nnet import UserError
from nnet.datasets import Structures

CASES = Path(__file__).parent / "cases"
START = """          Invoking FHI-aims ...
  Found relaxation constraint for atom      1: All coordinates fixed.
  | Number of atoms                   :        2
  | Number of lattice vectors         :        3
  Input geometry:
  | Unit cell:
  |        4.00000000        0.00000000        0.00000000
  |        0.00000000        5.00000000        0.00000000
  |        0.00000000        0.00000000        6.00000000
  | Atomic structure:
  |       Atom                x [A]            y [A]            z [A]
  |    1: Species Fe2        0.00000000        0.00000000        0.00000000
  |    2: Species O          1.50000000        0.00000000        0.00000000
"""
DONE = "          Have a nice day.\n"


def step(energy):
    return f"""
          Begin self-consistency loop: Re-initialization.
  |              Analytical stress tensor - Symmetrized               |
  |                x                y                z                |
  |  x     {energy / 100:14.8f}       0.00000000       0.00000000           |
  |  y         0.00000000       0.00200000       0.00000000           |
  |  z         0.00000000       0.00000000       0.00300000           |
  |                                                                   |
  |  Pressure:       0.00100000   [eV/A**3]                           |

  Energy and forces in a compact form:
  | Total energy uncorrected      :         {energy + 0.2:.15E} eV
  | Total energy corrected        :         {energy + 0.1:.15E} eV  <-- do not rely on this value
  | Electronic free energy        :         {energy:.15E} eV
  Total atomic forces (unitary forces cleaned) [eV/Ang]:
  |   1          0.000000000000000E+00          0.000000000000000E+00          0.000000000000000E+00
  |   2         {energy / 10:.15E}          0.000000000000000E+00          0.000000000000000E+00
"""


def updated(x):
    return f"""
  Updated atomic structure:
                         x [A]             y [A]             z [A]
  lattice_vector         {x + 3:.8f}        0.00000000        0.00000000
  lattice_vector         0.00000000        5.00000000        0.00000000
  lattice_vector         0.00000000        0.00000000        6.00000000

            atom         0.00000000        0.00000000        0.00000000  Fe2
            atom         {x:.8f}        0.00000000        0.00000000  O

  Fractional coordinates:
       atom_frac         0.00000000        0.00000000        0.00000000  Fe2
"""


RELAX = START + step(-1) + updated(1.6) + step(-2) + updated(1.7) + step(-3) + DONE


def read(folder, text):
    (folder / "run.txt").write_text(text)
    return list(Structures(folder / "run.txt"))


@pytest.mark.parametrize(("case", "frames", "warnings"), [("aims_periodic_md", 4, 0), ("aims_running", 3, 1)])
def test_dynamics_keeps_its_cell_and_a_cut_run_its_whole_frames(case, frames, warnings, messages):
    data = list(Structures(CASES / case))
    expected = [0.156397, 0.452065, 0.073655, 0.216003][:frames]
    assert [float(sample.energy) for sample in data] == pytest.approx(expected, abs=1e-6)
    for sample in data:
        assert sample.pbc.all()
        np.testing.assert_allclose(sample.cell.reshape(3, 3), 3.6 * np.eye(3), atol=1e-6)
    np.testing.assert_allclose(data[1].pos[0], [0.11399754, 0.28249667, 0.20032712], atol=1e-6)
    assert len(messages.warnings) == warnings


def test_a_relaxation_pairs_each_structure_with_the_free_energy_after_it(tmp_path):
    samples = read(tmp_path, RELAX)
    found = [[each.energy.item(), each.pos[1, 0], each.cell.ravel()[0], each.stress.min()] for each in samples]
    np.testing.assert_allclose(found, [[-1, 1.5, 4, -0.01], [-2, 1.6, 4.6, -0.02], [-3, 1.7, 4.7, -0.03]], atol=1e-6)
    assert samples[2].atomic_numbers.tolist() == [26, 8] and samples[2].fixed.tolist() == [True, False]


def test_results_before_the_mixer_restarts_are_replaced(tmp_path, messages):
    again = "  Self-consistency cycle not yet converged - restarting mixer to attempt better convergence.\n"
    (sample,) = read(tmp_path, START + step(-9).replace("  Energy and", again + "  Energy and") + step(-1) + DONE)
    assert float(sample.energy) == -1 and not messages.warnings


def test_an_scf_that_did_not_converge_is_named(tmp_path, messages):
    failed = "  Begin self-consistency loop\n * WARNING! SELF-CONSISTENCY CYCLE DID NOT CONVERGE\n"
    assert len(read(tmp_path, START + step(-1) + updated(1.6) + failed)) == 1
    assert "SCF did not converge" in messages.text


def test_ghost_atoms_are_refused(tmp_path):
    with pytest.raises(UserError, match="ghost atoms"):
        read(tmp_path, RELAX.replace("  Input geometry", "  empty 1.5 0.0 0.0 O\n  Input geometry"))


def test_no_mutation_of_a_relaxation_changes_a_frame_in_silence(tmp_path, messages):
    (tmp_path / "aims.out").write_text(RELAX)
    assert_no_silent_change(tmp_path / "aims.out", tmp_path, messages)


def test_no_mutation_of_dynamics_changes_a_frame_in_silence(tmp_path, messages):
    assert_no_silent_change(CASES / "aims_periodic_md/aims.out", tmp_path, messages)
