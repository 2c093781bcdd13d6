"""COLMAP's sparse model, binary or text."""

import io
import re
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
MAX_POINTS = 20_000  # from which the range of depths is estimated


class ColmapCamera(NamedTuple):
    size: tuple[int, int]
    values: dict[str, float]


class ColmapImage(NamedTuple):
    name: str
    camera_id: int
    pose: Sequence[float]  # a quaternion with w first, and a translation


def model_folder(scene: Path) -> Path | None:
    folders = [scene, scene / "sparse/0", scene / "sparse", scene / "colmap/sparse/0", *sorted(scene.glob("sparse*/*"))]
    return next(filter(_is_model, folders), None)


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
    suffix = "bin" if binary else "txt"
    cameras_file, images_file, points_file = (folder / f"{name}.{suffix}" for name in ("cameras", "images", "points3D"))
    cameras: dict[int, ColmapCamera] = {}
    for number, found in _binary_cameras(cameras_file) if binary else _text_cameras(cameras_file):
        if cameras.setdefault(number, found) != found:
            raise UserError(f"{cameras_file} has two different cameras numbered {number}. Export the model again.")
    records = list(_binary_images(images_file) if binary else _text_images(images_file))
    images = image_folder(scene)
    frames = []
    for record in sorted(records):
        place = f"{images_file}, {record.name}"
        with faults_at(place):
            if record.camera_id not in cameras:
                raise UserError(
                    f"{place} has camera {record.camera_id}, which {cameras_file.name} lacks. Export the model again."
                )
            size, values = cameras[record.camera_id]
            w, *xyz = record.pose[:4]
            rotation = Rotation.from_quat([*xyz, w]).as_matrix()
            focal = np.array([values.get(name, values.get("f")) for name in ("fx", "fy")])
            distortion = np.array([values.get(name, 0.0) for name in ("k1", "k2", "p1", "p2", "k3")])
            centre = np.array([values["cx"], values["cy"]])
            camera = Camera(rotation, -rotation.T @ record.pose[4:], focal, centre, size, distortion)
            frames.append(PosedImage(record.name, images / record.name.replace("\\", "/"), checked(camera, place)))
    read_points = _binary_points if binary else _text_points
    points = np.array(list(read_points(points_file)) if points_file.is_file() else [])
    notes = [f"{folder} poses {len(frames)} images. For COLMAP's other reconstruction, give data={x}" for x in others]
    if not binary:
        notes += [*_miscounted(images_file, len(records)), *_miscounted(points_file, len(points))]
    return Capture(images_file, {"train": frames}, depths=_depths(frames, points.reshape(-1, 3)), notes=notes)


