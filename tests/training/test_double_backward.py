"""Compiling a model of one's own whose loss is on a gradient."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import nnet
from nnet.training.compile.activation_checkpointing import recomputed
from nnet.training.compile.blocks import compiled
from nnet.training.optim.amp import autocast


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(1, 1)

    def forward(self, x, scale):
        hidden = nn.functional.dropout(self.first(x).tanh(), 0.3, self.training)
        return self.second(hidden).mul_(scale).add_(x), hidden.argmax(dim=1)


class Slopes(nnet.Model):
    differentiates_twice = True

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def losses(self, points):
        with torch.enable_grad():
            x = points = points.detach().requires_grad_()
            for block in self.blocks:
                x, strongest = block(x, points.sum(dim=1, keepdim=True))
            height = (x.square().sum(dim=1) * (1 + strongest)).sum()
            with torch.autocast("cpu", enabled=False):
                (slopes,) = torch.autograd.grad(height, points, create_graph=True)
        return {"height": height, "slopes": slopes.square().sum()}

    def hot_blocks(self):
        return list(self.blocks)


def gradient(model, rows, terms=("height", "slopes"), precision="fp32"):
    torch.manual_seed(rows)
    with autocast(torch.device("cpu"), precision):
        losses = model.losses(torch.randn(rows, 3))
    found = torch.autograd.grad(sum(losses[name] for name in terms), list(model.parameters()), materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def assert_close(first, second, tolerance=1e-5):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance * second.abs().max().item())


@pytest.mark.slow
def test_generated_kernels_give_the_eager_gradient_and_a_restart_finds_them_cached():
    model, counters = Slopes(), torch._dynamo.utils.counters
    eager = {rows: gradient(model, rows) for rows in (7, 5000)}
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        with compiled(model):
            for rows, expected in eager.items():
                assert_close(gradient(model, rows), expected)
    assert counters["inductor"]["fxgraph_cache_hit"] == 4 * counters["stats"]["unique_graphs"] == 4
    assert not counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.parametrize(
    ("case", "surroundings", "tolerance"),
    [
        ({"terms": ["height"]}, nullcontext, 1e-5),
        ({"terms": ["slopes"]}, nullcontext, 1e-5),
        ({"precision": "bf16"}, nullcontext, 2e-2),
        ({}, recomputed, 1e-5),
    ],
    ids=["value alone", "gradient alone", "bf16", "activation checkpointing"],
)
def test_traced_phases_give_the_eager_gradient(without_kernels, case, surroundings, tolerance):
    model = Slopes()
    eager = gradient(model, 7, **case)
    with compiled(model), surroundings(model):
        assert_close(gradient(model, 7, **case), eager, tolerance)


def test_frozen_weights_stay_out_of_the_trace(without_kernels):
    model = Slopes()
    model.blocks[0].requires_grad_(False)
    gradients = []
    for enabled in (False, True):
        torch.manual_seed(1)
        with compiled(model, enabled):
            loss = sum(model.losses(torch.randn(7, 3)).values())
        gradients += torch.autograd.grad(loss, model.blocks[1].first.weight)
    assert_close(*gradients)
