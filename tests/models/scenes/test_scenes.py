"""Runs of the configs for scenes."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from device_reads import reads_of_a_training_step
from harness import ROOT, assert_close_logs, assert_same_run, last_checkpoint, metrics, run_ranks
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nnet
from nnet.networks.scenes.base import Rays

GRID, NERF = (("-c", f"configs/scenes/{name}.py") for name in ("grid", "nerf"))


def scored(folder):
    return json.loads((folder / "evaluation.json").read_text())["datasets"]


def test_a_grid_learns_shows_its_pictures_and_flies_around_without_its_data(cli, balls, tmp_path):
    shutil.copytree(balls, tmp_path / "data")
    cli(*GRID, "data=data", "epochs=2", "batch_size=1024", "--steps_per_epoch", 60).succeeded()
    folder = tmp_path / "callbacks/scenes/grid"
    test = scored(folder)["test"]
    assert test["psnr"] > test["baseline_psnr"] + 4 and test["ssim"] > test["baseline_ssim"] and test["iou"] > 0.85
    picture = np.array(Image.open(folder / "results/pictures/val_render_truth_depth_step_0000120.png"))
    events = EventAccumulator(str(folder / "logs")).Reload().Images("val/render_truth_depth")
    assert [each.step for each in events] == [60, 120] and picture.shape == (32, 96, 3)
    assert (np.array(Image.open(io.BytesIO(events[1].encoded_image_string))) == picture).all()

    shutil.rmtree(tmp_path / "data")
    cli(*GRID, "--mode", "prediction").succeeded()
    frames = np.stack([Image.open(path) for path in sorted((folder / "results/frames").iterdir())])
    assert Image.open(folder / "results/fly_around.gif").n_frames == len(frames) == 60
    assert ((frames < 230).any(axis=3).mean(axis=(1, 2)) > 0.2).all()  # the object is in every frame

    poses = json.loads((balls / "transforms_val.json").read_text())
    (tmp_path / "path.json").write_text(json.dumps(poses | {"w": 32, "h": 32}))
    cli(*GRID, "--mode", "prediction", "--input", "path.json").succeeded()
    assert (np.array(Image.open(folder / "results/frames/0000.png")) == picture[:, :32]).all()
    (row,) = nnet.load(folder).predict([poses["frames"][0]["transform_matrix"]])
    assert np.abs(255 * row["image"] - picture[:, :32]).max() <= 1
    assert 2.5 < np.median(row["depth"][row["mask"] > 0.9]) < 4.5


def test_a_grid_resumes_bit_for_bit_across_upsamplings_and_two_processes_follow_one(cli, balls, tmp_path):
    words = *GRID, f"data={balls}", "epochs=2", "batch_size=384", "--steps_per_epoch", 10, "--step_log_period", 1
    cli(*words, "--callback_path", "whole").succeeded()
    shapes = []
    for stop in (2, 5, 20):  # just before an upsampling, and between two
        cli(*words, "--callback_path", "cut", "--load_last", "--max_steps", stop).succeeded()
        shapes.append(last_checkpoint(tmp_path / "cut")["ema"]["weights"]["network.field.colour.factors.xy"].shape)
    assert shapes == sorted(set(shapes))
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert scored(tmp_path / "whole")["test"]["iou"] > 0.5  # blank fields would agree too
    cli(*words, "batch_size=256", "--callback_path", "cut", "--load_last").refused("batch_size=384, not 256")
    for result in run_ranks(2, *words, "--callback_path", "two", cwd=tmp_path):
        result.succeeded()
    assert_close_logs(tmp_path / "whole", tmp_path / "two", tolerance=1e-3)


def fitted(folder):
    torch.manual_seed(0)
    scene, network = nnet.datasets.Scene(folder, batch_size=512), nnet.networks.RadianceGrid(voxels=16**3)
    model = nnet.models.ViewSynthesis(network, random_background=True, optimizer=nnet.AdamW(lr=0.03))
    return model.fit(scene.training, scene.test, steps_per_epoch=40)["val"]


def test_a_scene_on_a_map_is_learned_as_well_as_at_the_origin(balls, tmp_path):
    for path in shutil.copytree(balls, tmp_path / "map").glob("*.json"):
        content = json.loads(path.read_text())
        for frame in content["frames"]:
            for row, shift in zip(frame["transform_matrix"], (5e5, 5e6, 300), strict=False):
                row[3] += shift
        path.write_text(json.dumps(content))
    near, far = fitted(balls), fitted(tmp_path / "map")
    assert far["psnr"] == pytest.approx(near["psnr"], abs=0.05) and near["iou"] > 0.5


def test_a_grid_of_another_size_starts_its_own_cells(cli, balls, tmp_path):
    words = *GRID, f"data={balls}", "epochs=1", "batch_size=256", "--steps_per_epoch", 3, "--callback_path", "run"
    cli(*words, "-i", ROOT / "tests/models/formats/1/scene_grid.ckpt", "--no_strict").succeeded()
    assert min(nnet.load(tmp_path / "run").network.field.density.resolution) > 16


def test_nerf_is_finite_in_half_precision_on_a_ray_along_the_side_of_its_box():
    rays = Rays(torch.tensor([[3.0, 3, 4]]), torch.tensor([[-1e-7, 0, -1]]), torch.zeros(1, dtype=torch.long))
    with torch.autocast("cpu", torch.float16):
        render = nnet.networks.NeRF(layers=1, width=4)(rays)[-1]
    assert render.mask == 0 and (render.colour == 0).all()


def test_nerf_learns_and_resumes_bit_for_bit(cli, balls, tmp_path):
    words = *NERF, f"data={balls}", "size=small", "epochs=1", "batch_size=128", "--steps_per_epoch", 200
    cli(*words, "--callback_path", "whole").succeeded()
    cli(*words, "--callback_path", "cut", "--max_steps", 50).succeeded()
    cli(*words, "--callback_path", "cut", "--load_last").succeeded()
    assert metrics(tmp_path / "whole") == metrics(tmp_path / "cut")
    test = scored(tmp_path / "whole")["test"]
    assert test["psnr"] > test["baseline_psnr"]
    assert {"loss_inside", "loss_outside"} < metrics(tmp_path / "cut")[0].keys()


def test_codes_let_one_nerf_learn_several_sequences(cli, outside, tmp_path):
    data = outside / "data/scenes/co3d_layout"
    words = f"data={data}", "subset=fewview_dev", "downscale=2", "epochs=1", "--steps_per_epoch", 3
    cli(*GRID, *words).refused("has 2 sequences", "sequence=1_100_1000")
    result = cli(*NERF, *words, "size=small", "code_width=4").succeeded()
    assert "such as 3_300_3000, have no training view" in result.err
    folder = tmp_path / "callbacks/scenes/nerf"
    assert scored(folder)["test"]["depth_abs_fg"] > 0 and metrics(folder)[0]["loss_penalties"] > 0
    model, view = nnet.load(folder), nnet.datasets.Scene(data, sequence="2_200_2000", downscale=4).test[0]
    with pytest.raises(nnet.UserError, match="other sequences than the loaded weights"):
        model.fit(nnet.datasets.Scene(data, sequence="2_200_2000", downscale=4).training)
    images = [model.predict([view])[0]["image"]]
    for row in (0, 1):  # only its own code counts
        model.network.codes.data[row] += 1
        images.append(model.predict([view])[0]["image"])
    assert (images[0] == images[1]).all() and (images[1] != images[2]).any()


@pytest.mark.parametrize(("name", "baseline"), [("fern", 15.64), ("fox", 16.67), ("co3d_layout", 14.30)])
def test_the_nearest_view_scores_what_the_data_state(outside, name, baseline):
    scene = nnet.datasets.Scene(outside / "data/scenes" / name, batch_size=128)
    model = nnet.models.ViewSynthesis(nnet.networks.RadianceGrid(voxels=64, colour_components=1, width=1))
    scores = model.fit(scene.training, scene.test, steps_per_epoch=2, precision="bf16")["val"]
    assert scores["baseline_psnr"] == pytest.approx(baseline, abs=0.01) and np.isfinite(scores["psnr"])


@pytest.mark.parametrize("name", ["grid", "nerf"])
def test_a_saved_model_renders_as_it_did_when_it_was_saved(name):
    folder, pose = ROOT / "tests/models/formats/1", [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 4]]
    (row,) = nnet.load(folder / f"scene_{name}.ckpt").predict([pose])
    expected = np.array(Image.open(folder / f"scene_{name}.png"))
    assert np.abs(255 * row["image"] - expected).max() < 3 and expected.std() > 20


def test_a_folder_without_poses_is_told_what_is_needed(cli, balls):
    cli(*GRID, f"data={balls / 'train'}").refused("has no camera poses", "transforms.json", "COLMAP")
    cli(*GRID, "batch_size=1000").refused("multiple of 128")


@pytest.mark.parametrize(("name", "choices"), [("NeRF", 0), ("RadianceGrid", 3)])
def test_a_step_waits_only_for_its_loss_and_for_the_counts_of_the_samples_that_marching_keeps(balls, name, choices):
    sizes = {"NeRF": {"layers": 1, "width": 8, "samples": 4, "fine_samples": 4}, "RadianceGrid": {"voxels": 16**3}}
    model = nnet.models.ViewSynthesis(getattr(nnet.networks, name)(**sizes[name]))
    rays = nnet.datasets.Scene(balls).training
    model.prepare(rays)
    model.prepare = model.before_step = lambda *_: False
    reads = [operation for operation, _ in reads_of_a_training_step(model, [rays[0], rays[1]])]
    assert reads == ["aten.nonzero.default"] * choices + ["tolist"]
