import json
import os
import signal

import pytest
import torch
from harness import Command, assert_same_run, last_checkpoint, metrics, wait_until


def assert_close_logs(first, second):
    for ours, theirs in zip(metrics(first), metrics(second), strict=True):
        assert ours.pop("split") == theirs.pop("split")
        assert ours == pytest.approx(theirs, rel=2e-4, abs=1e-6)


def test_two_processes_give_equiformers_losses_and_evaluation_on_uneven_sets(oc20_cli, tmp_path):
    for processes in (1, 2):
        common = "--world_size", processes, "--callback_path", processes, "batch_size=5"
        oc20_cli(*common, "--step_log_period", 1).succeeded()
    assert_close_logs(tmp_path / "1", tmp_path / "2")
    oc20_cli("-m", "evaluation", "--world_size", 2, "--callback_path", 1).succeeded()
    scores = json.loads((tmp_path / "1/evaluation.json").read_text())["datasets"]["val"]
    assert scores["samples"] == 7
    assert scores == pytest.approx({name: metrics(tmp_path / "1")[-1][name] for name in scores}, rel=1e-5)


def test_an_idle_rank_accumulation_and_workers_leave_the_weights_unchanged(toy, tmp_path):
    toy("dropout=0", "--callback_path", "one").succeeded()
    toy("dropout=0", "--callback_path", "two", "--world_size", 2, "accumulated_steps=2", "-j", 1).succeeded()
    assert_close_logs(tmp_path / "one", tmp_path / "two")
    torch.testing.assert_close(*(last_checkpoint(tmp_path / name)["weights"] for name in ("one", "two")))


def test_two_processes_resume_bit_for_bit(toy, tmp_path):
    toy("--world_size", 2, "--callback_path", "whole").succeeded()
    toy("--world_size", 2, "--callback_path", "parts", "--max_steps", 8).succeeded()
    toy("--world_size", 2, "--callback_path", "parts", "--load_last").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        ("raise KeyError('only here')", 1, "rank 1 failed"),
        ("raise nnet.UserError('only here')", 2, "error: only here"),
        ("os.kill(os.getpid(), 9)", 1, "rank 1 was killed by SIGKILL"),
    ],
)
def test_one_ranks_failure_ends_all_with_that_ranks_error(toy_config, tmp_path, failure, status, message):
    callback = f"""
import os
class Fail(nnet.Callback):
    def after_step(self, run):
        if run.step == 3 and not run.is_main:
            {failure}
callbacks = [Fail()]
"""
    toy_config.write_text(toy_config.read_text() + callback)
    command = Command("-c", toy_config, "--world_size", 2, cwd=tmp_path)
    result = command.wait()
    assert result.status == status and message in result.err and "rank 0" not in result.err
    wait_until(lambda: not command.live_processes(), 30)


def test_ranks_end_with_a_launcher_that_is_killed(toy_config, toy_folder, tmp_path):
    command = Command("-c", toy_config, "--world_size", 2, "epochs=100000", cwd=tmp_path)
    try:
        wait_until((toy_folder / "best.ckpt").exists)
        assert len(command.live_processes()) >= 3
    finally:
        os.kill(command.process.pid, signal.SIGKILL)
    wait_until(lambda: not command.live_processes(), 30)
