"""Configs as a user of plain PyTorch writes them, from the command line."""

import importlib
import json
import os
import re
import runpy
import shutil
import signal
import textwrap

import pytest
import torch
from harness import (
    ROOT,
    Command,
    assert_close_logs,
    assert_same_run,
    extend,
    last_checkpoint,
    metrics,
    run_ranks,
    wait_until,
)

import nnet

PLAIN = """
import torch

import nnet

x = torch.randn(46, 4, generator=torch.Generator().manual_seed(0))
y = x[:, :3].argmax(dim=1)
training_dataset = evaluation_dataset = test_dataset = torch.utils.data.TensorDataset(x, y)
training_dataset.shuffle = False
batch_size = 9  # so the last batch leaves a second process idle
epochs = 2
step_log_period = 1
torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
module[0].spare = torch.nn.Parameter(torch.ones(2, 2))
loss = torch.nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 5.0]))
model = nnet.models.Supervised(module, loss)
"""
ONE_CYCLE = """
matrices = [each for each in module.parameters() if each.ndim > 1]
vectors = [each for each in module.parameters() if each.ndim <= 1]
optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}])
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], total_steps=12)
ema_tau = 0.9
"""
ATOMS = """
import torch

import nnet

training_dataset = evaluation_dataset = nnet.datasets.Structures("slabs.extxyz")
batch_size = 4
epochs = 3
step_log_period = 1
network = nnet.networks.GauntNet(blocks=1, max_degree=1, channels=2, edge_channels=2, product_channels=2)
"""


@pytest.fixture
def config(tmp_path):
    shutil.copy(ROOT / "tests/models/formats/1/slabs.extxyz", tmp_path)

    def write(*parts):
        (tmp_path / "own.py").write_text("".join(map(textwrap.dedent, parts)))
        return tmp_path / "own.py"

    return write


def test_groups_and_one_cycle_equal_a_plain_loop_also_when_killed_and_on_two_processes(config, cli, tmp_path):
    path = config(PLAIN, ONE_CYCLE)
    plain = runpy.run_path(str(path))
    for inputs, target in list(torch.utils.data.DataLoader(plain["training_dataset"], 9)) * 2:
        plain["optimizer"].zero_grad()
        plain["loss"](plain["module"](inputs), target).backward()
        plain["optimizer"].step()
        plain["scheduler"].step()

    result = cli("-c", path, "--callback_path", "one").succeeded()
    assert "batch size 9" in result.out and "warning" not in result.err
    assert "AdamW (a torch optimiser) with 2 groups, learning rate 0.02, 0.05. Schedule: OneCycleLR" in result.out
    for rank in run_ranks(2, "-c", path, "--callback_path", "two", cwd=tmp_path):
        rank.succeeded()
    for folder in ("one", "two"):
        weights = last_checkpoint(tmp_path / folder)["weights"]
        torch.testing.assert_close(weights, dict(plain["model"].state_dict()), rtol=0, atol=1e-6)

    extend(
        path,
        """
        import os, pathlib, time

        class Hang(nnet.Callback):
            def after_step(self, run):
                if run.step == 5 and os.environ.get("HANG"):
                    pathlib.Path("hanging").touch()
                    time.sleep(100)

        callbacks = [Hang()]
        saving_period_step = 2
        """,
    )
    command = Command("-c", path, "--callback_path", "killed", cwd=tmp_path, HANG=1)
    wait_until((tmp_path / "hanging").exists)
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    assert "after step 4" in cli("-c", path, "--callback_path", "killed", "--load_last").succeeded().out
    assert_same_run(tmp_path / "one", tmp_path / "killed")


RELEASING = """
module[0].requires_grad_(False)
ema_tau = 0.9

class Release(nnet.Callback):
    def after_step(self, run):
        if run.step == 2 and (run.is_main or not only_main):
            module[0].requires_grad_(True)

only_main = nnet.option("only_main", False)
callbacks = [Release()]
"""


