"""`--submit` under submitit's local executor and a stand-in for SLURM's commands; `--sweep`; `--wandb`."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Command, assert_same_run, contents, extend, last_checkpoint, metrics, wait_until


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on PATH, so that a real SLURM is never reached."""
    folder = tmp_path / "programs"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.fixture
def queue(programs):
    """A SLURM that takes jobs and runs none. The file lists those that are queued."""
    listing = programs / "queue.txt"
    listing.touch()
    sbatch = """
if "--partition=none" in sys.argv:
    sys.exit("sbatch: error: invalid partition specified: none")
print("Submitted batch job 77")
"""
    squeue, scontrol = f"print(open({str(listing)!r}).read(), end='')", "print('scontrol', *sys.argv[1:])"
    for name, code in {"sbatch": sbatch, "srun": "", "squeue": squeue, "scontrol": scontrol}.items():
        (programs / name).write_text(f"#!{sys.executable}\nimport sys\n{code}")
        (programs / name).chmod(0o755)
    return listing


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def sbatch_options(folder):
    (script,) = (folder / "slurm").glob("*_submission.sh")
    lines = [shlex.split(line)[1] for line in script.read_text().splitlines() if line.startswith("#SBATCH")]
    return dict(line.removeprefix("--").partition("=")[::2] for line in lines)


@pytest.mark.slow
def test_a_job_that_is_warned_of_its_time_limit_twice_ends_with_the_uninterrupted_weights(
    toy, toy_config, toy_folder, gate, programs
):
    toy("--callback_path", "whole").succeeded()
    words = "-c", toy_config, "--submit", "--cpu", "--slurm", "signal=USR2@8"
    live = Command(*words, cwd=gate.parent, GATE="4 11")
    for is_stuck in (False, True):
        wait_until(gate.exists)
        (job,) = (toy_folder / "slurm").glob("*_submitted.pkl")
        # What the executor does shortly before the limit, sent when the test is ready and not by the clock.
        for task in children_of(job.name.split("_")[0]):
            os.kill(task, signal.SIGUSR2)
        live.process.join(0.5)
        if is_stuck:
            wait_until(lambda: "did not stop within 6 s" in Path(live.streams[0].name).read_text())
            gate.unlink()
            wait_until(gate.exists)  # from the checkpoint of step 6
        gate.unlink()
    assert "SIGUSR2: stopping after step" in live.wait().succeeded().out
    assert len(json.loads((toy_folder / "run.json").read_text())["earlier_starts"]) == 2
    assert_same_run(toy_folder, gate.parent / "whole")


