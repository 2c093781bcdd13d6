"""The output of pw.x, on generated look-alikes."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from mutations import assert_no_silent_change

from nnet import UserError
from nnet.datasets import Structures
from nnet.datasets.atoms.formats.dft import espresso
from nnet.datasets.atoms.labels import LabelKeys

CASES = Path(__file__).parent / "cases"
RY, BOHR = 13.605692, 0.52917721
ALAT = 10 * BOHR
DONE = "   JOB DONE.\n"


def summary(x=0.25, size=1.0, labels=("Fe1", "O"), electrons="14.00"):
    return f"""
     number of atoms/cell      =            2
     number of electrons       =        {electrons}
     scf convergence threshold =      1.0E-06
     force convergence threshold =    1.0E-03
     celldm(1)=  10.000000  celldm(2)=   0.000000  celldm(3)=   0.000000

     crystal axes: (cart. coord. in units of alat)
               a(1) = ( {size:10.6f}   0.000000   0.000000 )
               a(2) = (   0.500000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   2.000000 )

     atomic species   valence    mass     pseudopotential
        {labels[0]}            8.00    55.84500     Fe( 1.00)
        {labels[1]}              6.00    15.99940     O ( 1.00)

     site n.     atom                  positions (alat units)
         1           {labels[0]} tau(   1) = (   0.0000000   0.0000000   0.0000000  )
         2           {labels[1]}   tau(   2) = ( {x:11.7f}   0.0000000   0.0000000  )
"""


def start(**options):
    return "\n     Program PWSCF v.7.2 starts on  1Jan2025 at  0: 0: 0\n" + summary(**options)


def scf(energy, accuracy="0.00000002"):
    return f"""
     iteration #  1     ecut=    40.00 Ry     beta= 0.70
     End of self-consistent calculation

!    total energy              = {energy:16.8f} Ry
     estimated scf accuracy    <       {accuracy} Ry

     convergence has been achieved in   6 iterations
"""


def derivatives(size):
    return f"""
     Forces acting on atoms (cartesian axes, Ry/au):

     atom    1 type  1   force = {size:14.8f}    0.00000000    0.00000000
     atom    2 type  2   force = {-size:14.8f}    0.00000000    0.00000000
     The non-local contrib.  to forces
     atom    1 type  1   force =     9.00000000    9.00000000    9.00000000
     atom    2 type  2   force =     9.00000000    9.00000000    9.00000000

     Computing stress (Cartesian axis) and pressure

          total   stress  (Ry/bohr**3)                   (kbar)     P=       10.00
{size:13.8f}   0.00000000   0.00000000     ***********        0.00        0.00
   0.00000000   0.00020000   0.00010000            0.00       29.42       14.71
   0.00000000   0.00010000   0.00030000            0.00       14.71       44.13
"""


def step(energy):
    return scf(energy) + derivatives(-energy / 100)


def cell(size, unit="alat= 10.00000000", scale=1):
    rows = np.array([[size, 0, 0], [0.5, 1, 0], [0, 0, 2]]) * scale
    table = "".join(f"{x:14.9f}{y:14.9f}{z:14.9f}\n" for x, y, z in rows)
    return f"\n     new unit-cell volume =   2000.00000 a.u.^3\n\nCELL_PARAMETERS ({unit})\n{table}"


def positions(x, unit="alat", if_pos=("", "")):
    return f"""
ATOMIC_POSITIONS ({unit})
Fe1      0.0000000000   0.0000000000   0.0000000000 {if_pos[0]}
O        {x:.10f}   0.0000000000   0.0000000000 {if_pos[1]}

