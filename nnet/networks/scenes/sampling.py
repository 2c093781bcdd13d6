"""Distances along rays, as [rays, samples]."""

import torch
from torch import Tensor


def stratified(distances: Tensor, draws: Tensor) -> Tensor:
    """Move each distance at random between the midpoints to its neighbours. The two ends move only inwards."""
    bounds = torch.cat([distances[:, :1], _midpoints(distances), distances[:, -1:]], dim=1)
    return bounds[:, :-1].lerp(bounds[:, 1:], draws)


def by_importance(distances: Tensor, weights: Tensor, quantiles: Tensor) -> Tensor:
    """Sample distances by inverting the CDF of the weights. Each inner weight is spread between its midpoints."""
    edges = _midpoints(distances)
    masses = weights[:, 1:-1].detach() + 1e-5
    cdf = torch.nn.functional.pad((masses / masses.sum(dim=1, keepdim=True)).cumsum(dim=1), (1, 0))
    upper = torch.searchsorted(cdf, quantiles.contiguous(), right=True)
    lower, upper = upper - 1, upper.clamp(max=edges.shape[1] - 1)
    start = cdf.gather(1, lower)
    width = cdf.gather(1, upper) - cdf.gather(1, lower)
    fractions = (quantiles - start) / torch.where(width < 1e-5, 1, width)
    return edges.gather(1, lower).lerp(edges.gather(1, upper), fractions)


def _midpoints(distances: Tensor) -> Tensor:
    return (distances[:, 1:] + distances[:, :-1]) / 2
