import os
import shutil
from functools import partial
from itertools import product

import ase.io
import pytest
from harness import Command, assert_same_run, contents, last_checkpoint, metrics
from structures import labelled_slabs

import nnet
from benchmarks import chaos


def test_equiformer_stopped_mid_epoch_resumes_bit_for_bit_with_dropout_and_workers(oc20_cli, cli, tmp_path):
    common = "dropout=true", "--micro_batch_budget", 200, "--seed", 3, "--eval_period_step", 5, "--eval_steps", 1
    oc20_cli(*common, "--step_log_period", 1, "--callback_path", "whole").succeeded()
    oc20_cli(*common, "--step_log_period", 1, "--callback_path", "parts", "--max_steps", 4, "-j", 2).succeeded()
    resume = "-c", "configs/oc20/equiformer.py", "--callback_path", "parts", "--load_last", "--step_log_period", 1
    cli(*resume, "--max_steps", 9).succeeded()
    cli(*resume).succeeded()
    assert len(metrics(tmp_path / "whole", "train")) == 12
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert "val: 7 samples" in cli(*resume[:4], "-m", "evaluation").succeeded().out


@pytest.mark.parametrize("version", [pytest.param("v2", marks=pytest.mark.slow), "v3"])
def test_denoising_resumes_bit_for_bit_and_leaves_validation_clean(cli, slabs, tmp_path, version):
    common = "-c", f"configs/oc20/equiformer_{version}.py", f"data={slabs}", "size=small", "epochs=1", "dens=true"
    common += "dropout=true", "--step_log_period", 1, "--load_last", "--callback_path"
    cli(*common, "whole").succeeded()
    cli(*common, "parts", "--max_steps", 4, "-j", 1).succeeded()
    cli(*common, "parts").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert any(line["loss_denoising"] for line in metrics(tmp_path / "whole", "train"))
    frames, (scores,) = ase.io.read(slabs / "val/slabs.extxyz", ":"), metrics(tmp_path / "whole", "val")
    predicted = nnet.load(tmp_path / "whole").predict(frames)
    errors = [abs(row["energy"] - atoms.get_potential_energy()) for row, atoms in zip(predicted, frames, strict=True)]
    assert scores["energy_mae"] == pytest.approx(sum(errors) / len(errors), rel=1e-4)


def test_a_run_killed_at_random_moments_ends_as_an_uninterrupted_one(tmp_path):
    kills = chaos.train_with_kills(partial(Command, cwd=tmp_path), tmp_path, kills=8, seed=0, flags=["network=pairs"])
    assert {kill[:2] for kill in kills} == set(product(chaos.PHASES, chaos.SIGNALS))
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


def test_the_seed_changes_the_run(toy, tmp_path):
    for seed in (1, 2):
        toy("--seed", seed, "--callback_path", seed, "--max_steps", 1).succeeded()
    assert metrics(tmp_path / "1") != metrics(tmp_path / "2")


def test_the_last_checkpoint_is_the_highest_step_as_a_number_whatever_else_is_there(toy, toy_folder):
    toy("--max_steps", 10, "--saving_period_step", 9).succeeded()
    os.utime(toy_folder / "checkpoints_epoch_2_step_10.ckpt", (0, 0))
    strays = ["checkpoints_final.ckpt", "checkpoints_epoch_9_step_99.ckpt.tmp", "checkpoints_epoch_9_step_99 (1).ckpt"]
    for name in strays:
        (toy_folder / name).write_text("junk")
    (toy_folder / "checkpoints_epoch_9_step_98.ckpt").mkdir()
    assert "checkpoints_epoch_2_step_10.ckpt" in toy("--load_last").succeeded().out
    assert all((toy_folder / name).exists() for name in strays)


def test_load_last_starts_fresh_without_a_checkpoint_and_does_nothing_to_a_finished_run(toy, toy_folder):
    assert "starting fresh" in toy("--load_last").succeeded().out
    before = contents(toy_folder)
    assert "has finished" in toy("--load_last").succeeded().out
    assert contents(toy_folder) == before


