"""What comes out of a trained scene: scores by view, depths, videos and meshes. And what masks do to a run."""

import json
import math
import shutil

import imageio_ffmpeg
import numpy as np
import pytest
import trimesh
from harness import Command
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

import nnet
from nnet.datasets.scenes.generated import BALLS
from nnet.datasets.scenes.layouts import read_capture

GRID = "-c", "configs/scenes/grid.py"
BRIEFLY = "epochs=1", "batch_size=512", "--steps_per_epoch", 120
TO_WORLD = np.array([[0, 0, 3, 40], [3, 0, 0, -7], [0, 3, 0, 100], [0, 0, 0, 1.0]])  # of the generated scene


def scored(folder):
    return json.loads((folder / "evaluation.json").read_text())["datasets"]


def change_frames(path, change):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"frames": [frame | change(frame) for frame in content["frames"]]}))


@pytest.fixture(scope="module")
def trained(balls, tmp_path_factory):
    """A grid of the generated scene, which is moved, turned and scaled. Its photographs are in data/."""
    folder = tmp_path_factory.mktemp("trained")
    for path in shutil.copytree(balls, folder / "data").glob("*.json"):
        change_frames(path, lambda frame: {"transform_matrix": (TO_WORLD @ frame["transform_matrix"]).tolist()})
    Command(*GRID, "data=data", *BRIEFLY, "--callback_path", "run", cwd=folder).wait().succeeded()
    return folder


