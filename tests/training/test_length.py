"""`epochs` as a function or a time. The clock is a fake one that steps and validations advance."""

import itertools
import time
from datetime import timedelta

import pytest
import torch
from harness import assert_same_run, last_checkpoint, metrics

import nnet


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


class Slow(nnet.Model):
    """A training batch takes `seconds`, and one of validation half of that."""

    def __init__(self, clock, seconds=0.5, **training):
        super().__init__(**{"optimizer": nnet.SOAP(lr=0.01), "schedule": nnet.WarmupLinear()} | training)
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1))
        self.samples_interact = True
        self.clock = clock
        self.seconds = seconds
        self.set_ema(0.9)

    def losses(self, batch):
        self.clock[0] += self.seconds if self.training else self.seconds / 2
        return {"error": (self.layers(batch) - batch).square().sum()}


def fit(model, folder, samples=20, **settings):
    points = list(torch.randn(samples, 8, generator=torch.Generator().manual_seed(0)))
    model.fit(points, points[:8], batch_size=4, callback_path=folder, saving_period_epoch=0, **settings)
    return last_checkpoint(folder)


def test_a_function_gets_the_steps_of_an_epoch(clock, tmp_path):
    assert fit(Slow(clock), tmp_path, epochs=lambda steps: 15 // steps)["step"] == 15
    with pytest.raises(nnet.UserError, match="what `epochs` returns"):
        fit(Slow(clock), tmp_path, epochs=lambda steps: 0.5)


@pytest.mark.parametrize("samples", [20, 300, 4000], ids=["many epochs", "a few", "less than one"])
def test_a_run_fills_its_time_and_its_schedule_ends_with_it(clock, tmp_path, samples):
    fit(Slow(clock), tmp_path, samples, epochs=timedelta(minutes=2))
    assert 105 < clock[0] <= 120
    assert metrics(tmp_path, "train")[-1]["lr"] < 1e-4


@pytest.mark.parametrize(
    "schedule",
    [
        nnet.WarmupLinear(),
        lambda optimizer, total_steps: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_steps),
    ],
)
def test_planning_leaves_no_trace_and_a_resume_on_a_slower_machine_keeps_the_plan(clock, tmp_path, schedule):
    budget = timedelta(seconds=80)
    planned = fit(Slow(clock, schedule=schedule), tmp_path / "planned", epochs=budget)
    fit(Slow(clock, schedule=schedule), tmp_path / "counted", epochs=planned["epoch"])
    assert_same_run(tmp_path / "planned", tmp_path / "counted")
    fit(Slow(clock, schedule=schedule), tmp_path / "resumed", epochs=budget, max_steps=13)
    fit(Slow(clock, seconds=5, schedule=schedule), tmp_path / "resumed", epochs=budget, load_last=True)
    assert_same_run(tmp_path / "planned", tmp_path / "resumed")


def test_twice_the_time_on_a_resume_is_twice_the_steps(clock, tmp_path):
    steps = fit(Slow(clock), tmp_path, epochs=timedelta(seconds=80))["step"]
    assert fit(Slow(clock), tmp_path, epochs=timedelta(seconds=160), load_last=True)["step"] == pytest.approx(
        2 * steps, abs=5
    )


def test_a_time_that_cannot_be_kept_is_refused(clock, tmp_path):
    with pytest.raises(nnet.UserError, match="leaves none of the 1 s"):
        fit(Slow(clock), tmp_path, epochs=timedelta(seconds=1))
    with pytest.raises(nnet.UserError, match="-1 minutes"):
        fit(Slow(clock), tmp_path, epochs=timedelta(minutes=-1))
    fit(Slow(clock), tmp_path, epochs=2, max_steps=1)
    with pytest.raises(nnet.UserError, match="planned in epochs"):
        fit(Slow(clock), tmp_path, epochs=timedelta(minutes=1), load_last=True)


def test_a_logged_loss_is_the_mean_since_the_last_line_even_across_a_resume(clock, tmp_path):
    fit(Slow(clock), tmp_path / "each", epochs=2, step_log_period=1)
    fit(Slow(clock), tmp_path / "some", epochs=2, step_log_period=4, max_steps=6)
    fit(Slow(clock), tmp_path / "some", epochs=2, step_log_period=4, load_last=True)
    each, some = ([line["loss"] for line in metrics(tmp_path / name, "train")] for name in ("each", "some"))
    assert some == pytest.approx([each[0], sum(each[1:4]) / 3, sum(each[4:8]) / 4, sum(each[8:]) / 2])


def test_a_stream_without_a_size_fills_its_time_from_its_first_sample(clock, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.arange(8.0).roll(number) * (number % 5) for number in itertools.count())

    settings = {"steps_per_epoch": 2, "batch_size": 4, "saving_period_epoch": 0}
    Slow(clock).fit(Stream(), epochs=timedelta(minutes=1), callback_path=tmp_path / "planned", **settings)
    assert 50 < clock[0] <= 60
    epochs = last_checkpoint(tmp_path / "planned")["epoch"]
    Slow(clock).fit(Stream(), epochs=epochs, callback_path=tmp_path / "counted", **settings)
    assert_same_run(tmp_path / "planned", tmp_path / "counted")