def test_typed_and_edited_changes_are_applied_and_printed(toy, toy_config, toy_folder):
    toy("--max_steps", 6).succeeded()
    toy_config.write_text(toy_config.read_text().replace("nnet.WarmupCosine(warmup_epochs=0.5)", "None"))
    out = toy("--load_last", "lr=0.002", "--max_steps", 7).succeeded().out
    assert "lr: 0.01 -> 0.002" in out and "schedule: WarmupCosine" in out
    toy("--load_last", "epochs=4").succeeded()
    assert [line["lr"] for line in metrics(toy_folder, "train")[6:]] == [0.002] * 18


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("batch_size=5", ["batch_size=4, not 5"]),
        ("width=9", ["another architecture", "layers.0.bias is [8] there and [9] here"]),
        ("shift=1", ["other training data", "shift: 0 -> 1"]),
    ],
)
def test_a_resume_with_other_data_architecture_or_batch_size_is_refused(toy, toy_folder, change, words):
    toy("--max_steps", 2).succeeded()
    before = contents(toy_folder)
    toy("--load_last", change).refused(*words)
    assert contents(toy_folder) == before


def test_training_data_may_move_but_not_change(oc20_cli, slabs, tmp_path):
    oc20_cli("--max_steps", 1).succeeded()
    shutil.copytree(slabs, tmp_path / "moved")
    oc20_cli("--load_last", "data=moved", "--max_steps", 2).succeeded()
    ase.io.write(tmp_path / "moved/train/slabs.extxyz", labelled_slabs(23, seed=9))
    oc20_cli("--load_last", "data=moved").refused("other training data")


def test_an_earlier_checkpoint_branches_off_and_overwrites_nothing(toy, toy_folder):
    toy("width=6").succeeded()
    toy("-i", "checkpoints_epoch_1_step_6.ckpt").succeeded()
    (old,) = (toy_folder / "previous").iterdir()
    assert_same_run(toy_folder, old)


def test_a_requeued_job_that_started_from_a_named_checkpoint_continues_its_own_work(toy, toy_folder):
    toy("--callback_path", "first", "--max_steps", 2).succeeded()
    toy("-i", "first", "--load_last", "--max_steps", 5).succeeded()
    assert "after step 5" in toy("-i", "first", "--load_last").succeeded().out
    assert not (toy_folder / "previous").exists()


def test_another_validation_set_restarts_the_search_for_the_best(toy, toy_config, toy_folder):
    toy("--max_steps", 12).succeeded()
    toy_config.write_text(toy_config.read_text() + "evaluation_dataset.x *= 100")
    assert "Best loss at step 18" in toy("--load_last").succeeded().out
    assert metrics(toy_folder, "val")[-1]["loss"] > metrics(toy_folder, "val")[-2]["loss"]


def test_a_remembered_option_stays_text_and_is_unset_by_an_empty_value(toy, toy_config, tmp_path):
    toy_config.write_text(toy_config.read_text() + "print('key is', nnet.option('key', 'unset'))")
    (tmp_path / "dft").mkdir()
    toy("key=dft", "--max_steps", 1).succeeded()
    assert "key is dft\n" in toy("--load_last", "--max_steps", 2).succeeded().out
    toy("--load_last", "key=", "--max_steps", 3).succeeded()
    assert "key is dft" not in toy("--load_last").succeeded().out


def test_evaluation_never_scores_random_weights(toy):
    toy("--max_steps", 1).succeeded()
    toy("-m", "evaluation", "width=9", "--no_strict").refused("another architecture")


def test_no_strict_starts_from_the_weights_that_fit(toy, toy_folder):
    toy("--callback_path", "first").succeeded()
    result = toy("-i", "first/best.ckpt", "--no_strict", "width=9", "--max_steps", 0).succeeded()
    assert "layers.0.weight" in result.err
    loaded, source = (last_checkpoint(folder)["weights"] for folder in (toy_folder, toy_folder.parents[2] / "first"))
    assert loaded["layers.2.bias"] == source["layers.2.bias"]


def test_an_option_that_the_config_requires_is_remembered(toy, toy_config):
    toy_config.write_text(toy_config.read_text() + "assert nnet.option('needed', None)")
    toy("needed=yes", "--max_steps", 1).succeeded()
    assert "needed=yes" in toy("-m", "evaluation").succeeded().out
