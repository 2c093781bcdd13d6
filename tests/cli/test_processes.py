import json
import os
import signal
import subprocess
import sys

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

from nnet.training.distributed.environment import first_host, get_open_port


@pytest.mark.slow
def test_two_processes_give_equiformers_losses_and_evaluation_on_uneven_sets(oc20_cli, slabs, tmp_path):
    common = "-c", "configs/oc20/equiformer.py", f"data={slabs}", "size=small", "epochs=2", "--step_log_period", 1
    for processes, budget in ((1, 0), (2, 250)):
        words = *common, "batch_size=5", "--micro_batch_budget", budget, "--callback_path", processes
        for result in run_ranks(processes, *words, cwd=tmp_path):
            result.succeeded()
    assert_close_logs(tmp_path / "1", tmp_path / "2", 2e-4)
    oc20_cli("-m", "evaluation", "--world_size", 2, "--callback_path", 1).succeeded()
    scores = json.loads((tmp_path / "1/evaluation.json").read_text())["datasets"]["val"]
    assert scores["samples"] == 7
    assert scores == pytest.approx({name: metrics(tmp_path / "1")[-1][name] for name in scores}, rel=1e-5)


def test_an_idle_rank_accumulation_and_workers_leave_the_weights_unchanged(toy, toy_ranks, tmp_path):
    toy("dropout=0", "--callback_path", "one").succeeded()
    toy_ranks(2, "dropout=0", "--callback_path", "two", "accumulated_steps=2", "-j", 1)
    assert_close_logs(tmp_path / "one", tmp_path / "two")
    torch.testing.assert_close(*(last_checkpoint(tmp_path / name)["weights"] for name in ("one", "two")))


NOTE_SAMPLES = """
import os

def noted(losses):
    def run(self, batch):
        if self.training:
            with open(f"seen_{os.environ['TAG']}.txt", "a") as file:
                file.write("".join(f"{y}\\n" for y in batch["y"].tolist()))
        return losses(self, batch)
    return run

Plane.losses = noted(Plane.losses)
"""

AS_STREAMS = """
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, points):
        self.points, self.batch_size = points, points.batch_size

    def __iter__(self):
        return (self.points[index] for index in torch.randperm(len(self.points)))

training_dataset, evaluation_dataset = Stream(training_dataset), Stream(evaluation_dataset)
"""


@pytest.mark.parametrize("kind", ["", AS_STREAMS], ids=["indexed", "iterable"])
def test_a_run_moved_from_1_to_3_to_2_processes_sees_each_sample_once_an_epoch(
    toy_ranks, toy_config, tmp_path, monkeypatch, kind
):
    extend(toy_config, NOTE_SAMPLES + kind)
    monkeypatch.setenv("TAG", "one")
    toy_ranks(1, "dropout=0", "--callback_path", "one")
    monkeypatch.setenv("TAG", "moved")
    for processes, step in ((1, 4), (3, 9), (2, 18)):
        result = toy_ranks(
            processes, "dropout=0", "--callback_path", "moved", "--load_last", "--max_steps", step, "-j", 2
        )
    assert "processes: 3 -> 2" in result.out
    seen = (tmp_path / "seen_moved.txt").read_text().split()
    epochs = [sorted(seen[start : start + 21]) for start in range(0, len(seen), 21)]
    assert len(set(seen)) == 21 and epochs == [sorted(set(seen))] * 3
    assert seen[:21] != seen[21:42]
    assert_close_logs(tmp_path / "one", tmp_path / "moved")


@pytest.mark.parametrize("samples", [2, 7])
def test_evaluation_is_the_same_on_1_2_and_3_processes(toy_ranks, toy_config, toy_folder, samples):
    extend(toy_config, f"evaluation_dataset = Points({samples}, batch_size)")
    toy_ranks(1, "--max_steps", 6)
    for processes in (1, 2, 3):
        toy_ranks(processes, "-m", "evaluation")
        scores = json.loads((toy_folder / "evaluation.json").read_text())["datasets"]["val"]
        assert scores == {"samples": samples, "loss": pytest.approx(metrics(toy_folder, "val")[0]["loss"], rel=1e-6)}


def test_a_dataset_that_shards_itself_is_refused(toy_ranks, toy_config):
    extend(toy_config, "import os; training_dataset.x += int(os.environ['RANK'])")
    toy_ranks(2, status=2).refused("gives each process other samples")


@pytest.mark.slow
def test_two_torchrun_nodes_train_one_model_and_leave_no_thread_that_could_abort_them(toy_ranks, toy_config, tmp_path):
    toy_ranks(2, "--callback_path", "reference")
    extend(
        toy_config,
        """
        import atexit, os, pathlib

        @atexit.register
        def list_threads():
            names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
            pathlib.Path("threads" + os.environ["RANK"]).write_text("".join(names))
        """,
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={get_open_port()}"]
    command = [ROOT / "main.py", "-c", toy_config, "--callback_path", "nodes"]
    nodes = [subprocess.Popen([*launcher, f"--node-rank={node}", *command], cwd=tmp_path) for node in (0, 1)]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert_same_run(tmp_path / "reference", tmp_path / "nodes")
    assert not any("gloo" in (tmp_path / f"threads{rank}").read_text() for rank in (0, 1))


def test_the_tasks_of_srun_train_one_model(toy_ranks, toy_config, tmp_path):
    toy_ranks(2, "--callback_path", "reference")
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_LOCALID": 0, "MASTER_PORT": get_open_port()}
    words = "-c", toy_config, "--callback_path", "tasks"
    for task in [Command(*words, cwd=tmp_path, SLURM_PROCID=number, **step) for number in (0, 1)]:
        task.wait().succeeded()
    assert_same_run(tmp_path / "reference", tmp_path / "tasks")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[007-009,012],cpu1", "gpu007"), ("r[2,4]n[10-11]-ib", "r2n10-ib"), ("x1,y[2-3]", "x1")],
)
def test_the_first_host_of_a_slurm_node_list(nodes, first):
    assert first_host(nodes) == first


def test_other_ranks_outwait_their_timeout_while_one_prepares_and_then_read_the_whole_cache(toy_ranks, toy_config):
    extend(
        toy_config,
        """
        import datetime, os, pathlib, time

        class Slow(Points):
            def __len__(self):
                cache = pathlib.Path("cache.txt")
                if not cache.exists():
                    cache.write_text("1")
                    time.sleep(4)
                    cache.write_text("12")
                return int(cache.read_text())

        class Impatient(Plane):
            def distribute_strategy(self, **choices):
                super().distribute_strategy(**choices)
                torch.distributed.barrier()
                torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
                return self

            def prepare(self, dataset):
                torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=100))

        training_dataset, model = Slow(12, 4), Impatient(8)
        """,
    )
    assert "3 epochs of 3 steps" in toy_ranks(2).out


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        ("raise KeyError('only here')", 1, "rank 1 failed"),
        pytest.param("raise nnet.UserError('only here')", 2, "error: only here", marks=pytest.mark.slow),
        pytest.param("os.kill(os.getpid(), 9)", 1, "rank 1 was killed by SIGKILL", marks=pytest.mark.slow),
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
    command = Command("-c", toy_config, "--world_size", 2, "epochs=3000", cwd=tmp_path)
    try:
        wait_until((toy_folder / "best.ckpt").exists)
        assert len(command.live_processes()) >= 3
    finally:
        os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not command.live_processes(), 30)
