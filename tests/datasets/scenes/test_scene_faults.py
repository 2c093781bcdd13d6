"""Generated scenes with wrong lists, links, permissions and mutations: the right cameras, or a message."""

import json
import random

import numpy as np
import pytest
from mutations import HARMFUL, HARMLESS
from permissions import as_an_ordinary_user
from PIL import Image
from scipy.spatial.transform import Rotation

from nnet import UserError
from nnet.datasets import Scene
from nnet.datasets.scenes.co3d import categories_in
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.splits import with_splits

TURNS = Rotation.from_rotvec(np.random.default_rng(0).normal(size=(5, 3)) / 4)
PLACES = np.random.default_rng(1).normal(size=(5, 3))


@pytest.fixture
def scene(tmp_path):
    (tmp_path / "scene/images").mkdir(parents=True)
    for number in range(5):
        Image.new("RGB", (8, 8)).save(tmp_path / f"scene/images/{number}.png")
    return tmp_path / "scene"


def write_transforms(scene, names=range(5), **lists):
    matrices = [np.column_stack([turn.as_matrix(), place]).tolist() for turn, place in zip(TURNS, PLACES, strict=True)]
    frames = [{"file_path": f"images/{x}.png", "transform_matrix": matrices[n % 5]} for n, x in enumerate(names)]
    (scene / "transforms.json").write_text(json.dumps({"camera_angle_x": 0.7, "frames": frames, **lists}, indent=1))


def write_colmap(scene):
    lines = ["# Number of images: 5, mean observations per image: 4"]
    for number, (turn, place) in enumerate(zip(TURNS, PLACES, strict=True)):
        pose = " ".join(map(str, [*np.roll(turn.as_quat(), 1), *place]))
        lines += [f"{number + 1} {pose} 1 {number}.png", "1.5 2.5 1 3.5 4.5 -1 5.5 6.5 1 7.5 0.5 2"]
    (scene / "images.txt").write_text("\n".join(lines) + "\n")
    (scene / "cameras.txt").write_text("# Number of cameras: 1\n1 PINHOLE 8 8 9.5 9.25 4.5 4\n")
    points = [f"{n} {x} {y} {z + 9} 0 0 0 0.5 1 0" for n, (x, y, z) in enumerate(np.tile(PLACES, (20, 1)))]
    (scene / "points3D.txt").write_text("\n".join(["# Number of points: 100, mean track length: 1", *points]) + "\n")


def write_llff(scene):
    rows = [
        np.column_stack([x.as_matrix(), place, [8, 8, 9.5]]).ravel() for x, place in zip(TURNS, PLACES, strict=True)
    ]
    np.save(scene / "poses_bounds.npy", np.column_stack([rows, [[1.0, 9.0]] * 5]))


def read(scene):
    """Return each frame's split, name and camera, and the depths."""
    capture = with_splits(read_capture(scene))
    frames = {(split, x.name, x.camera.row().tobytes()) for split, each in capture.sets.items() for x in each}
    return frames, capture.depths


def names(scene, split):
    return sorted(name for each, name, _ in read(scene)[0] if each == split)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_listed_filename_that_no_frame_has_is_an_error(scene, split):
    write_transforms(scene, **{f"{split}_filenames": ["2.png", "images/1.png", "3.png"]})
    with pytest.raises(UserError, match=rf"{split}_filenames has 2\.png, 3\.png, which no .* such as images/2\.png"):
        len(Scene(scene).validation)


def test_listed_filenames_are_held_out_and_what_is_not_used_is_named(scene, messages):
    lists = {"train_filenames": ["images/0.png", "images/1.png"], "eval_filenames": ["images/4.png"]}
    write_transforms(scene, val_filenames=["./images/2.png", "images\\3.png"], **lists)
    assert names(scene, "val") == ["images/2.png", "images/3.png"]
    assert "eval_filenames is not used" in messages.text and "such as images/4.png, are in no list" in messages.text


