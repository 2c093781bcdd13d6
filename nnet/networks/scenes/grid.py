"""A radiance field on factorised voxel grids, after TensoRF (Chen et al. 2022), that grows finer as it trains."""

import math
from typing import Any, Literal

from torch import Tensor, nn

from nnet.errors import UserError, one_of
from nnet.geometry.spaces import Space
from nnet.networks.scenes.base import Rays, Render, SceneNetwork, Sources
from nnet.networks.scenes.front_to_back import Baked, render_image
from nnet.networks.scenes.grid_field import GridField
from nnet.networks.scenes.marching import march
from nnet.networks.scenes.voxels import FACTORISATIONS

INITIAL_VOXELS = 32**3
MIN_CELLS = 4  # along a side
UPSAMPLED_AT = (0.05, 0.1, 0.2, 0.3)  # fractions of the run
MAX_CELLS_PER_PIXEL = 1.5  # along a side: the views cannot resolve a finer grid
# Space of less density is skipped. A new grid's uniform density lies between the two thresholds.
INITIAL_MIN_DENSITY = 0.1
MIN_DENSITY = 0.5  # from the first upsampling on


class RadianceGrid(SceneNetwork):
    """A radiance field on factorised voxel grids, after TensoRF (Chen et al. 2022), for `ViewSynthesis`.

    One grid holds the density, and another the features from which a small MLP decodes the colour. The scene's shape
    sets their sides. They start coarse, and are upsampled four times in the first 30% of the run. Rendering skips
    empty space.

    Args:
        voxels: The most cells that a grid ends with. A scene of small images gets fewer.
        factorisation: `"vm"` for products of a plane and a line (vector-matrix), `"cp"` for products of three lines,
            or `"full"` for a dense grid.
        density_components: The number of components in each factor of the density grid.
        colour_components: The number of components in each factor of the colour grid.
        width: The hidden width of the MLP that decodes the colour.
        smoothing: The weight in the loss of the squared differences between neighbouring cells (total variation).
            Raise it if there are few views and fog floats in the renders.

    Example:
        ```python
        import nnet

        model = nnet.models.ViewSynthesis(nnet.networks.RadianceGrid(voxels=96**3, smoothing=0.01))
        ```
    """

    NAME = "radiance_grid"
    draws = 2
    rays_at_once = 2**16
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
        if min(sizes.values()) < 1 or voxels < 8 or smoothing < 0:
            raise UserError("RadianceGrid needs at least 8 voxels, positive sizes, and no negative smoothing.")
        arguments: dict[str, Any] = {"factorisation": factorisation, **{name: int(x) for name, x in sizes.items()}}
        self.voxels = int(voxels)
        self.smoothing = float(smoothing)
        super().__init__(arguments | {"voxels": self.voxels}, {"smoothing": self.smoothing})
        self.field = GridField(**arguments)
        self.stage = 0
        self._grids = self.field.density, self.field.colour

    def _resolution(self) -> list[int]:
        final_voxels = min(self.voxels, math.prod(self.space.pixels) * MAX_CELLS_PER_PIXEL**3)
        voxels = final_voxels * min(INITIAL_VOXELS / final_voxels, 1) ** (1 - self.stage / len(UPSAMPLED_AT))
        per_pixel = (voxels / math.prod(self.space.pixels)) ** (1 / 3)
        return [max(round(side * per_pixel), MIN_CELLS) for side in self.space.pixels]

    def set_up(self, space: Space, sequences: int) -> None:
        super().set_up(space, sequences)
        self.stage = 0
        for grid in self._grids:
            grid.initialise(self._resolution())

    def is_set_up(self, sequences: int) -> bool:
        return all(min(grid.resolution) >= MIN_CELLS for grid in self._grids)

    def advance(self, progress: float) -> bool:
        stage = sum(progress >= fraction for fraction in UPSAMPLED_AT)
        if stage <= self.stage:
            return False
        self.stage = stage
        for grid in self._grids:
            grid.resize(self._resolution())
        return True

    @property
    def _min_density(self) -> float:
        return MIN_DENSITY if self.stage else INITIAL_MIN_DENSITY

    def shared_by_rays(self, sources: Sources | None) -> Baked:
        return Baked.of(self.field, self._min_density)

    def forward(self, rays: Rays) -> list[Render]:
        if rays.draws is None:
            return [render_image(self.field, rays.shared or self.shared_by_rays(None), self.space, rays)]
        return [march(self.field, self.space, rays, self._min_density)]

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
