"""The calculator among other libraries' habits: torch's inference mode, and ASE's ways to take all results."""

import copy

import ase.build
import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from force_fields import NETWORKS, perturbed
from structures import rattled_crystals

import nnet


@pytest.mark.parametrize("name", NETWORKS)
def test_forces_are_the_same_in_inference_mode_even_from_a_model_loaded_in_it(name, tmp_path):
    model = nnet.models.ForceField(perturbed(next(iter(NETWORKS[name].values()))()))
    model.save(tmp_path / "model.ckpt")
    (atoms,) = rattled_crystals(1)
    outside = nnet.Calculator(model)
    with torch.inference_mode():
        loaded = nnet.load(tmp_path / "model.ckpt")
        forces = [each.get_forces(atoms) for each in (outside, nnet.Calculator(loaded))]
        forces += [each.predict(atoms)[0]["forces"] for each in (model, loaded)]
        relaxed = nnet.relax(loaded, atoms, fmax=0, steps=1)[0]
    expected = model.predict(atoms)[0]["forces"]
    assert expected.any() and np.array_equal(*forces[:2]) and all(np.array_equal(each, expected) for each in forces[2:])
    np.testing.assert_allclose(forces[0], expected, atol=1e-5)
    assert np.array_equal(relaxed.positions, nnet.relax(model, atoms, fmax=0, steps=1)[0].positions)


def test_ase_takes_all_results_of_a_committee_and_the_spreads_stay_within_reach():
    models = [nnet.models.ForceField(NETWORKS["SchNet"]["capped"]()) for _ in range(2)]
    atoms = ase.build.bulk("Cu", cubic=True)
    energies = [model.predict(atoms)[0]["energy"] for model in models]
    atoms.calc = nnet.Calculator(models)
    assert atoms.get_properties(["energy", "forces"])["energy"] == pytest.approx(np.mean(energies))
    results = atoms.calc.results
    assert SinglePointCalculator(atoms, **results).get_potential_energy() == pytest.approx(np.mean(energies))
    spreads = [each["energy_std"] for each in (results, results.copy(), copy.deepcopy(results))]
    spreads += [results.get("energy_std"), atoms.calc.get_property("energy_std", atoms)]
    assert spreads == pytest.approx([np.std(energies, ddof=1)] * 5) and "forces_std" in results
