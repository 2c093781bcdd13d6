"""A GPU against the CPU. `make gpu` runs these."""

import copy
import json

import pytest
import torch
from force_fields import (
    BUILDERS,
    NETWORKS,
    assert_compiles_once_and_equals_eager,
    batches_of_mixed_sizes,
    force_field,
    losses_and_gradient,
)
from harness import assert_close_logs, extend, metrics
from structures import labelled_slabs

import nnet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU; with one, run `make gpu`")

CONFIGS = ["equiformer", "equiformer_v2", "equiformer_v3"]


@pytest.fixture
def run(cli, slabs, tmp_path):
    """Run an OC20 config on the slabs, in a folder of this name, and return the folder."""

    def run(config, name, *words):
        options = f"data={slabs}", "size=small", "epochs=2", "--step_log_period", 1, "--compile", "off"
        cli("-c", f"configs/oc20/{config}.py", *options, "--callback_path", name, *words).succeeded()
        return tmp_path / name

    return run


@pytest.mark.parametrize("forces", ["direct", "gradient"])
@pytest.mark.parametrize("name", BUILDERS)
def test_losses_and_gradients_are_those_of_the_cpu(name, forces):
    on_cpu = force_field(BUILDERS[name], forces)
    on_cpu.network.eval()  # the two devices draw other random numbers for dropout
    on_gpu = copy.deepcopy(on_cpu).cuda()
    results = [losses_and_gradient(model, batches_of_mixed_sizes(model)[1]) for model in (on_gpu, on_cpu)]
    torch.testing.assert_close(*results, check_device=False, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("forces", ["direct", "gradient"])
@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_training_is_the_eager_one_for_batches_of_any_size(name, forces):
    model = force_field(next(iter(NETWORKS[name].values())), forces).float().cuda()
    assert_compiles_once_and_equals_eager(model, batches_of_mixed_sizes(model), tolerance=1e-3)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_resumed_run_follows_the_cpu_and_its_checkpoint_is_scored_there(run, config):
    run(config, "gpu", "--world_size", 1, "--max_steps", 4)
    gpu = run(config, "gpu", "--world_size", 1, "--load_last")
    assert_close_logs(gpu, run(config, "cpu", "--cpu"), tolerance=1e-2)
    scores = json.loads((run(config, "gpu", "--cpu", "-m", "evaluation") / "evaluation.json").read_text())
    assert scores["datasets"]["val"]["forces_mae"] == pytest.approx(metrics(gpu, "val")[-1]["forces_mae"], rel=1e-4)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
@pytest.mark.parametrize("config", CONFIGS)
def test_lower_precision_ends_near_float32(run, config, precision):
    half, full = run(config, "half", "--precision", precision), run(config, "full")
    assert metrics(half, "val")[-1]["forces_mae"] == pytest.approx(metrics(full, "val")[-1]["forces_mae"], rel=0.2)


def test_a_potential_trains_compiled_reports_and_calculates_as_on_the_cpu(cli, slabs, tmp_path):
    words = "-c", "configs/custom/potential.py", "--callback_path", "run"
    cli(*words, f"data={slabs}", "size=small", "epochs=3", "--compile", "on").succeeded()
    cli(*words, "--mode", "report", "--md_steps", 20).succeeded()
    checks = json.loads((tmp_path / "run/results/report.json").read_text())["checks"]
    assert [checks[name]["verdict"] for name in ("rotation", "gradient", "dynamics")] == ["pass"] * 3
    cli(*words[:2], f"data={slabs}", "pretrained=run", "epochs=1", "--precision", "bf16").succeeded()
    atoms = labelled_slabs(1)[0]
    forces = [nnet.Calculator(tmp_path / "run", device=device).get_forces(atoms) for device in (None, "cpu")]
    torch.testing.assert_close(*forces, atol=1e-4, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_two_gpus_follow_one(run):
    assert_close_logs(*(run("equiformer", f"on{count}", "--world_size", count) for count in (1, 2)), tolerance=1e-2)


def test_a_step_that_exhausts_the_gpu_is_taken_in_pieces(toy, toy_config, toy_folder, tmp_path):
    common = "dropout=0", "--world_size", 1
    toy(*common, "--callback_path", "roomy").succeeded()
    extend(
        toy_config,
        """
        def take_two_fifths_of_the_gpu_per_sample(module, inputs, hidden):
            torch.empty(len(hidden), torch.cuda.mem_get_info()[1] // 10, device=hidden.device)

        model.layers[0].register_forward_hook(take_two_fifths_of_the_gpu_per_sample)
        """,
    )
    assert "out of memory at step 1" in toy(*common).succeeded().err
    assert_close_logs(toy_folder, tmp_path / "roomy")
