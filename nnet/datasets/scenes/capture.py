"""What a layout lists, before any image is decoded."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from nnet.errors import UserError, first_line
from nnet.geometry.cameras import Camera, share_without_rays

HELD_OUT_EVERY = 8  # as LLFF's authors do
MAX_BYTES = 2**31  # of a list of cameras
MAX_WITHOUT_RAYS = 0.02  # the share of an image, in its corners, where distortion may be impossible to undo
MAX_NAMED = 20  # files, in a message
BLACK = (0.0, 0.0, 0.0)
WHITE = (1.0, 1.0, 1.0)


class DepthFile(NamedTuple):
    path: Path
    encoding: Literal["co3d", "blender"]
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class PosedImage:
    name: str
    image: Path
    camera: Camera  # its size may differ from the file's, which is then a scaled copy
    sequence: str = ""
    mask: Path | None = None
    depth: DepthFile | None = None
    # Black pixels are ignored, or lie outside the object. CO3D's masks are an object's, and are cut at a half.
    mask_kind: Literal["ignore", "object", "co3d"] = "ignore"


@dataclass(frozen=True)
class Capture:
    """The posed images that a layout lists, by split."""

    source: Path  # the file that lists the frames
    sets: dict[str, list[PosedImage]]  # "train", and any of "val" and "test"
    background: tuple[float, float, float] = WHITE
    depths: tuple[float, float] | None = None  # the least and greatest z that is seen
    notes: Sequence[str] = field(default_factory=list)  # warnings for the user
    subset: str | None = None  # of CO3D
    held_out: Sequence[str] = ()  # the frames' names, where nnet chose them and not the layout
    # Both are 4 x 4. The first leads to the file's coordinates, from those of the cameras here. The second leads here,
    # from the coordinates before nerfstudio's `applied_transform`.
    to_file: np.ndarray = field(default_factory=lambda: np.eye(4))
    from_original: np.ndarray = field(default_factory=lambda: np.eye(4))

    def frames(self) -> Iterator[PosedImage]:
        return (frame for frames in self.sets.values() for frame in frames)

    def with_frames(self, change: Callable[[PosedImage], PosedImage]) -> "Capture":
        return replace(self, sets={split: list(map(change, frames)) for split, frames in self.sets.items()})


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over 2 GiB, the most that is read. Split the scene.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the path and its permissions.") from None


def parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({first_line(error)}). Correct it, or export it again.") from None


@contextmanager
def faults_at(place: str) -> Iterator[None]:
    """Name the place of a record that lacks a field, or has one of the wrong kind."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{place} has no {error}. Add it, or export the scene again.") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{place} is malformed ({first_line(error)}). Correct it, or export the scene again.") from None


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except PermissionError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Change its permissions.") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read as an image ({first_line(error)}). Replace or remove it.") from None


def checked(camera: Camera, place: str) -> Camera:
    """Return the camera, or refuse it if it is impossible. `place` names it in the message."""
    if not np.isfinite(camera.row()).all():
        raise UserError(f"{place}: its camera has a number that is not finite. Remove the frame, or estimate it again.")
    if min(*camera.focal, *camera.size) <= 0:
        raise UserError(f"{place}: its focal length and size must be positive. Correct them.")
    if not np.allclose(camera.rotation @ camera.rotation.T, np.eye(3), atol=0.01) or np.linalg.det(camera.rotation) < 0:
        raise UserError(f"{place}: its pose is not a rotation. Give right-handed axes of one length.")
    share = share_without_rays(tuple(camera.row()[12:])) if camera.distortion.any() else 0.0
    if share > MAX_WITHOUT_RAYS:
        raise UserError(
            f"{place}: its distortion cannot be undone in {share:.0%} of the image. "
            "Check k1 to k3, p1 and p2, or undistort the images first."
        )
    return camera
