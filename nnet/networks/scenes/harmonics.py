"""NeRF's positional encoding of a point or a direction."""

import torch
from torch import Tensor


def embedded(x: Tensor, octaves: int) -> Tensor:
    """Return the sines of x, 2x, 4x, ..., then the cosines, then x, in Implicitron's order."""
    angles = (x[..., None] * 2.0 ** torch.arange(octaves, device=x.device)).flatten(-2)
    return torch.cat([angles.sin(), angles.cos(), x], dim=-1)


def embedded_width(octaves: int) -> int:
    return 3 * (2 * octaves + 1)
