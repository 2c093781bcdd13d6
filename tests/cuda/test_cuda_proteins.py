"""The tasks on proteins, on a GPU against the CPU."""

import copy

import numpy as np
import pytest
import torch
from harness import metrics
from proteins import labelled_folder, write_protein

import nnet
from nnet.training.collate import to_device
from nnet.training.compile.blocks import compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU; with one, run `make gpu`")

NETWORKS = {
    "edge": lambda: nnet.networks.GearNet(blocks=2, channels=16, edge_messages=True),
    "ieconv": lambda: nnet.networks.GearNetIEConv(blocks=1, channels=16, dropout=0),
}


def loss_and_gradient(model, batch):
    model.zero_grad()
    (loss,) = model.losses(to_device(batch, next(model.parameters()).device)).values()
    loss.backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return loss.detach().cpu(), (gradient / gradient.abs().max()).cpu()


def batch_of(model, folder, sizes):
    return model.collate([model.preprocess(write_protein(folder / "a.pdb", "sheet", n, n)) for n in sizes], None)


@pytest.mark.parametrize("task", ["multiview", "residue_type", "distance", "dihedral"])
@pytest.mark.parametrize("name", NETWORKS)
def test_losses_and_gradients_are_those_of_the_cpu(tmp_path, name, task):
    network = NETWORKS[name]()
    model = nnet.models.MultiviewContrast(network) if task == "multiview" else nnet.models.SelfPrediction(network, task)
    batch = batch_of(model.double(), tmp_path, [30, 70, 45])
    results = [loss_and_gradient(each, batch) for each in (copy.deepcopy(model).cuda(), model)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_training_is_the_eager_one_for_batches_of_any_size(tmp_path, name):
    model = nnet.models.SelfPrediction(NETWORKS[name](), "angle").cuda()
    batches = [batch_of(model, tmp_path, sizes) for sizes in ([30, 70], [45, 100, 21], [12])]
    eager = [loss_and_gradient(model, batch) for batch in batches]
    with compiled(model):
        torch.testing.assert_close([loss_and_gradient(model, batch) for batch in batches], eager, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_classifier_learns_and_predicts_as_on_the_cpu(cli, tmp_path, precision):
    words = "-c", "configs/proteins/classify.py", "--callback_path", "run", "--world_size", 1
    cli(
        *words, f"data={labelled_folder(tmp_path / 'data')}", "epochs=10", "batch_size=8", "--precision", precision
    ).succeeded()
    assert metrics(tmp_path / "run", "test")[0]["accuracy"] == 1
    cli(*words, "--mode", "prediction", "--input", "data", "-i", "best").succeeded()
    written = np.load(tmp_path / "run/results/embeddings.npz")["structures/p3.pdb"]
    (row,) = nnet.load(tmp_path / "run").predict(tmp_path / "data/structures/p3.pdb")
    assert np.abs(written - row["embedding"]).max() < (1e-3 if precision == "fp32" else 0.1) * np.abs(written).max()
