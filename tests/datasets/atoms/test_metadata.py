"""What a file states besides its labels: weights, charge, spin and units."""

import numpy as np
import pytest

from nnet.datasets.atoms.frame import make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

FORCES = [[0.5, 0, 0], [-0.5, 0, 0]]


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
