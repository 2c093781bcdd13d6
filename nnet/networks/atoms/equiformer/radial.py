"""Functions of an edge's length: the three bases, and the network that turns a basis into weights."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from nnet.networks.precision import full_precision


def _bell(exponent: Tensor) -> Tensor:
    # exp(-40) is 4e-18. Far below that lie subnormal numbers, which slow a CPU's matrix products many times over.
    return torch.exp(-exponent.clamp(max=40.0))


class GaussianBasis(nn.Module):
    """Gaussians with learned centres and widths."""

    def __init__(self, size: int, cutoff: float) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.mean = nn.Parameter(torch.rand(size))
        self.std = nn.Parameter(torch.empty(size).uniform_(1 / size, 1))
        self.weight = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, lengths: Tensor) -> Tensor:
        """Map [edges, 1], in Å, to [edges, size]."""
        std = self.std.abs() + 1e-5
        deviation = (self.weight * lengths / self.cutoff + self.bias - self.mean) / std
        return _bell(0.5 * deviation.square()) / (math.sqrt(2 * 3.14159) * std)  # the authors' value of pi


class ExponentialBasis(nn.Module):
    """PhysNet's Gaussians of exp(-r), under a cosine envelope (Unke and Meuwly 2019)."""

    def __init__(self, size: int, cutoff: float) -> None:
        super().__init__()
        self.size = size
        self.cutoff = cutoff

    def forward(self, lengths: Tensor) -> Tensor:
        start = math.exp(-self.cutoff)
        centres = torch.linspace(start, 1, self.size, dtype=lengths.dtype, device=lengths.device)
        sharpness = (2 * (1 - start) / self.size) ** -2
        envelope = 0.5 * (1 + torch.cos(math.pi * lengths / self.cutoff))
        return envelope * _bell(sharpness * (torch.exp(-5 * lengths / self.cutoff) - centres).square())


class BesselBasis(nn.Module):
    """DimeNet's spherical Bessel functions with learned frequencies, under a polynomial envelope."""

    def __init__(self, size: int, cutoff: float) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.frequencies = nn.Parameter(math.pi * torch.arange(1.0, size + 1))

    def forward(self, lengths: Tensor) -> Tensor:
        q = lengths / self.cutoff
        envelope = 1 - 21 * q**5 + 35 * q**6 - 15 * q**7
        return envelope * math.sqrt(2 / self.cutoff**3) / q * torch.sin(self.frequencies * q)


BASES = {"gaussian": GaussianBasis, "exp": ExponentialBasis, "bessel": BesselBasis}


class RadialNetwork(nn.Module):
    """Maps a basis [edges, widths[0]] to one weight per channel of every path, [edges, outputs]."""

    def __init__(self, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for inputs, width in pairwise(widths):
            dense = nn.Linear(inputs, width)
            nn.init.zeros_(dense.bias)
            self.hidden.extend([dense, nn.LayerNorm(width), nn.SiLU()])
        bound = widths[-1] ** -0.5
        self.weight = nn.Parameter(torch.empty(outputs, widths[-1]).uniform_(-bound, bound))
        # A matrix, so that it takes weight decay as the authors' does.
        self.offset = nn.Parameter(torch.empty(1, outputs).uniform_(-bound, bound))

    def forward(self, basis: Tensor) -> Tensor:
        with full_precision(basis):
            hidden = self.hidden(basis)
        return torch.addmm(self.offset, hidden, self.weight.T)
