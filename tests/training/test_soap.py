"""SOAP, against what it must do whatever its details."""

import pytest
import torch

import nnet


def regression_error(kind, mixing, steps=400, noise=0.0):
    """Learn a linear map of inputs that `mixing` correlates, from small batches. Return the error, and the weights."""
    data = torch.Generator().manual_seed(0)
    wanted = torch.randn(2, 16, 10, generator=data) / 4
    weights = torch.nn.Parameter(torch.zeros_like(wanted))
    optimizer = kind().build([("weights", weights)], {})
    for step in range(steps):
        inputs = torch.randn(2, 8, 16, generator=data) @ mixing
        (weights.grad,) = torch.autograd.grad((inputs @ (weights - wanted)).abs().mean(), weights)
        weights.grad += noise * weights.grad.abs().mean() * torch.randn_like(weights)
        for group in optimizer.param_groups:
            group["lr"] = 0.03 * (1 - step / steps)
        optimizer.step()
    return float((mixing @ (weights.detach() - wanted)).norm()), weights.detach()


def skewed(size, rank=None):
    """A symmetric matrix whose axes are not the coordinates', and whose scales span a factor of 100."""
    axes = torch.linalg.qr(torch.randn(size, size)).Q[:, :rank]
    return axes * torch.logspace(0, -2, size)[:rank] @ axes.T


def test_it_learns_from_correlated_inputs_on_which_adam_stalls():
    mixing = skewed(16)
    soap, adam = (regression_error(kind, mixing)[0] for kind in (nnet.SOAP, nnet.AdamW))
    assert soap < adam / 2


def test_rounding_errors_do_not_become_steps_where_the_gradient_has_low_rank():
    mixing = skewed(16, rank=2)
    exact, rounded = (regression_error(nnet.SOAP, mixing, steps=10, noise=noise)[1] for noise in (0, 1e-7))
    assert exact.abs().max() > 0.05
    torch.testing.assert_close(rounded, exact, rtol=0, atol=0.01 * exact.abs().max())


@pytest.mark.parametrize("shape", [(8,), (7, 20), (8, 1025)])
def test_it_is_adamw_on_what_is_no_matrix_of_its_sizes(shape):
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = nnet.SOAP(lr=0.1).build([("a", ours)], {}), torch.optim.AdamW([theirs], 0.1, (0.95, 0.98), 1e-8, 0)
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_without_a_gradient_a_matrix_only_decays():
    weights = torch.nn.Parameter(torch.ones(8, 9))
    optimizer = nnet.SOAP(lr=0.1, weight_decay=0.5).build([("weights", weights)], {})
    for _ in range(5):
        weights.grad = torch.zeros_like(weights)
        optimizer.step()
    torch.testing.assert_close(weights.data, torch.full((8, 9), 0.95**5))
