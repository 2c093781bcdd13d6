"""The defaults of `configs/custom/potential.py`: what they follow, what they print, and who keeps the old ones."""

import json
import re

import ase.io
import numpy as np
import pytest
import torch
from ase.stress import voigt_6_to_full_3x3_stress
from force_fields import GAUNT_V2, perturbed
from harness import ROOT, last_checkpoint, metrics, run_ranks
from structures import rattled_crystals, with_labels

import nnet
from nnet.training.checkpointing.run_folder import find_last_checkpoint

POTENTIAL = "-c", "configs/custom/potential.py", "--callback_path", "run"
SLABS = ROOT / "tests/models/formats/1/slabs.extxyz"
ON_SLABS = *POTENTIAL, f"train={SLABS}", f"val={SLABS}", "size=small"
LOSSES_OF_THE_FIRST_RELEASE = [15.90617, 10.12928, 7.84528, 7.04447, 5.82784, 3.72275]  # validation, with ON_SLABS


def test_a_run_from_before_the_second_recipe_keeps_the_first_through_every_resume(cli, tmp_path):
    cli(*ON_SLABS, "recipe=1", "--max_steps", 2).succeeded()
    checkpoint = last_checkpoint(tmp_path / "run")
    del checkpoint["options"]["recipe"], checkpoint["remembered"]["options"]["recipe"]
    torch.save(checkpoint, find_last_checkpoint(tmp_path / "run"))
    for steps in (4, 6):
        assert "25 epochs" in cli(*POTENTIAL, "--load_last", "--max_steps", steps).succeeded().out
    assert [line["loss"] for line in metrics(tmp_path / "run", "val")] == pytest.approx(
        LOSSES_OF_THE_FIRST_RELEASE, rel=1e-3
    )
    cli(*POTENTIAL, "--mode", "evaluation").succeeded()
    cli(*POTENTIAL, "--load_last", "minutes=1").refused("planned in epochs")
    elsewhere = cli(*ON_SLABS, "-i", tmp_path / "run/best.ckpt", "--no_strict", "--callback_tag", "b", "--max_steps", 7)
    assert "another architecture" not in elsewhere.succeeded().err

    cli(*ON_SLABS, "--max_steps", 1).succeeded()
    assert type(nnet.load(tmp_path / "run").network) is nnet.networks.GauntNetV2


def test_four_times_the_frames_get_twice_the_steps(cli, tmp_path):
    steps = []
    for frames in (16, 64):
        ase.io.write(tmp_path / "a.xyz", rattled_crystals(frames))
        cli(*POTENTIAL, "train=a.xyz", "val=a.xyz", "size=small", "--max_steps", 0, "--compile", "off").succeeded()
        steps.append(last_checkpoint(tmp_path / "run")["training"]["total_steps"])
    assert steps[0] > 500 and steps[1] == 2 * steps[0]


def test_two_processes_agree_on_a_plan_and_a_resume_keeps_it(cli, tmp_path):
    for result in run_ranks(2, *ON_SLABS, "minutes=1", "--max_steps", 1, cwd=tmp_path):
        result.succeeded()
    planned = last_checkpoint(tmp_path / "run")["training"]["total_steps"]
    assert "fill" not in cli(*POTENTIAL, "--load_last", "--max_steps", 2).succeeded().out
    assert last_checkpoint(tmp_path / "run")["training"]["total_steps"] == planned > 2
    cli(*ON_SLABS, "minutes=1", "epochs=3").refused("epochs= or minutes=")


