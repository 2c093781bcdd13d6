"""`poses_bounds.npy` of Local Light Field Fusion (Mildenhall et al. 2019), scaled and centred as NeRF's authors do."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnet.datasets.scenes.capture import Capture, PosedImage, checked, faults_at, read_bytes
from nnet.datasets.scenes.image_folders import image_folder, images_in
from nnet.errors import UserError, first_line
from nnet.geometry.cameras import Camera, from_opengl, homogeneous, looking_at


def read_llff(folder: Path) -> Capture:
    path = folder / "poses_bounds.npy"
    images = images_in(image_folder(folder))
    content = read_bytes(path)
    try:
        table = np.lib.format.read_array(io.BytesIO(content)).astype(float, casting="same_kind")
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways
        raise UserError(
            f"{path} is not a whole NumPy array of numbers ({first_line(error)}). Copy it again, or export it again."
        ) from None
    if table.shape != (len(images), 17):
        raise UserError(
            f"{path} holds {' x '.join(map(str, table.shape))} numbers, and {image_folder(folder)} has {len(images)} "
            "images. It needs a row of 17 for each, in the order of their names. Restore them, or pose them again."
        )
    cameras = []
    for image, row in zip(images, table, strict=True):
        place = f"{path}, the row of {image.name}"
        with faults_at(place):
            down, right, backward, position, (height, width, focal) = row[:15].reshape(3, 5).T
            pose = from_opengl(np.column_stack([right, -down, backward, position]))
            size = (round(width), round(height))
            cameras.append(checked(Camera(*pose, np.array([focal, focal]), np.array([width, height]) / 2, size), place))
        if not 0 < row[15] < row[16] < np.inf:
            raise UserError(f"{place}: its depths run from {row[15]} to {row[16]}. Give a positive near and far.")
    scale = float(1 / (0.75 * table[:, 15].min()))
    middle = np.mean([camera.position for camera in cameras], axis=0)
    _, down, forward = np.mean([camera.rotation for camera in cameras], axis=0)
    to_mean = looking_at(forward, np.zeros(3), -down) * [[1], [-1], [-1]]
    frames = []
    for image, camera in zip(images, cameras, strict=True):
        rotation = camera.rotation @ to_mean.T
        position = scale * to_mean @ (camera.position - middle)
        frames.append(PosedImage(image.name, image, replace(camera, rotation=rotation, position=position)))
    depths = scale * table[:, 15].min(), scale * table[:, 16].max()
    to_file = homogeneous(np.column_stack([to_mean.T / scale, middle]))
    return Capture(path, {"train": frames}, depths=depths, to_file=to_file, from_original=np.linalg.inv(to_file))
