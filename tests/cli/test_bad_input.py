"""Each mistake exits 2 with one message, and leaves an earlier run as it was."""

import os
import shutil

import ase.io
import pytest
from harness import contents
from structures import labelled_slabs


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["epoch=3"], ["no option 'epoch'", "Did you mean 'epochs'"]),
        (["epochs=many"], ["epochs=many", "whole number"]),
        (["epochs=0"], ["epochs must be", "at least 1"]),
        (["batch_size=0"], ["batch_size must be"]),
        (["lr=-1"], ["must not be negative"]),
        (["size=huge"], ["size=huge", "small, paper"]),
        (["--load-last"], ["Did you mean '--load_last'"]),
        (["--lr", "1"], ["unknown flag --lr. A config's", "lr=1."]),
        (["lr", "=", "3"], ["name=value"]),
        (["--mode", "train"], ["training"]),
        (["--world_size", "0"], ["--world_size"]),
        (["data=absent"], ["absent: no such file"]),
        (["-m", "evaluation"], ["no checkpoint in", "Train first"]),
        (["-i", "absent"], ["absent: no such checkpoint"]),
    ],
)
def test_mistakes_on_the_command_line(oc20_cli, words, expected):
    oc20_cli(*words).refused(*expected)


def test_compile_on_fails_loudly_without_a_compiler_and_auto_runs_eagerly(toy, toy_config, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(toy_config.parent / "compiled"))
    uninstall = "import torch._inductor.config\ntorch._inductor.config.cpp.cxx = ('no-such-compiler',)"
    toy_config.write_text(toy_config.read_text() + uninstall)
    toy("--compile", "on").refused("C++ compiler")
    assert "off (auto: torch.compile does not work here" in toy("epochs=100000", "--max_steps", 1).succeeded().out


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import nnet\n\nrate = 1 / 0\n", ["mine.py, line 3: ZeroDivisionError", "rate = 1 / 0"]),
        ("x = 1\ny = (\n", ["mine.py, line 2: SyntaxError"]),
        ("import nnet\nnnet.networks.Equiformer(layers=2)\n", ["mine.py, line 2", "'layers'"]),
        ("import beside\n", ["mine.py, line 1", "beside.py, line 1", "KeyError"]),
        ("epochs = 2\n", ["mine.py does not define `model`"]),
        ("import torch\nmodel = torch.nn.Linear(1, 1)\n", ["`model` is a Linear", "nnet.Model"]),
        ("import nnet\nmodel = nnet.Model()\n", ["does not define `training_dataset`"]),
    ],
)
def test_mistakes_in_a_config_show_its_own_line(cli, tmp_path, source, expected):
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "beside.py").write_text("{}['key']\n")
    cli("-c", "mine.py").refused(*expected)


def test_a_missing_config_suggests_a_shipped_one(cli):
    cli("-c", "configs/oc20/equiformers.py").refused("Did you mean 'configs/oc20/equiformer.py'")


def test_bad_data_and_checkpoints_harm_no_earlier_run(oc20_cli, slabs, tmp_path):
    oc20_cli("--max_steps", 1).succeeded()
    before = contents(tmp_path / "callbacks")
    text = (slabs / "train/slabs.extxyz").read_text()
    (tmp_path / "cut.extxyz").write_text(text[: len(text) // 2])
    (tmp_path / "renamed.extxyz").write_text(text.replace("energy=", "REF_energy="))
    ase.io.write(tmp_path / "gold.traj", labelled_slabs(2, metals=["Cu", "Au"]))
    structures = labelled_slabs(6)
    structures[4].calc.results["forces"][0, 0] = float("nan")
    ase.io.write(tmp_path / "nan.extxyz", structures)
    (checkpoint,) = (tmp_path / "callbacks").rglob("*.ckpt")
    os.truncate(shutil.copy(checkpoint, tmp_path / "cut.ckpt"), 5000)

    oc20_cli("train=cut.extxyz").refused("cut.extxyz, frame 11", "truncated")
    oc20_cli("train=renamed.extxyz").refused("renamed.extxyz, frame 0: no energy", "REF_energy", "energy_key=")
    oc20_cli("train=nan.extxyz").refused("nan.extxyz, frame 4", "not finite")
    oc20_cli("val=gold.traj").refused("gold.traj, frame 1: the element Au was not seen in training")
    oc20_cli("val=gold.traj", "-m", "evaluation").refused("the element Au")
    oc20_cli("-i", "cut.ckpt").refused("cut.ckpt is truncated")
    oc20_cli("--load_last", "forces=gradient").refused("another architecture", "forces is 'direct' there")
    assert contents(tmp_path / "callbacks") == before


def test_an_error_in_a_loader_worker_is_still_one_message(toy, toy_config):
    toy_config.write_text(
        toy_config.read_text()
        + "def refuse(samples):\n    raise nnet.UserError('a bad sample')\ntraining_dataset.collate_fn = refuse\n"
    )
    toy("-j", 2).refused("error: a bad sample")
