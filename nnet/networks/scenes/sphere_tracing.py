"""The renderer of IDR (Yariv et al. 2020): sphere tracing, with a hit that can be differentiated."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nnet.errors import whole_number
from nnet.geometry.constants import constant
from nnet.geometry.spaces import Space
from nnet.networks.precision import full_precision
from nnet.networks.scenes.base import Rays, Render
from nnet.networks.scenes.field import ConditionedField, with_gradient
from nnet.networks.scenes.renderer import Renderer, closest_approach, points_at, radius_of

MIN_SLOPE = 1e-4  # of the signed distance along a ray, at its hit
CERTAIN = 30.0  # the mask's logit where a ray hits the object


class SphereTracer(Renderer):
    """The renderer of IDR (Yariv et al. 2020), for `ImplicitScene`. The field's value is a signed distance.

    Each ray is traced from both ends of its chord in the sphere around the scene. Where that does not converge, even
    samples and the secant method find the first zero. It needs masks, and it also renders normals.

    Args:
        steps: The most steps of sphere tracing.
        tolerance: The signed distance at which a ray has arrived. The longest side of the scene's box spans ±1.5.
        back_offs: How often a step that ends inside the surface is shortened.
        samples: The number of even samples, on a ray that did not converge and in training on one that misses.
        secant_steps: The number of steps of the secant method.
        sharpness: The mask of a ray without a colour is the sigmoid of minus this times its least signed distance.
        eikonal_weight: The weight in the loss of the squared difference between the gradient's length and 1.
    """

    NAME = "sphere_tracer"
    draws = 5  # the jitter of the samples, whether the ray has a uniform point for the eikonal loss, and that point
    ray_losses = ("eikonal",)
    needs_masks = True
    takes_signed_distances = True
    differentiates_twice = True

    def __init__(
        self,
        *,
        steps: int = 10,
        tolerance: float = 5e-5,
        back_offs: int = 3,
        samples: int = 100,
        secant_steps: int = 8,
        sharpness: float = 50.0,
        eikonal_weight: float = 0.1,
    ) -> None:
        self.steps = whole_number("steps", steps, 0)
        self.tolerance = float(tolerance)
        self.back_offs = whole_number("back_offs", back_offs, 0)
        self.samples = self.points_per_ray = whole_number("samples", samples, 2)
        self.secant_steps = whole_number("secant_steps", secant_steps, 0)
        self.sharpness = float(sharpness)
        self.eikonal_weight = float(eikonal_weight)
        names = "steps", "tolerance", "back_offs", "samples", "secant_steps", "sharpness", "eikonal_weight"
        super().__init__({}, {name: getattr(self, name) for name in names})

    def forward(self, fields: Sequence[ConditionedField], space: Space, rays: Rays) -> list[Render]:
        (field,) = fields
        radius = radius_of(space)
        with full_precision(rays.origins):  # half precision cannot resolve the tolerance
            middle = closest_approach(rays)
            half_chord = (radius**2 - rays.origins.square().sum(dim=1) + middle.square()).clamp(min=0).sqrt()
            near, far = (middle - half_chord).clamp(min=0), (middle + half_chord).clamp(min=0)
            distances, hits = self.trace(field, rays, near, far)
            if rays.draws is None:
                return [self._render(field, rays, distances, hits)]
            assert rays.inside is not None
            coloured = hits & rays.inside
            missing = (~coloured).nonzero()[:, 0]
            start = torch.where(hits, distances, near)
            distances[missing] = self._least(field, rays.only(missing), start[missing], far[missing])
            return [self._render_for_training(field, rays, distances, coloured, radius)]

    @torch.no_grad()
    def trace(self, field: ConditionedField, rays: Rays, near: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distance to each ray's first zero between `near` and `far`, and whether it has one."""
        count = len(near)
        ends = torch.cat([near, far])
        inwards = torch.cat([torch.ones_like(near), -torch.ones_like(far)])
        both = Rays(*(torch.cat([each, each]) for each in rays[:3]))

        def value_at(some: Tensor) -> Tensor:
            return _values(field, both.only(some), ends[some, None])[:, 0]

        def is_open() -> Tensor:
            return (ends[:count] < ends[count:]).repeat(2)

        values = torch.zeros_like(ends)
        moving = is_open().nonzero()[:, 0]
        values[moving] = value_at(moving)
        for _ in range(self.steps):
            moving = ((values > self.tolerance) & is_open()).nonzero()[:, 0]
            if not len(moving):
                break
            step = inwards * values
            ends[moving] += step[moving]
            values[moving] = value_at(moving)
            for number in range(1, self.back_offs + 1):
                moving = moving[values[moving] < 0]
                if not len(moving):
                    break
                ends[moving] -= step[moving] / 2**number
                values[moving] = value_at(moving)
        hits = is_open()[:count]
        distances, back = ends[:count], ends[count:]
        unfinished = (hits & (values[:count] > self.tolerance)).nonzero()[:, 0]
        if len(unfinished):
            found = self._first_zero(field, rays.only(unfinished), distances[unfinished], back[unfinished])
            distances[unfinished], hits[unfinished] = found
        return distances, hits

    def _first_zero(self, field: ConditionedField, rays: Rays, near: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
        distances = near[:, None].lerp(far[:, None], constant(torch.linspace(0, 1, self.samples), near))
        values = _values(field, rays, distances)
        hits, first = (values < 0).max(dim=1, keepdim=True)
        first = first.clamp(min=1)
        outer, inner = distances.gather(1, first - 1), distances.gather(1, first)
        at_outer, at_inner = values.gather(1, first - 1), values.gather(1, first)

        def secant() -> Tensor:
            return outer.lerp(inner, (at_outer / (at_outer - at_inner).clamp(min=1e-12)).clamp(0, 1))

        for _ in range(self.secant_steps):
            guess = secant()
            value = _values(field, rays, guess)
            is_outside = value >= 0
            outer, at_outer = guess.where(is_outside, outer), value.where(is_outside, at_outer)
            inner, at_inner = inner.where(is_outside, guess), at_inner.where(is_outside, value)
        return secant()[:, 0], hits[:, 0]

    @torch.no_grad()
    def _least(self, field: ConditionedField, rays: Rays, near: Tensor, far: Tensor) -> Tensor:
        """Return the distance to each ray's sample of least signed distance."""
        assert rays.draws is not None
        fractions = (constant(torch.arange(self.samples), near) + rays.draws[:, :1]) / self.samples
        distances = near[:, None].lerp(far[:, None], fractions)
        return distances.gather(1, _values(field, rays, distances).argmin(dim=1, keepdim=True))[:, 0]

    def _render(self, field: ConditionedField, rays: Rays, distances: Tensor, hits: Tensor) -> Render:
        hitting = rays.only(hits.nonzero()[:, 0])
        points = points_at(hitting, distances[hits, None])
        colour, normal = (torch.zeros_like(rays.origins) for _ in range(2))
        colour[hits] = field.shade(points, hitting.directions)[1][:, 0]
        normal[hits] = functional.normalize(_with_gradient(field, points, hitting.directions)[1])
        return Render(colour, hits.to(distances.dtype), distances * hits, normal)

    def _render_for_training(
        self, field: ConditionedField, rays: Rays, distances: Tensor, coloured: Tensor, radius: float
    ) -> Render:
        assert rays.draws is not None
        count = len(distances)
        with_point = (rays.draws[:, 1] < 0.5).nonzero()[:, 0]
        uniform = radius * (2 * rays.draws[with_point, None, 2:] - 1)
        points = torch.cat([points_at(rays, distances[:, None]), uniform])
        values, gradients = _with_gradient(field, points, torch.cat([rays.directions, rays.directions[with_point]]))
        errors = (gradients.norm(dim=1) - 1).square()
        eikonal = errors[:count].index_add(0, with_point, errors[count:]) / 1.5  # a ray has 1.5 points on average

        # Yariv et al., equation 3: this has the hit's value, and its first derivatives by the weights.
        values = values[:count]
        slopes = (gradients[:count].detach() * rays.directions).sum(dim=1)
        slopes = slopes.abs().clamp(min=MIN_SLOPE).copysign(slopes)
        distances = distances - (values - values.detach()) / slopes
        chosen = coloured.nonzero()[:, 0]
        hitting = rays.only(chosen)
        _, colours = field.shade(points_at(hitting, distances[chosen, None]), hitting.directions)
        colour = torch.zeros_like(rays.origins).index_add(0, chosen, colours[:, 0])
        logit = torch.where(coloured, CERTAIN, -self.sharpness * values)
        losses = {"eikonal": self.eikonal_weight * eikonal}
        return Render(colour, logit.sigmoid(), distances * coloured, logit=logit, losses=losses)


def _values(field: ConditionedField, rays: Rays, distances: Tensor) -> Tensor:
    return field.value(points_at(rays, distances), rays.directions)


def _with_gradient(field: ConditionedField, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Map [rays, 1, 3] to the signed distances, [rays], and their gradients, [rays, 3]."""
    values, gradients = with_gradient(lambda at: field.value(at, directions)[..., None], points)
    return values[:, 0, 0], gradients[:, 0]
