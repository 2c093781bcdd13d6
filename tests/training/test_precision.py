"""Half precision, TF32 and activation checkpointing, against plain float32."""

from collections import Counter

import pytest
import torch
from force_fields import NETWORKS, force_field
from harness import assert_same_run, last_checkpoint, metrics
from structures import labelled_slabs, tiny_equiformer
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import nnet
from nnet.networks.precision import full_precision
from nnet.training.optim.amp import autocast


class FirstGradient(nnet.Callback):
    def after_step(self, run):
        self.value = torch.cat([parameter.grad.flatten() for parameter in run.model.parameters()])


def first_step(slabs, forces, **settings):
    """Return the gradient, and the bytes that the forward pass kept for it."""
    torch.manual_seed(0)
    network = tiny_equiformer(force_head=forces == "direct", attention_dropout=0.2)
    gradient, kept = FirstGradient(), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        dataset = nnet.datasets.Structures(slabs / "train")
        nnet.models.ForceField(network, forces=forces).fit(dataset, callbacks=[gradient], max_steps=1, **settings)
    return gradient.value, sum(kept.values())


@pytest.mark.parametrize("forces", ["direct", "gradient"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
def test_half_precision_gives_nearly_the_float32_gradient(slabs, forces, precision, tolerance):
    full, half = (first_step(slabs, forces, precision=each)[0] for each in ("fp32", precision))
    assert half.dtype == torch.float32 and 1e-5 < (half - full).norm() / full.norm() < tolerance


@pytest.mark.parametrize("forces", ["direct", "gradient"])
def test_activation_checkpointing_keeps_less_and_gives_the_same_gradient_with_dropout(slabs, forces):
    plain, recomputed = (first_step(slabs, forces, activation_checkpointing=each) for each in (False, True))
    torch.testing.assert_close(recomputed[0], plain[0])
    assert recomputed[1] < plain[1] * (0.5 if forces == "direct" else 1)


def test_in_bf16_sums_softmaxes_and_geometry_stay_in_float32():
    halved = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), named=None):
            result = operation(*arguments, **named or {})
            halved.update([operation.overloadpacket.__name__] * (getattr(result, "dtype", None) == torch.bfloat16))
            return result

    model = nnet.models.ForceField(tiny_equiformer(force_head=True), forces="direct")
    with autocast(torch.device("cpu"), "bf16"), Watch():
        (row,) = model.predict(labelled_slabs(1))
    assert "mm" in halved
    assert not halved & {"sum", "index_add", "index_add_", "scatter_add", "_softmax", "exp", "sqrt", "cos"}
    assert (row["energy"].dtype, row["forces"].dtype) == ("float64", "float32")


def test_fp16_gradient_forces_do_not_underflow_where_an_atom_has_a_small_share_of_the_energy():
    model = nnet.models.ForceField(NETWORKS["EquiformerV2"]["capped"]())
    model.network.calibrate(20, 1000)
    with autocast(torch.device("cpu"), "fp16"):
        (half,) = model.predict(labelled_slabs(1))
    (full,) = model.predict(labelled_slabs(1))
    assert abs(half["forces"] - full["forces"]).max() < 0.02 * abs(full["forces"]).max()


class AsOnAGpu(TorchDispatchMode):
    """Rounds the factors of a product as TF32 does, if torch's switch is on, and counts the products by their type."""

    def __init__(self):
        super().__init__()
        self.products = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        if operation.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            kind = arguments[-1].dtype
            if kind == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
                kind = "tf32"
                factors = [(each.view(torch.int32) & -(2**13)).view(torch.float32) for each in arguments[-2:]]
                arguments = (*arguments[:-2], *factors)
            self.products[kind] += 1
        return operation(*arguments, **named or {})


@pytest.mark.parametrize("forces", ["direct", "gradient"])
@pytest.mark.parametrize("name", ["Equiformer", "EquiformerV2", "GauntNet"])
def test_tf32_rounds_as_many_products_of_a_step_as_bf16_and_so_no_geometry(slabs, name, forces):
    def step(precision):
        torch.manual_seed(0)
        model, gradient = force_field(next(iter(NETWORKS[name].values())), forces).float(), FirstGradient()
        with AsOnAGpu() as gpu:
            samples = [nnet.datasets.Structures(slabs / "train")[0]]
            model.fit(samples, callbacks=[gradient], precision=precision)
        return gradient.value, gpu.products

    (full, _), (rounded, in_tf32), (_, in_bf16) = map(step, ("fp32", "tf32", "bf16"))
    assert in_tf32["tf32"] == in_bf16[torch.bfloat16] > 0
    assert 1e-5 < (rounded - full).norm() / full.norm() < 0.03
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("traced", [False, True])
def test_under_tf32_full_precision_holds_for_two_derivatives_and_in_a_trace(monkeypatch, traced):
    def function(x, weight):
        with full_precision(x):
            y = torch.nn.functional.linear(weight @ x, weight, weight[0]) @ x
            return torch.einsum("bij,jk->bik", y, torch.addmm(weight, weight, weight)) @ weight[0]

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x, weight).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), weight)

    def matmul(left, right):
        switches.append(torch.backends.cuda.matmul.allow_tf32)
        return left @ right

    x, weight = torch.rand(2, 4, 4, requires_grad=True), torch.rand(4, 4, requires_grad=True)
    exact, switches = derivatives(function), []
    with autocast(torch.device("cpu"), "tf32"):
        if traced:
            function = make_fx(function)(x, weight)
        monkeypatch.setattr(torch, "matmul", matmul)
        with AsOnAGpu() as gpu:
            torch.testing.assert_close(derivatives(function), exact, rtol=1e-5, atol=0)
    assert switches and not any(switches) and not gpu.products["tf32"]


def test_on_a_cpu_tf32_says_that_it_has_no_effect(slabs, messages):
    asked, full = (first_step(slabs, "gradient", precision=each)[0] for each in ("tf32", "fp32"))
    assert (asked - full).norm() < 1e-5 * full.norm()  # TensorFloat-32 rounds to 5e-4
    assert sum("tf32 has no effect on a CPU" in warning for warning in messages.warnings) == 1


class Faint(nnet.Model):
    def __init__(self, size):
        super().__init__(optimizer=nnet.AdamW(lr=0.1))
        self.layer, self.size = torch.nn.Linear(2, 1, bias=False), size

    def losses(self, batch):
        return {"error": self.layer(batch).float().sum() * self.size}


@pytest.mark.parametrize("size", [1e-8, 1e3], ids=["would vanish", "would overflow"])
def test_the_fp16_scaler_finds_a_gradient_of_any_size_in_the_first_step(size):
    gradient = FirstGradient()
    Faint(size).fit([torch.ones(2)] * 4, callbacks=[gradient], precision="fp16")
    assert gradient.value.tolist() == pytest.approx([size, size], rel=1e-2, abs=0)


def test_fp16_and_its_scale_are_remembered_by_a_resume(toy, toy_folder, tmp_path):
    toy("--precision", "fp16", "--callback_path", "whole").succeeded()
    toy("--precision", "fp16", "--max_steps", 8).succeeded()
    assert "--precision fp16" in toy("--load_last").succeeded().out
    assert_same_run(toy_folder, tmp_path / "whole")
    scalers = [last_checkpoint(folder)["training"]["scaler"] for folder in (toy_folder, tmp_path / "whole")]
    assert scalers[0] == scalers[1] and scalers[0]["scale"] < 2**16
    assert not any(line.get("skipped") for line in metrics(toy_folder))
