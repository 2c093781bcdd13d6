"""Telling a scene's layout from its folder."""

from pathlib import Path

from nnet.datasets.scenes.capture import Capture
from nnet.datasets.scenes.co3d import categories_in, read_co3d
from nnet.datasets.scenes.colmap import model_folder, read_colmap
from nnet.datasets.scenes.llff import read_llff
from nnet.datasets.scenes.transforms import read_blender, read_transforms
from nnet.errors import UserError, reading_data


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
