"""The five layouts of posed photographs, against the cameras and rays of their authors' readers."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from nnet import UserError
from nnet.datasets import Scene
from nnet.datasets.scenes.camera_path import cameras_at
from nnet.datasets.scenes.capture import PosedImage
from nnet.datasets.scenes.co3d import camera_of
from nnet.datasets.scenes.generated import write_scene
from nnet.datasets.scenes.layouts import read_capture
from nnet.datasets.scenes.views import Sizing, load_view
from nnet.geometry.camera_rigs import Rig
from nnet.geometry.cameras import Camera, looking_at, rays_through
from nnet.geometry.spaces import Box, Contracted, Frustum


@pytest.fixture
def scenes(outside):
    return outside / "data/scenes"


@pytest.fixture
def cameras(outside):
    return np.load(outside / "reference/implicitron/cameras.npz")


@pytest.fixture
def balls(tmp_path):
    write_scene(tmp_path / "balls", {"train": 9}, 16)
    return (tmp_path / "balls/transforms_train.json").rename(tmp_path / "balls/transforms.json")


def frame_named(capture, name):
    return next(x for frames in capture.sets.values() for x in frames if x.name.endswith(name.removeprefix("./")))


def assert_is_theirs(camera, cameras, prefix, number):
    assert camera.size[::-1] == tuple(cameras[f"{prefix}/size_hw"])
    row, column = cameras[f"{prefix}/pixel_rc"].T
    origins, directions = (each[row * camera.size[0] + column] for each in camera.rays())
    np.testing.assert_allclose(origins[0], cameras[f"{prefix}/origins"][number], atol=1e-5, rtol=0)
    np.testing.assert_allclose(directions, cameras[f"{prefix}/directions"][number], atol=1e-5, rtol=0)
    np.testing.assert_allclose(camera.rotation, cameras[f"{prefix}/R_cv"][number], atol=1e-5, rtol=0)
    matrix = cameras[f"{prefix}/K"][number]
    np.testing.assert_allclose([camera.focal, camera.centre], [matrix.diagonal()[:2], matrix[:2, 2]], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("folder", "prefix"),
    [
        *((name, name) for name in ("lego", "fern", "fox")),
        ("fox_colmap", "fox"),
        ("fox_colmap/sparse_text/0", "fox"),
        *((f"co3d_layout/toytruck/{n}_{n}00_{n}000", f"co3d_seq{n}") for n in (1, 2, 3)),
    ],
)
def test_cameras_and_rays_are_the_authors(scenes, cameras, folder, prefix):
    capture = read_capture(scenes / folder)
    for number, name in enumerate(cameras[f"{prefix}/frames"]):
        assert_is_theirs(load_view(frame_named(capture, name), Sizing()).camera, cameras, prefix, number)


def test_real_co3d_records_of_both_versions_give_the_authors_rays(scenes, cameras):
    for number, record in enumerate(json.loads((scenes / "co3d_real_records.json").read_text())):
        assert_is_theirs(camera_of(record), cameras, f"co3d_real{number}", 0)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_co3d_depths_and_crops_are_implicitrons(scenes, outside, n):
    z = np.load(outside / "reference/implicitron/co3d_frames.npz")
    z = {key.partition("/")[2]: z[key] for key in z if key.startswith(f"seq{n}/")}
    frame = frame_named(read_capture(scenes / "co3d_layout", sequence=f"{n}_{n}00_{n}000"), str(z["frame"]))
    view, (row, column) = load_view(frame, Sizing()), z["pixel_rc"].T
    origins, directions = rays_through(view.camera.row()[None], row * view.camera.size[0] + column)
    points = origins + directions * (view.depth[row, column] / (directions @ view.camera.forward))[:, None]
    np.testing.assert_allclose(points, z["points_world"], atol=1e-5)
    crop = load_view(frame, Sizing(crop=64))
    (width, height), camera = crop.camera.size, crop.camera
    assert z["crop_valid"][0, :height, :width].all() and z["crop_valid"].sum() == width * height
    np.testing.assert_allclose(
        crop.rgba[:, :, :3].transpose(2, 0, 1) / 255, z["crop_image"][:, :height, :width], atol=0.01
    )
    np.testing.assert_equal(crop.rgba[:, :, 3] > 0, z["crop_fg"][0, :height, :width] >= 0.5)
    np.testing.assert_allclose(crop.depth, z["crop_depth"][0, :height, :width], atol=1e-5)
    np.testing.assert_allclose(
        [camera.focal / 32, 1 - camera.centre / 32], [z["crop_focal_ndc"][0], z["crop_pp_ndc"][0]], atol=1e-5
    )


def test_fox_gives_the_same_rays_and_split_from_either_layout_and_names_its_missing_images(scenes, messages):
    first, second = (Scene(scenes / name, downscale=4) for name in ("fox", "fox_colmap"))
    for ours, other in zip(first.test, second.test, strict=True):
        np.testing.assert_allclose(ours.camera.rays(), other.camera.rays(), atol=1e-5)
        assert (ours.rgba == other.rgba).all() and ours.rgba.shape == (80, 45, 4)
    assert len(first.test) == 7 and "17 of 67 images are missing and left out: images/0005.jpg" in messages.text


def test_bounds_come_from_the_data(scenes):
    lego, fern, fox = (Scene(scenes / name).training.bounds().space for name in ("lego", "fern", "fox"))
    assert list(map(type, (lego, fern, fox))) == [Box, Frustum, Contracted]
    corners = np.array(lego.origin) + np.array([[-1], [1]]) / np.diagonal(lego.axes)
    margins = (corners - [[-0.65, -1.16, -0.35], [0.65, 1.16, 1.05]]) * [[-1], [1]]
    assert margins.min() > -0.02 and margins.max() < 0.5  # no camera looks from below


@pytest.mark.parametrize("seed", range(3))
def test_a_fly_around_stays_upright_among_the_cameras_in_any_world(seed):
    generator = np.random.default_rng(seed)
    world, shift = (
        looking_at(generator.normal(size=3), np.zeros(3), generator.normal(size=3)),
        100 * generator.normal(size=3),
    )
    arc = np.linspace(0, (1.5, 3, 6)[seed], 12)
    places = shift + 50 * np.column_stack([np.cos(arc), np.sin(arc), 0.4 + 0 * arc]) @ world
    rig = Rig([Camera(looking_at(shift, x, world[2]), x, np.full(2, 90.0), np.full(2, 40.0), (80, 80)) for x in places])
    too_deep = Box((shift - 10 * world[2]).tolist(), np.eye(3).tolist(), [1.0] * 3)  # no camera looks from below
    for camera in rig.fly_around(rig.space_of_photographs(None), 10) + rig.fly_around(too_deep, 10):
        assert np.linalg.norm(places - camera.position, axis=1).min() < 15
        assert camera.project(shift[None])[0][0] == pytest.approx([40, 40], abs=1)
        assert abs(camera.rotation[0] @ world[2]) < 0.05 and camera.rotation[1] @ world[2] < 0


def test_transforms_as_other_programs_write_them_give_the_same_views(balls):
    content, clean = json.loads(balls.read_text()), Scene(balls.parent).test[1]
    focal = 8 / np.tan(content.pop("camera_angle_x") / 2)
    for frame in content["frames"]:
        frame |= {
            "fl_x": 3 * focal,
            "w": 48.0,
            "h": 48.0,
            "file_path": ".\\" + frame["file_path"].replace("/", "\\") + ".png",
        }
        frame["transform_matrix"] = (np.array(frame["transform_matrix"])[:3] * [2, 2, 2, 1]).tolist()
    balls.write_bytes(
        b"\xef\xbb\xbf" + json.dumps({"frames": content["frames"][::-1]}, indent=1).replace("\n", "\r\n").encode()
    )
    np.testing.assert_allclose(Scene(balls).test[1].camera.rays(), clean.camera.rays(), atol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transform_matrix": None}, "frame 3: transform_matrix must have 4 rows"),
        ({"transform_matrix": [[1, 0], [0]]}, "frame 3 is malformed"),
        ({"transform_matrix": np.diag([1.0, 1, -1, 1]).tolist()}, "frame 3: its pose is not a rotation"),
        (
            {"transform_matrix": np.diag([np.nan, 1, 1, 1]).tolist()},
            "frame 3: its camera has a number that is not finite",
        ),
        ({"camera_angle_x": 40}, "frame 3: camera_angle_x is 40. Give it in radians"),
        ({"camera_model": "OPENCV_FISHEYE"}, "frame 3 has a camera of the kind OPENCV_FISHEYE"),
        ({"k1": -2}, "frame 3: its distortion cannot be undone in [0-9]+% of the image"),
        ({"w": 32, "h": 16}, r"3\.png has 16 x 16 pixels, and its camera 32 x 16"),
        ({"file_path": "transforms.json"}, "transforms.json cannot be read as an image"),
    ],
)
def test_a_faulty_frame_is_named(balls, change, message):
    content = json.loads(balls.read_text())
    content["frames"][3] |= change
    balls.write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        len(Scene(balls.parent).training)


@pytest.mark.parametrize(("colour", "kind"), [((255, 255, 255), "PNG"), ((0, 0, 0), "JPEG"), ((0, 177, 64), "JPEG")])
def test_an_object_on_a_plain_colour_is_found_without_masks(tmp_path, colour, kind):
    write_scene(tmp_path, {"train": 12}, 64)
    with_masks = Scene(tmp_path).training.bounds()
    for path in tmp_path.glob("train/*.png"):
        Image.alpha_composite(Image.new("RGBA", (64, 64), colour), Image.open(path)).convert("RGB").save(
            path, kind, quality=95
        )
    survey = Scene(tmp_path).training.bounds()
    assert with_masks.masked and not survey.masked and isinstance(survey.space, Box)
    assert np.multiply(survey.background, 255) == pytest.approx(colour, abs=2)
    assert survey.space.pixels == pytest.approx(with_masks.space.pixels, rel=0.4)


@pytest.mark.parametrize(("orientation", "quarters", "posed"), [(6, 1, 1), (8, 3, 3), (3, 2, 2), (6, 1, 0)])
def test_a_photograph_stored_sideways_is_turned_upright_with_its_camera(tmp_path, orientation, quarters, posed):
    pixels = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    lens = np.array([9.0, 11]), np.array([4.5, 3.2]), (10, 6), np.array([0.1, 0.02, 0.01, -0.03, 0])
    camera = Camera(looking_at(np.zeros(3), np.ones(3), np.eye(3)[2]), np.ones(3), *lens)
    directions = camera.rays()[1].reshape(6, 10, 3)
    np.testing.assert_allclose(camera.turned(quarters).rays()[1], np.rot90(directions, quarters).reshape(-1, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(pixels, quarters)).save(tmp_path / "a.png", exif=exif)
    assert (np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))) == pixels).all()
    view = load_view(PosedImage("a", tmp_path / "a.png", camera.turned(posed)), Sizing())
    assert (view.rgba[:, :, :3] == pixels).all()
    np.testing.assert_allclose(view.camera.row(), camera.row())


def test_faint_alpha_around_an_object_does_not_widen_its_box(balls):
    clean = Scene(balls).training.bounds().space
    for path in balls.parent.glob("train/*.png"):
        Image.fromarray(np.maximum(Image.open(path), np.uint8([0, 0, 0, 3]))).save(path)
    assert Scene(balls).training.bounds().space == clean


def test_held_out_images_that_are_trained_on_are_named(balls, messages):
    shutil.copy(balls, balls.with_name("transforms_train.json"))
    balls.rename(balls.with_name("transforms_test.json"))
    assert len(Scene(balls.parent).validation) == 9
    assert "9 held-out images, such as" in messages.text and "The same 9 held-out views pick" in messages.text


def test_a_path_keeps_cameras_that_share_a_file_name(balls):
    content = json.loads(balls.read_text())
    frames = [frame | {"file_path": "none", "w": 8, "h": 8} for frame in content["frames"]]
    balls.write_text(json.dumps(content | {"frames": frames}))
    assert len({tuple(view.camera.position) for view in cameras_at(balls)}) == 9


def test_colmaps_other_reconstructions_are_named(scenes, tmp_path):
    (tmp_path / "images").symlink_to(scenes / "fox_colmap/images")
    for number in "01":
        shutil.copytree(scenes / "fox_colmap/sparse/0", tmp_path / "sparse" / number)
    (note,) = read_capture(tmp_path).notes
    assert note.endswith(f"data={tmp_path / 'sparse/1'}") and not read_capture(tmp_path / "sparse/0").notes


def test_a_black_frame_around_photographs_is_no_background(balls):
    for path in balls.parent.glob("train/*.png"):
        noise = np.random.default_rng(0).integers(256, size=(15, 15, 3), dtype=np.uint8)
        Image.fromarray(np.pad(noise.repeat(2, 0).repeat(2, 1), [(1, 1), (1, 1), (0, 0)])).save(path)
    assert isinstance(Scene(balls).training.bounds().space, Contracted)


def test_poses_in_another_convention_are_noticed(balls):
    content = json.loads(balls.read_text())
    for frame in content["frames"]:
        frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * [1, -1, -1, 1]).tolist()
    balls.write_text(json.dumps(content))
    with pytest.raises(UserError, match="the cameras do not fit the images"):
        Scene(balls.parent).training.bounds()


@pytest.mark.parametrize(
    ("arguments", "side"),
    [
        ({}, 16),
        ({"max_side": 16}, 16),
        ({"max_side": 15}, 8),
        ({"max_side": 5}, 4),
        ({"max_side": 5, "downscale": 1}, 16),
    ],
)
def test_large_images_shrink_by_a_whole_factor_unless_one_is_given(balls, arguments, side):
    scene = Scene(balls, **arguments)
    assert scene.test[0].rgba.shape == (side, side, 4)
    assert {camera.size for camera in scene.training.bounds().cameras} == {(side, side)}


def test_an_edited_image_is_read_again(balls):
    before = Scene(balls.parent).training._store.rgba.copy()
    Image.new("RGB", (16, 16), "red").save(balls.parent / "train/1.png")
    after = Scene(balls.parent).training._store.rgba
    assert (after[:256] == [255, 0, 0, 255]).all() and (after[256:] == before[256:]).all()


@pytest.mark.parametrize("name", ["cameras", "images", "points3D"])
def test_a_truncated_colmap_model_is_named(scenes, tmp_path, name):
    (tmp_path / "images").symlink_to(scenes / "fox_colmap/images")
    (tmp_path / "sparse").mkdir()
    for path in (scenes / "fox_colmap/sparse/0").iterdir():
        (tmp_path / "sparse" / path.name).write_bytes(path.read_bytes()[: -9 if path.stem == name else None])
    with pytest.raises(UserError, match=rf"{name}\.bin ends within record"):
        read_capture(tmp_path)


def test_colmaps_text_may_lack_its_points_and_their_empty_lines(scenes, tmp_path):
    (tmp_path / "images").symlink_to(scenes / "fox_colmap/images")
    shutil.copy(scenes / "fox_colmap/sparse_text/0/cameras.txt", tmp_path)
    lines = [x for x in (scenes / "fox_colmap/sparse_text/0/images.txt").read_text().splitlines() if ".jpg" in x]
    (tmp_path / "images.txt").write_text("\r\n".join(lines[:9]) + "\r\n" + "\n\n".join(lines[9:]))
    rows = ([x.camera.row() for x in read_capture(each).sets["train"]] for each in (tmp_path, scenes / "fox_colmap"))
    np.testing.assert_allclose(*rows, atol=1e-9)


def test_llff_with_an_image_too_few_is_refused(scenes, tmp_path):
    shutil.copytree(scenes / "fern", tmp_path / "fern", ignore=lambda *_: ["image007.png"])
    with pytest.raises(UserError, match=r"holds 20 x 17 numbers, and .*images_16 has 19"):
        read_capture(tmp_path / "fern")