@pytest.fixture
def grid(cli, trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    return lambda mode, *words: cli(*GRID, "--callback_path", "run", "data=data", "--mode", mode, *words)


def test_evaluation_saves_each_view_under_its_name_and_needs_no_training_image(grid, tmp_path):
    before = scored(tmp_path / "run")["test"]
    shutil.rmtree(tmp_path / "data/train")
    grid("evaluation").succeeded()
    after, folder = scored(tmp_path / "run")["test"], tmp_path / "run/results/views/test"
    assert after["psnr"] == before["psnr"] and "baseline_psnr" not in after
    scores = json.loads((folder / "scores.json").read_text())
    assert np.mean([each["psnr"] for each in scores.values()]) == pytest.approx(after["psnr"])
    truth = Image.alpha_composite(Image.new("RGBA", (32, 32), "white"), Image.open(tmp_path / "data/test/1.png"))
    error = np.square((np.array(truth)[:, :, :3] / 255) - np.array(Image.open(folder / "test/1.png")) / 255).mean()
    assert -10 * np.log10(error) == pytest.approx(scores["test/1"]["psnr"], abs=0.05)


def test_the_mesh_and_the_points_lie_on_the_scene_in_its_own_coordinates(grid, tmp_path):
    shutil.rmtree(tmp_path / "data")
    grid("export").succeeded()
    mesh, cloud = (trimesh.load(tmp_path / "run/results/export" / name) for name in ("mesh.ply", "points.ply"))
    assert mesh.is_watertight and mesh.volume > 0
    for geometry in mesh, cloud:
        points = trimesh.transform_points(geometry.vertices, np.linalg.inv(TO_WORLD))
        to_balls = [np.abs(np.linalg.norm(points - [x, y, r], axis=1) - r) for (x, y), r, *_ in BALLS]
        above = points[:, 2] > 0.25
        assert np.median(np.min(to_balls, axis=0)[above]) < 0.05
        red, _, blue, _ = geometry.visual.vertex_colors.astype(float).T
        assert (red - blue)[above & (to_balls[0] < 0.05)].mean() > 30 > 0 > (red - blue)[to_balls[1] < 0.05].mean()
    grid("export", "--input", ".").refused("takes no --input")


def test_llff_knows_the_way_back_to_its_files_coordinates(outside):
    capture = read_capture(outside / "data/scenes/fern")
    places = trimesh.transform_points([frame.camera.position for frame in capture.sets["train"]], capture.to_file)
    np.testing.assert_allclose(places, np.load(capture.source)[:, [3, 8, 13]], atol=1e-9)


def test_a_fly_around_has_the_frames_and_the_size_that_are_asked_for(grid, tmp_path):
    results = tmp_path / "run/results"
    grid("prediction", "--frames", 7, "--resolution", "45x30").succeeded()
    video = imageio_ffmpeg.read_frames(str(results / "fly_around.mp4"))
    assert next(video)["size"] == (46, 30) and len(list(video)) == Image.open(results / "fly_around.gif").n_frames == 7
    for number in range(7):
        mask = np.array(Image.open(results / f"masks/{number:04d}.png")) / 255
        depth = np.load(results / f"depths/{number:04d}.npy")
        assert mask.shape == (30, 45) and mask[:, [0, -1]].max() < 0.1 and mask.mean() > 0.1
        assert 3 * 2.3 < depth[mask > 0.05].min() < depth.max() < 3 * 5.5  # also where the mask is faint
    grid("prediction", "--resolution", "big").refused("1280x720")
    grid("prediction", "--frames", 3, "--input", "data").refused("lists its own 21 cameras")


def test_a_path_from_nerfstudios_viewer_renders_the_cameras_that_it_showed(grid, tmp_path):
    content = json.loads((tmp_path / "data/transforms_test.json").read_text())
    pose = np.array(content["frames"][0]["transform_matrix"])
    (row,) = nnet.load(tmp_path / "run").predict([pose])
    np.testing.assert_allclose(row["surface_depth"] * row["mask"], row["depth"], atol=0.02)
    moved = np.column_stack([Rotation.from_rotvec([0.3, 1, -2]).as_matrix(), [1, 2, 3]])
    shown = np.vstack([moved @ pose * [1 / 3, 1 / 3, 1 / 3, 0.2], [0, 0, 0, 1]])
    for matrix, warns in (pose, True), (shown, False):
        cameras = [{"camera_to_world": matrix.ravel().tolist(), "fov": math.degrees(content["camera_angle_x"])}]
        path = {
            "camera_type": "perspective",
            "render_width": 48.0,
            "render_height": 32.0,
            "seconds": 0.2,
            "camera_path": cameras,
        }
        (tmp_path / "camera_path.json").write_text(json.dumps(path))
        assert ("own coordinates" in grid("prediction", "--input", "camera_path.json").succeeded().err) == warns
        assert next(imageio_ffmpeg.read_frames(str(tmp_path / "run/results/fly_around.mp4")))["fps"] == 5
        frame = np.array(Image.open(tmp_path / "run/results/frames/0000.png"))
        assert np.abs(frame[:, 8:40] - 255 * row["image"]).max() < 2
        (tmp_path / "dataparser_transforms.json").write_text(json.dumps({"transform": moved.tolist(), "scale": 0.2}))


def test_the_pose_of_a_photograph_stored_sideways_renders_upright(balls, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for path in shutil.copytree(balls, tmp_path / "data").glob("*/*.png"):
        Image.fromarray(np.rot90(np.array(Image.open(path)))).save(path, exif=exif)
    quarter = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    for path in (tmp_path / "data").glob("*.json"):
        change_frames(path, lambda frame: {"transform_matrix": (frame["transform_matrix"] @ quarter).tolist()})
    scene = nnet.datasets.Scene(tmp_path / "data", batch_size=512)
    model = nnet.models.ViewSynthesis(nnet.networks.RadianceGrid(voxels=16**3), optimizer=nnet.AdamW(lr=0.03))
    model.fit(scene.training, steps_per_epoch=30)
    folders = tmp_path / "data", balls
    poses = [json.loads((x / "transforms_test.json").read_text())["frames"][0]["transform_matrix"] for x in folders]
    expected, *rows = model.predict([nnet.datasets.Scene(balls).test[0], *poses])
    for row in rows:
        np.testing.assert_allclose(row["image"], expected["image"], atol=0.01)
    assert np.abs(np.rot90(expected["mask"]) - expected["mask"]).mean() > 0.1


@pytest.fixture
def unsplit(balls, tmp_path):
    shutil.copytree(balls / "train", tmp_path / "data/train")
    shutil.copy(balls / "transforms_train.json", tmp_path / "data/transforms.json")
    return *GRID, "data=data", "epochs=1", "batch_size=128", "--steps_per_epoch", 4


def test_a_run_keeps_its_split_renders_shared_views_once_and_counts_rays(cli, unsplit, tmp_path):
    result = cli(*unsplit, "--callback_path", "run").succeeded()
    assert "batch size 128 rays" in result.out and "worse than its baseline" in result.err
    before = scored(tmp_path / "run")["test"]
    for number in (1, 3, 4, 5):
        (tmp_path / f"data/train/{number}.png").unlink()
    cli(*GRID, "--mode", "evaluation", "--callback_path", "run").succeeded()
    after = scored(tmp_path / "run")
    assert after["val"]["psnr"] == after["test"]["psnr"] == before["psnr"]
    assert [path.name for path in (tmp_path / "run/results/views").iterdir()] == ["test"]


def test_a_damaged_test_image_stops_the_run_before_it_trains(cli, balls, tmp_path):
    path = shutil.copytree(balls, tmp_path / "data") / "test/2.png"
    path.write_bytes(path.read_bytes()[:200])
    result = cli(*GRID, "data=data")
    result.refused("test/2.png cannot be read")
    assert "Training" not in result.out


@pytest.fixture
def cases(outside):
    return outside / "cases/proteins-scenes"


def test_cut_outs_in_mask_files_train_as_they_do_in_alpha(cli, cases, tmp_path):
    cli(*GRID, f"data={cases}/turntable_alpha", *BRIEFLY, "--callback_path", "alpha").succeeded()
    files = *GRID, f"data={cases}/turntable_mask_path", *BRIEFLY
    cli(*files, "masks=object", "--callback_path", "files").succeeded()
    alpha, own = (scored(tmp_path / name)["test"] for name in ("alpha", "files"))
    assert own["psnr"] == pytest.approx(alpha["psnr"], abs=0.1) and own["iou"] > 0.9
    warnings = cli(*files, "masks=none").succeeded().err
    assert "worse than its baseline on test" in warnings and "turntable" in warnings.rpartition("Likely causes")[2]


def test_a_model_that_python_saved_is_scored_with_the_masks(cli, cases, tmp_path):
    scene = nnet.datasets.Scene(cases / "turntable_mask_path", batch_size=128)
    model = nnet.models.ViewSynthesis(nnet.networks.RadianceGrid())
    expected = model.fit(scene.training, scene.test, steps_per_epoch=1)["val"]
    model.save(tmp_path / "saved.ckpt")
    words = f"data={cases}/turntable_mask_path", "--mode", "evaluation", "-i", "saved.ckpt", "--callback_path", "run"
    cli(*GRID, *words).succeeded()
    assert scored(tmp_path / "run")["test"]["psnr"] == pytest.approx(expected["psnr"])


def test_a_masked_passer_by_is_not_learned(cli, cases, tmp_path):
    for name in ("clean", "mask_path"):
        cli(*GRID, f"data={cases}/passer_by_{name}", *BRIEFLY, "--callback_path", name).succeeded()
    assert scored(tmp_path / "mask_path")["test"]["psnr"] > scored(tmp_path / "clean")["test"]["psnr"] - 1.5