def test_a_released_layer_moves_alike_on_two_processes_across_a_resume(config, cli, tmp_path):
    path = config(PLAIN, RELEASING)
    cli("-c", path, "--callback_path", "one").succeeded()
    for flags in (["--max_steps", 4], ["--load_last"]):
        for rank in run_ranks(2, "-c", path, "--callback_path", "two", *flags, cwd=tmp_path):
            rank.succeeded()
    one, two = (last_checkpoint(tmp_path / folder) for folder in ("one", "two"))
    torch.testing.assert_close([one["weights"], one["ema"]["weights"]], [two["weights"], two["ema"]["weights"]])
    at_first = runpy.run_path(str(path))["module"][0].weight
    assert (one["weights"]["module.0.weight"] - at_first).abs().max() > 1e-3
    run_ranks(2, "-c", path, "only_main=true", cwd=tmp_path)[0].refused("different parameters")


def test_a_force_field_trains_with_top_level_instances_and_opens_without_its_config(config, cli, tmp_path):
    path = config(
        ATOMS,
        """
        model = nnet.models.ForceField(network, optimizer=nnet.AdamW(lr=nnet.option("lr", 1e-3)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        """,
    )
    result = cli("-c", path, "--callback_path", "run", "lr=0.002").succeeded()
    assert [line["lr"] for line in metrics(tmp_path / "run", "train")] == pytest.approx([0.05, 0.05, 0.005])
    assert "replaces the model's" in result.err and "lr=0.002 was typed, but the learning rate is 0.05" in result.err
    scores = nnet.load(tmp_path / "run").evaluate(nnet.datasets.Structures(tmp_path / "slabs.extxyz"))
    best = min(line["forces_mae"] for line in metrics(tmp_path / "run", "val"))
    assert scores["forces_mae"] == pytest.approx(best)


def test_a_force_field_takes_an_instance_on_its_network_and_a_function_as_schedule(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(config(ATOMS)))
    dataset, network = names["training_dataset"], names["network"]
    first, *others = network.parameters()
    before = [each.detach().clone() for each in network.parameters()]
    optimizer = torch.optim.AdamW([{"params": [first], "lr": 0}, {"params": others}], lr=0.01)
    nnet.models.ForceField(network, optimizer=optimizer).fit(dataset)
    moved = [not torch.equal(old, new) for old, new in zip(before, network.parameters(), strict=True)]
    assert not moved[0] and any(moved)

    def one_cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=4, pct_start=0.5)

    nnet.models.ForceField(network, schedule=one_cycle).fit(dataset, epochs=4, step_log_period=1, callback_path="run")
    assert [line["lr"] for line in metrics(tmp_path / "run")] == pytest.approx([4e-4, 0.01, 0.005, 4e-8], rel=1e-4)


def test_validation_reports_an_overridden_loss_and_runs_a_stock_model_once(config, tmp_path, monkeypatch):
    class Huber(nnet.models.ForceField):
        def losses(self, batch):
            return {"forces": torch.nn.functional.huber_loss(self(batch).forces, batch.forces.float(), reduction="sum")}

        def metrics(self, batch):
            return super().metrics(batch) | {"one": (1, 1)}

    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(config(ATOMS)))
    dataset, network = names["training_dataset"], names["network"]
    model = Huber(network, optimizer=nnet.SGD(lr=0))
    model.main_metric = "loss"
    model.fit(dataset, dataset, callback_path="run")
    trained, validated = metrics(tmp_path / "run")
    assert validated["loss"] == pytest.approx(trained["loss"]) and "loss_energy" not in validated
    assert last_checkpoint(tmp_path / "run")["training"]["best"]["value"] == validated["loss"]

    stock, passes = nnet.models.ForceField(network), []
    stock.prepare(dataset)
    network.register_forward_hook(lambda *_: passes.append(1))
    assert stock.evaluate(dataset)["loss"] > 10 * validated["loss"] and passes == [1]


