"""`Supervised`, and the check of a user's losses before the first step."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import nnet
from nnet.models import Supervised

X = torch.randn(22, 4, generator=torch.Generator().manual_seed(0))
CLASSES = X[:, :3].argmax(dim=1)
SOME_IGNORED = torch.where(torch.arange(22) % 4 < 2, -100, CLASSES)  # whole micro-batches are ignored
WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


def in_order(*tensors):
    dataset = TensorDataset(*tensors)
    dataset.shuffle = False
    return dataset


def plain_loop(module, loss, dataset, batch_size):
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for inputs, target in list(DataLoader(dataset, batch_size)) * 2:
        optimizer.zero_grad()
        loss(module(inputs), target).backward()
        optimizer.step()
    return module


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (nn.CrossEntropyLoss(), CLASSES),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), SOME_IGNORED),
        (partial(functional.cross_entropy, ignore_index=1), CLASSES),
        (lambda output, target: 2 * functional.nll_loss(output.log_softmax(1).view(-1, 3), target, WEIGHTS), CLASSES),
        (nn.CrossEntropyLoss(WEIGHTS), X[:, :3].softmax(dim=1)),
        (nn.HuberLoss(), X[:, 1:]),
        (lambda output, target: (output[:, 0] - target).abs().mean(), X[:, 0]),
    ],
)
def test_micro_batches_give_the_weights_and_loss_of_a_plain_loop(loss, target, messages):
    module, dataset = nn.Linear(4, 3), in_order(X, target)
    plain = plain_loop(module, loss, dataset, 12)
    model = Supervised(module, loss, optimizer=nnet.SGD(lr=0.1))
    scores = model.fit(dataset, dataset, epochs=2, batch_size=12, accumulated_steps=4, micro_batch_budget=2)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    assert scores["val"]["loss"] == pytest.approx(loss(plain(X), target).item(), rel=1e-5)
    assert not messages.warnings


def test_batch_norm_is_as_in_a_plain_loop_and_survives_a_last_batch_of_one(messages):
    module, dataset = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), in_order(X, CLASSES)
    plain = plain_loop(module, nn.CrossEntropyLoss(), dataset, 8)
    model = Supervised(module, nn.CrossEntropyLoss(), optimizer=nnet.SGD(lr=0.1))
    model.fit(dataset, dataset, epochs=2, batch_size=8)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    with pytest.raises(nnet.UserError, match="batch norm"):
        model.fit(dataset, accumulated_steps=2)
    model.fit(dataset, batch_size=21)
    assert "single sample" in messages.warnings[0] and module[1].training


def test_metrics_are_means_over_the_whole_set_and_predictions_have_no_dropout():
    module = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5))
    metrics = {"accuracy": lambda output, target: (output.argmax(1) == target).float().mean().item()}
    model = Supervised(module, nn.CrossEntropyLoss(), metrics)
    expected = module[0](X).detach()
    samples = [(x.double().numpy(), int(target)) for x, target in zip(X, CLASSES, strict=True)]
    assert model.evaluate(samples, batch_size=5)["accuracy"] == pytest.approx(metrics["accuracy"](expected, CLASSES))
    for inputs in (X, samples, TensorDataset(X), X.tolist()):
        np.testing.assert_allclose([row["output"] for row in model.predict(inputs)], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "metrics", "words"),
    [
        (nn.MSELoss(), {}, r"output of shape \[8, 1\] meets a target of shape \[8\]"),
        (lambda output, target: (output - target).abs().mean(), {}, r"broadcast to \[8, 8\]"),
        (lambda o, t: (o[:, 0] - t).mean(), {"sign": lambda o, t: (o.sign() == t).float().mean()}, "metric 'sign'"),
        (lambda output, target: (output[:, 0] - target).square().sum(), {}, "returned a sum"),
        (lambda output, target: output[:, 0] - target, {}, "Return the mean"),
        (nn.BCEWithLogitsLoss(), {}, r"cannot take an output of shape \[8, 1\]"),
        (nn.MSELoss, {}, "must be a function"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_wrong_loss_or_shape_is_refused(loss, metrics, words):
    with pytest.raises(nnet.UserError, match=words):
        Supervised(nn.Linear(4, 1), loss, metrics).fit(TensorDataset(X, X[:, 0]))


def test_samples_that_are_not_pairs_and_lazy_modules_are_refused():
    with pytest.raises(nnet.UserError, match="a sample is a tuple of 3"):
        Supervised(nn.Linear(4, 4), nn.MSELoss()).fit(TensorDataset(X, X, X))
    with pytest.raises(nnet.UserError, match=r"module\.weight is a lazy parameter"):
        Supervised(nn.LazyLinear(4), nn.MSELoss()).fit(TensorDataset(X, X))


def test_a_loss_that_is_no_mean_of_its_samples_is_named(messages):
    Supervised(nn.Linear(4, 4), lambda output, target: (output - target).square().mean().sqrt()).fit(
        TensorDataset(X, X)
    )
    assert "depend on the number of processes" in messages.warnings[0]


def test_losses_takes_a_plain_pair_and_fit_names_an_unknown_setting():
    model = Supervised(nn.Linear(4, 3), nn.CrossEntropyLoss())
    expected = functional.cross_entropy(model(X), CLASSES, reduction="sum")
    torch.testing.assert_close(model.losses((X, CLASSES))["loss"], expected)
    with pytest.raises(nnet.UserError, match="'max_epochs'"):
        model.fit(TensorDataset(X, CLASSES), max_epochs=2)


@pytest.mark.slow
def test_it_compiles():
    module, dataset = nn.Linear(4, 3), in_order(X, SOME_IGNORED)
    plain = plain_loop(module, nn.CrossEntropyLoss(WEIGHTS), dataset, 12)
    model = Supervised(module, nn.CrossEntropyLoss(WEIGHTS), optimizer=nnet.SGD(lr=0.1))
    model.fit(dataset, dataset, epochs=2, batch_size=12, compile="on")
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


class Own(nnet.Model):
    def __init__(self, loss):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
        self.loss = loss
        self.calls = 0

    def losses(self, batch):
        self.calls += 1
        return {"error": self.loss(self.layers(batch[0]), batch[1])}


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda output, target: (output[:, 0] - target).square().mean(), "returned a mean for 'error'"),
        (lambda output, target: 3 * (output[:, 0] - target).abs().sum() / len(target), "returned a mean"),
        (lambda output, target: (output - target).square().sum(), r"\[8, 1\] meets a target of shape \[8\]"),
    ],
)
def test_a_mean_or_a_broadcast_in_losses_is_refused_before_anything_is_written(loss, words, tmp_path):
    with pytest.raises(nnet.UserError, match=words):
        Own(loss).fit(TensorDataset(X, X[:, 0]), callback_path=tmp_path)
    assert not list(tmp_path.glob("*.json*"))


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda output, target: (output[:, 0] - target).square().mean() * len(target), None),
        (lambda output, target: (output[:, 0] - target - torch.randn_like(target)).square().sum(), None),
        (lambda output, target: (output[:, 0] - target - 0.1 * torch.randn_like(target)).abs().mean(), "hold a mean"),
        (lambda output, target: 0 * output.sum() + 1, "does not depend on the batch"),
    ],
)
def test_a_sum_passes_and_a_doubtful_term_is_only_named(loss, words, messages):
    Own(loss).fit(TensorDataset(X, X[:, 0]))
    assert words in messages.warnings[0] if words else not messages.warnings


def test_the_check_leaves_no_trace(monkeypatch):
    def run():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(0)
        model = Own(lambda output, target: (output[:, 0] - torch.rand(len(target), generator=generator)).square().sum())
        model.fit(TensorDataset(X, X[:, 0]))
        return model

    checked = run()
    monkeypatch.setattr("nnet.training.fit.check_losses", lambda *_: [])
    torch.testing.assert_close(checked.state_dict(), run().state_dict(), rtol=0, atol=0)
    assert checked.calls == 3
