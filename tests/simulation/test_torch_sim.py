"""TorchSim needs Python 3.12, so these run only where `nnet[torchsim]` is installed."""

import ase.build
import numpy as np
import pytest
import torch
from force_fields import BUILDERS, GAUNT, force_field, perturbed
from generated_labels import charged_clusters
from structures import rattled_crystals

import nnet

torch_sim = pytest.importorskip("torch_sim", reason="TorchSim is not installed; it needs Python 3.12")
CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["GauntNet-degree_three", "Equiformer-degree_two"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_validator_passes(name, dtype):
    from torch_sim.models.interface import validate_model_outputs

    validate_model_outputs(nnet.TorchSimModel(force_field(BUILDERS[name], "gradient"), dtype=dtype), CPU, dtype)


def test_a_batch_gives_the_calculators_results_and_relaxes():
    models = [force_field(BUILDERS["GauntNet-degree_three"], "gradient") for _ in range(2)]
    structures = [*rattled_crystals(2), ase.build.bulk("Mg")]
    model, calculator = nnet.TorchSimModel(models), nnet.Calculator(models)
    outputs = model(torch_sim.initialize_state(structures, CPU, torch.float64))
    for name in ("energy", "forces", "energy_std", "forces_std"):
        expected = [np.atleast_1d(calculator.get_property(name, atoms)) for atoms in structures]
        np.testing.assert_allclose(outputs[name], np.concatenate(expected), atol=1e-10)
    structures[2].calc = calculator
    np.testing.assert_allclose(outputs["stress"][2], structures[2].get_stress(voigt=False), atol=1e-10)
    relaxed = torch_sim.optimize(structures[:2], model, optimizer=torch_sim.Optimizer.fire, max_steps=10)
    assert (relaxed.energy < outputs["energy"][:2]).all()


def test_an_input_comes_from_the_state():
    trained = nnet.models.ForceField(nnet.networks.GauntNet(**GAUNT), extra_inputs=["charge"]).double()
    trained.fit(clusters := charged_clusters(5), max_steps=1)
    model = nnet.TorchSimModel(perturbed(trained))
    with pytest.raises(nnet.UserError, match="no 'charge'"):
        model(torch_sim.io.atoms_to_state(clusters, CPU, torch.float64))
    state = torch_sim.io.atoms_to_state(clusters, CPU, torch.float64, system_extras_map={"charge": "charge"})
    np.testing.assert_allclose(model(state)["energy"], [row["energy"] for row in trained.predict(clusters)])
