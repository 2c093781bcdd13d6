"""Emission-absorption rendering, in one pass or two."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nnet.errors import UserError
from nnet.geometry.constants import constant
from nnet.geometry.spaces import Box, Space
from nnet.networks.precision import full_precision
from nnet.networks.scenes.base import SPAN, Rays, Render
from nnet.networks.scenes.compositing import composited, weights_of
from nnet.networks.scenes.field import ConditionedField
from nnet.networks.scenes.renderer import Renderer
from nnet.networks.scenes.sampling import by_importance, stratified

ENDLESS = 1e10  # the length of the last sample, where a ray must end on something

Shade = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from points and directions to raw density and colour


class VolumeRenderer(Renderer):
    """NeRF's emission-absorption renderer, for `ImplicitScene`. The field's value is a density before its ReLU.

    Args:
        samples: The number of evenly spaced samples on a ray.
        fine_samples: The number of samples that a second pass adds where the first found density. That pass has its
            own copy of the field. With 0 there is one pass.
        density_noise: The standard deviation of the noise that training adds to the density, before its ReLU.
    """

    NAME = "volume_renderer"

    def __init__(self, *, samples: int = 64, fine_samples: int = 0, density_noise: float = 0.0) -> None:
        if samples < 3 or fine_samples < 0:
            raise UserError("VolumeRenderer needs at least 3 samples, and fine_samples may not be negative.")
        self.samples = int(samples)
        self.fine_samples = int(fine_samples)
        self.density_noise = float(density_noise)
        super().__init__({}, {name: getattr(self, name) for name in ("samples", "fine_samples", "density_noise")})
        self.passes = 2 if fine_samples else 1
        self.points_per_ray = self.samples + self.fine_samples
        # A ray's random numbers: the coarse jitter, the fine quantiles, and then the noise of each pass.
        self._draws = [self.samples, self.fine_samples]
        if density_noise:
            self._draws += [self.samples, self.points_per_ray][: self.passes]
        self.draws = sum(self._draws)

    def forward(self, fields: Sequence[ConditionedField], space: Space, rays: Rays) -> list[Render]:
        return self.render([each.shade for each in fields], space, rays, self.even_distances(space, rays))

    def even_distances(self, space: Space, rays: Rays) -> Tensor:
        with full_precision(rays.origins):
            fractions = constant(torch.linspace(0, 1, self.samples), rays.origins)
            return space.distances(rays.origins, rays.directions, fractions)

    def render(self, shades: Sequence[Shade], space: Space, rays: Rays, distances: Tensor) -> list[Render]:
        """Render each pass, from the first one's distances, [rays, samples]."""
        noises: Sequence[Tensor | None] = ()
        if rays.draws is None:
            quantiles = constant(torch.linspace(0, 1, self.fine_samples), distances).expand(len(distances), -1)
        else:
            jitter, quantiles, *noises = rays.draws.split(self._draws, dim=1)
            distances = stratified(distances, jitter)
        noises = noises or [None, None]
        weights, coarse = self._pass(shades[0], space, rays, distances, noises[0])
        if not self.fine_samples:
            return [coarse]
        distances = torch.cat([distances, by_importance(distances, weights, quantiles)], dim=1).sort(dim=1).values
        _, fine = self._pass(shades[1], space, rays, distances, noises[1])
        return [coarse, fine]

    def _pass(
        self, shade: Shade, space: Space, rays: Rays, distances: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Render]:
        with full_precision(distances):
            points = space.points(rays.origins, rays.directions, distances).permute(1, 2, 0)
        is_object = isinstance(space, Box)
        sides = space.pixels if is_object else [1.0] * 3
        points = points * constant([SPAN * side / max(sides) for side in sides], points)
        density, colours = shade(points, rays.directions)
        if noise is not None:
            density = density + self.density_noise * math.sqrt(2) * torch.erfinv((2 * noise - 1).clamp(min=-0.999999))
        lengths = functional.pad(points.diff(dim=1).norm(dim=2), (0, 1), value=0 if is_object else ENDLESS)
        weights = weights_of(density.relu() * lengths)
        return weights, composited(weights, colours, distances)
