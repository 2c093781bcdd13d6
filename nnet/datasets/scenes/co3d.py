"""Common Objects in 3D, version 2 (Reizenstein et al. 2021)."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.scenes.capture import (
    BLACK,
    MAX_BYTES,
    Capture,
    DepthFile,
    PosedImage,
    checked,
    faults_at,
    parse_json,
    read_bytes,
)
from nnet.errors import UserError, first_line, suggestion
from nnet.geometry.cameras import Camera

ANNOTATIONS = "frame_annotations.jgz"


def categories_in(folder: Path) -> list[Path]:
    if (folder / ANNOTATIONS).is_file():
        return [folder]
    found = sorted((path.parent for path in folder.glob(f"*/{ANNOTATIONS}")), key=lambda x: (x.is_symlink(), x))
    return sorted({category.resolve(): category for category in reversed(found)}.values())  # a link is no second one


def read_co3d(folder: Path, subset: str | None, sequence: str | None) -> Capture:
    """Take a subset's lists, by default the first many-view one. A `sequence` alone gives all its frames."""
    category, *others = categories_in(folder)
    if others:
        raise UserError(f"{folder} has {len(others) + 1} categories of CO3D. Name one, as in data={category}.")
    path = category / ANNOTATIONS
    try:
        with gzip.open(path) as file:
            content = file.read(MAX_BYTES) if path.stat().st_size > MAX_BYTES // 1000 else file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be unpacked ({first_line(error)}). Download it again.") from None
    with faults_at(str(path)):
        records = {(each["sequence_name"], each["frame_number"]): each for each in parse_json(content, path)}
    names = sorted({name for name, _ in records})
    if sequence and sequence not in names:
        raise UserError(f"{path} has no sequence '{sequence}'.{suggestion(sequence, names)} One of them is {names[0]}.")
    if subset or not sequence:
        subset = _subset(category, subset)
    chosen = _set_lists(category, subset, records) if subset else {"train": sorted(records)}
    root = category.absolute().parent
    sets = {
        split: [_frame(records[key], root, path) for key in keys if sequence in (None, key[0])]
        for split, keys in chosen.items()
    }
    return Capture(path, sets, BLACK, subset=subset)


def evaluation_batches(capture: Capture) -> list[list[PosedImage]]:
    """Return the official batches of the capture's subset, if it has any. Each is a target, then its sources."""
    path = capture.source.parent / f"eval_batches/eval_batches_{capture.subset}.json"
    if not capture.subset or not path.is_file():
        return []
    frames = {frame.name: frame for frame in capture.frames()}
    with faults_at(str(path)):
        batches = [[name for _, _, name in batch] for batch in parse_json(read_bytes(path), path)]
        for number, (target, *sources) in enumerate(batches):
            if absent := [name for name in (target, *sources) if name not in frames]:
                raise UserError(
                    f"{path}, batch {number}: {absent[0]} is missing, or not in the set list. Download it again."
                )
            if target in sources:
                raise UserError(f"{path}, batch {number}: its target is also one of its sources. Remove that source.")
    return [[frames[name] for name in batch] for batch in batches]


def _subset(category: Path, subset: str | None) -> str:
    subsets = sorted(path.stem.removeprefix("set_lists_") for path in category.glob("set_lists/set_lists_*.json"))
    subset = subset or next((name for name in subsets if name.startswith("manyview_dev")), None)
    if subset is None or subset not in subsets:
        raise UserError(
            f"{category} has no subset '{subset or 'manyview_dev_0'}'. "
            f"Name a sequence with sequence=, or with subset= one of: {', '.join(subsets) or 'it has none'}."
        )
    return subset


def _set_lists(category: Path, subset: str, records: dict[tuple[str, int], Any]) -> dict[str, list[tuple[str, int]]]:
    path = category / f"set_lists/set_lists_{subset}.json"
    with faults_at(str(path)):
        lists = parse_json(read_bytes(path), path)
        chosen = {
            split: [(name, number) for name, number, _ in lists.get(split, ())] for split in ("train", "val", "test")
        }
        if absent := [key for keys in chosen.values() for key in keys if key not in records]:
            raise UserError(
                f"{path} lists frame {absent[0][1]} of {absent[0][0]}, which {ANNOTATIONS} lacks. Download both again."
            )
    return chosen


def _frame(record: dict[str, Any], root: Path, source: Path) -> PosedImage:
    place = f"{source}, frame {record['frame_number']} of {record['sequence_name']}"
    with faults_at(place):
        if not record.get("viewpoint"):
            raise UserError(f"{place} has no viewpoint. Choose another sequence or subset.")
        mask = record.get("mask")
        depth = record.get("depth")
        name = record["image"]["path"]
        if depth:
            depth = DepthFile(root / depth["path"], "co3d", float(depth["scale_adjustment"]))
        camera = checked(camera_of(record), place)
        mask_path = root / mask["path"] if mask else None
        return PosedImage(name, root / name, camera, record["sequence_name"], mask_path, depth or None, "co3d")


def camera_of(record: dict[str, Any]) -> Camera:
    """Convert a camera from PyTorch3D, where x points left and y up, vectors are rows, and the image spans ±1."""
    viewpoint = record["viewpoint"]
    height, width = record["image"]["size"]
    half = np.array([width, height]) / 2
    units = {"ndc_isotropic": half.min(), "ndc_norm_image_bounds": half}
    unit = units[viewpoint.get("intrinsics_format", "ndc_norm_image_bounds").lower()]
    rotation = np.array(viewpoint["R"], dtype=float).reshape(3, 3)
    focal, centre = (
        unit * np.array(viewpoint[name], dtype=float).reshape(2) for name in ("focal_length", "principal_point")
    )
    return Camera(
        (rotation * [-1, -1, 1]).T, -rotation @ viewpoint["T"], focal, half - centre, (int(width), int(height))
    )
