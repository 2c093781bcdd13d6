"""IDR, SRN and the few-view models, through their configs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from harness import Command, assert_close_logs, assert_same_run, last_checkpoint, run_ranks
from PIL import Image
from safetensors.torch import save_file

import nnet
from nnet.hub import pretrained_weights
from nnet.models.scenes.lpips import VGG, lpips_on
from nnet.networks.scenes.resnet import ResNet

RESNET = "timm/resnet18.a1_in1k"


def config(name):
    return "-c", f"configs/scenes/{name}.py"


def pretrained(name):
    try:
        return pretrained_weights(name)
    except nnet.UserError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", ["idr", "srn", "nerf_wce", "nerformer"])
def test_each_method_resumes_bit_for_bit_and_two_processes_follow_one(cli, balls, tmp_path, name):
    words = *config(name), f"data={balls}", "downscale=2", "epochs=1", "--steps_per_epoch", 6, "--step_log_period", 1
    words += ("batch_size=384",) if name in ("idr", "srn") else ("batch_size=3", "rays=16", "crop=0")
    cli(*words, "--callback_path", "whole").succeeded()
    cli(*words, "--callback_path", "cut", "--max_steps", 2).succeeded()
    cli(*config(name), "--callback_path", "cut", "--load_last", "--step_log_period", 1).succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    for result in run_ranks(2, *words, "--callback_path", "two", cwd=tmp_path):
        result.succeeded()
    assert_close_logs(tmp_path / "whole", tmp_path / "two", tolerance=2e-2)
    one, two = (json.loads((tmp_path / x / "results/views/test/scores.json").read_text()) for x in ("whole", "two"))
    assert one.keys() == two.keys() and len(one) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idr", "srn", "nerf_wce", "nerformer"])
def test_each_method_takes_a_step_at_its_published_size(cli, name):
    few_view = name.startswith("ner")
    if few_view:
        pretrained(RESNET)
    words = (f"resnet={RESNET}", "rays=8") if few_view else ("batch_size=128",)
    result = cli(*config(name), "size=paper", *words, "--max_steps", 1, "--compile", "off").succeeded()
    assert "makes no update" not in result.err


def test_idr_learns_a_closed_surface_with_outward_normals(cli, balls, tmp_path):
    cli(*config("idr"), f"data={balls}", "epochs=1", "batch_size=256", "--steps_per_epoch", 150).succeeded()
    folder = tmp_path / "callbacks/scenes/idr"
    test = json.loads((folder / "evaluation.json").read_text())["datasets"]["test"]
    assert test["iou"] > 0.8 and test["psnr"] > test["baseline_psnr"]
    view = nnet.datasets.Scene(balls).test[0]
    (row,) = nnet.load(folder).predict([view])
    facing = (row["normal"] * view.camera.rays()[1].reshape(32, 32, 3)).sum(axis=2)[row["mask"] > 0]
    assert (facing < 0).mean() > 0.98
    cli(*config("idr"), "--mode", "export").succeeded()
    mesh = trimesh.load(folder / "results/export/mesh.ply")
    assert mesh.is_watertight and 0.3 < mesh.volume < 3


def test_a_renderer_that_needs_masks_says_so(cli, balls, tmp_path):
    for path in shutil.copytree(balls, tmp_path / "opaque").glob("*/*.png"):
        Image.open(path).convert("RGB").save(path)
    cli(*config("idr"), "data=opaque").refused("needs the object's masks", "masks=object")


def test_a_hypernetwork_learns_a_field_for_each_sequence(cli, outside, tmp_path):
    data = outside / "data/scenes/co3d_layout"
    words = f"data={data}", "subset=fewview_dev", "downscale=4", "code_width=4", "epochs=1", "--steps_per_epoch", 5
    cli(*config("srn"), *words).succeeded()
    model = nnet.load(tmp_path / "callbacks/scenes/srn")
    view = nnet.datasets.Scene(data, sequence="2_200_2000", downscale=4).test[0]
    own, other = model.predict([view, replace(view, sequence="1_100_1000")])
    assert model.network.codes.shape == (2, 4) and np.abs(own["image"] - other["image"]).max() > 0.01
    frames = []
    for options in (), ("sequence=2_200_2000",):
        cli(*config("srn"), "--mode", "prediction", "--frames", 1, *options).succeeded()
        frames.append(Image.open(tmp_path / "callbacks/scenes/srn/results/frames/0000.png").size)
    assert frames == [(25, 25), (25, 20)]
    grouped = nnet.datasets.Scene(data, subset="fewview_dev", downscale=4, group_rays=True).training
    assert {tuple(set(grouped[0].sequences)) for _ in range(20)} == {(0,), (1,)}


OWN_FIELD = """
import torch
import nnet

