"""Emission and absorption: a sample's weight is its opacity, times what those before it let through."""

import torch
from torch import Tensor
from torch.nn import functional

from nnet.networks.scenes.base import Render


def weights_of(thickness: Tensor) -> Tensor:
    """`thickness` is density times length, [rays, samples]."""
    return -torch.expm1(-thickness) * torch.exp(-functional.pad(thickness[:, :-1].cumsum(dim=1), (1, 0)))


def composited(weights: Tensor, colours: Tensor, distances: Tensor) -> Render:
    return Render((weights[:, :, None] * colours).sum(dim=1), weights.sum(dim=1), (weights * distances).sum(dim=1))


def sums_before(values: Tensor, rays: Tensor, count: int) -> Tensor:
    """For samples in one list, sorted by their `rays`: the sum of each one's predecessors on its ray."""
    running = functional.pad(values.double().cumsum(dim=0), (1, 0))  # float32 would lose a ray among thousands
    firsts = torch.searchsorted(rays.contiguous(), torch.arange(count, dtype=rays.dtype, device=rays.device))
    return (running[:-1] - running.index_select(0, firsts).index_select(0, rays)).to(values.dtype)


def per_ray(values: Tensor, rays: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, rays, values)
