"""Distances along rays, as [rays, samples]."""

import torch
from torch import Tensor


def stratified(distances: Tensor, draws: Tensor) -> Tensor:
    """Move each between the midpoints to its neighbours. The two ends move only inwards."""
    bounds = torch.cat([distances[:, :1], _midpoints(distances), distances[:, -1:]], dim=1)
    return bounds[:, :-1].lerp(bounds[:, 1:], draws)


def by_importance(distances: Tensor, weights: Tensor, quantiles: Tensor) -> Tensor:
    """Return more distances, most where the weights are: each inner weight is spread between its midpoints."""
    edges, shares = _midpoints(distances), weights[:, 1:-1].detach() + 1e-5
    below = torch.nn.functional.pad((shares / shares.sum(dim=1, keepdim=True)).cumsum(dim=1), (1, 0))
    upper = torch.searchsorted(below, quantiles.contiguous(), right=True)
    lower, upper = upper - 1, upper.clamp(max=edges.shape[1] - 1)
    start, width = below.gather(1, lower), below.gather(1, upper) - below.gather(1, lower)
    return edges.gather(1, lower).lerp(
        edges.gather(1, upper), (quantiles - start) / torch.where(width < 1e-5, 1, width)
    )


def _midpoints(distances: Tensor) -> Tensor:
    return (distances[:, 1:] + distances[:, :-1]) / 2
