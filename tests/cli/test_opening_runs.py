"""Opening, fine-tuning and scoring runs of a user's own classes, and model files, on generated data."""

import json
import pickle
import shutil

import ase.build
import ase.io
import numpy as np
import pytest
import torch
from harness import Command, assert_same_run
from structures import with_labels
from torch import nn

import nnet
from nnet import UserError
from nnet.datasets import Structures
from nnet.models import ForceField

POTENTIAL = "-c", "configs/custom/potential.py"
OWN = """
import torch

import nnet


class Net(nnet.networks.AtomisticNetwork):
    cutoff = nnet.option("reach", 4.0)

    def __init__(self, width):
        super().__init__()
        self.pair = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.SiLU(), torch.nn.Linear(width, 1))

    def forward(self, graph):
        lengths = graph.lengths().float()  # so it does not run in float64
        energies = self.pair(lengths[:, None])[:, 0] * (1 - lengths / self.cutoff) ** 2
        return nnet.networks.AtomOutputs(graph.sum_per_structure(graph.sum_at_targets(energies)))


training_dataset = evaluation_dataset = nnet.datasets.Structures("water.extxyz", batch_size=4)
epochs = 2
model = nnet.models.ForceField(Net(nnet.option("width", 4)), optimizer=nnet.AdamW(lr=1e-2))
"""


def waters():
    frames = []
    for seed in range(12):
        atoms = ase.build.molecule("H2O")
        atoms.rattle(0.05, seed=seed)
        atoms.positions += seed
        charges = np.array([-0.8, 0.4, 0.4])
        atoms = with_labels(atoms, charges=charges, magmoms=abs(charges), dipole=charges @ atoms.positions)
        atoms.arrays["hirshfeld"] = charges
        atoms.info.update(my_id=f"w{seed}", config_weight=1.0 + seed, total_charge=0)
        frames.append(atoms)
    return frames


def forces(source, **named):
    return nnet.Calculator(source, **named).get_forces(waters()[0])