"""


RELAX = start() + step(-1) + cell(1.1) + positions(0.3) + step(-2) + cell(1.2) + positions(0.35) + step(-3)


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / f"{len(list(tmp_path.glob('*.out')))}.out"
        path.write_text(text)
        return list(Structures(path))

    return read


def energies(samples):
    return [round(float(sample.energy) / RY, 5) for sample in samples]


@pytest.mark.parametrize("case", ["espresso_hybrid", "espresso_iprint", "espresso_hubbard"])
def test_the_energy_is_the_one_that_belongs_to_the_forces(case, messages):
    (sample,) = Structures(CASES / case)
    assert float(sample.energy) == pytest.approx(0.156397, abs=1e-6)
    np.testing.assert_allclose(sample.forces[0], [-0.044505, -0.347898, -0.552653], atol=1e-6)
    assert not messages.warnings


def test_an_scf_that_did_not_converge_costs_only_its_step(messages):
    data = Structures(CASES / "espresso_scf_failed")
    assert len(data) == 6 and float(data[0].energy) == pytest.approx(0.035768, abs=1e-6)
    assert "stopped/pw.out: a step whose SCF did not converge" in messages.text


@pytest.mark.parametrize(
    ("position_unit", "x", "cell_unit", "scale"),
    [
        ("alat", 0.3, "alat= 10.00000000", 1),
        ("bohr", 3, "bohr", 10),
        ("angstrom", 3 * BOHR, "angstrom", ALAT),
        ("crystal", 0.25, "alat", 1),
    ],
)
def test_every_unit_gives_the_same_structure(read, position_unit, x, cell_unit, scale):
    _, sample = read(start() + step(-1) + cell(1.2, cell_unit, scale) + positions(x, position_unit) + step(-2) + DONE)
    assert sample.atomic_numbers.tolist() == [26, 8]
    np.testing.assert_allclose(sample.pos[1], [0.3 * ALAT, 0, 0], atol=1e-6)
    np.testing.assert_allclose(sample.cell.reshape(3, 3)[:2], ALAT * np.array([[1.2, 0, 0], [0.5, 1, 0]]), atol=1e-6)
    np.testing.assert_allclose(sample.forces[0], [0.02 * RY / BOHR, 0, 0], atol=1e-6)


def test_the_stress_has_the_sign_of_ase_and_the_final_scf_is_a_frame(read, messages):
    final = cell(1.25) + positions(0.36123456) + summary(0.3612346, 1.25) + step(-4)
    samples = read(RELAX + final + DONE)
    assert energies(samples) == [-1, -2, -3, -4] and not messages.warnings
    assert float(samples[3].pos[1, 0]) == pytest.approx(0.36123456 * ALAT, abs=1e-6)
    assert float(samples[0].stress.min()) == pytest.approx(-0.01 * RY / BOHR**3, rel=1e-5)


def test_only_atoms_held_along_all_axes_are_fixed(read):
    _, sample = read(start() + step(-1) + positions(0.3, if_pos=("0 0 0", "1 0 0")) + step(-2) + DONE)
    assert sample.fixed.tolist() == [True, False]


def test_each_of_several_runs_has_its_own_structure(read, messages):
    phonons = "     Program PHONON v.7.2 starts on  1Jan2025\n" + step(-9) + DONE
    samples = read(start() + step(-1) + positions(0.3) + scf(-2) + start(x=0.4) + step(-3) + DONE + phonons)
    assert energies(samples) == [-1, -3] and float(samples[1].pos[1, 0]) == pytest.approx(0.4 * ALAT)
    assert len(messages.warnings) == 1 and "a run before the file's last did not finish" in messages.text


def test_a_restart_that_replaces_the_printed_positions_loses_its_first_step(read, messages):
    restart = "     Atomic positions from file used, from input discarded\n"
    assert energies(read(start() + restart + step(-1) + positions(0.3) + step(-2) + DONE)) == [-2]
    assert "positions pw.x did not print" in messages.text
    assert energies(read(start().replace("\n\n", "\n" + restart, 1) + step(-1) + DONE)) == [-1]


def test_a_hybrid_that_was_stopped_has_no_energy(read, messages):
    stopped = "     EXX: now go back to refine exchange calculation\n     Calculation (EXX) stopped after iteration\n"
    assert energies(read(start() + step(-1) + positions(0.3) + scf(-2) + stopped + DONE)) == [-1]
    assert "did not finish; it has 1 complete frame" in messages.text


def test_energies_of_unprinted_structures_are_refused(read):
    with pytest.raises(UserError, match="QEHeat"):
        read(start() + scf(-1) + scf(-2) + DONE)


def test_a_run_of_version_4_ends_with_its_timings(read, messages):
    assert energies(read(start() + scf(-1) + "     PWSCF        :     2.78s CPU time,    3.31s wall time\n")) == [-1]
    assert not messages.warnings


def test_a_bands_run_is_left_out_of_a_folder_by_name(tmp_path, messages):
    (tmp_path / "scf.out").write_text(start() + scf(-1) + DONE.rstrip())
    (tmp_path / "bands.out").write_text(start() + "     End of band structure calculation\n" + DONE)
    assert energies(Structures(tmp_path)) == [-1]
    assert len(messages.warnings) == 1 and "bands.out: a bands or nscf run" in messages.text


def test_the_pseudopotential_decides_the_element(read, messages):
    (sample,) = read(start(labels=("Fe1", "Os")) + step(-1) + DONE)
    assert sample.atomic_numbers.tolist() == [26, 8] and "'Os' is read as O" in messages.text


def test_charge_spin_and_an_scf_that_was_only_called_converged_are_kept(tmp_path):
    text = start(electrons="13.00 (up:   8.00, down:   5.00)") + step(-1) + positions(0.3) + scf(-2, "0.00300000")
    (tmp_path / "pw.out").write_text(text + derivatives(0.1) + DONE)
    frames = list(espresso.read_output(tmp_path / "pw.out", LabelKeys()))
    assert [(each.charge, each.spin, each.unconverged) for each in frames] == [(1, 4, False), (1, 4, True)]


def test_a_cut_compressed_run_gives_its_whole_frames(tmp_path, messages):
    (tmp_path / "pw.out.gz").write_bytes(gzip.compress(RELAX[:-40].encode()))
    assert energies(Structures(tmp_path)) == [-1, -2] and "it has 2 complete frames" in messages.text


def test_no_mutation_changes_a_frame_in_silence(tmp_path, messages):
    (tmp_path / "pw.out").write_text(RELAX + DONE)
    assert_no_silent_change(tmp_path / "pw.out", tmp_path, messages)
