"""A radiance field on factorised voxel grids, after TensoRF (Chen et al. 2022), that grows finer as it trains."""

import math
from typing import Any, Literal

from torch import Tensor, nn

from nnet.errors import UserError, one_of
from nnet.geometry.spaces import Space
from nnet.networks.scenes.base import Rays, Render, SceneNetwork
from nnet.networks.scenes.grid_field import GridField
from nnet.networks.scenes.marching import march
from nnet.networks.scenes.voxels import FACTORISATIONS

FIRST_VOXELS, MIN_CELLS = 32**3, 4  # in all, and along a side
UPSAMPLED_AT = (0.05, 0.1, 0.2, 0.3)  # shares of the run
CELLS_PER_PIXEL = 1.5  # the most that are worth having
# The density that counts as something: at first, less than a new grid has everywhere; after one upsampling, more.
LEAST_AT_FIRST, LEAST = 0.1, 0.5


class RadianceGrid(SceneNetwork):
    """The scene's shape sets the sides of the grids, which end with at most `voxels` cells."""

    NAME = "radiance_grid"
    draws, rays_at_once = 2, 8192
    lr_ratios = {"field.decoder": 0.2}  # noqa: RUF012

    def __init__(
        self,
        *,
        voxels: int = 128**3,
        factorisation: Literal["vm", "cp", "full"] = "vm",
        density_components: int = 8,
        colour_components: int = 16,
        width: int = 32,
        smoothing: float = 0.0,
    ) -> None:
        one_of("factorisation", factorisation, FACTORISATIONS)
        sizes = {"density_components": density_components, "colour_components": colour_components, "width": width}
        if min(*sizes.values(), voxels - 7) < 1 or smoothing < 0:
            raise UserError("RadianceGrid needs at least 8 voxels, positive sizes, and no negative smoothing.")
        arguments: dict[str, Any] = {"factorisation": factorisation, **{name: int(x) for name, x in sizes.items()}}
        self.voxels, self.smoothing = int(voxels), float(smoothing)
        super().__init__(arguments | {"voxels": self.voxels}, {"smoothing": self.smoothing})
        self.field, self.stage = GridField(**arguments), 0
        self._grids = self.field.density, self.field.colour

    def _resolution(self) -> list[int]:
        last = min(self.voxels, math.prod(self.space.pixels) * CELLS_PER_PIXEL**3)
        voxels = last * min(FIRST_VOXELS / last, 1) ** (1 - self.stage / len(UPSAMPLED_AT))
        per_pixel = (voxels / math.prod(self.space.pixels)) ** (1 / 3)
        return [max(round(side * per_pixel), MIN_CELLS) for side in self.space.pixels]

    def set_up(self, space: Space, sequences: int) -> None:
        super().set_up(space, sequences)
        self.stage = 0
        for grid in self._grids:
            grid.draw(self._resolution())

    def is_set_up(self, sequences: int) -> bool:
        return all(min(grid.resolution) >= MIN_CELLS for grid in self._grids)

    def advance(self, progress: float) -> bool:
        if (stage := sum(progress >= share for share in UPSAMPLED_AT)) <= self.stage:
            return False
        self.stage = stage
        for grid in self._grids:
            grid.resize(self._resolution())
        return True

    def forward(self, rays: Rays) -> list[Render]:
        return [march(self.field, self.space, rays, LEAST if self.stage else LEAST_AT_FIRST)]

    def penalties(self) -> dict[str, Tensor]:
        if not self.smoothing:
            return {}
        return {"roughness": self.smoothing * (self._grids[0].roughness() + self._grids[1].roughness())}

    def hot_blocks(self) -> list[nn.Module]:
        return [self.field.decoder]

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"stage": self.stage}

    def set_extra_state(self, state: Any) -> None:
        super().set_extra_state(state)
        self.stage = state["stage"]
