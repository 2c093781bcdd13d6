"""Where a scene is: a map from the world to the cube ±1, and where along a ray to look."""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from nnet.geometry.constants import constant

SHELL = 0.25  # the fraction of a contracted cube's half-width that holds everything outside its core
FARTHEST = 30.0  # where rays end, in half-widths of the core


@dataclass(frozen=True)
class Space:
    """A scene's coordinates. Local coordinates are `axes @ (world - origin)`.

    The rays that its methods take are already measured from `origin`.
    """

    DESCRIPTION: ClassVar[str]
    origin: list[float]
    axes: list[list[float]]
    pixels: list[float]  # about how many pixels of a view span each side of the cube

    def distances(self, origins: Tensor, directions: Tensor, fractions: Tensor) -> Tensor:
        """Return distances along rays, [rays, fractions], in the world's unit.

        Evenly spaced fractions from 0 to 1 give points that are about evenly spaced in the cube.
        """
        raise NotImplementedError

    def samples_across(self, resolution: list[int]) -> float:
        """Return about how many of a grid's cells the longest rays cross."""
        raise NotImplementedError

    def _warped(self, local: Tensor) -> Tensor:
        return local

    def _local(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        axes = constant(self.axes, origins).T
        return origins @ axes, directions @ axes

    def points(self, origins: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
        """Return [3, rays, distances], in the cube."""
        start, step = (each.T[:, :, None] for each in self._local(origins, directions))
        return self._warped(torch.addcmul(start, step, distances))

    def lines(self, origins: Tensor, directions: Tensor) -> Tensor:
        """Return rays in local coordinates, [6, rays], for `points_on`."""
        return torch.cat([each.T for each in self._local(origins, directions)])

    def points_on(self, lines: Tensor, distances: Tensor) -> Tensor:
        """As `points`, for [6, ...] that broadcast with the distances. A CPU is quickest with the rays last."""
        return self._warped(torch.addcmul(lines[:3], lines[3:], distances))

    def state(self) -> dict[str, Any]:
        return {"kind": next(name for name, kind in KINDS.items() if type(self) is kind), **asdict(self)}

    @staticmethod
    def of_state(state: dict[str, Any]) -> "Space":
        return KINDS[state["kind"]](**{name: value for name, value in state.items() if name != "kind"})


@dataclass(frozen=True)
class Box(Space):
    """An object, with nothing around it."""

    DESCRIPTION = "an object on a blank background"

    def distances(self, origins: Tensor, directions: Tensor, fractions: Tensor) -> Tensor:
        start, step = self._local(origins, directions)
        step = torch.where(step == 0, 1e-12, step)
        first = ((-step.sign() - start) / step).amax(dim=1, keepdim=True).clamp(min=0)
        last = ((step.sign() - start) / step).amin(dim=1, keepdim=True)
        return torch.where(first < last, first + (last - first) * fractions, 0)  # a miss stays at its camera

    def samples_across(self, resolution: list[int]) -> float:
        return math.hypot(*resolution)


@dataclass(frozen=True)
class Frustum(Space):
    """A forward-facing scene. The cube holds x/z, y/z and 1/z, from z = 1 to `far`."""

    DESCRIPTION = "photographed from one side"
    far: float

    def distances(self, origins: Tensor, directions: Tensor, fractions: Tensor) -> Tensor:
        start, step = (each[:, 2:] for each in self._local(origins, directions))
        z = 1 / (1 + fractions * (1 / self.far - 1))
        return ((z - start) / step.clamp(min=1e-6)).clamp(min=0) * (step > 0)

    def samples_across(self, resolution: list[int]) -> float:
        return 1.5 * resolution[2]

    def _warped(self, local: Tensor) -> Tensor:
        inverse = 1 / local[2:].clamp(min=1e-3)
        return torch.cat([local[:2] * inverse, 2 * (1 - inverse) / (1 - 1 / self.far) - 1])


@dataclass(frozen=True)
class Contracted(Space):
    """An unbounded scene.

    All that lies outside a core is contracted into a cube's shell, after mip-NeRF 360 (Barron et al. 2022).
    """

    DESCRIPTION = "photographed from several sides, with its surroundings"
    near: float  # in the world's unit

    def distances(self, origins: Tensor, directions: Tensor, fractions: Tensor) -> Tensor:
        # With the tangent of an even angle, steps are even through the core and even in 1 / distance far from it.
        start, step = self._local(origins, directions)
        unit = 1 / step.norm(dim=1, keepdim=True)
        closest = -(start * step).sum(dim=1, keepdim=True) * unit**2
        reach = unit * (start + closest.clamp(min=0) * step).norm(dim=1, keepdim=True).clamp(min=1)
        first, last = ((self.near - closest) / reach).atan(), math.atan(FARTHEST)
        return closest + reach * (first + (last - first) * fractions).tan()

    def samples_across(self, resolution: list[int]) -> float:
        return 1.2 * max(resolution)

    def _warped(self, local: Tensor) -> Tensor:
        inverse = 1 / local.abs().amax(dim=0, keepdim=True).clamp(min=1)
        return local * (inverse * (1 - SHELL * inverse))


KINDS: dict[str, type[Space]] = {"box": Box, "frustum": Frustum, "contracted": Contracted}  # as checkpoints name them
