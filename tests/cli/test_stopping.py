import os
import signal

import pytest
from harness import Command, assert_same_run, contents, extend, last_checkpoint, metrics, wait_until


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2], ids=lambda n: n.name
)
def test_a_signal_to_the_run_and_its_workers_saves_at_the_next_step(toy, toy_config, toy_folder, gate, number):
    live = Command("-c", toy_config, "-j", 2, cwd=gate.parent, GATE=8)
    wait_until(gate.exists)
    os.killpg(live.pid, number)
    gate.unlink()
    result = live.wait()
    assert (result.status, result.err) == (128 + number, "")
    assert f"{number.name}: stopping after step 8" in result.out and last_checkpoint(toy_folder)["step"] == 8
    wait_until(lambda: not live.live_processes(), 30)
    toy("--load_last").succeeded()
    toy("--callback_path", "whole").succeeded()
    assert_same_run(toy_folder, gate.parent / "whole")


def test_a_signal_to_the_launcher_alone_makes_all_ranks_save(toy_ranks, toy_config, toy_folder, gate):
    live = Command("-c", toy_config, "--world_size", 2, "epochs=3000", cwd=gate.parent, GATE=8)
    wait_until(gate.exists)
    os.kill(live.pid, signal.SIGUSR1)
    gate.unlink()
    result = live.wait()
    assert (result.status, result.err) == (128 + signal.SIGUSR1, "")
    step = last_checkpoint(toy_folder)["step"]
    assert step == metrics(toy_folder)[-1]["step"] >= 8
    wait_until(lambda: not live.live_processes(), 30)
    toy_ranks(2, "--load_last", "--max_steps", step + 5)
    toy_ranks(2, "--callback_path", "whole", "epochs=3000", "--max_steps", step + 5)
    assert_same_run(toy_folder, gate.parent / "whole")


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_exits_at_once(toy_config, toy_folder, gate, processes):
    live = Command("-c", toy_config, "--world_size", processes, "-j", 1, cwd=gate.parent, GATE=8)
    wait_until(gate.exists)
    os.killpg(live.pid, signal.SIGINT)
    live.process.join(0.5)
    assert live.poll() is None
    os.killpg(live.pid, signal.SIGINT)
    result = live.wait()
    assert (result.status, result.err) == (-signal.SIGINT, "")
    wait_until(lambda: not live.live_processes(), 30)
    assert last_checkpoint(toy_folder)["step"] == 6


@pytest.mark.parametrize("epochs", [1, 2], ids=["the last", "an earlier one"])
def test_a_signal_to_one_rank_cuts_a_validation_short_and_the_resume_repeats_it(
    toy_ranks, toy_config, toy_folder, tmp_path, monkeypatch, epochs
):
    extend(
        toy_config,
        """
        import os, signal

        def metrics(self, batch):
            print("scoring a batch")
            if os.environ.get("SIGNALLED") == os.environ["RANK"]:
                signal.raise_signal(signal.SIGTERM)
            return {}

        Plane.metrics = metrics
        evaluation_dataset = Points(200, batch_size)
        """,
    )
    toy_ranks(2, f"epochs={epochs}", "--callback_path", "whole")
    monkeypatch.setenv("SIGNALLED", "1")
    assert toy_ranks(2, f"epochs={epochs}", status=128 + signal.SIGTERM).out.count("scoring a batch") == 1
    assert last_checkpoint(toy_folder)["step"] == 6 and not metrics(toy_folder, "val")
    monkeypatch.delenv("SIGNALLED")
    toy_ranks(2, "--load_last")
    assert_same_run(toy_folder, tmp_path / "whole")
    assert (toy_folder / "best.ckpt").exists()


def test_the_clock_of_one_rank_makes_all_save(toy_ranks, toy_config, toy_folder):
    extend(
        toy_config,
        """
        import time

        class QuarterOfAnHour(nnet.Callback):
            def after_step(self, run):
                if run.step == 4 and not run.is_main:
                    clock = time.monotonic
                    time.monotonic = lambda: clock() + 900

        callbacks = [QuarterOfAnHour()]
        """,
    )
    toy_ranks(2, "--saving_period_epoch", 0)
    assert {path.stem.split("_")[-1] for path in toy_folder.glob("checkpoints_*")} == {"4", "18"}


@pytest.mark.parametrize("processes", [1, 2])
def test_patience_is_counted_across_a_resume_and_a_run_that_ended_early_stays_ended(
    toy_ranks, toy_config, toy_folder, processes
):
    extend(
        toy_config,
        """
        class Script(nnet.Callback):
            def on_log(self, run, record):
                run.model.score = [5, 3, 4, 2, float("nan"), 2, 9, 1][run.epoch - 1]

        callbacks, Plane.main_metric = [Script()], "score"
        Plane.metrics = lambda self, batch: {"score": (self.score, 1)}
        """,
    )
    toy_ranks(processes, "epochs=8", "--patience", 3, "--max_steps", 33)
    # The sixth score equals the fourth with a lower loss: its checkpoint is the best, but the wait goes on.
    assert "Best score at step 36" in toy_ranks(processes, "--load_last").out
    assert last_checkpoint(toy_folder)["epoch"] == 7
    before = contents(toy_folder)
    assert "Nothing to do: the run has finished early" in toy_ranks(processes, "--load_last").out
    assert contents(toy_folder) == before
