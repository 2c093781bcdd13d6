"""Faults that come from the machine: permissions, killed processes, drivers, and ranks that must wait."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import ase.io
import pytest
import torch
import torch.distributed as dist
from harness import assert_same_run, extend, last_checkpoint
from structures import labelled_slabs

import nnet
from nnet.cli.slurm.job import Job
from nnet.training.data.workers import default_gpu_workers
from nnet.training.distributed.context import DistributedContext, LostContact
from nnet.training.distributed.environment import get_open_port

# Root may write anywhere, so the config gives up that right for its own process.
AS_ORDINARY_USER = """
import ctypes, os
if os.geteuid() == 0:
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, sets) == 0
"""


@pytest.mark.parametrize("words", [[], ["--load_last"], ["-m", "evaluation"], ["-m", "prediction"]])
def test_a_read_only_run_folder_gives_one_line(toy, toy_config, toy_folder, words):
    toy("--max_steps", 1).succeeded()
    extend(toy_config, AS_ORDINARY_USER + "test_dataset = evaluation_dataset")
    for path in [toy_folder, *toy_folder.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)
    toy(*words).refused("callbacks/toy/plane", "Permission denied", "--callback_path")


def test_a_read_only_cache_gives_one_line(toy, toy_config, tmp_path, monkeypatch):
    ase.io.write(tmp_path / "a.xyz", labelled_slabs(2))
    monkeypatch.setenv("NNET_CACHE", str(tmp_path / "cache"))
    for number in range(256):
        (tmp_path / f"cache/converted/{number:02x}").mkdir(parents=True)
        (tmp_path / f"cache/converted/{number:02x}").chmod(0o555)
    extend(toy_config, AS_ORDINARY_USER + "training_dataset = nnet.datasets.Structures('a.xyz')")
    toy().refused("cache/converted", "NNET_CACHE")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_loader_worker_gives_one_line_and_a_save_that_resumes_exactly(
    toy_ranks, toy_config, toy_folder, ranks
):
    toy_ranks(ranks, "--callback_path", "whole")
    clean = toy_config.read_text()
    extend(
        toy_config,
        """
        import multiprocessing, time

        class Kill(nnet.Callback):
            def after_step(self, run):
                if run.step == 3 and run.is_main:
                    multiprocessing.active_children()[0].kill()
                    time.sleep(0.5)  # torch's own handler would raise here, in the middle of a step

        callbacks = [Kill()]
        """,
    )
    toy_ranks(ranks, "-j", 1, status=2).refused("a loader worker was killed by SIGKILL", "memory", "--load_last")
    assert last_checkpoint(toy_folder)["step"] == 3
    toy_config.write_text(clean)
    toy_ranks(ranks, "--load_last")
    assert_same_run(toy_folder, toy_folder.parents[2] / "whole")


def test_a_killed_converter_gives_one_line(tmp_path, monkeypatch):
    for name in "ab":
        ase.io.write(tmp_path / f"{name}.xyz", labelled_slabs(1))
    monkeypatch.setattr("nnet.subprocesses.available_cores", lambda: 2)
    monkeypatch.setattr("nnet.datasets.atoms.cache.write_store", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(nnet.UserError, match=r"converts data was killed.*memory"):
        len(nnet.datasets.Structures(tmp_path))


def test_gpus_that_cuda_cannot_start_are_refused_unless_the_cpu_is_asked_for(toy, toy_config):
    extend(toy_config, "torch.cuda.device_count = lambda: 4")
    toy().refused("4 GPUs", "driver", "--cpu")
    toy("-m", "pass").succeeded()
    toy("--cpu", "--max_steps", 1).succeeded()
    with mock.patch("torch.cuda.device_count", lambda: 1), pytest.raises(nnet.UserError, match="driver"):
        nnet.Model().distribute_strategy()


def test_a_job_whose_gpus_cuda_cannot_start_fails_before_it_trains(monkeypatch, messages, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("signal.signal", mock.Mock())
    monkeypatch.setattr("nnet.cli.slurm.job.show_logs", mock.Mock())
    job = Job(mock.Mock(flags={}, folder=tmp_path), mock.Mock(gpus=4), tmp_path, on_slurm=True)
    with pytest.raises(SystemExit, match="2"):
        job()
    assert "cannot start CUDA" in messages.text


@pytest.mark.parametrize(
    ("cores", "variables", "workers"),
    [
        (5, {"SLURM_CPUS_PER_TASK": "5"}, 4),  # a task of the manual's job script
        (20, {"SLURM_CPUS_PER_TASK": "20", "LOCAL_WORLD_SIZE": "4"}, 4),  # --submit --gpus 4
        (64, {"SLURM_CPUS_PER_TASK": "3"}, 2),  # a cluster that binds no cores
        (8, {"LOCAL_WORLD_SIZE": "8"}, 1),
    ],
)
def test_a_rank_takes_its_workers_from_the_cores_that_are_its_own(monkeypatch, cores, variables, workers):
    monkeypatch.setattr("nnet.training.data.workers.available_cores", lambda: cores)
    monkeypatch.setattr(os, "environ", variables)
    assert default_gpu_workers() == workers


def _wait_for_slow_main(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))  # in place of two hours
    with DistributedContext.current().main_first():
        time.sleep(3 if rank == 0 else 0)


def test_ranks_outwait_their_usual_limit_while_the_main_one_prepares_data():
    port = get_open_port()
    ranks = [multiprocessing.get_context("fork").Process(target=_wait_for_slow_main, args=(n, port)) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_a_failed_collective_shows_the_line_with_its_cause():
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{get_open_port()}", rank=0, world_size=1)
    error = dist.DistBackendError("NCCL error in: a file, invalid usage\nLast error:\nDuplicate GPU detected")
    try:
        with mock.patch.object(dist, "broadcast", side_effect=error), pytest.raises(LostContact, match="Duplicate GPU"):
            DistributedContext(0, 2).synchronize_([torch.zeros(1)])
    finally:
        dist.destroy_process_group()


def test_a_torch_without_the_private_names_that_compiling_needs_runs_eagerly(toy, toy_config):
    extend(
        toy_config,
        """
        import sys
        from nnet.training.compile import blocks

        blocks.STEPS_THAT_REPAY["cpu"] = 1
        sys.modules["torch._inductor.codegen.cpp"] = type(sys)("renamed")
        """,
    )
    assert "Compilation is off (auto: torch.compile does not work" in toy("--max_steps", 1).succeeded().out
    toy("--compile", "on").refused("CppKernel")
