"""`--mode export` for a scene: a coloured mesh and a point cloud, in the coordinates of the capture's files."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import binary_erosion
from scipy.spatial import KDTree

from nnet.console import Progress
from nnet.datasets.scenes.scene import RayDataset
from nnet.datasets.scenes.sources import read_sources
from nnet.datasets.scenes.views import View
from nnet.errors import UserError, optional_module
from nnet.files import atomic_write, make_folder
from nnet.geometry.camera_rigs import Rig
from nnet.geometry.cameras import Camera
from nnet.geometry.spaces import Box
from nnet.models.scenes.few_view import FewViewSynthesis
from nnet.models.scenes.fusion import Lattice, fused
from nnet.models.scenes.pictures import Picture, to_bytes
from nnet.models.scenes.rendering import Subject
from nnet.models.scenes.view_synthesis import ViewSynthesis
from nnet.training.evaluation import evaluating

log = logging.getLogger(__name__)

PACKAGES = "scikit-image trimesh"
MAX_SIDE = 400  # pixels of a rendered depth map
MAX_CELLS = 256  # along a side
MAX_POINTS = 500_000
MIN_PIECE = 0.002  # the share of the faces below which a piece of the mesh is dropped
FARTHEST = 2.0  # in a scene with surroundings: the depth that is kept, as a multiple of the median one
ELEVATIONS = (-0.3, 0.3, 0.9)  # radians, of the cameras around a few-view model's object


def require_for_export(model: Any, sources: str | None) -> None:
    for name in ("skimage.measure", "trimesh"):
        optional_module(name, "a scene's export", PACKAGES)
    if isinstance(model, FewViewSynthesis) and not sources:
        raise UserError("a few-view model needs photographs of the object to export. Name their folder with --input.")
    if sources and not isinstance(model, FewViewSynthesis):
        raise UserError("this model has learned its scene, so its export takes no --input. Leave it out.")


def export_geometry(model: Any, sources: str | None, training_set: object, folder: Path) -> None:
    trimesh = optional_module("trimesh", "a scene's export", PACKAGES)
    views = _views_of(model, sources, training_set)
    cameras = [_for_depths(view.camera) for view in views]
    with evaluating(model), Progress("rendering depths", len(views), "view") as progress:
        subject = model._subject(views[0])
        pictures = []
        for camera in cameras:
            pictures.append(subject.render(camera))
            progress.update()
        points, colours, footprint = _lifted(cameras, pictures, isinstance(subject.network.space, Box))
        vertices, faces, cell = _surface(subject, cameras, pictures, points, footprint)
    mesh = _without_crumbs(trimesh, trimesh.Trimesh(vertices, faces, process=False))
    mesh.visual.vertex_colors = to_bytes(colours[KDTree(points).query(mesh.vertices, k=4)[1]].mean(axis=1))
    # A pixel on an edge has a depth between two surfaces, and lies on neither.
    on_surface = np.isfinite(KDTree(mesh.vertices).query(points, distance_upper_bound=2 * cell)[0])
    cloud = trimesh.PointCloud(points[on_surface], to_bytes(colours[on_surface]))

    to_file = np.array(model._scene.get("to_file", np.eye(4)))
    if np.abs(points).max() * np.finfo(np.float32).eps > cell / 10:
        shift = (to_file @ [*points.mean(axis=0), 1])[:3].round()
        to_file[:3, 3] -= shift
        log.warning("PLY's 32 bits cannot hold coordinates this large. Add %s to those in the files.", shift.tolist())
    make_folder(folder, "Choose another with --callback_path.")
    for name, geometry, count in (
        ("mesh.ply", mesh, f"{len(mesh.faces):,} faces"),
        ("points.ply", cloud, f"{on_surface.sum():,} points"),
    ):
        with atomic_write(folder / name) as file:
            file.write(geometry.apply_transform(to_file).export(file_type="ply"))
        log.info("Wrote %s (%s)", folder / name, count)


def _views_of(model: ViewSynthesis, sources: str | None, training_set: object) -> list[View]:
    if isinstance(model, FewViewSynthesis):
        assert sources is not None
        return model._around(read_sources(Path(sources).expanduser(), model._sizing).views, 8, ELEVATIONS)
    if "cameras" not in model._scene:  # nnet 0.1.0 did not keep them
        if not isinstance(training_set, RayDataset):
            raise UserError("this checkpoint lacks its training cameras. Export it with the config that trained it.")
        model._keep_cameras(training_set, training_set.bounds().cameras)
    if len(model._scene["sequences"]) > 1:
        log.info("Exporting %s. sequence= chooses another.", model._scene["sequences"][model._shown_sequence])
    return [View("", Camera.of_row(np.array(row))) for row in model._scene["cameras"]]


def _for_depths(camera: Camera) -> Camera:
    """Return the camera without distortion, and with at most twice its pixels a side."""
    factor = min(2, MAX_SIDE / max(camera.size))
    width, height = (max(round(side * factor), 1) for side in camera.size)
    return replace(camera.resized((width, height)), distortion=np.zeros(5))


def _lifted(
    cameras: Sequence[Camera], pictures: Sequence[Picture], is_object: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the points that the pixels show, their colours, and the median width of a pixel there."""
    depths = np.concatenate([each.surface_depth[each.mask >= 0.5] for each in pictures])
    if len(depths) < 4:
        raise UserError("the model renders nothing opaque, so there is no surface to export. Train it for longer.")
    farthest = np.inf if is_object else FARTHEST * np.median(depths)
    generator = np.random.default_rng(0)
    points, colours = [], []
    for camera, picture in zip(cameras, pictures, strict=True):
        depth, mask = picture.surface_depth.ravel(), picture.mask.ravel()
        kept = (mask >= 0.5) & (depth < farthest) & (generator.random(len(mask)) < MAX_POINTS / len(depths))
        directions = camera.rays()[1][kept]
        points.append(camera.position + directions * (depth[kept] / (directions @ camera.forward))[:, None])
        colours.append(picture.colour.reshape(-1, 3)[kept] / mask[kept, None])
    return np.concatenate(points), np.concatenate(colours), float(np.median(depths)) / Rig(cameras).focal