def test_an_image_under_two_names_is_one_frame(scene, messages):
    (scene / "images/all").symlink_to(".")
    write_transforms(scene, [*range(5), "all/0", "all/1"])
    assert names(scene, "train") + names(scene, "val") == [f"images/{n}.png" for n in (1, 2, 3, 4, 0)]
    assert "2 frames, such as images/all/0.png, repeat another" in messages.text
    write_transforms(scene, [*range(5), "all/0"], val_filenames=["images/all/0.png"])
    read(scene)
    assert "1 held-out images, such as" in messages.text


def test_a_link_to_a_category_of_co3d_is_no_second_one(tmp_path):
    (tmp_path / "truck").mkdir()
    (tmp_path / "truck/frame_annotations.jgz").touch()
    (tmp_path / "latest").symlink_to("truck")
    (tmp_path / "all").symlink_to(".")
    assert categories_in(tmp_path) == [tmp_path / "truck"]


@pytest.mark.parametrize("write", [write_transforms, write_colmap, write_llff])
@pytest.mark.parametrize("name", [".", "images"])
def test_an_unreadable_folder_is_named(scene, write, name):
    write(scene)
    contents = {path.relative_to(scene): path.read_bytes() for path in scene.rglob("*.*")}
    with as_an_ordinary_user() as folder:
        (folder / "scene/images").mkdir(parents=True)
        for path, content in contents.items():
            (folder / "scene" / path).write_bytes(content)
        (folder / "scene" / name).chmod(0)
        with pytest.raises(UserError, match=r"scene.* cannot be read \(Permission denied\). Change its permissions"):
            len(Scene(folder / "scene").validation)


def test_an_unclosed_header_of_llff_is_named(scene):
    write_llff(scene)
    path = scene / "poses_bounds.npy"
    path.write_bytes(path.read_bytes().replace(b"17)", b"17 "))
    with pytest.raises(UserError, match=r"poses_bounds\.npy is not a whole NumPy array"):
        len(Scene(scene).validation)


def _decimal_comma(text, draw):
    place = draw.choice([number for number, letter in enumerate(text) if letter == "."])
    return f"{text[:place]},{text[place + 1 :]}"


def _word_lost(text, draw):
    words = text.split(" ")
    del words[draw.randrange(len(words))]
    return " ".join(words)


@pytest.mark.parametrize("name", ["transforms.json", "cameras.txt", "images.txt", "points3D.txt"])
def test_a_mutated_text_file_gives_its_cameras_or_a_message(scene, messages, name):
    (write_transforms if name.endswith("json") else write_colmap)(scene)
    draw, text, original = random.Random(0), (scene / name).read_text(), read(scene)
    cameras = {frame[1:] for frame in original[0]}
    harmful = HARMFUL | {"a decimal comma": _decimal_comma, "a word lost": _word_lost}
    for kind, mutate in [*HARMLESS.items(), *draw.choices(list(harmful.items()), k=200)]:
        mutated = mutate(text, draw)
        (scene / name).write_bytes(mutated.encode())
        messages.warnings.clear()
        try:
            found = read(scene)
        except UserError as error:
            assert kind in harmful and str(scene) in str(error), mutated
            continue
        assert {frame[1:] for frame in found[0]} <= cameras, mutated
        assert found == original or (kind in harmful and messages.warnings), mutated


def test_a_mutated_array_of_llff_gives_its_cameras_or_an_error(scene):
    """Its numbers have no checksum, so only its header and its length are changed."""
    write_llff(scene)
    draw, path, original = random.Random(0), scene / "poses_bounds.npy", read(scene)
    content = path.read_bytes()
    for _ in range(400):
        place, other = draw.randrange(content.index(b"}") + 1), bytes([draw.choice(b" (,'#0179>cfiOU\0\xff")])
        cut, lost = content[: draw.randrange(len(content))], content[:place] + content[place + 1 :]
        path.write_bytes(mutated := draw.choice([cut, lost, content[:place] + other + content[place + 1 :]]))
        try:
            assert read(scene) == original, mutated[:128]
        except UserError as error:
            assert str(path) in str(error)
