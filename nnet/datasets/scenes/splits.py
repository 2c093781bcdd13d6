"""Settling a capture's training, validation and test frames."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from nnet.datasets.scenes.capture import HELD_OUT_EVERY, MAX_NAMED, Capture, PosedImage
from nnet.errors import UserError, reading_data

log = logging.getLogger(__name__)

# With more missing, the images were pruned on purpose, and every eighth of those that are left is held out.
MAX_MISSING_BY_ACCIDENT = 0.1


def with_splits(
    capture: Capture, held_out: Collection[str] = (), count_missing: bool = True, keep_unseen: bool = False
) -> Capture:
    """Leave out the frames that cannot be used, and hold out every eighth where the layout holds out none.

    Args:
        capture: As its layout lists it.
        held_out: The names that an earlier run held out, which are taken in place of every eighth.
        count_missing: Whether a frame keeps its place in the count when its image is missing.
        keep_unseen: Whether to keep the held-out sequences that have no training view.
    """
    for note in capture.notes:
        log.warning("%s", note)
    files = _real_files(capture)
    sets = {split: _each_once(frames, files, capture.source) for split, frames in capture.sets.items()}
    train = sets["train"]
    val, test = sets.get("val", []), sets.get("test", [])
    if not keep_unseen:
        val, test = _of_trained_sequences(train, val, test)
    is_ours = not any(files[frame.image] for frame in val + test)
    if is_ours:
        present = [frame for frame in train if files[frame.image]]
        is_whole = count_missing and len(present) >= (1 - MAX_MISSING_BY_ACCIDENT) * len(train)
        val = [frame for frame in train if frame.name in held_out] or _every_eighth(train if is_whole else present)
        train = _in_order(set(train) - set(val), train)
    chosen = [frame.name for frame in val] if is_ours else []
    train, val, test = ([frame for frame in each if files[frame.image]] for each in (train, val, test))
    if not (val or test):
        raise UserError(f"{capture.source} has {len(train)} usable images, and none to hold out. Give at least three.")
    if not (val and test):
        log.info("The same %d held-out views pick the best checkpoint and test it.", len(val or test))
    trained_on = {files[frame.image] for frame in train}
    if seen := sorted({frame.image for frame in val + test if files[frame.image] in trained_on}):
        log.warning("%d held-out images, such as %s, are also trained on, so scores are too high.", len(seen), seen[0])
    return replace(capture, sets={"train": train, "val": val or test, "test": test or val}, held_out=chosen)


def _real_files(capture: Capture) -> dict[Path, str | None]:
    """Return what each image's path leads to, or None if it is missing."""
    listed = {frame.name: frame for frame in capture.frames()}
    with reading_data(capture.source):
        images = {frame.image for frame in capture.frames()}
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
    return files


def _each_once(frames: list[PosedImage], files: dict[Path, str | None], source: Path) -> list[PosedImage]:
    """Return the frames without those that repeat an earlier one's image and camera."""
    kept: dict[object, PosedImage] = {}
    repeats = [x for x in frames if kept.setdefault((files[x.image] or x, x.camera.row().tobytes()), x) is not x]
    if repeats:
        log.warning(
            "%s: %d frames, such as %s, repeat another and are left out.", source, len(repeats), repeats[0].name
        )
    return list(kept.values())


def _of_trained_sequences(train: list[PosedImage], *held_out: list[PosedImage]) -> list[list[PosedImage]]:
    trained = {frame.sequence for frame in train}
    unseen = sorted({frame.sequence for frames in held_out for frame in frames} - trained)
    if trained and unseen:
        log.warning(
            "%d held-out sequences, such as %s, have no training view and are left out.", len(unseen), unseen[0]
        )
    return [[frame for frame in frames if frame.sequence in trained] for frames in held_out]


def by_sequence(frames: Sequence[PosedImage]) -> dict[str, list[PosedImage]]:
    sequences: dict[str, list[PosedImage]] = {}
    for frame in frames:
        sequences.setdefault(frame.sequence, []).append(frame)
    return sequences


def _by_name(frames: Sequence[PosedImage]) -> Collection[list[PosedImage]]:
    return by_sequence(sorted(frames, key=lambda frame: frame.name)).values()


def _every_eighth(frames: Sequence[PosedImage]) -> list[PosedImage]:
    return [frame for each in _by_name(frames) if len(each) > 1 for frame in each[::HELD_OUT_EVERY]]


def _in_order(chosen: Collection[PosedImage], frames: Sequence[PosedImage]) -> list[PosedImage]:
    return [frame for each in _by_name(frames) for frame in each if frame in chosen]