@pytest.mark.parametrize(
    ("state", "requeued"),
    [("RUNNING 2026-01-01T00:00:00", True), pytest.param("COMPLETING N/A", False, marks=pytest.mark.slow)],
)
def test_after_a_sigterm_a_job_saves_and_requeues_if_pre_empted_but_not_if_cancelled(
    toy, toy_folder, gate, queue, state, requeued
):
    toy("--submit", "--cpu", "epochs=3000").succeeded()
    queue.write_text(state)
    task = [sys.executable, "-m", "submitit.core._submit", toy_folder / "slurm"]
    variables = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "77", "GATE": "8"}
    with subprocess.Popen(task, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        wait_until(gate.exists)
        os.killpg(job.pid, signal.SIGTERM)
        gate.unlink()
        assert ("scontrol requeue 77\n" in job.stdout) == requeued
        job.terminate()  # as SLURM does next
    assert job.returncode and last_checkpoint(toy_folder)["step"] == 8


def test_a_job_that_cannot_advance_within_its_time_limit_gives_up(toy, toy_config, programs):
    toy("--max_steps", 1).succeeded()
    extend(toy_config, "import os, signal; Plane.check = lambda *_: signal.raise_signal(signal.SIGUSR2)")
    result = toy("--submit", "--cpu", "-m", "evaluation")
    assert result.status == 1 and "does not advance within its time limit" in result.out


def test_the_flags_reach_sbatch_and_a_folder_has_one_job_at_a_time(toy, toy_folder, queue):
    job = "--submit", "--partition", "a100", "--nodes", 2, "--gpus", 4, "--memory", 64, "--time", "1-12:00:00"
    extra = "--slurm", "account=our lab; $(x)", "--slurm", "exclusive"
    assert "Submitted job 77" in toy(*job, *extra).succeeded().out
    expected = {"partition": "a100", "nodes": "2", "gpus-per-node": "4", "mem": "65536M", "time": "36:00:00"}
    expected |= {"account": "our lab; $(x)", "exclusive": "", "requeue": "", "signal": "USR2@120"}
    assert expected.items() <= sbatch_options(toy_folder).items()
    queue.write_text("77")
    toy(*job).refused("job 77 is already queued", "scancel 77")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--submit", "--partition", "none"], "invalid partition specified"),
        (["--submit", "--time", "soon"], "--time soon"),
        (["--submit", "--memory", "lots"], "--memory lots"),
        (["--submit", "--slurm", "comment=a\nrm x"], "line break"),
        (["--submit", "--slurm", "mem=4G"], "use --memory"),
        (["--submit", "--nodes", 2, "--world_size", 3], "multiple of 2"),
        (["--submit", "widht=3"], "width"),
        (["--time", "5"], "Add --submit"),
        (["lr=0.1,0.2"], "add --sweep"),
        (["--sweep"], "several values"),
        (["--sweep", "lr=0.1,fast"], "fast"),
        (["--sweep", "lr=0.1,0.2", "-m", "evaluation"], "only trains"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_submitted_or_moved(toy, toy_folder, queue, words, expected):
    toy_folder.mkdir(parents=True)
    (toy_folder / "metrics.jsonl").write_text("earlier")
    toy(*words).refused(expected)
    assert {path.name for path in contents(toy_folder)} <= {"metrics.jsonl", ".sweep.lock"}
    assert (toy_folder / "metrics.jsonl").exists()


def test_an_interrupted_sweep_repeats_no_step_and_ends_with_a_table(toy, toy_config, toy_folder, gate, tmp_path):
    extend(
        toy_config,
        """
        class Count(nnet.Callback):
            def after_step(self, run):
                with open("steps.txt", "a") as file:
                    print(run.path.name, run.step, file=file)

        callbacks.insert(0, Count())
        """,
    )
    grid = "--sweep", "lr=0.01,0.1", "width=4,8"
    live = Command("-c", toy_config, *grid, cwd=tmp_path, GATE=8)
    for run in range(2):
        wait_until(gate.exists)
        if run:
            os.kill(live.pid, signal.SIGTERM)
        gate.unlink()
    assert live.wait().status == 128 + signal.SIGTERM
    out = toy(*grid).succeeded().out
    names = [f"lr={lr},width={width}" for lr in (0.01, 0.1) for width in (4, 8)]
    steps = (tmp_path / "steps.txt").read_text().splitlines()
    assert steps == [f"{name} {step}" for name in names for step in range(1, 19)]
    record = json.loads((toy_folder / "sweep.json").read_text())["runs"]
    assert [len(record[name]["launches"]) for name in names] == [1, 2, 1, 1]

    best = {name: min(line["loss"] for line in metrics(toy_folder / name, "val")) for name in names}
    table = (toy_folder / "sweep.txt").read_text()
    assert table in out
    expected = [[name, "finished", f"{best[name]:.4g}"] for name in sorted(names, key=best.get)]
    assert [row.split()[:3] for row in table.splitlines()[2:]] == expected
    assert "0 to launch" in toy(*grid).succeeded().out
    toy(*grid, "dropout=0.5").refused("dropout: 0.2 -> 0.5")
    toy("lr=0.1", "width=8", "--callback_path", "alone").succeeded()
    assert_same_run(tmp_path / "alone", toy_folder / names[-1])


def test_seeds_are_swept_too_and_the_table_shows_what_else_differs(toy, toy_folder):
    toy("--sweep", "--seed", "1,2", "epochs=1").succeeded()
    assert metrics(toy_folder / "seed=1") != metrics(toy_folder / "seed=2")
    toy("--sweep", "--seed", "2,3", "--max_steps", 1).succeeded()
    header, _, *rows = map(str.split, (toy_folder / "sweep.txt").read_text().splitlines())
    assert header[-1] == "epochs" and {row[0]: row[-1] for row in rows} == {"seed=1": "1", "seed=2": "1", "seed=3": "3"}
    toy("-m", "evaluation").refused("--callback_tag seed=1")


def test_a_run_that_fails_does_not_stop_the_sweep(toy, toy_folder):
    result = toy("--sweep", "lr=1e30,0.01")
    assert result.status == 2 and last_checkpoint(toy_folder / "lr=0.01")["step"] == 18
    assert "failed" in (toy_folder / "sweep.txt").read_text().splitlines()[-1]


def test_a_submitted_sweep_is_an_array_of_the_runs_that_are_neither_finished_nor_queued(toy, toy_folder, queue):
    toy("--sweep", "lr=0.1,").succeeded()
    grid = "--sweep", "--submit", "lr=0.1,0.2,0.3,0.4"
    assert "3 to launch" in toy(*grid).succeeded().out
    assert sbatch_options(toy_folder)["array"].startswith("0-2")
    queue.write_text("77_0\n77_2\n")
    assert "1 to launch" in toy(*grid).succeeded().out


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def test_a_run_outlives_wandbs_service_and_still_saves_at_a_signal(toy_config, toy_folder, gate, offline_wandb):
    live = Command("-c", toy_config, "--wandb", "epochs=3000", cwd=gate.parent, GATE=8)
    wait_until(gate.exists)
    (service,) = children_of(live.pid)
    os.kill(service, signal.SIGKILL)
    live.process.join(0.5)
    gate.unlink()
    wait_until(lambda: "W&B failed" in (toy_folder / "log.txt").read_text())
    os.kill(live.pid, signal.SIGTERM)
    result = live.wait()
    assert result.status == 128 + signal.SIGTERM and "Traceback" not in result.err
    assert last_checkpoint(toy_folder)["step"] == metrics(toy_folder)[-1]["step"]


def test_wandb_gets_every_step_in_one_run_across_a_resume(toy, toy_folder, offline_wandb):
    from wandb.proto.wandb_internal_pb2 import Record

    toy("--wandb", "--max_steps", 8).succeeded()
    toy("--wandb", "--load_last").succeeded()
    files, losses = sorted(toy_folder.glob("wandb/offline-run-*/*.wandb")), {}
    assert {path.name for path in files} == {f"run-{(toy_folder / 'wandb_id.txt').read_text().strip()}.wandb"}
    for path in files:
        content, place = path.read_bytes(), 7  # a LevelDB log of one block: each record has 7 bytes of header
        while place < len(content):
            end = place + 7 + int.from_bytes(content[place + 4 : place + 6], "little")
            items = Record.FromString(content[place + 7 : end]).history.item
            row, place = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}, end
            if "train/loss" in row:
                losses[row["step"]] = row["train/loss"]
    assert losses == {line["step"]: line["loss"] for line in metrics(toy_folder, "train")}


def test_a_config_whose_name_holds_a_line_break_adds_no_line_to_the_job_script(cli, toy_config, tmp_path, queue):
    config = toy_config.rename(toy_config.with_name("a\ntouch ran #.py"))
    cli("-c", config, "--submit", "--callback_path", "run").succeeded()
    assert sbatch_options(tmp_path / "run")["job-name"] == "a_touch_ran__"
