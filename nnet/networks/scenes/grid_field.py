"""Density and colour from two voxel grids."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.networks.scenes.harmonics import embedded, embedded_width
from nnet.networks.scenes.voxels import VoxelGrid

DIRECTION_OCTAVES = 1
# A density is an optical thickness per unit of length in the cube.
INITIAL_LOG_DENSITY = -1.0
MAX_LOG_DENSITY = 9.0


class Density(NamedTuple):
    """One value in each cell, so that a point costs eight reads however many components there are."""

    cells: Tensor  # [x, y, z]: the density's logarithm, less its initial value

    def above(self, min_density: Tensor) -> Tensor:
        return self.cells > torch.where(min_density == 0, 1e-30, min_density).log() - INITIAL_LOG_DENSITY

    def mean(self) -> Tensor:
        """Estimate the mean density from every third cell along each axis."""
        log_density = self.cells.detach()[::3, ::3, ::3] + INITIAL_LOG_DENSITY
        return log_density.clamp(max=MAX_LOG_DENSITY).exp().mean()

    def at(self, points: Tensor, parts: int = 1) -> Tensor:
        """Map [3, points] to [points]. A CPU gives each of `parts`, which must divide the points, its own thread."""
        places = points.flip(0).T.unflatten(0, (parts, 1, 1, points.shape[1] // parts))  # the last axis comes first
        cells = self.cells[None, None].expand(parts, -1, -1, -1, -1)
        values = functional.grid_sample(cells, places, padding_mode="border", align_corners=True).flatten()
        values = values + INITIAL_LOG_DENSITY
        return (values - (values.detach() - MAX_LOG_DENSITY).relu()).exp()  # a clamp would stop the gradient


class Decoder(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.of_features = nn.Linear(features, width, bias=False)
        self.colour = nn.Linear(width, 3)
        self.of_direction = nn.Linear(embedded_width(DIRECTION_OCTAVES), width)
        nn.init.zeros_(self.of_direction.weight)

    def forward(self, features: Tensor, directions: Tensor, rays: Tensor) -> Tensor:
        hidden = self.of_directions(directions).index_select(0, rays)
        return self.colour(torch.addmm(hidden, features, self.of_features.weight.T).relu()).to(features.dtype).sigmoid()

    def of_directions(self, directions: Tensor) -> Tensor:
        return self.of_direction(embedded(directions, DIRECTION_OCTAVES))

    def colour_rows(self, products: Sequence[Tensor], hidden: Tensor) -> Tensor:
        """As `forward`, but [3, points] and with no copies. `hidden` comes from `of_directions`, and is overwritten."""
        for product, weight in zip(products, self.of_features.weight.T.chunk(len(products)), strict=True):
            hidden.addmm_(product.to(hidden.dtype), weight.to(hidden.dtype))
        logits = torch.addmm(self.colour.bias[:, None], self.colour.weight, hidden.relu_().T)
        return logits.to(products[0].dtype).sigmoid_()


class GridField(nn.Module):
    def __init__(self, factorisation: str, density_components: int, colour_components: int, width: int) -> None:
        super().__init__()
        self.density = VoxelGrid(factorisation, density_components)
        self.colour = VoxelGrid(factorisation, colour_components)
        self.decoder = Decoder(self.colour.channels, width)

    def baked_density(self) -> Density:
        return Density(self.density.summed())

    def colours(self, points: Tensor, directions: Tensor, rays: Tensor) -> Tensor:
        return self.decoder(self.colour(points), directions, rays)