def test_a_bare_module_and_a_mean_are_refused_with_their_cure(config, cli, tmp_path):
    cli("-c", config(PLAIN, "model = module")).refused("Sequential", "nnet.models.Supervised(module, loss)")
    path = config(
        PLAIN,
        """
        class Classifier(nnet.Model):
            def losses(self, batch):
                return {"ce": torch.nn.functional.cross_entropy(self.module(batch[0]), batch[1])}

        model = Classifier()
        model.module = module
        """,
    )
    run_ranks(2, "-c", path, cwd=tmp_path)[0].refused("Classifier.losses returned a mean for 'ce'")


def test_names_that_look_meant_for_nnet_are_named_unless_the_config_uses_them(config, cli):
    path = config(
        PLAIN,
        """
        seed, max_epochs, patiense, val_dataset, lr = 1, 5, 2, [x[0]], 0.1
        weight_decay, width, valid_set = 0.1, 8, evaluation_dataset
        optimizer = nnet.option("optimizer", "adam")
        for epoch in range(2):
            pass

        def unrelated(lr):
            return lr * weight_decay if optimizer == "adam" else 0
        """,
    )
    warnings = [line for line in cli("-c", path, "--max_steps", 1).succeeded().err.splitlines() if "warning" in line]
    cures = {line.split("`")[1]: line for line in warnings}
    assert cures.keys() == {"seed", "max_epochs", "patiense", "val_dataset", "lr"}
    assert "--seed" in cures["seed"] and "`patience`" in cures["patiense"] and "`epochs`" in cures["max_epochs"]
    cli("-c", config(PLAIN.replace("training_dataset.shuffle = False", "").replace("training_", "train_"))).refused(
        "Rename `train_dataset`"
    )


def test_prediction_of_an_own_model_runs_in_the_precision_asked_for(config, cli, tmp_path):
    path = config(PLAIN)
    cli("-c", path, "--callback_path", "run", "--max_steps", 1).succeeded()
    cli("-c", path, "--callback_path", "run", "--mode", "prediction", "--precision", "bf16").succeeded()
    lines = (tmp_path / "run/results/predictions.jsonl").read_text().splitlines()
    outputs = torch.tensor([json.loads(line)["output"] for line in lines])
    exact = nnet.load(tmp_path / "run", config=path)(runpy.run_path(str(path))["x"])
    assert torch.equal(outputs, outputs.bfloat16().float())
    torch.testing.assert_close(outputs, exact, rtol=0, atol=0.02)


def test_a_run_of_the_first_release_keeps_ignoring_what_it_ignored_and_says_so(config, cli, tmp_path):
    """The first release wrote the checkpoint, and the log of the same run without a stop."""
    recorded = ROOT / "tests/cli/release_run"
    shutil.copytree(recorded, tmp_path / "run")
    words = ("-c", config((recorded / "config.py").read_text()), "--callback_path", "run", "--load_last")
    first = cli(*words, "--max_steps", 4).succeeded()
    for kept in ("batch_size=1", "`optimizer`", "`scheduler`", "Squared.losses", "frozen or released"):
        assert kept in first.err
    cli(*words).succeeded()
    assert_close_logs(tmp_path / "run", recorded)


@pytest.mark.parametrize(
    ("name", "words", "learnt"),
    [
        ("classifier", ["epochs=10"], lambda scores: scores["accuracy"] > 0.9),
        pytest.param(
            "torch_optimizer",
            ["lr=0.02"],
            lambda scores: scores["forces_mae"] < 0.7 * scores["baseline_forces_mae"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_shipped_examples_learn_without_a_warning(name, words, learnt, cli, tmp_path):
    assert "warning" not in cli("-c", f"configs/examples/{name}.py", *words).succeeded().err
    assert learnt(metrics(tmp_path / "callbacks/examples" / name, "val")[-1])


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/examples/*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_uses_only_public_names_and_has_a_how_to_page(path):
    text = path.read_text()
    assert len(text.splitlines()) < 40 and not re.search(r"\._[a-z]|(from|import) nnet\.", text)
    for package, name in re.findall(r"\b(nnet(?:\.(?:datasets|models|networks))?)\.(\w+)", text):
        assert name in importlib.import_module(package).__all__
    assert any(f"configs/examples/{path.name}" in page.read_text() for page in ROOT.glob("docs/how-to/*.md"))