def scores(folder):
    return json.loads((folder / "evaluation.json").read_text())["datasets"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of an own network, with options other than the defaults, and one of the shipped potential."""
    folder = tmp_path_factory.mktemp("own_code")
    ase.io.write(folder / "water.extxyz", waters())
    (folder / "own.py").write_text(OWN)
    for words in (
        ("-c", "own.py", "width=6", "reach=3.5", "--callback_path", "own"),
        (*POTENTIAL, "data=water.extxyz", "size=small", "epochs=1", "--callback_path", "stock"),
    ):
        Command(*words, cwd=folder, NNET_CACHE=folder.parent / "cache").wait().succeeded()
    nnet.load(folder / "stock").save(folder / "saved.ckpt")
    return folder


@pytest.fixture
def here(runs, tmp_path, monkeypatch):
    shutil.copytree(runs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


# A network of the user's own.


def test_the_calculator_opens_an_own_network_with_its_config_and_the_runs_options(here):
    model = nnet.load("own", config="own.py")
    assert model.network.cutoff == 3.5
    expected = model.predict(waters()[:1])[0]["forces"]
    np.testing.assert_array_equal(forces("own", config="own.py"), expected)
    np.testing.assert_allclose(forces(["own", "stock"], config=["own.py", None]), (expected + forces("stock")) / 2)
    with pytest.raises(UserError, match=r"holds a Net.*config='own/config\.py'"):
        nnet.Calculator("own")
    with pytest.raises(UserError, match="1 configs for 2 checkpoints"):
        nnet.Calculator(["own", "stock"], config=["own.py"])
    with pytest.raises(UserError, match="was given a model"):
        nnet.Calculator(model, config="own.py")


def test_another_cutoff_in_the_config_is_refused_though_every_weight_fits(here):
    (here / "own.py").write_text(OWN.replace('nnet.option("reach", 4.0)', "4.0"))
    with pytest.raises(UserError, match=r"cutoff is 3\.5 there and 4\.0 here"):
        nnet.Calculator("own", config="own.py")


def test_the_modes_work_on_a_saved_own_network_without_its_options_or_training_data(here, cli):
    model = nnet.load("own", config="own.py")
    model.save("own.ckpt")
    (here / "water.extxyz").rename("other.extxyz")
    words = "-c", "own.py", "-i", "own.ckpt", "--input", "other.extxyz", "--callback_path", "new", "-m"
    cli(*words, "evaluation").succeeded()
    assert scores(here / "new")["input"] == pytest.approx(model.evaluate(Structures("other.extxyz")), rel=1e-5)
    cli(*words, "relaxation", "--relaxation_steps", 2).succeeded()
    assert "the checks use float32" in cli(*words, "report", "--md_steps", 0).succeeded().out
    checks = json.loads((here / "new/results/report.json").read_text())["checks"]
    assert checks["rotation"]["verdict"] == checks["gradient"]["verdict"] == "pass"


def test_an_own_network_is_fine_tuned_with_its_config_and_resumes_without_the_source(here, cli):
    words = *POTENTIAL, "data=water.extxyz", "pretrained=own", "epochs=2", "batch_size=4", "--callback_path"
    cli(*words, "start").refused("holds a Net", "config=")
    cli(*words, "start", "config=own.py", "refit=false", "--max_steps", 0).succeeded()
    for config in (POTENTIAL[1], "own.py"):
        np.testing.assert_array_equal(forces("start", config=config), forces("own", config="own.py"))
    cli(*words, "whole", "config=own.py").succeeded()
    cli(*words, "cut", "config=own.py", "--max_steps", 2).succeeded()
    shutil.rmtree("own")
    cli(*POTENTIAL, "--callback_path", "cut", "--load_last").succeeded()
    for name in ("whole", "cut"):  # a stop adds a validation
        (here / name / "metrics.jsonl").write_text("")
    assert_same_run(here / "whole", here / "cut")


def test_pretrained_with_its_config_predicts_and_a_config_alone_is_refused(here, cli):
    words = *POTENTIAL, "config=own.py", "-m", "prediction", "--input", "water.extxyz", "--callback_path", "new"
    cli(*words).refused("pretrained=, which is not given")
    cli(*words, "pretrained=own").succeeded()
    predicted = ase.io.read("new/results/predictions.extxyz", 0).get_forces()
    np.testing.assert_allclose(predicted, forces("own", config="own.py"), atol=1e-4)


def test_a_config_that_opens_a_model_with_another_keeps_its_own_classes(here):
    lines = [
        "import pickle, nnet",
        "class Mine: ...",
        "model = nnet.load('own', config='own.py')",
        "pickle.dumps(Mine())",
    ]
    (here / "outer.py").write_text("\n".join(lines))
    assert nnet.cli.main(["-c", "outer.py", "--help"]) == 0
    assert pickle.loads(pickle.dumps(nnet.load("own", config="own.py"))).network.cutoff == 3.5
    (here / "outer.py").write_text("import nnet\nmodel = nnet.load('own', config=__file__)")
    with pytest.raises(UserError, match="with itself"):
        nnet.load("own", config="outer.py")


# A subclass of a model.


def network():
    return nnet.networks.GauntNet(blocks=1, max_degree=1, channels=4, edge_channels=4, product_channels=4)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_weight = nn.Parameter(torch.zeros(()))

    def forward(self, errors):
        return errors.square().sum() * self.log_weight.exp()


class OwnLoss(ForceField):
    main_metric = "loss"

    def __init__(self, network):
        super().__init__(network)
        self.criterion = Weighted()

    def errors(self, batch):
        return self(batch).forces - batch.forces

    def losses(self, batch):
        return {"forces": self.criterion(self.errors(batch))}


def test_a_changed_loss_opens_without_its_config_and_the_built_in_loss_never_stands_in_silently(here, messages):
    dataset = Structures("water.extxyz")
    trained = OwnLoss(network()).set_ema(0.9)
    trained.fit(dataset, epochs=2, callback_path="run")
    np.testing.assert_allclose(forces("run"), forces(trained), atol=1e-5)
    assert "loss" in trained.evaluate(dataset) and "loss" in OwnLoss(network()).load("run").evaluate(dataset)
    assert not [each for each in messages.warnings if "`losses`" in each]

    nnet.load("run").save("again.ckpt")
    opened = nnet.load("again.ckpt")
    metrics = opened.evaluate(dataset)
    assert metrics["forces_mae"] == trained.evaluate(dataset)["forces_mae"] and "loss" not in metrics
    assert "own `losses`, which this model lacks, so `loss` is left out" in messages.text
    assert "loss" in opened.fit(dataset, dataset, epochs=1)["val"]
    assert "training goes on with the built-in loss" in messages.text


@pytest.mark.parametrize(
    "arguments", [{"loss": nn.HuberLoss()}, {"extra_losses": {"small": lambda out, _: out.forces.square().sum()}}]
)
def test_a_run_with_loss_functions_opens_without_them_and_reports_no_loss(arguments, tmp_path, messages):
    trained = ForceField(network(), **arguments)
    trained.fit(waters(), epochs=1, callback_path=tmp_path)
    np.testing.assert_array_equal(forces(tmp_path), forces(trained))
    assert "loss" not in nnet.load(tmp_path).evaluate(waters())
    assert f"own `{next(iter(arguments))}`, which this model lacks" in messages.text


def test_fine_tuning_with_a_changed_loss_starts_from_the_sources_predictions(here):
    source = ForceField(network())
    source.fit(Structures("water.extxyz"), epochs=1)
    expected = forces(source)
    np.testing.assert_allclose(
        forces(nnet.fine_tuning(source, lambda trained: OwnLoss(trained.network))), expected, atol=1e-5
    )


class Doubling:
    def forward(self, batch):
        return super().forward(batch)._replace(forces=2 * super().forward(batch).forces)


class ByMixin(Doubling, OwnLoss): ...


class ByPredict(ForceField):
    def predictions(self, inputs):
        return [row | {"energy": 0.0} for row in super().predictions(inputs)]


class ByName(Doubling, ForceField):
    NAME = "force_field"


class ByHook(ForceField):
    def __init__(self, network):
        super().__init__(network)
        network.register_forward_hook(lambda _, __, outputs: outputs._replace(energy=2 * outputs.energy))


class ByInstance(ForceField):
    def __init__(self, network):
        super().__init__(network)
        self.predictions = lambda inputs: []


class ByPart(ForceField):
    def __init__(self, network):
        super().__init__(network)
        self.limits = Weighted()


@pytest.mark.parametrize("kind", [ByMixin, ByPredict, ByName, ByHook, ByInstance, ByPart])
def test_a_subclass_that_changes_its_predictions_never_opens_as_the_built_in_class(kind, tmp_path):
    kind(network()).save(tmp_path / "model.ckpt")
    with pytest.raises(UserError, match=f"holds a {kind.__name__},.*config="):
        nnet.load(tmp_path / "model.ckpt")
    kind(network()).load(tmp_path / "model.ckpt")


# A model file on other data.


def test_predictions_keep_the_inputs_keys_and_columns(here, cli):
    cli(*POTENTIAL, "-m", "prediction", "--input", "water.extxyz", "--callback_path", "stock").succeeded()
    for given, written in zip(waters(), ase.io.read("stock/results/predictions.extxyz", ":"), strict=True):
        assert all(written.info[name] == given.info[name] for name in ("my_id", "config_weight", "total_charge"))
        np.testing.assert_allclose(written.arrays["hirshfeld"], given.arrays["hirshfeld"])
        for name in ("charges", "magmoms", "dipole"):
            np.testing.assert_allclose(written.calc.results[name], given.calc.results[name], atol=1e-7)


def test_a_model_file_is_reported_on_and_relaxes_whatever_the_configs_size(here, cli):
    words = *POTENTIAL, "--input", "water.extxyz", "-i", "saved.ckpt", "--callback_path", "new", "-m"
    result = cli(*words, "report", "--md_steps", 0).succeeded()
    error = nnet.load("saved.ckpt").evaluate(Structures("water.extxyz"))["forces_mae"]
    assert f"Forces are off by {1000 * error:.1f} meV/Å" in result.out
    cli(*words, "relaxation", "--relaxation_steps", 1).succeeded()


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["--input", "other.extxyz", "-i", "saved.ckpt"], "input"),
        (["test=other.extxyz", "size=small", "-i", "saved.ckpt"], "test"),
        (["val=other.extxyz", "size=large", "-i", "saved.ckpt"], "val"),
        (["test=other.extxyz", "-i", "stock/best.ckpt"], "test"),
    ],
)
def test_a_model_file_is_evaluated_with_no_training_data(here, cli, words, name):
    ase.io.write("other.extxyz", waters()[:5])
    (here / "water.extxyz").unlink()
    checkpoint = torch.load("stock/best.ckpt")  # as if it came from another machine
    checkpoint["remembered"]["absolute_paths"]["data"] = str(here / "water.extxyz")
    torch.save(checkpoint, "stock/best.ckpt")
    cli(*POTENTIAL, "-m", "evaluation", *words, "--callback_path", "new").succeeded()
    expected = nnet.load("saved.ckpt").evaluate(Structures("other.extxyz"))
    assert scores(here / "new") == {name: pytest.approx(expected, rel=1e-4, abs=1e-6)}


def test_a_model_of_another_target_is_not_scored_on_this_ones_labels(here, cli):
    nnet.models.Property(network(), target="gap").save("gap.ckpt")
    words = "-c", "configs/custom/property.py", "-m", "evaluation", "--input", "water.extxyz", "-i"
    cli(*words, "gap.ckpt", "target=config_weight").refused("target is 'gap' there")
    cli(*words, "saved.ckpt").refused("it holds force_field")


def test_evaluation_refuses_an_input_that_is_read_without_labels(cli):
    cli("-c", "configs/scenes/grid.py", "-m", "evaluation", "--input", "cameras").refused("without labels", "data=")
