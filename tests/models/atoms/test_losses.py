"""A force field's choice of loss, against hand calculations."""

import numpy as np
import pytest
import torch
from structures import labelled_slabs, rattled_crystals
from torch.nn import functional

import nnet


def prepared(structures, **arguments):
    torch.manual_seed(0)
    network = nnet.networks.GauntNet(blocks=1, max_degree=1, channels=8, edge_channels=8, product_channels=8)
    model = nnet.models.ForceField(network, energy_weight=2, force_weight=3, stress_weight=5, **arguments).double()
    model.prepare(structures)
    return model


def huber(error, delta):
    return np.where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2))


@pytest.mark.parametrize(
    ("loss", "by_hand"),
    [
        ("MSE", np.square),
        ("huber", lambda error: huber(error, 0.01) / 0.01),
        (torch.nn.HuberLoss(delta=0.3), lambda error: huber(error, 0.3)),
        (functional.l1_loss, np.abs),
        (lambda predicted, label: (predicted - label) ** 4, lambda error: error**4),
    ],
)
def test_each_loss_is_the_mean_of_its_function_over_the_free_atoms_in_any_batches(loss, by_hand):
    structures = [*rattled_crystals(3), *labelled_slabs(2)]
    model = prepared(structures, loss=loss, per_atom=True)
    rows = list(zip(structures, model.predict(structures), strict=True))
    free = [atoms.get_tags() > 0 if atoms.constraints else slice(None) for atoms in structures]
    energy = np.array([(row["energy"] - atoms.get_potential_energy()) / len(atoms) for atoms, row in rows])
    forces = np.concatenate([(row["forces"] - x.get_forces())[own] for (x, row), own in zip(rows, free, strict=True)])
    stress = np.array([row["stress"] - atoms.get_stress() for atoms, row in rows[:3]])[:, [0, 1, 2, 3, 3, 4, 4, 5, 5]]
    for batch_size in (2, 5):
        scores = model.evaluate(structures, batch_size=batch_size)
        for name, weight, error in (("energy", 2, energy), ("forces", 3, forces), ("stress", 5, stress)):
            expected = weight * by_hand(error).mean() / model.normaliser.energy_scale.item()
            assert scores[f"loss_{name}"] == pytest.approx(expected, rel=1e-9)


def test_a_function_that_is_not_finite_at_a_placeholder_still_trains():
    structures = rattled_crystals(4)
    del structures[0].calc.results["forces"]
    model = prepared(structures, loss=lambda predicted, label: (predicted / label - 1).abs(), missing="mask")
    sum(model.losses(model.collate(list(map(model.preprocess, structures)), None)).values()).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


class Learned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(()))

    def forward(self, predicted, batch):
        return (predicted.energy - self.level).square().sum()


def test_an_extra_term_is_trained_and_reported_and_the_run_opens_without_it(tmp_path, messages):
    structures = rattled_crystals(4)
    term = Learned()
    model = prepared(structures, loss=functional.mse_loss, extra_losses={"level": term})
    scores = model.fit(structures, structures, epochs=2, callback_path=tmp_path)["val"]
    energies = np.array([row["energy"] for row in model.predict(structures)])
    assert term.level != 0 and scores["loss_level"] == pytest.approx(((energies - term.level.item()) ** 2).mean())
    opened = nnet.load(tmp_path / "checkpoints_epoch_2_step_2.ckpt")
    assert opened.predict(structures)[0]["energy"] == pytest.approx(energies[0])
    assert "loss" not in opened.evaluate(structures)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": "l2"}, "loss is 'l2'. Give l1, mse, huber, or a function"),
        ({"loss": torch.nn.HuberLoss}, "or a function of"),
        ({"loss": lambda predicted, label: predicted if predicted.sum() > 0 else label}, "torch.where in place of"),
        ({"loss": lambda predicted, label: torch.cosine_similarity(predicted, label)}, r"on values of shape \[1\]"),
        ({"loss": lambda predicted, label: (predicted - label, label)}, "returned a tuple"),
        ({"loss": lambda predicted, label: predicted[..., None] - label}, r"shape \[1, 3, 3\] for values of shape"),
        ({"loss": lambda predicted, label: (predicted - label).abs().detach()}, "has no gradient"),
        ({"extra_losses": {"mine": lambda predicted, _: predicted.forces.abs().mean()}}, "a mean for 'mine'"),
        ({"extra_losses": {"mine": lambda x, batch: (x.energy[:, None] - batch.energy).abs().sum()}}, "broadcast"),
        (
            {"extra_targets": ["dipole"], "extra_losses": {"small": lambda x, _: x.fields["dipole"].square().mean()}},
            "a mean for 'small'",  # although it is zero at the start
        ),
        ({"extra_losses": [len]}, "must be a dict"),
        ({"extra_losses": {"forces": len}}, "'forces', which is a term of the loss already"),
        ({"extra_losses": {"mine": lambda predicted, _: predicted.energy}}, r"'mine' returned a tensor of shape \[2\]"),
    ],
)
def test_a_wrong_loss_is_named(arguments, message):
    crystals = rattled_crystals(2)
    for atoms in crystals:
        atoms.info["dipole"] = atoms.positions[1]
    with pytest.raises(nnet.UserError, match=message):
        prepared(crystals, **arguments).fit(crystals, epochs=1)


def test_an_extra_term_without_a_gradient_is_named_once_unless_it_is_zero(messages):
    terms = {"cut": lambda predicted, _: predicted.forces.detach().abs().sum(), "idle": lambda *_: torch.zeros(())}
    prepared(rattled_crystals(2), extra_losses=terms).fit(rattled_crystals(2), epochs=2)
    assert messages.text.count("has no gradient") == 1 and "'cut' has no gradient" in messages.text
