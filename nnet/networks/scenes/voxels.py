"""Voxel grids, whole or as sums of products (Chen et al. 2022). ±1 are the centres of the outer cells; beyond is 0."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.constants import constant

# The axes that each factor of each product spans.
FACTORISATIONS = {"vm": [["xy", "z"], ["xz", "y"], ["yz", "x"]], "cp": [["x", "y", "z"]], "full": [["xyz"]]}
INITIAL_STD = 0.01  # of a product of factors


class _Interpolated(torch.autograd.Function):
    """Weighted sums of a table's rows. On a CPU, `grid_sample` takes several times as long over many channels."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        rows, weights = rows.T.contiguous(), weights.T.contiguous()  # [points, corners]
        ctx.save_for_backward(rows, weights)
        ctx.shape = table.shape
        return functional.embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = ctx.saved_tensors
        sorted_rows, order = rows.flatten().sort(stable=True)
        # `bincount` would wait for the device, to learn the largest row.
        counts = order.new_zeros(ctx.shape[0]).index_add_(0, sorted_rows, torch.ones_like(order))
        points = order >> int(math.log2(rows.shape[1]))
        starts = counts.cumsum(dim=0) - counts
        weights = weights.flatten().index_select(0, order)
        sums = functional.embedding_bag(points, gradient.contiguous(), starts, per_sample_weights=weights, mode="sum")
        return sums, None, None


class VoxelGrid(nn.Module):
    """Each factor is a parameter named for its axes, with its components last."""

    def __init__(self, factorisation: str, components: int) -> None:
        super().__init__()
        self.factorisation = factorisation
        self.products = FACTORISATIONS[factorisation]
        self.channels = components * len(self.products)
        names = (name for product in self.products for name in product)
        self.factors = nn.ParameterDict({name: torch.randn(*[2] * len(name), components) for name in names})

    @torch.no_grad()
    def initialise(self, resolution: Sequence[int]) -> None:
        """Start from small random values. They follow from the present ones, and so from the run's seed."""
        for name, factor in self.factors.items():
            generator = torch.Generator().manual_seed(int(factor.flatten()[0].abs() * 1e9))
            values = torch.randn(*(resolution["xyz".index(x)] for x in name), factor.shape[-1], generator=generator)
            self.factors[name] = nn.Parameter(values.to(factor) * INITIAL_STD ** (1 / len(self.products[0])))

    @property
    def resolution(self) -> list[int]:
        sizes = {axis: size for name, x in self.factors.items() for axis, size in zip(name, x.shape, strict=False)}
        return [sizes[axis] for axis in "xyz"]

    @torch.no_grad()
    def resize(self, resolution: Sequence[int]) -> None:
        for name, factor in self.factors.items():
            size = [resolution["xyz".index(axis)] for axis in name]
            mode = ("linear", "bilinear", "trilinear")[len(name) - 1]
            resized = functional.interpolate(factor.movedim(-1, 0)[None], size, mode=mode, align_corners=True)
            self.factors[name] = nn.Parameter(resized[0].movedim(0, -1).contiguous())

    def forward(self, points: Tensor) -> Tensor:
        """Map [3, points] to [points, channels]."""
        return torch.cat(self.products_at(points), dim=1)

    def products_at(self, points: Tensor) -> list[Tensor]:
        """Return the channels of each product, [points, components]."""
        sizes = constant(self.resolution, points)[:, None]
        places = (points + 1) * ((sizes - 1) / 2)
        corners = places.floor()[:, None] + constant([[0], [1]], points)  # [axes, 2, points]
        inside = corners.clamp(min=0).minimum(sizes[:, None] - 1)
        weights = (1 - (places[:, None] - corners).abs()) * (inside == corners)
        corners = inside.int()

        def factor_at(name: str) -> Tensor:
            first, *others = map("xyz".index, name)
            rows = corners[first]
            shares = weights[first]
            factor = self.factors[name]
            for size, axis in zip(factor.shape[1:], others, strict=False):
                rows = (rows[:, None] * size + corners[axis]).flatten(0, 1)
                shares = (shares[:, None] * weights[axis]).flatten(0, 1)
            return _Interpolated.apply(factor.flatten(0, -2), rows, shares)

        products = []
        for first, *others in self.products:
            products.append(factor_at(first))
            for name in others:
                products[-1] = products[-1] * factor_at(name)
        return products

    def summed(self) -> Tensor:
        """Return the sum of the channels in every cell, [x, y, z]."""
        f = self.factors
        if self.factorisation != "vm":
            (names,) = self.products
            return torch.einsum(",".join(f"{name}c" for name in names) + "->xyz", *(f[name] for name in names))
        # At each x, two of the terms are one matrix product. In this layout the volume is never transposed.
        along_y = torch.cat([f["y"].expand_as(f["xy"]), f["xy"]], dim=2)
        along_z = torch.cat([f["xz"], f["z"].expand_as(f["xz"])], dim=2)
        return torch.bmm(along_y, along_z.mT).flatten(1).addmm(f["x"], f["yz"].flatten(0, 1).T).view(self.resolution)

    def roughness(self) -> Tensor:
        """The mean squared difference between neighbours, in the factors that span the most axes."""
        widest = max(map(len, self.factors))
        squares = [
            functional.mse_loss(x.narrow(axis, 1, x.shape[axis] - 1), x.narrow(axis, 0, x.shape[axis] - 1))
            for name, x in self.factors.items()
            if len(name) == widest
            for axis in range(widest)
        ]
        return torch.stack(squares).mean()