def _surface(
    subject: Subject, cameras: Sequence[Camera], pictures: Sequence[Picture], points: np.ndarray, footprint: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the vertices, the faces, and the width of a cell. An object's surface is closed."""
    is_object = isinstance(subject.network.space, Box)
    low, high = (points.min(axis=0), points.max(axis=0)) if is_object else _bounds(points)
    cell = max(footprint, float((high - low).max()) / MAX_CELLS)
    lattice = Lattice.spanning(low - 3 * cell, high + 3 * cell, cell)
    valid = None
    if subject.signed_distances(points[:1]) is not None:
        parts: list[Any] = [subject.signed_distances(lattice.corner + each) for each in lattice.offsets()]
        values = np.concatenate(parts).reshape(lattice.shape) / cell
    else:
        values, measured = fused(lattice, cameras, pictures)
        valid = None if is_object else np.pad(binary_erosion(measured, np.ones((3, 3, 3))), 1)
    # A zero on a corner would give several vertices one place, which readers then join.
    values = np.pad(np.where(np.abs(values) < 1e-2, 1e-2, values.clip(-3, 3)), 1, constant_values=1)
    measure = optional_module("skimage.measure", "a scene's export", PACKAGES)
    try:
        vertices, faces, *_ = measure.marching_cubes(values, 0, mask=valid)
    except (ValueError, RuntimeError):
        raise UserError("the model's depths agree on no surface to export. Train it for longer.") from None
    return lattice.corner + cell * (vertices.astype(float) - 1), faces, cell


def _bounds(points: np.ndarray) -> np.ndarray:
    """Return the corners of a box that leaves out stray points, but not the tip of a nose."""
    low, high = np.quantile(points, [0.01, 0.99], axis=0)
    margin = 0.15 * (high - low).max()
    kept = points[((points >= low - margin) & (points <= high + margin)).all(axis=1)]
    return np.stack([kept.min(axis=0), kept.max(axis=0)])


def _without_crumbs(trimesh: Any, mesh: Any) -> Any:
    pieces = trimesh.graph.connected_component_labels(mesh.face_adjacency, len(mesh.faces))
    sizes = np.bincount(pieces)
    mesh.update_faces(sizes[pieces] >= min(MIN_PIECE * len(pieces), sizes.max()))
    mesh.remove_unreferenced_vertices()
    return mesh
