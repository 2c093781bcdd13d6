import ase
import ase.io
import numpy as np
import pytest
import torch
from structures import labelled_slabs, tiny_equiformer
from torch_geometric.data import Batch

import nnet
from nnet import UserError
from nnet.datasets import Structures
from nnet.models import ForceField
from nnet.networks import AtomisticNetwork, AtomOutputs


def direct(**arguments):
    return ForceField(tiny_equiformer(force_head=True), forces="direct", **arguments)


class Replay(AtomisticNetwork):
    """Predicts the labels of given samples, in order."""

    cutoff, has_force_head = 3.0, True

    def __init__(self, samples):
        super().__init__()
        self.samples = iter(samples)
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, graph):
        batch = Batch.from_data_list([next(self.samples) for _ in range(graph.structures)])
        return AtomOutputs(batch.energy, batch.forces)


def test_s2ef_metrics_equal_the_official_evaluators(oc20):
    records = list(Structures(oc20 / "s2ef_val_20"))
    scores = ForceField(Replay(records[:-1]), forces="direct").evaluate(records[1:])
    official = {
        "samples": 19,
        "energy_mae": 0.073581,
        "forces_mae": 0.051284,
        "forces_x_mae": 0.064245,
        "forces_y_mae": 0.042314,
        "forces_z_mae": 0.047292,
        "forces_cosine": 0.796713,
        "forces_magnitude_mae": 0.069395,
        "efwt": 1 / 19,
    }
    assert {name: scores[name] for name in official} == pytest.approx(official, abs=1e-6)


def test_scores_and_baselines_follow_from_predictions_on_free_atoms(slabs):
    model, train, val = direct(energy_weight=3, force_weight=7), Structures(slabs / "train"), Structures(slabs / "val")
    val.batch_size = 3
    scores = model.set_ema(0.9).fit(train, val)["val"]

    structures = ase.io.read(slabs / "val/slabs.extxyz", ":")
    results = model.predict(structures)
    free = np.concatenate([atoms.get_tags() > 0 for atoms in structures])
    labels = np.concatenate([atoms.get_forces(apply_constraint=False) for atoms in structures])[free]
    errors = np.concatenate([result["forces"] for result in results])[free] - labels
    energies = np.array([atoms.get_potential_energy() for atoms in structures])
    energy_mae = np.abs([result["energy"] for result in results] - energies).mean()

    def compositions(dataset):
        return np.array([np.bincount(sample.atomic_numbers, minlength=80) for sample in dataset], dtype=float)

    fit = np.linalg.pinv(compositions(train)) @ [sample.energy.item() for sample in train]
    expected = {
        "energy_mae": energy_mae,
        "forces_mae": np.abs(errors).mean(),
        "baseline_forces_mae": np.abs(labels).mean(),
        "baseline_energy_mae": np.abs(compositions(val) @ fit - energies).mean(),
        "loss": (3 * energy_mae + 7 * np.linalg.norm(errors, axis=1).mean()) / model.normaliser.energy_scale.item(),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("forces", ["direct", pytest.param("gradient", marks=pytest.mark.slow)])
def test_training_beats_both_baselines(slabs, forces):
    wider = {"features": "16x0e+4x1e", "hidden_features": "32x0e+4x1e", "output_features": "32x0e+4x1e"}
    network = tiny_equiformer(**wider, force_head=forces == "direct", basis_size=32, radial_widths=(16,))
    model = ForceField(
        network, forces=forces, force_weight=3, optimizer=nnet.Muon(lr=5e-3), schedule=nnet.WarmupCosine()
    )
    dataset = Structures(slabs / "train", shuffle=True, batch_size=6)
    scores = model.fit(dataset, dataset, epochs=80, eval_period_epoch=0)["val"]
    assert scores["forces_mae"] < 0.6 * scores["baseline_forces_mae"]
    assert scores["energy_mae"] < 0.8 * scores["baseline_energy_mae"]


def test_energies_of_a_million_ev_lose_nothing(slabs):
    scores = []
    for offset in (0.0, -2e5):
        samples = list(Structures(slabs / "train"))
        for sample in samples:
            sample.energy = sample.energy + offset * len(sample.pos)
        torch.manual_seed(0)
        model = direct()
        model.fit(samples)
        scores.append(model.float().evaluate(samples)["energy_mae"])
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


def test_an_overshoot_does_not_set_the_scales(slabs):
    scales = []
    for factor in (1, 1000):
        samples = [sample.clone() for sample in list(Structures(slabs / "train")) * 5]
        samples[0].forces *= factor
        model = direct()
        model.prepare(samples)
        scales.append(model.normaliser.vector_scale.item())
    assert scales[1] == pytest.approx(scales[0], rel=0.05)


def test_statistics_read_a_bounded_subset_and_an_element_they_miss_is_learned(slabs, monkeypatch):
    monkeypatch.setattr("nnet.models.atoms.base.MAX_STRUCTURES", 50)
    samples, reads = [sample.clone() for sample in list(Structures(slabs / "train")) * 4], []

    class Watched(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    direct().prepare(Watched(samples))
    assert len(set(reads)) == len(reads) == 50 and max(reads) > 85
    rare = samples[min(set(range(92)) - set(reads))]
    rare.atomic_numbers[0] = 47
    model = direct()
    model.fit(samples)
    assert np.isfinite(model.predict([rare])[0]["energy"])


def test_an_unseen_element_is_named_in_prediction(slabs):
    model = direct()
    model.prepare(Structures(slabs / "train"))
    with pytest.raises(UserError, match="input 1: the element Au was not seen in training, which had H, O, Cu, Pt"):
        model.predict([*labelled_slabs(1), *labelled_slabs(1, metals=["Au"])])
    with pytest.raises(UserError, match="no weights for U"):
        model.predict([ase.Atoms("U")])


def test_tags_are_read_only_by_a_network_that_asks_and_then_must_be_oc20s():
    layers = ase.build.fcc111("Cu", (1, 1, 4), vacuum=5.0)
    assert np.isfinite(direct().predict([layers])[0]["energy"])
    with pytest.raises(UserError, match="tags run from 1 to 4"):
        ForceField(tiny_equiformer(tags=True)).predict([layers])


def test_a_model_trained_with_tags_warns_of_input_without_them(slabs, messages):
    model, (atoms,) = ForceField(tiny_equiformer(tags=True)), labelled_slabs(1)
    model.prepare(Structures(slabs / "train"))
    model.predict([atoms])
    assert "no tags" not in messages.text
    atoms.set_tags(0)
    model.predict([atoms])
    assert "input 0: no tags" in messages.text


def test_total_energies_beside_adsorption_energies_are_warned_of(slabs, messages):
    model, samples = direct(), list(Structures(slabs / "val"))
    model.prepare(Structures(slabs / "train"))
    model.check(samples)
    assert "per atom from" not in messages.text
    for sample in samples:
        sample.energy = sample.energy - 5 * len(sample.pos)
    model.check(samples)
    assert "-5.0 eV per atom from those of training" in messages.text


def test_a_datasets_own_collate_function_is_used(slabs):
    model, dataset = direct(), Structures(slabs / "val")
    dataset.collate_fn = lambda samples: Batch.from_data_list(
        [each.update({"forces": 0 * each.forces}) for each in samples]
    )
    assert model.evaluate(dataset)["baseline_forces_mae"] == 0
