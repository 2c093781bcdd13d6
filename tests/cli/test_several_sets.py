"""Heads, extra fields and torch's classes together in one config, on generated data."""

import json
import textwrap

import ase.io
import pytest
from generated_labels import charged_clusters, polar_molecules
from harness import assert_same_run, metrics
from structures import with_labels
from torch.utils.data import DataLoader

import nnet
from nnet.datasets import Structures
from nnet.models import ForceField

PREAMBLE = """
import ase.io
import torch

import nnet
from nnet.datasets import Structures
from nnet.models import ForceField

network = nnet.networks.GauntNet(blocks=1, max_degree=1, channels=8, edge_channels=8, product_channels=8, cutoff=3.5)
epochs, batch_size, ema_tau = 2, 4, 0.9
"""


def tiny(**arguments):
    network = nnet.networks.GauntNet(blocks=1, max_degree=1, channels=8, edge_channels=8, product_channels=8)
    return ForceField(network, **arguments)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, count) in enumerate({"a": 8, "b": 4, "c": 3}.items()):
        ase.io.write(f"{name}.xyz", polar_molecules(count, seed))
    return lambda text: (tmp_path / "own.py").write_text(PREAMBLE + textwrap.dedent(text))


def test_a_heads_sets_share_its_name_and_each_is_used_in_every_mode(write, cli, tmp_path):
    write("""
        training_dataset = {name: ase.io.read(f"{name}.xyz", ":") for name in "ab"}
        evaluation_dataset = {"b": Structures("b.xyz")}
        test_dataset = relaxation_dataset = {"b": Structures("c.xyz")}
        model = ForceField(network, extra_targets=["charges"])
    """)
    words = "-c", "own.py", "--callback_path", "run"
    cli(*words).succeeded()
    assert [line["samples"] for line in metrics(tmp_path / "run", "b_test")] == [3]
    for mode in ("pass", "compute_stats", "evaluation"):
        cli(*words, "--mode", mode).succeeded()
    cli(*words, "--mode", "relaxation", "--relaxation_steps", 1).succeeded()
    scores = json.loads((tmp_path / "run/evaluation.json").read_text())["datasets"]
    assert {name: each["samples"] for name, each in scores.items()} == {"b": 4, "b_test": 3}
    figures = json.loads((tmp_path / "run/results/statistics.json").read_text())["datasets"]
    assert {name: each["structures"] for name, each in figures.items()} == {"train": 12, "b": 4, "b_test": 3}


def test_a_test_set_of_no_head_is_refused_before_training(write, cli, tmp_path):
    write("""
        training_dataset = {name: Structures(f"{name}.xyz") for name in "ab"}
        test_dataset = Structures("c.xyz")
        model = ForceField(network)
    """)
    cli("-c", "own.py", "--callback_path", "run").refused("c.xyz, frame 0 names no head", "{head: set}")
    assert not list(tmp_path.glob("run/*.ckpt"))


@pytest.mark.parametrize(
    ("other", "line"),
    [
        ("new", "optimizer = torch.optim.AdamW([{'params': inner}, {'params': outer, 'lr': 0.1}])"),
        ("new", "optimizer = torch.optim.AdamW(inner)"),
        ("a", "model.requires_grad_(False).network.requires_grad_(True)"),
    ],
)
def test_a_fine_tunings_heads_keep_their_group_or_stay_frozen_on_a_resume(other, line, write, cli, tmp_path):
    source = tiny()
    source.fit({name: Structures(f"{name}.xyz") for name in "ab"}, epochs=1)
    source.save("source.ckpt")
    write(f"""
        training_dataset = {{"b": Structures("b.xyz"), "{other}": Structures("a.xyz")}}
        test_dataset = {{"{other}": Structures("c.xyz")}}
        model = nnet.fine_tuning("source.ckpt", lambda trained: ForceField(trained.network, extra_targets=["dipole"]))
        inner = list(model.network.parameters())
        outer = [each for name, each in model.named_parameters() if not name.startswith("network.")]
        {line}
    """)
    cli("-c", "own.py", "--callback_path", "whole").succeeded()
    cli("-c", "own.py", "--callback_path", "parts", "--max_steps", 2).succeeded()
    cli("-c", "own.py", "--callback_path", "parts", "--load_last").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_the_shipped_config_adds_an_input_to_its_sources_and_names_a_pooling_that_cannot_apply(cli, tmp_path):
    molecules = polar_molecules(12)
    for number, atoms in enumerate(molecules):
        atoms.info.update(charge=number % 2, field=number / 10)
    ase.io.write(tmp_path / "data.xyz", molecules)
    source = tiny(extra_inputs=["charge"], extra_targets=["gap", "charges"], pooling="mean")
    source.fit(molecules, epochs=1)
    source.save(tmp_path / "source.ckpt")
    words = "data=data.xyz", "pretrained=source.ckpt", "extra_inputs=field", "extra_targets=gap+dipole", "pooling=sum"
    result = cli("-c", "configs/custom/potential.py", *words, "--callback_path", "run", "--max_steps", 1).succeeded()
    assert "pooling=sum is not used for 'gap'" in result.err
    assert "Not loaded: target_readouts.of_charges, the optimiser's state." in result.out
    tuned = nnet.load(tmp_path / "run")
    assert (tuned.extra_inputs, tuned.extra_targets) == (("charge", "field"), ("gap", "dipole"))


def test_a_dict_of_dataloaders_trains_as_their_datasets_do_and_names_what_it_leaves(write, messages):
    sets = {name: Structures(f"{name}.xyz", head="pbe") for name in "ab"}
    loaders = {name: DataLoader(each, batch_size=5, drop_last=True) for name, each in sets.items()}
    first, second = tiny(), tiny()
    second.load_state_dict(first.state_dict())
    assert first.fit(loaders, loaders, epochs=1) == second.fit(sets, sets, epochs=1, batch_size=5)
    assert "neither drop_last nor" in messages.text and "in place of its head='pbe'" in messages.text


def test_several_sets_where_one_is_due_are_refused(write):
    sets = [Structures("a.xyz"), Structures("b.xyz")]
    for several in (sets, [ase.io.read("a.xyz", ":")] * 2):
        with pytest.raises(nnet.UserError, match="To train on several, give nnet"):
            tiny().fit(several)
    with pytest.raises(nnet.UserError, match="is a dict, where one dataset is due"):
        tiny().evaluate({"a": sets[0]})


def test_isolated_ions_that_the_physical_limits_cannot_follow_are_named(messages):
    lone = [with_labels(ase.Atoms("Cu"), energy=energy) for energy in (3.5, 11.2)]
    for charge, atoms in enumerate(lone):
        atoms.info["charge"] = charge
    tiny(extra_inputs=["charge"], physical_limits=True).prepare([*charged_clusters(6), lone[0]])
    assert not messages.warnings
    tiny(extra_inputs=["charge"], physical_limits=True).prepare([*charged_clusters(6), *lone])
    assert "the isolated atoms of Cu differ in energy" in messages.warnings[0]