def test_the_console_has_mev_and_the_files_have_every_metric_in_ev(cli, tmp_path):
    crystals = [with_labels(each.repeat((1 + number % 2, 1, 1))) for number, each in enumerate(rattled_crystals(4))]
    ase.io.write(tmp_path / "a.xyz", crystals)
    out = cli(*POTENTIAL, "train=a.xyz", "val=a.xyz", "size=small", "epochs=1").succeeded().out
    pairs = list(zip(nnet.load(tmp_path / "run").predict(crystals), crystals, strict=True))
    errors = {
        "energy_per_atom": [(row["energy"] - atoms.get_potential_energy()) / len(atoms) for row, atoms in pairs],
        "forces": np.concatenate([row["forces"] - atoms.get_forces() for row, atoms in pairs]),
        "stress": [voigt_6_to_full_3x3_stress(row["stress"] - atoms.get_stress()) for row, atoms in pairs],
    }
    (logged,) = metrics(tmp_path / "run", "val")
    for (name, error), unit in zip(errors.items(), ("meV/atom", "meV/Å", "meV/Å³"), strict=True):
        assert logged[f"{name}_rmse"] == pytest.approx(np.sqrt(np.mean(np.square(error))), rel=1e-4)
        in_table = re.search(rf"^{name}_rmse +(\S+) +(\S+) +{unit}$", out, re.MULTILINE).groups()
        expected = [1000 * logged[f"{prefix}{name}_rmse"] for prefix in ("", "baseline_")]
        assert list(map(float, in_table)) == pytest.approx(expected, rel=1e-3)
        assert f"{name}_mae {1000 * logged[f'{name}_mae']:.4g} {unit}" in out
    assert logged["baseline_forces_rmse"] == pytest.approx(
        np.sqrt(np.mean(np.square(np.concatenate([each.get_forces() for each in crystals]))))
    )
    for name in ("efwt", "forces_cosine", "forces_x_mae"):
        assert name in logged and name not in out


def test_a_pretrained_network_brings_its_size_and_a_new_element_starts_with_no_forces(cli, tmp_path):
    source = nnet.models.ForceField(perturbed(nnet.networks.GauntNetV2(**GAUNT_V2, blocks=2)))
    source.fit(rattled_crystals(2), max_steps=1)
    source.save(tmp_path / "copper.ckpt")
    ase.io.write(tmp_path / "gold.xyz", gold := rattled_crystals(4, symbols="Au4"))
    words = *POTENTIAL, "train=gold.xyz", "val=gold.xyz", "--max_steps", 0
    cli(*words, "size=small").succeeded()
    from_scratch = nnet.load(tmp_path / "run")
    cli(*words, "pretrained=copper.ckpt", "refit=false").succeeded()
    copper = rattled_crystals(1)
    np.testing.assert_equal(nnet.load(tmp_path / "run").predict(copper), source.predict(copper))
    cli(*words, "pretrained=copper.ckpt").succeeded()
    assert json.loads((tmp_path / "run/run.json").read_text())["options"]["size"] == "small"
    started = nnet.load(tmp_path / "run")
    assert started.normaliser.energy_scale == from_scratch.normaliser.energy_scale != source.normaliser.energy_scale
    assert np.abs(started.predict(gold)[0]["forces"]).max() < 0.05 * np.abs(gold[0].get_forces()).max()
    cli(*POTENTIAL, "--load_last", "--max_steps", 3).succeeded()
    assert nnet.load(tmp_path / "run").network.embedding.weight[79].all()


NARROW = """
import nnet
from structures import rattled_crystals

width = 4
training_dataset = evaluation_dataset = rattled_crystals(2)
epochs = 2
model = nnet.models.ForceField(nnet.networks.GauntNetV2(blocks=1, max_degree=1, channels=width))
"""


def test_runs_sweeps_and_saved_copies_keep_what_a_config_had_before_an_option(cli, tmp_path):
    config = tmp_path / "config.py"
    config.write_text(NARROW)
    cli("-c", config, "--callback_path", "run", "--max_steps", 1).succeeded()
    cli("-c", config, "--callback_path", "sweep", "--sweep", "--seed", "0,1").succeeded()
    config.write_text(NARROW.replace("width = 4", 'width = nnet.option("width", 6, before=4)'))
    cli("-c", config, "--callback_path", "run", "--load_last").succeeded()
    cli("-c", config, "--callback_path", "sweep", "--sweep", "--seed", "2,0,1").succeeded()
    cli("-c", config, "--callback_path", "new").succeeded()
    nnet.load(tmp_path / "run", config=config).save(tmp_path / "copy.ckpt")
    names = "run", "sweep/seed=2", "copy.ckpt", "new"
    assert [nnet.load(tmp_path / name, config=config).network.feature_size for name in names] == [4, 4, 4, 6]


def test_a_users_own_rmse_is_left_as_it_is():
    class WithOwn(nnet.models.ForceField):
        def metrics(self, batch):
            return {**super().metrics(batch), "forces_rmse": (9.0, 1)}

    model = WithOwn(nnet.networks.GauntNetV2(**GAUNT_V2, blocks=1), per_atom=True)
    assert model.evaluate(rattled_crystals(2))["forces_rmse"] == 9
