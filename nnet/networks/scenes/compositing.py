"""Volume rendering: a sample's weight is its opacity times the transmittance of the samples before it."""

import torch
from torch import Tensor
from torch.nn import functional

from nnet.networks.scenes.base import Render


def weights_of(thickness: Tensor) -> Tensor:
    """Return the samples' weights from their optical thickness (density times length). Both are [rays, samples]."""
    return -torch.expm1(-thickness) * torch.exp(-functional.pad(thickness[:, :-1].cumsum(dim=1), (1, 0)))


def composited(weights: Tensor, colours: Tensor, distances: Tensor) -> Render:
    return Render((weights[:, :, None] * colours).sum(dim=1), weights.sum(dim=1), (weights * distances).sum(dim=1))


def sums_before(values: Tensor, rays: Tensor, count: int) -> Tensor:
    """Return the exclusive cumulative sum along each of `count` rays, for packed samples sorted by their `rays`."""
    running = functional.pad(values.double().cumsum(dim=0), (1, 0))  # float32 would lose a ray among thousands
    firsts = torch.searchsorted(rays.contiguous(), torch.arange(count, dtype=rays.dtype, device=rays.device))
    return (running[:-1] - running.index_select(0, firsts).index_select(0, rays)).to(values.dtype)


def per_ray(values: Tensor, rays: Tensor, count: int) -> Tensor:
    """Sum packed samples, [samples, ...], into their rays, [count, ...]."""
    return values.new_zeros(count, *values.shape[1:]).index_add(0, rays, values)
