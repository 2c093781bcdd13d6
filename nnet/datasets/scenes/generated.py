"""A small scene to try things on: painted balls on a chequered disc, ray-traced into Blender's layout."""

from pathlib import Path

import numpy as np
from PIL import Image

from nnet.files import atomic_folder, cache_entry, cache_folder, write_json
from nnet.geometry.cameras import Camera, looking_at

SIDE = 96  # pixels
SUPERSAMPLING = 2  # rays along each side of a pixel
FIELD_OF_VIEW = 0.6  # radians
VIEWS = {"train": 48, "val": 4, "test": 8}
LIGHT = np.array([0.48, -0.36, 0.8])
BALLS = [  # the centre over the disc, the radius, and the two colours of its stripes
    ((-0.25, 0.3), 0.45, (0.9, 0.25, 0.2), (1.0, 0.85, 0.6)),
    ((0.5, -0.05), 0.3, (0.15, 0.4, 0.85), (0.7, 0.9, 1.0)),
    ((-0.1, -0.55), 0.22, (0.2, 0.65, 0.3), (0.95, 0.9, 0.3)),
]


def generated_scene() -> Path:
    folder = cache_folder() / "scenes" / "generated_1"
    with cache_entry(folder) as missing:
        if missing:
            with atomic_folder(folder, "writing") as partial:
                write_scene(partial, VIEWS, SIDE)
    return folder


def write_scene(folder: Path, views: dict[str, int], side: int) -> None:
    generator = np.random.default_rng(0)
    size = side * SUPERSAMPLING
    for split, count in views.items():
        (folder / split).mkdir(parents=True)
        frames = []
        for number in range(count):
            azimuth, elevation = 2 * np.pi * (number + generator.random()) / count, generator.uniform(0.15, 1.1)
            position = 3.8 * np.array(
                [np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)]
            )
            rotation = looking_at(np.array([0, 0, 0.2]), position, np.array([0, 0, 1]))
            camera = Camera(
                rotation, position, np.full(2, size / 2 / np.tan(FIELD_OF_VIEW / 2)), np.full(2, size / 2), (size, size)
            )
            rgba = (255 * _trace(*camera.rays())).round().astype(np.uint8).reshape(size, size, 4)
            Image.fromarray(rgba).reduce(SUPERSAMPLING).save(folder / split / f"{number}.png")
            to_world = np.column_stack([rotation.T * [1, -1, -1], position])
            frames.append({"file_path": f"{split}/{number}", "transform_matrix": [*to_world.tolist(), [0, 0, 0, 1]]})
        write_json(folder / f"transforms_{split}.json", {"camera_angle_x": FIELD_OF_VIEW, "frames": frames})


def _to_balls(origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the distance along each ray to each ball, [balls, rays], or infinity."""
    distances = []
    for (x, y), radius, *_ in BALLS:
        offset = origins - [x, y, radius]
        along = (offset * directions).sum(axis=1)
        square = along**2 - (offset**2).sum(axis=1) + radius**2
        distance = -along - np.sqrt(np.maximum(square, 0))
        distances.append(np.where((square > 0) & (distance > 1e-6), distance, np.inf))
    return np.stack(distances)


def _trace(origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the colour and alpha that each ray sees, [rays, 4], from 0 to 1."""
    to_disc = -origins[:, 2] / np.minimum(directions[:, 2], -1e-9)
    on_disc = np.linalg.norm(origins + to_disc[:, None] * directions, axis=1) < 1
    distances = np.vstack([_to_balls(origins, directions), np.where(on_disc, to_disc, np.inf)])
    surface = distances.argmin(axis=0)
    hit = np.isfinite(distances.min(axis=0))
    points = origins + np.where(hit, distances.min(axis=0), 0)[:, None] * directions
    colours = np.where(np.floor(4 * points[:, :2]).sum(axis=1, keepdims=True) % 2, (0.9, 0.9, 0.85), (0.4, 0.42, 0.5))
    normals = np.tile([0.0, 0.0, 1.0], (len(points), 1))
    for number, ((x, y), radius, *paints) in enumerate(BALLS):
        own = (points[surface == number] - [x, y, radius]) / radius
        normals[surface == number] = own
        colours[surface == number] = np.where(np.sin(9 * own @ np.roll([0.8, 0, 0.6], number))[:, None] > 0, *paints)
    lit = np.isinf(_to_balls(points, LIGHT).min(axis=0))
    gleam = (2 * (normals @ LIGHT) * (normals * -directions).sum(axis=1) + directions @ LIGHT).clip(0, 1) ** 20
    diffuse = 0.45 + 0.55 * lit * (normals @ LIGHT).clip(0)
    specular = 0.4 * lit * gleam * (surface < len(BALLS))
    shaded = colours * diffuse[:, None] + specular[:, None]
    return np.column_stack([shaded.clip(0, 1), hit])
