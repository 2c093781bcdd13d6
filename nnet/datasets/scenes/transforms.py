"""`transforms.json` of Instant-NGP and nerfstudio, and Blender's `transforms_{train,val,test}.json`."""

import glob
import math
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nnet.datasets.scenes.capture import (
    MAX_NAMED,
    Capture,
    DepthFile,
    PosedImage,
    checked,
    faults_at,
    opened,
    parse_json,
    read_bytes,
)
from nnet.errors import UserError
from nnet.geometry.cameras import Camera, from_opengl, homogeneous

EXTENSIONS = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")
MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
SPLITS = ("train", "val", "test")


def read_blender(folder: Path) -> Capture:
    files = {split: folder / f"transforms_{split}.json" for split in SPLITS}
    files = {split: path for split, path in files.items() if path.is_file()}
    captures = {split: read_transforms(path) for split, path in files.items()}
    notes = [note for capture in captures.values() for note in capture.notes]
    return Capture(files["train"], {split: capture.sets["train"] for split, capture in captures.items()}, notes=notes)


def read_transforms(path: Path) -> Capture:
    content = parse_json(read_bytes(path), path)
    with faults_at(str(path)):
        records = [content | record for record in content["frames"]]  # a frame's own intrinsics win
        named = {split: set(map(_name, content.get(f"{split}_filenames", ()))) for split in SPLITS}
        applied_scale = np.diag([*[float(content.get("applied_scale", 1))] * 3, 1])
        from_original = applied_scale @ homogeneous(content.get("applied_transform", np.eye(4)))
    frames = []
    last_size = None
    for number, record in enumerate(records):
        place = f"{path}, frame {number}"
        with faults_at(place):
            name = _name(record.get("file_path", f"{number:04d}"))
            image = next(filter(Path.is_file, (path.parent / (name + end) for end in EXTENSIONS)), path.parent / name)
            if "w" in record and "h" in record:
                size = round(float(record["w"])), round(float(record["h"]))
            elif image.is_file():
                with opened(image) as file:
                    size = last_size = file.size
            else:
                size = last_size or (1, 1)  # it will be left out
            depths = glob.glob(f"{glob.escape(str(image.with_suffix('')))}_depth_*.png") if "rotation" in record else ()
            depth = DepthFile(Path(min(depths)), "blender") if depths else None
            mask = path.parent / _name(record["mask_path"]) if record.get("mask_path") else None
            frames.append(PosedImage(name, image, checked(_camera(record, size, place), place), mask=mask, depth=depth))
    _refuse_unmatched(path, named, [frame.name for frame in frames])
    sets = {split: [frame for frame in frames if frame.name in names] for split, names in named.items() if names}
    held_out = named["val"] | named["test"]
    sets.setdefault("train", [frame for frame in frames if frame.name not in held_out])
    notes = [
        f"{path}: {key} is not used. The lists of a split are train_filenames, val_filenames and test_filenames."
        for key in content
        if key.endswith("_filenames") and key.removesuffix("_filenames") not in SPLITS
    ]
    if unused := named["train"] and {frame.name for frame in frames} - named["train"] - held_out:
        notes.append(
            f"{path}: {len(unused)} frames, such as {min(unused)}, are in no list of filenames and are left out."
        )
    return Capture(path, sets, notes=notes, from_original=from_original)


def _refuse_unmatched(path: Path, named: dict[str, set[str]], frames: list[str]) -> None:
    for split, names in named.items():
        if unmatched := sorted(names.difference(frames)):
            listed = ", ".join(unmatched[:MAX_NAMED]) + (", ..." if len(unmatched) > MAX_NAMED else "")
            stem = PurePosixPath(unmatched[0]).stem
            example = min(frames, key=lambda name: PurePosixPath(name).stem != stem, default="images/0.png")
            raise UserError(
                f"{path}: {split}_filenames has {listed}, which no frame has as its file_path. "
                f"Write each as its frame does, such as {example}, or remove it."
            )


def _name(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./")


def _camera(record: dict[str, Any], size: tuple[int, int], place: str) -> Camera:
    model = "fisheye" if record.get("is_fisheye") or record.get("k4") else record.get("camera_model", "OPENCV")
    if model.upper() not in MODELS:
        raise UserError(f"{place} has a camera of the kind {model}. Undistort the images to a pinhole's first.")
    focal = []
    for axis, side in zip("xy", size, strict=True):
        if f"fl_{axis}" in record:
            focal.append(float(record[f"fl_{axis}"]))
        elif f"camera_angle_{axis}" in record:
            focal.append(side / 2 / math.tan(float(record[f"camera_angle_{axis}"]) / 2))
    if not focal:
        raise UserError(f"{place} has no focal length. Give fl_x in pixels, or camera_angle_x in radians.")
    if not 0 < float(record.get("camera_angle_x", 1)) < math.pi and "fl_x" not in record:
        raise UserError(f"{place}: camera_angle_x is {record['camera_angle_x']}. Give it in radians.")
    matrix = np.array(record["transform_matrix"], dtype=float)
    if matrix.shape not in ((3, 4), (4, 4)) or not np.allclose(matrix[3:], [0, 0, 0, 1], atol=1e-4, equal_nan=False):
        raise UserError(f"{place}: transform_matrix must have 4 rows of 4 numbers, the last 0 0 0 1. Correct it.")
    centre = np.array([record.get("cx", size[0] / 2), record.get("cy", size[1] / 2)], dtype=float)
    distortion = np.array([record.get(name, 0) for name in ("k1", "k2", "p1", "p2", "k3")], dtype=float)
    with np.errstate(invalid="ignore"):
        return Camera(*from_opengl(matrix), np.array([focal[0], focal[-1]]), centre, size, distortion)
