"""Several datasets as one training set."""

import ase.io
import numpy as np
import pytest
import torch
from harness import assert_same_run
from structures import rattled_crystals

import nnet


class Recorder(nnet.Model):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []  # on the model, since the check of the losses tries a copy of it

    def preprocess(self, sample):
        self.seen.append(sample)
        return sample

    def losses(self, batch):
        return {"sum": (self.weight * batch).sum()}


def epochs_of(mixture, count):
    """Return the samples of each epoch, as the loader gives them to a model."""
    model = Recorder()
    model.fit(mixture, epochs=count, batch_size=7)
    return np.reshape(model.seen, (count, -1))


def test_a_dict_without_weights_gives_every_sample_once_in_an_epoch():
    for epoch in epochs_of({"a": range(5), "b": range(100, 112)}, 2):
        assert sorted(epoch) == [*range(5), *range(100, 112)] != list(epoch)


@pytest.mark.parametrize("seed", range(5))
def test_weights_give_each_set_its_share_and_each_of_its_samples_the_same_chance(seed):
    random = np.random.default_rng(seed)
    sizes, weights = random.integers(3, 25, 3), random.uniform(0.5, 2, 3)
    sets = [range(100 * part, 100 * part + size) for part, size in enumerate(sizes)]
    epochs = epochs_of(nnet.Mixture(sets, weights=list(weights)), 40)
    for own, weight in zip(sets, weights, strict=True):
        wanted = round(sizes[0] * weight / weights[0])
        assert (np.isin(epochs, own).sum(axis=1) == wanted).all()
        per_epoch = [(epochs == sample).sum() / 40 for sample in own]
        assert per_epoch == pytest.approx([wanted / len(own)] * len(own), abs=0.35) and min(per_epoch) > 0


@pytest.mark.parametrize(
    ("sets", "weights", "message"),
    [
        ({}, None, "at least one dataset"),
        ({"a": [1], "b": [2]}, {"a": 1, "c": 1}, "weights names a, c. Give one for each set"),
        ([[1], [2]], [1], "a positive number for each of the 2 sets"),
        ([[1], [2]], [1, 0], "a positive number for each"),
        ([[1], [2]], [1, 1e9], "make an epoch of 1,000,000,001 samples"),
        ({"a": [1], "b": []}, None, "the set 'b' is empty"),
        ([[1], torch.utils.data.ChainDataset([])], None, "ChainDataset is an IterableDataset"),
    ],
)
def test_a_wrong_mixture_is_refused(sets, weights, message):
    with pytest.raises(nnet.UserError, match=message):
        len(nnet.Mixture(sets, weights))


def test_a_config_with_two_split_sets_resumes_exactly_and_each_keeps_its_validation_frames(cli, tmp_path):
    for seed, name in enumerate("ab"):
        ase.io.write(tmp_path / f"{name}.xyz", rattled_crystals(10 + 5 * seed, seed))
    (tmp_path / "two.py").write_text(
        "import nnet\n"
        "sets = {name: nnet.datasets.Calculations(f'{name}.xyz') for name in 'ab'}\n"
        "training_dataset = nnet.Mixture({name: each.training for name, each in sets.items()}, {'a': 2, 'b': 1})\n"
        "evaluation_dataset = {name: each.validation for name, each in sets.items()}\n"
        "batch_size, epochs, ema_tau = 4, 3, 0.9\n"
        "model = nnet.models.ForceField(nnet.networks.GauntNet(blocks=1, max_degree=1, channels=8, cutoff=3))\n"
    )
    assert "batch size 4" in cli("-c", "two.py", "--callback_path", "whole").succeeded().out
    cli("-c", "two.py", "--callback_path", "parts", "--max_steps", 5).succeeded()
    assert "warning" not in cli("-c", "two.py", "--callback_path", "parts", "--load_last", "-j", 1).succeeded().err
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert "forces_mae_b" in cli("-c", "two.py", "--callback_path", "parts", "--mode", "evaluation").succeeded().out
