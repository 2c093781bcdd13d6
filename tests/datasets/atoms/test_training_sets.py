"""The training sets of VASP, MTP, n2p2 and DeePMD-kit, on generated look-alikes."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from mutations import assert_no_silent_change
from structures import rattled_crystals
from vasp_runs import write_run

from nnet import UserError
from nnet.datasets import Structures

CASES = Path(__file__).parent / "cases"
ML_AB, CFG, N2P2 = ((CASES / name).read_text() for name in ("ml_ab/ML_AB", "mtp/train.cfg", "n2p2_folder/input.data"))


def write(folder, **texts):
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / name.replace("__", ".")).write_text(text)
    return folder


def assert_is_copper(sample, stress=True):
    assert sample.atomic_numbers.tolist() == [29] * 4 and sample.pbc.all()
    assert sample.energy.item() == pytest.approx(0.156397, abs=1e-6)
    np.testing.assert_allclose(sample.cell[0], 3.6 * np.eye(3), atol=1e-6)
    np.testing.assert_allclose(sample.pos[0], [0.310058, 0.289432, 0.351234], atol=1e-6)
    np.testing.assert_allclose(sample.forces[0], [-0.044505, -0.347898, -0.552653], atol=1e-6)
    if stress:
        expected = [-0.010419, -0.006177, -0.007705, 0.002227, 0.002915, -0.006340]
        np.testing.assert_allclose(sample.stress[0], expected, atol=1e-6)


def two_configurations():
    start = ML_AB.index("     Configuration num.")
    second = ML_AB[start:].replace("0.156", "0.256").replace("Cu 4", "Cu1 3\nAu 1").replace("\nCu\n", "\nForces\n")
    return ML_AB.replace("\n1\n", "\n2\n", 1) + "*" * 50 + "\n" + second


def test_ml_ab_has_vasps_sign_of_stress(tmp_path, messages):
    (sample,) = Structures(CASES / "ml_ab")
    assert_is_copper(sample)
    first, second = Structures(write(tmp_path, ML_AB=ML_AB, ML_ABN=two_configurations()) / "ML_ABN")
    assert_is_copper(first)
    assert second.atomic_numbers.tolist() == [29, 29, 29, 79] and not messages.warnings
    assert len(Structures(tmp_path)) == 2  # ML_ABN continues ML_AB


def test_ml_ab_that_was_cut_says_so(tmp_path, messages):
    write(tmp_path, between=ML_AB.replace("\n1\n", "\n2\n", 1), inside=ML_AB[:-3])
    assert len(Structures(tmp_path / "between")) == 1 and "counts 2 configurations, but it has 1" in messages.text
    with pytest.raises(UserError, match="frame 0: the file seems to end inside a number"):
        len(Structures(tmp_path / "inside"))


def test_training_sets_beside_a_vasp_run_are_not_read_twice(tmp_path):
    write_run(tmp_path / "run", rattled_crystals(2))
    assert len(Structures(write(tmp_path / "run", ML_ABN=ML_AB, train__cfg=CFG, input__data=N2P2))) == 2


def test_a_cfg_takes_its_elements_from_a_type_map(tmp_path):
    with pytest.raises(UserError, match=r"train.cfg: an MTP cfg file does not say .* Write a type_map.raw beside it"):
        len(Structures(write(tmp_path, train__cfg=CFG)))
    (sample,) = Structures(write(tmp_path, type_map__raw="Cu\n"))
    assert_is_copper(sample)
    assert Structures(write(tmp_path, type_map__raw="Au\nCu\n"))[0].atomic_numbers.tolist() == [79] * 4


def test_mlips_old_layout_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"MLIP's old layout.*mlp convert-cfg"):
        len(Structures(write(tmp_path, old__cfg="BEGIN\nSize\t1\nAtomPos\n0 0 0\nEND\n")))


def test_a_cfg_names_its_columns(tmp_path, messages):
    fractional = """BEGIN_CFG\n Size 1\n SuperCell\n 2 0 0\n 1 2 0\n 0 0 2
        AtomData: fx fy fz direct_x direct_y direct_z type\n 1 2 3 0.5 0.5 0 1
        Energy -1.5\n PlusStress: xy xx yy zz yz xz\n 48 8 16 24 32 40\n Feature EFS_by\tMTP10\nEND_CFG\n"""
    molecule = "BEGIN_CFG\nSize\n1\nAtomData: cartes_x cartes_y cartes_z\n1 2 3\nStress: xx\n1\nEND_CFG"
    first, second = Structures(write(tmp_path, a__cfg=fractional + molecule, type_map__raw="H O"))
    assert (first.atomic_numbers.item(), first.energy.item()) == (8, -1.5)
    assert (first.pos.tolist(), first.forces.tolist()) == ([[1.5, 1, 0]], [[1, 2, 3]])
    np.testing.assert_allclose(first.stress[0], -np.arange(1, 7))
    assert not second.pbc.any() and not {"energy", "forces", "stress"} & set(second.keys())
    assert "an MTP predicted" in messages.text and "'Stress:' and 'Virial:' are not read" in messages.text


def test_n2p2_is_found_by_its_content_and_has_the_bits_that_ase_reads(tmp_path, messages):
    (sample,) = Structures(write(tmp_path, input__data__water=N2P2))
    assert_is_copper(sample, stress=False)
    assert "Hartree and Bohr are assumed" in messages.text
    atoms = ase.io.read(CASES / "n2p2_folder/input.data", format="runnerdata")
    assert sample.energy.item() == atoms.get_potential_energy()
    assert (sample.forces.numpy() == atoms.get_forces().astype(np.float32)).all()
    assert (sample.pos.numpy() == atoms.positions.astype(np.float32)).all()


def test_n2p2_takes_the_units_that_are_given(messages):
    assert_is_copper(Structures(CASES / "n2p2_folder", units="Hartree,Bohr")[0], stress=False)
    sample = Structures(CASES / "n2p2_folder", units="eV,Ang")[0]
    assert sample.energy.item() == 0.0057474698 and sample.cell[0, 0, 0] == pytest.approx(6.80301405)
    assert not messages.warnings


def test_n2p2_guesses_no_unit_that_is_left_out():
    assert_is_copper(Structures(CASES / "n2p2_folder", units="-kbar")[0], stress=False)
    for units in ("Hartree", "Ang"):
        with pytest.raises(UserError, match=r"input\.data: .* both energy and length"):
            len(Structures(CASES / "n2p2_folder", units=units))


def test_n2p2s_own_copies_are_left_out_and_runner_2_names_its_columns(tmp_path):
    text = "# RuNNer 2\nbegin position(3) element forces(3) charges\natom 1 2 3 H 4 5 6 7\nenergy 8\nend\n"
    text += "begin set=test\natom 1 2 3 H 0 0 4 5 6\nenergy 8\nend"
    samples = Structures(write(tmp_path, input__data=text, train__data=text, output__data=text), units="eV,Ang")
    assert [each.forces.tolist() for each in samples] == 2 * [[[4, 5, 6]]]


@pytest.fixture
def system(tmp_path):
    crystals = rattled_crystals(3, symbols="Cu3Au")
    folder = write(tmp_path / "system", type__raw="1.0\n1.0\n1.0\n0.0\n", type_map__raw="Au Cu1 unused")
    np.savetxt(folder / "coord.raw", [atoms.positions.ravel() for atoms in crystals])
    np.savetxt(folder / "box.raw", [atoms.cell.array.ravel() for atoms in crystals])
    np.savetxt(folder / "energy.raw", [atoms.get_potential_energy() for atoms in crystals])
    np.savetxt(folder / "force.raw", [atoms.get_forces().ravel() for atoms in crystals])
    return folder


def test_deepmd_names_what_it_does_not_use_or_must_guess(system, messages):
    assert Structures(system)[0].atomic_numbers.tolist() == [29, 29, 29, 79] and not messages.warnings
    assert len(Structures(write(system, fparam__raw="1\n2\n3\n", bonds__raw="0 1\n", type_map__raw="HO Cu"))) == 3
    for text in ("trains with 'fparam'", "'bonds' has no row for each frame", "taken for the chemical symbol Ho"):
        assert text in messages.text


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("energy.raw", lambda text: text[:-5], "energy.raw: the file ends inside a number"),
        ("force.raw", lambda text: "fx fy fz\n" + text, "force.raw: expected numbers, but found 'fx fy fz'"),
        ("box.raw", lambda text: "0 " * 27, "it has no box"),
        ("type_map.raw", lambda text: "OW HW", "type_map.raw has 'HW'"),
    ],
)
def test_a_fault_in_a_deepmd_system_is_named(system, name, change, message):
    (system / name).write_text(change((system / name).read_text()))
    with pytest.raises(UserError, match=message):
        len(Structures(system))


@pytest.mark.parametrize("name", ["coord.raw", "energy.raw"])
def test_no_damage_changes_a_deepmd_system_in_silence(system, tmp_path, messages, name):
    assert_no_silent_change(system, tmp_path, messages, file=name, rounds=40)


def test_no_damage_changes_an_ml_ab_in_silence(tmp_path, messages):
    assert_no_silent_change(write(tmp_path, ML_AB=two_configurations()) / "ML_AB", tmp_path, messages)


def test_no_damage_changes_a_cfg_in_silence(tmp_path, messages):
    folder = write(tmp_path / "mtp", train__cfg=CFG + CFG.replace("0.156", "0.256"), type_map__raw="Cu")
    assert_no_silent_change(folder, tmp_path, messages, file="train.cfg")


def test_no_damage_changes_an_n2p2_file_in_silence(tmp_path, messages):
    path = write(tmp_path, input__data=N2P2 + N2P2.replace("0.0057", "0.0067")) / "input.data"
    assert_no_silent_change(path, tmp_path, messages, uncounted="atom ", units="Hartree,Bohr")
