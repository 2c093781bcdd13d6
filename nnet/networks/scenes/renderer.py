"""What the renderers of an `ImplicitScene` have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nnet.architecture import HasArchitectureSpec
from nnet.geometry.spaces import Space
from nnet.networks.scenes.base import Rays, Render
from nnet.networks.scenes.field import ConditionedField, Field


class Renderer(HasArchitectureSpec, nn.Module):
    """Turns a field into pixels. If the space is a `Box`, the rays are already in the field's coordinates."""

    draws: int  # random numbers per ray in training
    points_per_ray: int  # the most that one call of the field gets
    passes = 1  # each has a field of its own
    ray_losses: Sequence[str] = ()  # the names in `Render.losses`
    needs_masks = False
    takes_signed_distances = False
    differentiates_twice = False

    def __init__(self, arguments: dict[str, Any], settings: dict[str, Any]) -> None:
        super().__init__()
        self._spec_arguments = arguments
        self._spec_settings = settings

    def build(self, field: Field) -> None:
        """Make the layers whose sizes depend on the field."""

    def forward(self, fields: Sequence[ConditionedField], space: Space, rays: Rays) -> list[Render]:
        raise NotImplementedError


def radius_of(box: Space) -> float:
    """Return the radius of the sphere through a box's corners."""
    return float((1 / torch.tensor(box.axes).norm(dim=1)).norm())


def closest_approach(rays: Rays) -> Tensor:
    """Return the distance along each ray to its point nearest the origin."""
    return -(rays.origins * rays.directions).sum(dim=1)


def points_at(rays: Rays, distances: Tensor) -> Tensor:
    """Map [rays, samples] to [rays, samples, 3]."""
    return torch.addcmul(rays.origins[:, None], distances[:, :, None], rays.directions[:, None])
