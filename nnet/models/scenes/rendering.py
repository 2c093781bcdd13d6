"""Whole images from a network."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnet.geometry.cameras import Camera
from nnet.geometry.constants import constant
from nnet.models.scenes.pictures import Picture
from nnet.networks.scenes.base import Rays, SceneNetwork


class Placement(NamedTuple):
    """Where a network's coordinates lie in the world."""

    origin: np.ndarray
    unit: float = 1.0  # the length in the world of the network's unit

    def rays(self, origins: np.ndarray, directions: np.ndarray) -> Tensor:
        """Return [rays, 6] in float64, as float32 cannot hold the coordinates of a map."""
        return torch.from_numpy(np.hstack([(origins - self.origin) / self.unit, directions]))


class Subject(NamedTuple):
    """One scene or object, ready to be rendered from any camera."""

    network: SceneNetwork
    placement: Placement
    sequence: int
    shared: Any  # as in `Rays`
    rays_at_once: int

    def render(self, camera: Camera) -> Picture:
        like = next(self.network.parameters())
        origins, directions = camera.rays()
        parts = []
        for chunk in constant(self.placement.rays(origins, directions), like).split(self.rays_at_once):
            sequences = torch.full([len(chunk)], self.sequence, device=like.device)
            render = self.network(Rays(chunk[:, :3], chunk[:, 3:], sequences, shared=self.shared))[-1]
            planes = render.colour, render.mask, render.distance, render.normal
            parts.append(torch.column_stack([each for each in planes if each is not None]))
        image = torch.cat(parts).numpy(force=True).reshape(*camera.size[::-1], -1)
        to_z = self.placement.unit * (directions @ camera.forward).reshape(image.shape[:2])
        normal = image[:, :, 5:] if image.shape[2] > 5 else None
        return Picture(image[:, :, :3], image[:, :, 3].clip(0, 1), image[:, :, 4] * to_z.astype(image.dtype), normal)

    def signed_distances(self, points: np.ndarray) -> np.ndarray | None:
        """Map [points, 3] in the world to their distances from the surface, if the network has one."""
        local = constant((points - self.placement.origin) / self.placement.unit, next(self.network.parameters()))
        distances = self.network.signed_distances(local, self.shared)
        return None if distances is None else self.placement.unit * distances.numpy(force=True)