width = nnet.option("width", 32)

class Tiny(nnet.networks.Field):
    def build(self, image_width, code_width):
        self.mlp = torch.nn.Sequential(torch.nn.Linear(27, width), torch.nn.ReLU(), torch.nn.Linear(width, 4))

    def forward(self, query):
        output = self.mlp(query.encoded(4))
        return output[..., 0] + 0.5, output[..., 1:].sigmoid()

scene = nnet.datasets.Scene(nnet.option("data", None), batch_size=256)
training_dataset, evaluation_dataset = scene.training, scene.validation
network = nnet.networks.ImplicitScene(Tiny(), nnet.networks.VolumeRenderer(samples=8, fine_samples=4, density_noise=1))
model = nnet.models.ViewSynthesis(network, random_background=True, optimizer=nnet.AdamW(lr=0.01))
epochs, steps_per_epoch = 1, 100
"""


def test_a_users_own_field_trains_and_opens_with_its_config(cli, balls, tmp_path):
    (tmp_path / "own.py").write_text(OWN_FIELD)
    cli("-c", "own.py", f"data={balls}", "--callback_path", "run").succeeded()
    with pytest.raises(nnet.UserError, match="holds a Tiny"):
        nnet.load(tmp_path / "run")
    model = nnet.load(tmp_path / "run", config=tmp_path / "own.py")
    assert model.evaluate(nnet.datasets.Scene(balls).test)["iou"] > 0.55
    cli("-c", "own.py", "width=8", "--callback_path", "run", "--load_last").refused("another architecture")
    (tmp_path / "own.py").write_text(OWN_FIELD.replace("[..., 0]", "[..., :1]"))
    cli("-c", "own.py", f"data={balls}").refused("Tiny gives a value of shape [256, 8, 1]")


@pytest.fixture(scope="module")
def few_view(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few_view")
    words = *config("nerf_wce"), "epochs=1", "--steps_per_epoch", 250, "--eval_steps", 1, "--callback_path", "run"
    Command(*words, cwd=folder).wait().succeeded()
    return folder / "run"


def test_a_few_view_model_learns_from_its_sources_and_never_sees_its_target(few_view):
    model, views = nnet.load(few_view), nnet.datasets.Category().test
    evaluation = json.loads((few_view / "evaluation.json").read_text())["datasets"]["test"]
    assert evaluation["generated"] and evaluation["psnr_9_sources"] > evaluation["psnr_1_source"]
    own = [views[number] for number in range(2, 40, 5)]
    swapped = [replace(view, sources=other.sources) for view, other in zip(own, own[::-1], strict=True)]
    assert model.evaluate(own)["psnr"] > model.evaluate(swapped)["psnr"] + 2
    blanked = replace(own[0], rgba=255 - own[0].rgba, depth=None, name="", sequence="", nearest=None)
    first, second = model.predict([own[0], blanked])
    assert all((first[key] == second[key]).all() for key in first)


def test_a_few_view_render_does_not_depend_on_the_worlds_unit_or_on_the_order_of_its_sources(few_view):
    view = nnet.datasets.Category().test[2]

    def moved(each, shift):
        return replace(each, camera=replace(each.camera, position=10 * each.camera.position + shift), centre=None)

    near, far = (replace(moved(view, x), sources=tuple(moved(y, x) for y in view.sources[::-1])) for x in (0, 500))
    rows = nnet.load(few_view).predict([view, near, far])
    with pytest.raises(nnet.UserError, match="do not say where their object is"):
        nnet.load(few_view).predict([replace(far, sources=far.sources[:1])])
    np.testing.assert_allclose(rows[1]["image"], rows[0]["image"], atol=1e-3)
    np.testing.assert_allclose(rows[1]["depth"], 10 * rows[0]["depth"], atol=1e-2)
    assert np.abs(rows[2]["mask"] - rows[0]["mask"]).mean() < 0.03  # its centre is triangulated


def test_a_few_view_model_takes_photographs_with_their_cameras(cli, few_view, tmp_path):
    view, model = nnet.datasets.Category().test[1], nnet.load(few_view)
    poses = [np.column_stack([x.camera.rotation.T * [1, -1, -1], x.camera.position]) for x in (view, *view.sources)]
    frames = [{"file_path": f"{n}.png", "transform_matrix": pose.tolist()} for n, pose in enumerate(poses)]
    for number, source in enumerate(view.sources, 1):
        Image.fromarray(source.rgba).save(tmp_path / f"{number}.png")
    (tmp_path / "transforms.json").write_text(json.dumps({"fl_x": 56, "w": 32, "h": 32, "frames": frames}))
    dicts = [{"image": tmp_path / f"{n}.png", "camera": poses[n], "focal": 56} for n in (1, 2, 3)]
    expected, *rows = model.predict([view, *({"camera": poses[0], "sources": x} for x in (dicts, tmp_path))])
    for row in rows:
        np.testing.assert_allclose(row["image"], expected["image"], atol=1e-4)

    model._scene["sizing"]["crop"] = 24  # the sources are cropped, and the new view is not
    (cropped,) = model.predict([{"camera": poses[0], "sources": dicts}])
    assert np.abs(cropped["mask"] - expected["mask"]).mean() < 0.03

    words = *config("nerf_wce"), "--callback_path", shutil.copytree(few_view, tmp_path / "run"), "--mode"
    cli(*words, "prediction", "--input", ".").succeeded()  # the frame without an image is rendered
    assert np.abs(np.array(Image.open(tmp_path / "run/results/frames/0000.png")) - 255 * expected["image"]).max() < 1
    (tmp_path / "transforms.json").write_text(json.dumps({"fl_x": 56, "frames": frames[1:]}))
    cli(*words, "prediction", "--input", ".", "--frames", 4).succeeded()
    masks = [np.array(Image.open(path)) > 128 for path in (tmp_path / "run/results/masks").iterdir()]
    assert len(masks) == 4 and min(map(np.mean, masks)) > 0.05
    cli(*words, "export").refused("--input")
    cli(*words, "export", "--input", ".").succeeded()
    assert trimesh.load(tmp_path / "run/results/export/mesh.ply").is_watertight
    Image.open(tmp_path / "2.png").convert("RGB").save(tmp_path / "2.png")
    with pytest.raises(nnet.UserError, match=r"2\.png has no mask"):
        model.predict([{"camera": poses[0], "sources": dicts}])


def test_a_resnet_comes_from_a_folder_and_its_checkpoint_needs_it_no_more(cli, tmp_path):
    (tmp_path / "weights").mkdir()
    weights = ResNet(18, 4, True).state_dict()
    save_file(weights, tmp_path / "weights/model.safetensors")
    words = *config("nerf_wce"), "resnet=weights", "rays=8", "lr=1e-6", "--callback_path", "run", "--max_steps"
    cli(*words, 1).refused("is not a ResNet-34")
    cli(*words, 1, "resnet_layers=18").succeeded()
    saved = last_checkpoint(tmp_path / "run")["weights"]["network.features.resnet.layer2.1.conv2.weight"]
    assert 0 < (saved - weights["layer2.1.conv2.weight"]).abs().max() < 1e-5
    shutil.rmtree(tmp_path / "weights")
    cli(*words, 2, "--load_last").succeeded()
    assert np.isfinite(nnet.load(tmp_path / "run").predict([nnet.datasets.Category().test[0]])[0]["image"]).all()


def test_a_resnet_by_name_takes_a_grid_of_lines_for_a_window_screen():
    weights = pretrained(RESNET)
    resnet = ResNet(18, 4, max_pool=True)
    resnet.load_pretrained(RESNET)
    rows, columns = torch.meshgrid(torch.arange(224.0), torch.arange(224.0), indexing="ij")
    grid = ((rows % 12 < 2) | (columns % 12 < 2)).float().expand(1, 3, -1, -1)
    logits = resnet(grid)[-1].mean(dim=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]
    assert 904 in logits[0].topk(3).indices  # its number in ImageNet


@pytest.mark.slow
def test_lpips_gives_the_values_of_its_authors_package(outside, cli, balls, tmp_path):
    pretrained(VGG)

    def on_white(name):
        rgba = np.array(Image.open(outside / f"data/scenes/lego/test/{name}.png")) / 255
        return rgba[:, :, :3] * rgba[:, :, 3:] + 1 - rgba[:, :, 3:]

    others = on_white("r_1"), on_white("r_8"), np.ones((100, 100, 3))
    values = [lpips_on(torch.device("cpu"))(on_white("r_0"), other) for other in others]
    assert values == pytest.approx([0.085852, 0.386324, 0.449856], abs=1e-4)
    cli(*config("grid"), f"data={balls}", "epochs=1", "--steps_per_epoch", 2, "--callback_path", "run").succeeded()
    cli(*config("grid"), "--mode", "evaluation", "lpips=true", "--callback_path", "run").succeeded()
    test = json.loads((tmp_path / "run/evaluation.json").read_text())["datasets"]["test"]
    assert 0 < test["baseline_lpips"] < test["lpips"]