def _depths(frames: Sequence[PosedImage], points: np.ndarray) -> tuple[float, float] | None:
    """Return the near and far depths of the points that the cameras see, or None if they see too few."""
    points = points[:: len(points) // MAX_POINTS + 1]
    seen = [np.zeros(0)]
    for frame in frames[:: len(frames) // 50 + 1]:
        pixels, z = frame.camera.project(points)
        seen.append(z[(z > 0) & (pixels >= 0).all(axis=1) & (pixels < frame.camera.size).all(axis=1)])
    depths = np.concatenate(seen)
    return (float(np.quantile(depths, 0.002)), float(np.quantile(depths, 0.998))) if len(depths) >= 100 else None


def _parameter_names(model: int | str, place: str) -> list[str]:
    for number, (name, parameters) in enumerate(MODELS):
        if model in (number, name):
            return parameters.split()
    raise UserError(
        f"{place} has the model {model}, and those read are {', '.join(name for name, _ in MODELS)}. "
        "Run colmap image_undistorter first."
    )


class _BinaryReader(io.BytesIO):
    def __init__(self, path: Path) -> None:
        content = read_bytes(path)
        super().__init__(content)
        self.path = path
        self.content = content
        self.record = 0

    def records(self) -> Iterator[int]:
        for record in range(self.unpack("Q")[0]):
            self.record = record
            yield record

    def skip(self, size: int) -> int:
        """Move on by `size` bytes, and return the offset at which they start."""
        start = self.tell()
        if not 0 <= size <= len(self.content) - start:
            raise UserError(f"{self.path} ends within record {self.record}. Copy it again, or export the model again.")
        self.seek(size, io.SEEK_CUR)
        return start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{layout}", self.content, self.skip(struct.calcsize(f"<{layout}")))


def _binary_cameras(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    file = _BinaryReader(path)
    for _ in file.records():
        number, model, width, height = file.unpack("IiQQ")
        parameters = _parameter_names(model, f"{path}, camera {number}")
        values = file.unpack(f"{len(parameters)}d")
        yield number, ColmapCamera((width, height), dict(zip(parameters, values, strict=True)))


def _binary_images(path: Path) -> Iterator[ColmapImage]:
    file = _BinaryReader(path)
    for _ in file.records():
        _, *pose, camera_id = file.unpack("I7dI")
        start = file.skip(file.content.find(0, file.tell()) - file.tell())
        yield ColmapImage(file.content[start : file.tell()].decode(errors="surrogateescape"), camera_id, pose)
        file.skip(24 * file.unpack("xQ")[0])


def _binary_points(path: Path) -> Iterator[Sequence[float]]:
    file = _BinaryReader(path)
    for _ in file.records():
        *point, track = file.unpack("8x3d11xQ")
        file.skip(8 * track)
        yield point


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each line that is no comment, empty ones too, with its place."""
    with faults_at(str(path)):
        lines = read_bytes(path).decode("utf-8-sig").splitlines()
    return ((f"{path}, line {n}", line.strip()) for n, line in enumerate(lines, 1) if not line.lstrip().startswith("#"))


def _miscounted(path: Path, found: int) -> Iterator[str]:
    """Yield a warning if the comment at the top of a text file gives another number of records."""
    if path.is_file():
        with path.open("rb") as file:
            stated = re.search(rb"# Number of (images|points): (\d+)", file.read(1024))
        if stated and int(stated[2]) != found:
            yield f"{path} has {found:,} {stated[1].decode()}, and its header says {int(stated[2]):,}. It may be cut."


def _text_cameras(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    for place, line in _lines(path):
        if line:
            with faults_at(place):
                number, model, width, height, *values = line.split()
                parameters = _parameter_names(model.upper(), place)
                if len(values) != len(parameters):
                    raise UserError(
                        f"{place}: {model} takes {' '.join(parameters)}, and there are {len(values)} numbers."
                    )
                camera_id = int(number)
                size = int(width), int(height)
                yield camera_id, ColmapCamera(size, dict(zip(parameters, map(float, values), strict=True)))


def _text_images(path: Path) -> Iterator[ColmapImage]:
    follows_image = False
    for place, line in _lines(path):
        # An image's second line has its points: numbers alone, in threes. Editors drop it when it is empty.
        words = line.split()
        is_points = len(words) % 3 == 0 and all(word.lstrip("-").isdecimal() for word in words[2::3])
        if is_points and (follows_image or not words):
            follows_image = follows_image and not words
            continue
        with faults_at(place):
            number, *pose = line.split(maxsplit=9)
            if len(pose) < 9 or not number.isdecimal():
                raise UserError(
                    f"{place} is neither an image (id, quaternion, translation, camera and name) nor the points of "
                    "the image above it. Correct it, or export the model again."
                )
            yield ColmapImage(pose[8], int(pose[7]), list(map(float, pose[:7])))
        follows_image = True


def _text_points(path: Path) -> Iterator[Sequence[float]]:
    for place, line in _lines(path):
        if line:
            with faults_at(place):
                _, x, y, z, _ = line.split(maxsplit=4)
                yield float(x), float(y), float(z)
