"""A category to try few-view models on. Each object is four spheres of random places, sizes and colours."""

import numpy as np

from nnet.datasets.scenes.views import View
from nnet.geometry.cameras import Camera, looking_at

SIDE = 32  # pixels
FOCAL = 56.0
DISTANCE = 4.0
SPHERES = 4
HELD_OUT = {"val": range(4), "test": range(100, 116)}  # the objects' numbers
TRAINING = range(1000, 101_000)


def generated_views(number: int, count: int) -> list[View]:
    """Return the first views of an object. Its number decides it and its cameras."""
    generator = np.random.default_rng(number)
    centres = generator.uniform(-0.5, 0.5, (SPHERES, 3))
    radii = generator.uniform(0.25, 0.5, SPHERES)
    paints = generator.uniform(0.15, 1, (SPHERES, 3))
    views = []
    for view in range(count):
        azimuth, elevation = generator.uniform(0, [2 * np.pi, 0.8])
        level = np.cos(elevation)
        position = DISTANCE * np.array([np.cos(azimuth) * level, np.sin(azimuth) * level, np.sin(elevation)])
        rotation = looking_at(np.zeros(3), position, np.array([0, 0, 1]))
        camera = Camera(rotation, position, np.full(2, FOCAL), np.full(2, SIDE / 2), (SIDE, SIDE))
        rgba, depth = _trace(camera, centres, radii, paints)
        views.append(View(f"object_{number}/view_{view}", camera, f"object_{number}", rgba, depth))
    return views


def _trace(camera: Camera, centres: np.ndarray, radii: np.ndarray, paints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    directions = camera.rays()[1]
    offsets = centres - camera.position
    along = directions @ offsets.T
    square = along**2 - (offsets**2).sum(axis=1) + radii**2
    distances = np.where(square > 0, along - np.sqrt(np.abs(square)), np.inf)
    sphere = distances.argmin(axis=1)
    hit = (square > 0).any(axis=1)
    distance = np.where(hit, distances.min(axis=1), 0)
    upward = (distance * directions[:, 2] - offsets[sphere, 2]) / radii[sphere]  # the normal's z
    colour = paints[sphere] * (hit * (0.7 + 0.3 * upward))[:, None]
    rgba = (255 * np.column_stack([colour, hit])).round().astype(np.uint8)
    depth = (distance * (directions @ camera.forward)).astype(np.float32)
    return rgba.reshape(SIDE, SIDE, 4), depth.reshape(SIDE, SIDE)
