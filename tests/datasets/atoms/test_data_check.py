"""What the data check says of weights, charges, signs and units of length. All the files are generated."""

from pathlib import Path

import ase.build
import ase.io
import numpy as np
import pytest
from structures import rattled_crystals, with_labels

import nnet
from nnet import UserError
from nnet.datasets import Calculations, Structures

CASES = Path(__file__).parent / "cases/checks"
REQUIRED = ["energy", "forces"]


def potential(cutoff=4.0):
    network = nnet.networks.SchNet(channels=4, filters=4, blocks=1, basis_size=4, cutoff=cutoff)
    return nnet.models.ForceField(network, stress_weight=1)


@pytest.mark.parametrize(("name", "words"), [("energy", "20 of 40 energies"), ("stress", "20 of 40 stresses")])
def test_placeholders_of_weight_zero_are_no_finding_and_do_not_count(messages, name, words):
    potential().prepare(Calculations(CASES / f"zero_weight_{name}.xyz").training)
    assert f"{words} count" in messages.text and "no findings" in messages.text and not messages.warnings


def test_a_label_of_weight_zero_may_be_absent_or_not_finite(tmp_path, messages):
    frames = rattled_crystals(12)
    del frames[1].calc.results["energy"]
    frames[2].calc.results["energy"] = np.nan
    frames[3].calc.results["forces"][:] = 0
    frames[1].info = frames[2].info = {"config_energy_weight": 0}
    frames[3].info = {"config_forces_weight": 0}
    ase.io.write(tmp_path / "a.xyz", frames)
    Calculations(tmp_path).check(REQUIRED)
    assert "no findings" in messages.text
    kept = Calculations(tmp_path, drop=True)
    assert len(kept.training) + len(kept.validation) == 12


@pytest.mark.parametrize(("atoms", "edge"), [(12_000, 30), (7, 0.11)])
def test_a_frame_of_impossible_density_is_named(tmp_path, atoms, edge):
    crowded = ase.Atoms([29] * atoms, np.linspace(0, 0.09, 3 * atoms).reshape(atoms, 3), cell=[edge] * 3, pbc=True)
    ase.io.write(tmp_path / "a.xyz", [*rattled_crystals(12), crowded])
    with pytest.raises(UserError, match=r"a\.xyz, frame 12: each atom has about .* the limit is 10,000"):
        Calculations(tmp_path).check([])


def test_varying_charge_and_spin_are_reported(messages):
    Calculations(CASES / "mixed_charges.xyz").check(REQUIRED)
    (warning,) = messages.warnings
    assert "charge and spin vary" in warning and "charge 1: 20 of 40" in warning and "spin 2: 20 of 40" in warning


def test_one_state_is_no_finding_even_with_a_wavering_moment_and_an_isolated_atom(tmp_path, messages):
    frames = [*rattled_crystals(6), with_labels(ase.Atoms("Cu"))]
    for atoms, spin in zip(frames, [0, 0.02, -0.01, 0.1, 0, 0, 1], strict=True):
        atoms.info = {"spin": spin}
    frames[0].info["charge"] = 0
    ase.io.write(tmp_path / "a.xyz", frames)
    Structures(tmp_path).check_data(REQUIRED)
    assert "no findings" in messages.text


def test_a_flipped_stress_is_found_among_cells_of_many_volumes(messages):
    Calculations(CASES / "stress_flipped.xyz", units="-eV/Ang^3").check(REQUIRED)
    assert "no findings" in messages.text
    Calculations(CASES / "stress_flipped.xyz").check(REQUIRED)
    (warning,) = messages.warnings
    assert "some stresses disagree" in warning and "the sign is opposite if the forces are right" in warning


@pytest.mark.parametrize("drop", [False, True])
def test_lengths_in_nm_stop_the_run(drop):
    with pytest.raises(UserError, match=r"too small for Å: .*lengths_in_nm\.xyz, frame \d.* pass units=nm"):
        potential().prepare(Calculations(CASES / "lengths_in_nm.xyz", drop=drop).training)
    Calculations(CASES / "lengths_in_nm.xyz", units="nm", drop=drop).check(REQUIRED)


def test_molecules_in_nm_are_found_and_dimers_that_teach_repulsion_are_not(tmp_path):
    dimers = [with_labels(ase.Atoms("Cu2", [(0, 0, 0), (0, 0, z)])) for z in (0.3, 0.35, 0.4)]
    ase.io.write(tmp_path / "dimers.xyz", dimers)
    Calculations(train=tmp_path / "dimers.xyz", val=tmp_path / "dimers.xyz").check([])
    ethanol = ase.build.molecule("CH3CH2OH")
    ethanol.positions /= 10
    ase.io.write(tmp_path / "ethanol.xyz", ethanol)
    with pytest.raises(UserError, match="units=nm"):
        Calculations(train=tmp_path / "ethanol.xyz", val=tmp_path / "ethanol.xyz").check([])


def test_a_plain_dataset_is_only_warned_and_never_told_to_drop(tmp_path, messages):
    frames = rattled_crystals(6)
    frames[1].positions[1] = frames[1].positions[0]
    frames[2].calc.results["energy"] = np.nan
    del frames[3].calc.results["forces"]
    ase.io.write(tmp_path / "a.xyz", frames)
    Structures(tmp_path).check_data(REQUIRED)
    assert [f"a.xyz, frame {number}:" in each for number, each in enumerate(messages.warnings, 1)] == [True] * 3
    assert "drop" not in messages.text


def test_a_plain_dataset_in_nm_still_trains_with_a_cutoff_in_nm(messages):
    data = Structures(CASES / "lengths_in_nm.xyz")
    potential(cutoff=0.3).fit(data, epochs=1)
    assert "units=nm" in messages.warnings[0] and "Finished" in messages.text
    with pytest.raises(UserError, match=r"frame 0: each atom has about 2\d,000 neighbours within 5 Å.* units=nm"):
        potential(cutoff=5.0).fit(data, epochs=1)
