import ase.build
import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

import nnet
from nnet.datasets import Structures
from nnet.models import ForceField


def strained_copper(count):
    random, crystals = np.random.default_rng(0), []
    for _ in range(count):
        atoms = ase.build.bulk("Cu", a=3.6)
        atoms.set_cell(atoms.cell.array @ (np.eye(3) + random.normal(scale=0.03, size=(3, 3))))
        atoms.calc = EMT()
        labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces(), "stress": atoms.get_stress()}
        atoms.calc = SinglePointCalculator(atoms, **labels)
        crystals.append(atoms)
    return crystals


def model_of(forces, denoising=None, **arguments):
    widths = dict.fromkeys(("channels", "attention_channels", "logit_channels", "feed_forward_channels"), 8)
    heads = dict.fromkeys(("force_head", "stress_head"), forces == "direct") | {"denoising_head": bool(denoising)}
    network = nnet.networks.EquiformerV3(
        **widths, **heads, blocks=1, max_degree=2, max_order=1, heads=2, edge_channels=16, basis_size=24, cutoff=3.4
    )
    return ForceField(network, forces=forces, denoising=denoising, **arguments)


def dataset(folder, structures):
    ase.io.write(folder / "copper.extxyz", structures)
    return Structures(folder / "copper.extxyz", batch_size=8, shuffle=True)


@pytest.mark.parametrize("forces", [pytest.param("direct", marks=pytest.mark.slow), "gradient"])
def test_stress_is_learnt_from_its_labels_alone(tmp_path, forces):
    crystals = dataset(tmp_path, strained_copper(32))
    training = {"optimizer": nnet.AdamW(lr=1e-2), "schedule": nnet.WarmupCosine()}
    model = model_of(forces, energy_weight=0, force_weight=0, stress_weight=1, **training)
    scores = model.fit(crystals, crystals, epochs=30, eval_period_epoch=30)["val"]
    assert scores["stress_mae"] < 0.5 * scores["baseline_stress_mae"]


@pytest.mark.parametrize("forces", ["direct", "gradient"])
def test_only_labelled_crystals_count(tmp_path, forces):
    structures = strained_copper(5)
    del structures[0].calc.results["stress"]
    structures[1].pbc[2] = False
    model = model_of(forces, stress_weight=3)
    scores = model.evaluate(dataset(tmp_path, structures))
    errors = [
        result["stress"] - atoms.calc.results["stress"]
        for atoms, result in zip(structures[2:], model.predict(structures[2:]), strict=True)
    ]
    expected = (np.abs(errors) @ [1, 1, 1, 2, 2, 2]).mean() / 9
    assert scores["stress_mae"] == pytest.approx(expected, rel=1e-4)
    assert scores["loss_stress"] == pytest.approx(3 * expected, rel=1e-4)


def test_a_noised_structure_has_no_stress_to_learn(tmp_path):
    crystals = [atoms.repeat(2) for atoms in strained_copper(12)]
    for atoms in crystals:
        atoms.calc = SinglePointCalculator(atoms, energy=0.0, forces=np.ones((8, 3)), stress=np.ones(6))
    np.random.seed(0)  # noqa: NPY002
    model = model_of("direct", nnet.models.DeNS(), stress_weight=1)
    batch = model.collate(list(map(model.preprocess, dataset(tmp_path, crystals))), None)
    noised = batch.graph.noised.atoms.view(12, 8).any(dim=1)
    assert 0 < noised.sum() < 12 and (batch.has_stress == ~noised).all()


def test_a_stress_weight_needs_a_stress_to_predict_and_says_if_there_is_none_to_learn(slabs, messages):
    with pytest.raises(nnet.UserError, match="stress_head=True"):
        model_of(None, stress_weight=1)
    model_of("gradient", stress_weight=1).prepare(Structures(slabs / "train"))
    assert "0 of 23 structures have a stress to learn" in messages.text
