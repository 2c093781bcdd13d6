"""Where the batch size comes from, and torch's loaders as datasets."""

import ase.build
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import nnet


class Watcher(nnet.Model):
    """Notes the samples of each training batch, and the size of each evaluation batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.scored = [], []

    def collate(self, samples, collate_fn):
        return collate_fn(samples) if collate_fn else samples

    def losses(self, batch):
        (self.trained if self.training else self.scored).append(batch)
        return {"error": self.weight.square() * len(batch)}


def sizes(*datasets, **settings):
    model = Watcher()
    model.fit(*datasets, **settings)
    return [len(batch) for batch in model.trained], [len(batch) for batch in model.scored]


def test_fits_batch_size_serves_lists_and_tensor_datasets():
    assert sizes(list(range(12)), TensorDataset(torch.arange(7)), batch_size=5) == ([5, 5, 2], [5, 2])
    assert sizes(list(range(12))) == ([8, 4], [])


def test_a_built_in_dataset_keeps_only_a_size_that_it_was_given(slabs, messages):
    structures = nnet.datasets.Structures
    assert structures(slabs / "train").batch_size == 8
    assert sizes(structures(slabs / "train"), structures(slabs / "val", batch_size=4), batch_size=20) == (
        [20, 3],
        [4, 3],
    )
    assert not messages.warnings
    assert sizes(structures(slabs / "train", batch_size=8), batch_size=20)[0] == [8, 8, 7]
    assert "batch_size=20 is not used" in messages.warnings[0]
    assert sizes(nnet.datasets.Calculations(slabs).training, batch_size=20)[0] == [20, 3]


def test_a_scene_takes_the_batch_size_in_rays():
    assert sizes(nnet.datasets.Scene().training, batch_size=256, max_steps=1)[0] == [2]


def test_a_dataloader_gives_its_size_order_collation_and_drop_last():
    model = Watcher()
    loader = DataLoader(list(range(7)), batch_size=3, collate_fn=tuple, drop_last=True)
    model.fit(loader, DataLoader(list(range(5)), batch_size=4), epochs=2)
    assert model.trained == [(0, 1, 2), (3, 4, 5)] * 2
    assert model.scored == [[0, 1, 2, 3], [4]] * 2
    model = Watcher()
    model.fit(DataLoader(list(range(20)), batch_size=20, shuffle=True))
    assert model.trained[0] != sorted(model.trained[0]) == list(range(20))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"sampler": WeightedRandomSampler([1, 2, 3], 3)}, "WeightedRandomSampler"),
        ({"batch_sampler": [[0], [1, 2]]}, "Give it a batch_size"),
        ({"batch_size": 4, "drop_last": True}, "drop_last leaves no batch"),
    ],
)
def test_a_dataloader_that_chooses_its_own_samples_is_refused(arguments, words):
    with pytest.raises(nnet.UserError, match=words):
        Watcher().fit(DataLoader([0, 1, 2], **arguments))


def test_a_list_of_other_atoms_is_other_training_data(tmp_path):
    Watcher().fit([ase.build.molecule("H2O")] * 9, callback_path=tmp_path, max_steps=1)
    with pytest.raises(nnet.UserError, match="other training data"):
        Watcher().fit([ase.build.molecule("NH3")] * 9, callback_path=tmp_path, load_last=True)
