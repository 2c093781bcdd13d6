"""Iterable datasets. tests/cli/test_processes.py moves one between numbers of processes."""

from itertools import count, islice

import pytest
import torch

import nnet


class Numbers(torch.utils.data.IterableDataset):
    batch_size = 2

    def __init__(self, size=None):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (torch.tensor([100.0 * self.epoch + number]) for number in islice(count(), self.size))


class Witness(nnet.Model):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def losses(self, batch):
        if self.training:
            self.seen.append(batch[:, 0].tolist())
        return {"error": self.layer(batch).sum()}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("size", "settings", "expected"),
    [
        (3, {}, [[0, 1], [2], [100, 101], [102]]),
        (None, {"steps_per_epoch": 2}, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (3, {"steps_per_epoch": 2}, [[0, 1], [2, 100], [101, 102], [200, 201]]),
    ],
    ids=["counted", "endless", "cut into epochs"],
)
def test_a_stream_continues_after_the_last_batch_that_was_trained_on(tmp_path, size, settings, expected, workers):
    model, settings = Witness(), settings | {"epochs": 2, "callback_path": tmp_path, "num_workers": workers}
    for step in (1, 3, 4):
        model.fit(Numbers(size), max_steps=step, load_last=True, **settings)
    assert model.seen == expected


def test_a_stream_with_iter_from_is_not_read_again_on_a_resume(tmp_path):
    class Seekable(Numbers):
        def iter_from(self, first):
            starts.append(first)
            return (torch.tensor([float(number)]) for number in count(first))

    model, starts = Witness(), []
    for step in (2, 3):
        model.fit(Seekable(), steps_per_epoch=9, max_steps=step, callback_path=tmp_path, load_last=True)
    assert model.seen == [[0, 1], [2, 3], [4, 5]] and starts == [4]


def test_an_endless_stream_is_scored_on_its_first_batches():
    assert Witness().evaluate(Numbers(), eval_steps=3)["samples"] == 6


def test_a_stream_that_cannot_start_again_is_explained():
    class Once(torch.utils.data.IterableDataset):
        samples = iter(Numbers(5))

        def __iter__(self):
            return self.samples

    with pytest.raises(nnet.UserError, match="must start afresh"):
        Witness().fit(Once())
