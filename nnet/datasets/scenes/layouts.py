"""Telling a scene's layout from its folder, and settling its training, validation and test frames."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from nnet.datasets.scenes.capture import HELD_OUT_EVERY, MAX_NAMED, Capture, PosedImage
from nnet.datasets.scenes.co3d import categories_in, read_co3d
from nnet.datasets.scenes.colmap import model_folder, read_colmap
from nnet.datasets.scenes.llff import read_llff
from nnet.datasets.scenes.transforms import read_blender, read_transforms
from nnet.errors import UserError, reading_data

log = logging.getLogger(__name__)


def read_capture(path: Path, subset: str | None = None, sequence: str | None = None) -> Capture:
    with reading_data(path):
        return _read_layout(path, subset, sequence)


def _read_layout(path: Path, subset: str | None, sequence: str | None) -> Capture:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder. Check the path.")
    if path.is_dir() and categories_in(path):
        return read_co3d(path, subset, sequence)
    parent = path.absolute().parent
    if (path / "images").is_dir() and categories_in(parent) == [parent]:  # one sequence of a category
        return read_co3d(parent, subset, path.name)
    if subset or sequence:
        raise UserError(f"subset= and sequence= are for CO3D, and {path} has no frame_annotations.jgz. Leave them out.")
    if path.suffix.lower() == ".json" and path.is_file():
        return read_transforms(path)
    if (path / "transforms_train.json").is_file():
        return read_blender(path)
    if (path / "transforms.json").is_file():
        return read_transforms(path / "transforms.json")
    if (path / "poses_bounds.npy").is_file():
        return read_llff(path)
    if path.is_dir() and model_folder(path):
        return read_colmap(path)
    raise UserError(
        f"{path} has no camera poses. Give a folder with transforms.json, transforms_train.json, poses_bounds.npy, "
        "COLMAP's sparse/0/, or CO3D's frame_annotations.jgz. COLMAP can estimate poses from photographs."
    )


def with_splits(capture: Capture) -> Capture:
    """Leave out the frames that cannot be used, and hold out every eighth where the layout holds out none."""
    for note in capture.notes:
        log.warning("%s", note)
    listed = {frame.name: frame for frames in capture.sets.values() for frame in frames}
    with reading_data(capture.source):
        images = {frame.image for frames in capture.sets.values() for frame in frames}
        files = {image: os.path.realpath(image) if image.is_file() else None for image in images}
    missing = [name for name, frame in listed.items() if not files[frame.image]]
    if missing and len(missing) == len(listed):
        raise UserError(
            f"{capture.source}: none of its images is there, such as {listed[missing[0]].image}. Check the paths."
        )
    if missing:
        names = ", ".join(missing[:MAX_NAMED]) + (", ..." if len(missing) > MAX_NAMED else "")
        log.warning(
            "%s: %d of %d images are missing and left out: %s", capture.source, len(missing), len(listed), names
        )
    sets = {split: _each_once(frames, files, capture.source) for split, frames in capture.sets.items()}
    trained = {frame.sequence for frame in sets["train"]}
    unseen = sorted({frame.sequence for frames in sets.values() for frame in frames} - trained)
    if trained and unseen:
        log.warning(
            "%d held-out sequences, such as %s, have no training view and are left out.", len(unseen), unseen[0]
        )
    val, test = ([frame for frame in sets.get(split, ()) if frame.sequence in trained] for split in ("val", "test"))
    train = sets["train"]
    if not val and not test:
        train, val = _every_eighth(train)
    if len(train) < 2 or not (val or test):
        raise UserError(f"{capture.source} has {len(sets['train'])} usable training images. Give at least three.")
    if not (val and test):
        log.info("The same %d held-out views pick the best checkpoint and test it.", len(val or test))
    trained_on = {files[frame.image] for frame in train}
    if seen := sorted({frame.image for frame in val + test if files[frame.image] in trained_on}):
        log.warning("%d held-out images, such as %s, are also trained on, so scores are too high.", len(seen), seen[0])
    return replace(capture, sets={"train": train, "val": val or test, "test": test or val})


def _each_once(frames: list[PosedImage], files: dict[Path, str | None], source: Path) -> list[PosedImage]:
    """Return the frames whose image is there, without those that repeat an earlier one's image and camera."""
    kept: dict[object, PosedImage] = {}
    present = [frame for frame in frames if files[frame.image]]
    repeats = [x for x in present if kept.setdefault((files[x.image], x.camera.row().tobytes()), x) is not x]
    if repeats:
        log.warning(
            "%s: %d frames, such as %s, repeat another and are left out.", source, len(repeats), repeats[0].name
        )
    return list(kept.values())


def _every_eighth(frames: list[PosedImage]) -> tuple[list[PosedImage], list[PosedImage]]:
    """Return the frames to train on, and every eighth of each sequence by name."""
    sequences: dict[str, list[PosedImage]] = {}
    for frame in sorted(frames, key=lambda frame: frame.name):
        sequences.setdefault(frame.sequence, []).append(frame)
    held = [frame for each in sequences.values() if len(each) > 1 for frame in each[::HELD_OUT_EVERY]]
    kept = set(frames) - set(held)
    return [frame for each in sequences.values() for frame in each if frame in kept], held
