"""Damaged files, a full disk, a shortage of memory, and numbers that are not finite."""

import pytest
import torch
from harness import assert_close_logs, assert_same_run, extend, last_checkpoint, metrics


def truncated(content):
    return content[: len(content) // 2]


def with_one_number_changed(content):
    return content.replace(torch.tensor(18.0).numpy().tobytes(), torch.tensor(19.0).numpy().tobytes(), 1)


@pytest.mark.parametrize("damage", [truncated, with_one_number_changed, lambda content: b""])
def test_a_damaged_newest_checkpoint_gives_a_warning_and_the_one_before(toy, toy_folder, tmp_path, damage):
    toy("--callback_path", "whole").succeeded()
    toy().succeeded()
    newest = toy_folder / "checkpoints_epoch_3_step_18.ckpt"
    newest.write_bytes(damage(newest.read_bytes()))
    for words in (["-m", "evaluation"], ["--load_last"]):
        result = toy(*words).succeeded()
        assert result.err.count("warning: ") == 1 and newest.name in result.err and "step_12.ckpt" in result.out
    assert_same_run(toy_folder, tmp_path / "whole")
    assert newest.with_suffix(".ckpt.damaged").exists()


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_afresh(toy, toy_folder):
    toy("--max_steps", 2).succeeded()
    (toy_folder / "checkpoints_epoch_1_step_2.ckpt").write_bytes(b"PK")
    toy("--load_last").refused("checkpoints_epoch_1_step_2.ckpt", "damaged")


@pytest.mark.parametrize(("room", "file"), [(8000, ".ckpt"), (500, "callbacks/toy/plane")])
def test_a_full_disk_is_explained_and_harms_no_checkpoint(toy, toy_config, toy_folder, tmp_path, room, file):
    toy("--callback_path", "whole").succeeded()
    toy("--max_steps", 7).succeeded()
    saved, clean = {path: path.read_bytes() for path in toy_folder.glob("*.ckpt")}, toy_config.read_text()
    extend(
        toy_config,
        f"""
        import os, resource

        class Fill(nnet.Callback):
            def after_step(self, run):
                resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, resource.RLIM_INFINITY))

            def on_start(self, run):  # the test reads the console from files, which must stay under the limit too
                for descriptor in (1, 2):
                    os.ftruncate(descriptor, 0)
                    os.lseek(descriptor, 0, 0)

        callbacks = [Fill()]
        """,
    )
    toy("--load_last").refused("the disk or your quota is full", file)
    assert {path: path.read_bytes() for path in toy_folder.glob("*.ckpt")} == saved
    assert not list(toy_folder.glob(".*.partial"))
    toy_config.write_text(clean)
    toy("--load_last").succeeded()
    assert_same_run(toy_folder, tmp_path / "whole")


SHORT_OF_MEMORY = """
import os

def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")

def watch(module, inputs, hidden):
    if os.environ["RANK"] == "1" and len(hidden) > int(os.environ["ROOM"]):
        # In training, late in the backward pass: some gradients are already there.
        hidden.register_hook(fail) if hidden.requires_grad else fail()

model.layers[0].register_forward_hook(watch)
"""


def test_a_step_that_runs_out_of_memory_on_one_rank_is_retried_under_a_budget_that_is_remembered(
    toy_ranks, toy_config, toy_folder, tmp_path, monkeypatch
):
    common = "dropout=0", "batch_size=8", "-j", 1
    toy_ranks(1, *common, "--callback_path", "roomy")
    extend(toy_config, SHORT_OF_MEMORY)
    monkeypatch.setenv("ROOM", "2")
    first = toy_ranks(2, *common, "--max_steps", 2)
    assert first.err.splitlines() == [
        f"warning: out of memory at step 1. Trying again with at most {limit} samples at once." for limit in (3, 2)
    ]
    second = toy_ranks(2, "--load_last")
    assert "the budget stays at 2 samples" in second.out and "at step" not in second.err
    assert_close_logs(toy_folder, tmp_path / "roomy")


def test_a_sample_that_does_not_fit_on_its_own_is_named_and_the_run_is_saved(
    toy_ranks, toy_config, toy_folder, monkeypatch
):
    extend(toy_config, SHORT_OF_MEMORY + "training_dataset.shuffle = False")
    extend(
        toy_config,
        """
        class Shrink(nnet.Callback):
            def after_step(self, run):
                os.environ["ROOM"] = "0" if run.step == 2 else "9"

        callbacks = [Shrink()]
        """,
    )
    monkeypatch.setenv("ROOM", "9")
    toy_ranks(2, status=2).refused("sample 9 does not fit in memory even on its own")
    assert last_checkpoint(toy_folder)["step"] == 2


def test_a_lone_sample_may_run_out_of_memory_once_in_every_epoch(toy, toy_config):
    extend(
        toy_config,
        """
        def every_other_time(module, inputs, hidden, calls=[]):
            if module.training and len(hidden) == 1 and (calls.append(1) or len(calls) % 2):
                raise torch.OutOfMemoryError

        training_dataset.shuffle = False
        model.layers[0].register_forward_hook(every_other_time)
        """,
    )
    assert toy().succeeded().err.count("out of memory") == 3


def test_a_validation_that_fails_loses_no_step(toy, toy_config, toy_folder, tmp_path):
    toy("--callback_path", "whole").succeeded()
    clean = toy_config.read_text()
    extend(toy_config, "Plane.metrics = lambda self, batch: 1 / 0")
    assert toy().status == 1 and last_checkpoint(toy_folder)["step"] == 6
    toy_config.write_text(clean)
    toy("--load_last").succeeded()
    assert_same_run(toy_folder, tmp_path / "whole")


def test_an_fp16_overflow_on_one_rank_lowers_the_scale_of_all(toy_ranks, toy_config, tmp_path):
    extend(toy_config, "training_dataset.shuffle = False; training_dataset.x[1] *= 30")
    for processes in (1, 2):
        toy_ranks(processes, "dropout=0", "--precision", "fp16", "--callback_path", processes, "--max_steps", 4)
    scales = [last_checkpoint(tmp_path / name)["training"]["scaler"]["scale"] for name in "12"]
    assert scales[0] == scales[1] < 2**16
    assert_close_logs(tmp_path / "1", tmp_path / "2", 1e-2)


def test_a_structure_over_the_budget_is_named_and_still_trained_on(oc20_cli, tmp_path):
    common = "--max_steps", 2, "--step_log_period", 1, "--callback_path"
    oc20_cli(*common, "roomy").succeeded()
    result = oc20_cli("--micro_batch_budget", 100, *common, "tight").succeeded()
    assert "slabs.extxyz, frame " in result.err and "edges, over the budget of 100" in result.err
    assert_close_logs(tmp_path / "roomy", tmp_path / "tight")


@pytest.mark.parametrize("processes", [1, 2])
def test_a_nan_batch_updates_nothing_on_any_rank_and_its_samples_are_logged(
    toy_ranks, toy_config, toy_folder, processes
):
    extend(toy_config, "training_dataset.shuffle = False; training_dataset.x[9] = torch.nan")
    toy_ranks(processes, "--max_steps", 2)
    before = last_checkpoint(toy_folder)
    result = toy_ranks(processes, "--load_last", "--max_steps", 3)
    suspects = "sample 8; sample 9; sample 10; sample 11" if processes == 1 else "sample 9; sample 11"
    message = f"step 3 makes no update: the loss is not finite on {suspects}."
    assert message in result.err and message in (toy_folder / "log.txt").read_text()
    after = last_checkpoint(toy_folder)
    torch.testing.assert_close(
        *((each["weights"], each["ema"], each["training"]["optimizer"]) for each in (before, after)), rtol=0, atol=0
    )
    toy_ranks(processes, "--load_last")
    lines = metrics(toy_folder, "train")
    assert [line["step"] for line in lines if line["loss"] is None and line["skipped"]] == [3, 9, 15]
    assert metrics(toy_folder, "val")[-1]["loss"] < metrics(toy_folder, "val")[0]["loss"]


def test_gradients_that_are_not_finite_five_times_in_a_row_stop_all_ranks(toy_ranks, toy_config, toy_folder):
    extend(
        toy_config,
        """
        class Poison(nnet.Callback):
            def after_step(self, run):
                if run.step == 6 and run.is_main:
                    run.model.layers[0].bias.register_hook(lambda gradient: gradient / 0)

        callbacks = [Poison()]
        """,
    )
    toy_ranks(2, status=2).refused("5 steps in a row failed. At step 11, the gradient is not finite")
    assert last_checkpoint(toy_folder)["step"] == 6
