"""COLMAP's sparse model, binary or text."""

import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from nnet.datasets.scenes.capture import Capture, PosedImage, checked, faults_at, read_bytes
from nnet.datasets.scenes.image_folders import image_folder
from nnet.errors import UserError
from nnet.geometry.cameras import Camera

# By number: the name, and the meaning of each parameter.
MODELS = [
    ("SIMPLE_PINHOLE", "f cx cy"),
    ("PINHOLE", "fx fy cx cy"),
    ("SIMPLE_RADIAL", "f cx cy k1"),
    ("RADIAL", "f cx cy k1 k2"),
    ("OPENCV", "fx fy cx cy k1 k2 p1 p2"),
]
MAX_POINTS = 20_000  # that depths are taken from


class ColmapCamera(NamedTuple):
    size: tuple[int, int]
    values: dict[str, float]


class ColmapImage(NamedTuple):
    name: str
    lens: int
    pose: Sequence[float]  # a quaternion with w first, and a translation


def model_folder(scene: Path) -> Path | None:
    places = [scene, scene / "sparse/0", scene / "sparse", scene / "colmap/sparse/0", *sorted(scene.glob("sparse*/*"))]
    return next(filter(_is_model, places), None)


def _is_model(folder: Path) -> bool:
    return (folder / "cameras.bin").is_file() or (folder / "cameras.txt").is_file()


def read_colmap(scene: Path) -> Capture:
    folder = model_folder(scene)
    assert folder is not None
    is_first_found = folder != scene and folder.name == "0"
    others = sorted(filter(_is_model, folder.parent.glob("[1-9]*"))) if is_first_found else []
    if folder == scene:  # the model was named, and the images are beside it or above
        scene = next((x for x in [scene, *scene.absolute().parents][:4] if any(x.glob("images*/"))), scene)
    binary = (folder / "cameras.bin").is_file()
    paths = [folder / f"{name}.{'bin' if binary else 'txt'}" for name in ("cameras", "images", "points3D")]
    lenses = dict(_binary_lenses(paths[0]) if binary else _text_lenses(paths[0]))
    shots = _binary_shots(paths[1]) if binary else _text_shots(paths[1])
    frames, images = [], image_folder(scene)
    for shot in sorted(shots):
        with faults_at(place := f"{paths[1]}, {shot.name}"):
            if shot.lens not in lenses:
                raise UserError(f"{place} has camera {shot.lens}, which {paths[0].name} lacks. Export the model again.")
            (size, values), (w, *xyz) = lenses[shot.lens], shot.pose[:4]
            rotation = Rotation.from_quat([*xyz, w]).as_matrix()
            focal = np.array([values.get(name, values.get("f")) for name in ("fx", "fy")])
            distortion = np.array([values.get(name, 0.0) for name in ("k1", "k2", "p1", "p2", "k3")])
            centre = np.array([values["cx"], values["cy"]])
            camera = Camera(rotation, -rotation.T @ shot.pose[4:], focal, centre, size, distortion)
            frames.append(PosedImage(shot.name, images / shot.name.replace("\\", "/"), checked(camera, place)))
    points = np.array(list((_binary_points if binary else _text_points)(paths[2]) if paths[2].is_file() else ()))
    notes = [f"{folder} poses {len(frames)} images. For COLMAP's other reconstruction, give data={x}" for x in others]
    return Capture(paths[1], {"train": frames}, depths=_depths(frames, points.reshape(-1, 3)), notes=notes)


def _depths(frames: Sequence[PosedImage], points: np.ndarray) -> tuple[float, float] | None:
    points, seen = points[:: len(points) // MAX_POINTS + 1], [np.zeros(0)]
    for frame in frames[:: len(frames) // 50 + 1]:
        places, z = frame.camera.project(points)
        seen.append(z[(z > 0) & (places >= 0).all(axis=1) & (places < frame.camera.size).all(axis=1)])
    depths = np.concatenate(seen)
    return (float(np.quantile(depths, 0.002)), float(np.quantile(depths, 0.998))) if len(depths) >= 100 else None


def _meanings(model: int | str, place: str) -> list[str]:
    for number, (name, meanings) in enumerate(MODELS):
        if model in (number, name):
            return meanings.split()
    raise UserError(
        f"{place} has the model {model}, and those read are {', '.join(name for name, _ in MODELS)}. "
        "Run colmap image_undistorter first."
    )


class _Binary(io.BytesIO):
    def __init__(self, path: Path) -> None:
        super().__init__(content := read_bytes(path))
        self.path, self.content, self.record = path, content, 0

    def records(self) -> Iterator[int]:
        for record in range(self.take("Q")[0]):
            self.record = record
            yield record

    def skip(self, size: int) -> int:
        if not 0 <= size <= len(self.content) - (start := self.tell()):
            raise UserError(f"{self.path} ends within record {self.record}. Copy it again, or export the model again.")
        self.seek(size, io.SEEK_CUR)
        return start

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{layout}", self.content, self.skip(struct.calcsize(f"<{layout}")))


def _binary_lenses(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    for _ in (file := _Binary(path)).records():
        number, model, width, height = file.take("IiQQ")
        meanings = _meanings(model, f"{path}, camera {number}")
        yield number, ColmapCamera((width, height), dict(zip(meanings, file.take(f"{len(meanings)}d"), strict=True)))


def _binary_shots(path: Path) -> Iterator[ColmapImage]:
    for _ in (file := _Binary(path)).records():
        _, *pose, lens = file.take("I7dI")
        start = file.skip(file.content.find(0, file.tell()) - file.tell())
        yield ColmapImage(file.content[start : file.tell()].decode(errors="surrogateescape"), lens, pose)
        file.skip(24 * file.take("xQ")[0])


def _binary_points(path: Path) -> Iterator[Sequence[float]]:
    for _ in (file := _Binary(path)).records():
        *point, track = file.take("8x3d11xQ")
        file.skip(8 * track)
        yield point


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each line that is no comment, empty ones too, with its place."""
    with faults_at(str(path)):
        lines = read_bytes(path).decode("utf-8-sig").splitlines()
    return ((f"{path}, line {n}", line.strip()) for n, line in enumerate(lines, 1) if not line.lstrip().startswith("#"))


def _text_lenses(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    for place, line in _lines(path):
        if line:
            with faults_at(place):
                number, model, width, height, *values = line.split()
                if len(values) != len(meanings := _meanings(model.upper(), place)):
                    raise UserError(
                        f"{place}: {model} takes {' '.join(meanings)}, and there are {len(values)} numbers."
                    )
                yield (
                    int(number),
                    ColmapCamera((int(width), int(height)), dict(zip(meanings, map(float, values), strict=True))),
                )


def _text_shots(path: Path) -> Iterator[ColmapImage]:
    for place, line in _lines(path):
        # An image's second line has its points: numbers alone, in threes. Editors drop it when it is empty.
        words = line.split()
        if len(words) % 3 or not all(word.lstrip("-").isdecimal() for word in words[2::3]):
            with faults_at(place):
                _, *pose = line.split(maxsplit=9)
                yield ColmapImage(pose[8], int(pose[7]), list(map(float, pose[:7])))


def _text_points(path: Path) -> Iterator[Sequence[float]]:
    for place, line in _lines(path):
        if line:
            with faults_at(place):
                _, x, y, z, _ = line.split(maxsplit=4)
                yield float(x), float(y), float(z)
