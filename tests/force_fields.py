"""Tiny force fields of every network, and the checks that both CPU and CUDA tests make of them."""

import pytest
import torch
from structures import labelled_slabs, tiny_equiformer

import nnet
from nnet.datasets.atoms.frame import frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.sample import to_sample
from nnet.training.collate import to_device
from nnet.training.compile.blocks import compiled
from nnet.training.protocol import device_of

DEGREE_TWO = {"features": "8x0e+4x1e+2x2e", "head_features": "4x0e+2x1e+1x2e", "harmonics": "1x0e+1x1e+1x2e"}
PARITY = dict.fromkeys(("features", "head_features", "hidden_features", "output_features"), "4x0e+2x0o+2x1e+2x1o")
SO2 = dict.fromkeys(("channels", "attention_channels", "logit_channels", "feed_forward_channels", "edge_channels"), 6)
SO2 |= {"blocks": 2, "max_degree": 2, "max_order": 1, "heads": 2, "value_channels": 3, "basis_size": 8, "cutoff": 4.0}
SO2 |= {"force_head": True, "attention_dropout": 0.2}
GAUNT = {"channels": 6, "edge_channels": 5, "product_channels": 4, "radial_channels": 7, "cutoff": 4.0}
GAUNT_V2 = {"channels": 6, "edge_channels": 5, "filter_channels": 3, "product_channels": 4, "cutoff": 4.0}
DISTANCES = {"channels": 6, "blocks": 2, "basis_size": 8, "cutoff": 4.0, "max_neighbors": 9}

# By class: tiny instances, with a force head where the class offers one. The first of each is also compiled.
NETWORKS = {
    "Equiformer": {
        "capped": lambda: tiny_equiformer(force_head=True, max_neighbors=9, attention_dropout=0.2, drop_path=0.2),
        "degree_two": lambda: tiny_equiformer(**DEGREE_TWO, force_head=True, basis="gaussian"),
        "linear": lambda: tiny_equiformer(**DEGREE_TWO, force_head=True, nonlinear_messages=False, basis="bessel"),
        "parity": lambda: tiny_equiformer(**PARITY, harmonics="1x0e+1x1o", force_head=True),
    },
    "EquiformerV2": {"capped": lambda: nnet.networks.EquiformerV2(**SO2, max_neighbors=9, drop_path=0.2)},
    "EquiformerV3": {"capped": lambda: nnet.networks.EquiformerV3(**SO2, max_neighbors=9, stress_head=True)},
    "GauntNet": {
        "with_head": lambda: nnet.networks.GauntNet(**GAUNT, blocks=2, max_degree=2, force_head=True),
        "degree_three": lambda: nnet.networks.GauntNet(**GAUNT, blocks=3, max_degree=3),
    },
    "GauntNetV2": {"with_head": lambda: nnet.networks.GauntNetV2(**GAUNT_V2, blocks=2, force_head=True)},
    "SchNet": {"capped": lambda: nnet.networks.SchNet(**DISTANCES, filters=5)},
    "CGCNN": {"capped": lambda: nnet.networks.CGCNN(**DISTANCES, head_channels=5)},
}
BUILDERS = {f"{name}-{variant}": build for name, variants in NETWORKS.items() for variant, build in variants.items()}


def perturbed(network):
    with torch.no_grad():  # biases start at zero, which would hide their faults
        for parameter in network.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return network


def force_field(build, forces):
    network = perturbed(build())
    if forces == "direct" and not network.has_force_head:
        pytest.skip("this network has no force head")
    return nnet.models.ForceField(network, forces=forces).double()


def batches_of_mixed_sizes(model):
    """Return batches with fewer and with more than 4,096 edges, where torch would choose another way to add."""
    samples = [to_sample(frame_from_atoms(atoms, LabelKeys()), "a slab") for atoms in labelled_slabs(7)]
    structures = list(map(model.preprocess, samples))
    batches = [model.collate(part, None) for part in (structures[:2], structures[2:], 16 * structures)]
    assert len(batches[1].graph.source) < 4096 < len(batches[2].graph.source)
    return [to_device(batch, device_of(model)) for batch in batches]


def losses_and_gradient(model, batch):
    torch.manual_seed(1)
    losses = model.losses(batch)
    gradients = torch.autograd.grad(sum(losses.values()), list(model.parameters()), materialize_grads=True)
    return losses, torch.cat([gradient.flatten() for gradient in gradients])


def assert_compiles_once_and_equals_eager(model, batches, tolerance=1e-4):
    eager = [losses_and_gradient(model, batch) for batch in batches]
    graphs = torch._dynamo.utils.counters["stats"]
    for batch, (losses, gradient) in zip(batches, eager, strict=True):
        before = graphs["unique_graphs"]
        with compiled(model):
            compiled_losses, compiled_gradient = losses_and_gradient(model, batch)
        assert (graphs["unique_graphs"] > before) == (batch is batches[0])
        torch.testing.assert_close(compiled_losses, losses, rtol=tolerance / 10, atol=0)
        torch.testing.assert_close(compiled_gradient, gradient, rtol=0, atol=tolerance * gradient.abs().max().item())
