"""Radiance fields, on a GPU against the CPU."""

import copy

import numpy as np
import pytest
import torch
from harness import metrics
from PIL import Image

import nnet
from nnet.datasets.scenes.generated import write_scene
from nnet.training.collate import to_device
from nnet.training.compile.blocks import compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU; with one, run `make gpu`")

NETWORKS = {
    "grid": lambda: nnet.networks.RadianceGrid(voxels=16**3, smoothing=0.01),
    "nerf": lambda: nnet.networks.NeRF(layers=2, width=32, octaves=2, samples=8, fine_samples=8, code_width=2),
}


@pytest.fixture
def balls(tmp_path):
    write_scene(tmp_path / "balls", {"train": 16, "val": 2}, 32)
    return tmp_path / "balls"


def model_and_batches(name, folder, dtype):
    torch.manual_seed(0)
    model, rays = nnet.models.ViewSynthesis(NETWORKS[name](), mask_weight=0.1), nnet.datasets.Scene(folder).training
    model.to(dtype).prepare(rays)
    return model, [model.collate([model.preprocess(rays[n]) for n in range(size)], None) for size in (2, 3)]


def loss_and_gradient(model, batch):
    model.zero_grad()
    loss = sum(model.losses(to_device(batch, next(model.parameters()).device)).values())
    loss.backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return loss.detach().cpu(), (gradient / gradient.abs().max()).cpu()


@pytest.mark.parametrize("name", NETWORKS)
def test_losses_and_gradients_are_those_of_the_cpu(balls, name):
    model, (batch, _) = model_and_batches(name, balls, torch.float64)
    results = [loss_and_gradient(each, batch) for each in (copy.deepcopy(model).cuda(), model)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_training_is_the_eager_one_for_batches_of_any_size(balls, name):
    model, batches = model_and_batches(name, balls, torch.float32)
    eager = [loss_and_gradient(model.cuda(), batch) for batch in batches]
    with compiled(model):
        torch.testing.assert_close([loss_and_gradient(model, batch) for batch in batches], eager, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_resumed_run_learns_and_renders_as_on_the_cpu(cli, balls, tmp_path, name, precision):
    words = "-c", f"configs/scenes/{name}.py", f"data={balls}", "size=small", "epochs=1", "batch_size=1024"
    words += "--callback_path", "run", "--world_size", 1, "--precision", precision
    cli(*words, "--max_steps", 20).succeeded()
    cli(*words, "--load_last").succeeded()
    scores = metrics(tmp_path / "run", "val")[-1]
    assert scores["psnr"] > scores["baseline_psnr"] + 2
    (row,) = nnet.load(tmp_path / "run").predict([nnet.datasets.Scene(balls).validation[0]])
    (picture,) = (tmp_path / "run/results/pictures").iterdir()
    assert np.abs(255 * row["image"] - np.array(Image.open(picture))[:, :32]).mean() < 2
