import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import metrics
from structures import labelled_slabs, tiny_equiformer

import nnet
from nnet import UserError
from nnet.datasets import Structures
from nnet.models import ForceField
from nnet.training.checkpointing.checkpoints import FORMAT

FORMATS = Path(__file__).parent / "formats"


def energies(model):
    return [result["energy"] for result in model.predict(labelled_slabs(3, seed=5))]


@pytest.fixture
def trained(slabs):
    model = ForceField(tiny_equiformer(force_head=True), forces="direct").set_ema(0.9)
    model.fit(Structures(slabs / "train"), epochs=2)
    return model


def test_load_gives_the_averaged_weights_from_the_file_alone(trained, tmp_path):
    trained.save(tmp_path / "model.ckpt")
    loaded = nnet.load(tmp_path / "model.ckpt")
    assert not loaded.training and energies(loaded) == energies(trained)
    assert energies(loaded) != energies(trained.set_ema(None))


def test_a_model_loads_raw_and_averaged_weights_into_their_own_slots(trained, tmp_path):
    trained.save(tmp_path / "model.ckpt")
    fresh = ForceField(tiny_equiformer(force_head=True, attention_dropout=0.5), forces="direct")
    assert energies(fresh.load(tmp_path / "model.ckpt")) == energies(trained)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_another_cutoff_is_another_architecture_though_every_weight_fits(trained, tmp_path):
    trained.save(tmp_path / "model.ckpt")
    with pytest.raises(UserError, match=r"cutoff is 4\.0 there and 6\.0 here"):
        ForceField(tiny_equiformer(force_head=True, cutoff=6.0), forces="direct").load(tmp_path / "model.ckpt")


def test_a_checkpoint_that_names_code_is_refused_and_not_run(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weights": Runs()}, tmp_path / "model.ckpt")
    with pytest.raises(UserError, match=r"names posix\.mkdir"):
        nnet.load(tmp_path / "model.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path):
    trained.save(tmp_path / "model.ckpt")
    torch.save(torch.load(tmp_path / "model.ckpt") | {"format": 99}, tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="Upgrade nnet"):
        nnet.load(tmp_path / "model.ckpt")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_folder_of_every_format_still_predicts_and_resumes(cli, tmp_path, version):
    """Each folder is a run on generated data, stopped after 2 of 4 steps. `expected.json` has what it gave then."""
    shutil.copytree(FORMATS / str(version), tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    np.testing.assert_allclose(energies(nnet.load(tmp_path / "run")), expected["energies"], rtol=1e-5)
    cli("-c", "run/config.py", "--callback_path", "run", "--load_last").succeeded()
    losses = [line["loss"] for line in metrics(tmp_path / "run", "train")]
    np.testing.assert_allclose(losses, expected["losses"], rtol=1e-4)


@pytest.mark.parametrize(("name", "built_in"), [("Mine", False), ("mine", True)])
def test_a_subclass_with_a_name_of_its_own_opens_under_either_name_that_the_first_release_saved(
    tmp_path, name, built_in
):
    class Mine(nnet.networks.GauntNet):
        NAME = "mine"

    saved, fresh = (nnet.models.ForceField(Mine(blocks=1, channels=4)) for _ in range(2))
    saved.save(tmp_path / "model.ckpt")
    checkpoint = torch.load(tmp_path / "model.ckpt")
    network = {"name": name, "built_in": built_in, "arguments": {}, "settings": {}, "parts": {}}
    checkpoint["architecture"]["parts"]["network"] = network
    torch.save(checkpoint, tmp_path / "model.ckpt")
    torch.testing.assert_close(fresh.load(tmp_path / "model.ckpt").state_dict(), saved.state_dict())
