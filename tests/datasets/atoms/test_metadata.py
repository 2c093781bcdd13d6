"""What a file states besides its labels: weights, charge, spin and units."""

import numpy as np
import pytest
from ase.units import Bohr, GPa, Ha, kcal, mol

from nnet.datasets.atoms.frame import make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

FORCES = [[0.5, 0, 0], [-0.5, 0, 0]]
KCAL = kcal / mol


def dimer(keys=None, **values):
    return make_frame([1, 1], [[0, 0, 0], [1, 0, 0]], np.eye(3) * 4, True, values, keys or LabelKeys())


@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ({}, (1, 1, 1)),
        ({"config_weight": 2, "Config_Energy_Weight": 0, "CONFIG_FORCES_WEIGHT": 0.25}, (0, 0.5, 2)),
        ({"config_virials_weight": 3}, (1, 1, 3)),
        ({"config_stress_weight": 0, "config_virials_weight": 3, "stress": np.ones(6)}, (1, 1, 0)),
        ({"config_stress_weight": 0, "config_virials_weight": 3, "REF_virials": np.ones(9)}, (1, 1, 3)),
    ],
)
def test_weights(values, weights):
    assert dimer(energy=1.5, **values).weights == weights


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, "high", True, [1, 2]])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(UserError, match=r"config_forces_weight is .* one finite number, 0 or more"):
        dimer(config_forces_weight=weight)


@pytest.mark.parametrize("name", ["{}_sigma", "config_{}_weight", "{}_std", "weight_{}"])
def test_what_is_said_about_a_label_is_no_label(name):
    about = {name.format("energy"): 0.1, name.format("force"): 0.2}
    assert dimer(**about).energy is None
    frame = dimer(REF_energy=1.5, REF_forces=FORCES, **about)
    assert (frame.energy, frame.forces.tolist()) == (1.5, FORCES)


@pytest.mark.parametrize(
    ("values", "charge", "spin"),
    [
        ({"charge": -1, "spin": 2}, -1, 2),
        ({"Total_Charge": 0, "charge": np.array([0.5, -0.5]), "Multiplicity": 3}, 0, 3),
        ({"charge": np.array([0.5, -0.5]), "spin": "polarised"}, None, None),
    ],
)
def test_charge_and_spin(values, charge, spin):
    frame = dimer(**values)
    assert (frame.charge, frame.spin) == (charge, spin)


@pytest.mark.parametrize(
    ("stated", "given", "energy", "length", "force", "warning"),
    [
        ({"energy-unit": "hartree"}, None, Ha, 1, 1, "not of the forces, which nnet reads in eV and Å"),
        ({"energy-unit": "hartree"}, "Hartree,Hartree/Bohr", Ha, 1, Ha / Bohr, None),
        ({"energy_unit": "eV"}, "kcal/mol", 1, 1, 1, "contradicts units=kcal/mol"),
        ({"Energy_Units": "Ha", "force_unit": "Ha/Bohr", "fermi_energy_unit": "Ry"}, None, Ha, 1, Ha / Bohr, None),
        ({"energy_unit": "a.u.", "length_unit": "a.u."}, None, Ha, Bohr, Ha / Bohr, "units of energy and length"),
        ({"e_unit": "kcal/mol", "f_unit": "kcal/mol/Ang", "r_unit": "Ang"}, None, KCAL, 1, KCAL, None),
        ({"units": "Hartree,Bohr"}, None, Ha, Bohr, Ha / Bohr, None),
        ({"units": "metal"}, None, 1, 1, 1, None),
        ({"unit": "K"}, None, 1, 1, 1, "unit=K names no known unit"),
        ({"energy_unit": "furlong"}, "Hartree", Ha, 1, Ha, None),
        ({"unit_cell": "primitive", "dipole_unit": "Debye", "stress_unit": "atm"}, None, 1, 1, 1, None),
    ],
)
def test_stated_units_are_used(stated, given, energy, length, force, warning):
    frame = dimer(LabelKeys(units=given), energy=2, forces=FORCES, **stated)
    assert [frame.energy, frame.positions[1, 0], frame.forces[0, 0]] == pytest.approx([2 * energy, length, force / 2])
    assert [warning in text for text in frame.warnings] == ([True] if warning else [])


def test_the_unit_of_one_key_is_not_that_of_another():
    values = {"dft_energy": 2, "dft_energy_unit": "Ry", "xtb_energy": 3, "energy_unit": "Hartree"}
    assert dimer(LabelKeys(energy="dft_energy"), **values).energy == pytest.approx(Ha)
    assert dimer(LabelKeys(energy="xtb_energy"), **values).energy == pytest.approx(3 * Ha)
    assert dimer(LabelKeys(energy="gap", is_property=True), gap=2, energy_unit="Hartree").energy == 2
    assert dimer(virial=-64 * np.eye(3), virial_unit="Ha").stress[0] == pytest.approx(Ha)
    assert dimer(stress=np.eye(3), stress_unit="GPa").stress[0] == pytest.approx(GPa)


@pytest.mark.parametrize("unit", ["furlong", "Bohr"])
def test_an_unknown_unit_is_refused(unit):
    with pytest.raises(UserError, match=f"energy_unit={unit} is no known unit of energy"):
        dimer(energy=1, energy_unit=unit)
