"""The three commands, and what they leave in the run folder."""

import json
import os
import pty
import shutil
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from harness import ROOT, Command, contents, last_checkpoint, metrics, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import functions
import nnet

CONFIG = "configs/oc20/equiformer.py"


def test_the_three_commands_on_the_generated_sample_label_their_figures(cli, slabs, tmp_path):
    short = "--steps_per_epoch", 2, "epochs=2"
    cli("-c", CONFIG, "--mode", "training", *short, "--max_steps", 3).succeeded()
    resumed = cli("-c", CONFIG, "--mode", "training", "--load_last").succeeded()
    scored = cli("-c", CONFIG, "--mode", "evaluation").succeeded()

    folder = tmp_path / "callbacks/oc20/equiformer"
    report, last = json.loads((folder / "evaluation.json").read_text()), metrics(folder)[-1]
    assert (report["step"], report["weights"]) == (4, "ema")
    assert report["datasets"]["val"] == {key: last[key] for key in last if key not in ("step", "epoch", "split")}
    assert report["datasets"]["val"]["generated"] and all(line["generated"] for line in metrics(folder))
    for result in (resumed, scored):
        assert "generated with EMT" in result.out and "baseline" in result.out and "\r" not in result.out + result.err
    assert (folder / "config.py").read_bytes() == (ROOT / CONFIG).read_bytes()
    assert (folder / "train_stats.pdf").read_bytes().startswith(b"%PDF")
    assert "Resuming from" in (folder / "log.txt").read_text()
    record = json.loads((folder / "run.json").read_text())
    assert record["options"]["epochs"] == 2 and record["devices"] == ["cpu"] and len(record["earlier_starts"]) == 1

    cli("-c", CONFIG, "--mode", "evaluation", f"data={slabs}").succeeded()  # whose default size is another
    assert json.loads((folder / "evaluation.json").read_text())["sources"] == {"val": str(slabs / "val")}

    example = cli("-c", "configs/examples/own_model.py", "epochs=2").succeeded()
    first, second = metrics(tmp_path / "callbacks/examples/own_model", "val")
    assert second["loss"] < first["loss"] and "generated" in example.out


def test_evaluation_scores_what_the_loaded_model_predicts_without_the_training_files(cli, slabs, tmp_path):
    data = shutil.copytree(slabs, tmp_path / "data")
    cli("-c", CONFIG, "data=data", "size=small", "epochs=1", "batch_size=3", "--eval_steps", 1).succeeded()
    shutil.rmtree(data / "train")
    folder = tmp_path / "callbacks/oc20/equiformer"
    (tmp_path / "elsewhere").mkdir()
    cli("-c", CONFIG, "-m", "evaluation", "--callback_path", folder, cwd=tmp_path / "elsewhere").succeeded()

    structures = ase.io.read(data / "val/slabs.extxyz", ":")
    results = nnet.load(folder).predict(structures)
    errors = [
        result["energy"] - atoms.get_potential_energy() for result, atoms in zip(results, structures, strict=True)
    ]
    scores = json.loads((folder / "evaluation.json").read_text())["datasets"]["val"]
    assert (metrics(folder, "val")[0]["samples"], scores["samples"]) == (3, 7) and "generated" not in scores
    assert scores["energy_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)


@pytest.mark.parametrize(
    "data",
    [
        "s2ef_val_20",
        pytest.param("repacked/aselmdb/val.aselmdb", marks=pytest.mark.slow),
        pytest.param("trajectories/val/*.traj", marks=pytest.mark.slow),
    ],
)
def test_real_oc20_files_train_and_evaluate(cli, oc20, data):
    cli("-c", CONFIG, f"data={oc20 / data}", "size=small", "--max_steps", 2, "-j", 1).succeeded()
    assert "forces_mae" in cli("-c", CONFIG, "-m", "evaluation", "--eval_steps", 1).succeeded().out


def test_pass_prepares_and_summarises_and_writes_no_run(oc20_cli, tmp_path):
    out = oc20_cli("--mode", "pass", "--show_dict", "--show_modules").succeeded().out
    assert all(text in out for text in ("train: 23 samples", "4 elements", "total", "network.norm.bias", "Attention("))
    assert not (tmp_path / "callbacks").exists()


def test_only_the_newest_checkpoints_and_the_best_are_kept(toy, toy_folder):
    toy("--saving_period_step", 1, "--eval_period_step", 1, "lr=3").succeeded()
    names = {path.name for path in toy_folder.glob("*.ckpt")}
    assert names == {"best.ckpt", *(f"checkpoints_epoch_3_step_{step}.ckpt" for step in (16, 17, 18))}
    best = min(metrics(toy_folder, "val"), key=lambda line: line["loss"])
    toy("-m", "evaluation", "-i", "best").succeeded()
    report = json.loads((toy_folder / "evaluation.json").read_text())
    assert (report["step"], report["datasets"]["val"]["loss"]) == (best["step"], best["loss"])


def test_tensorboard_has_each_step_once_after_steps_are_taken_again(toy, toy_folder):
    toy("--max_steps", 8).succeeded()
    (toy_folder / "checkpoints_epoch_2_step_8.ckpt").unlink()
    toy("--load_last").succeeded()
    events = EventAccumulator(str(toy_folder / "logs")).Reload().Scalars("train/loss")
    assert (
        [event.step for event in events] == [line["step"] for line in metrics(toy_folder, "train")] == [*range(1, 19)]
    )
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in metrics(toy_folder, "train")])


def test_a_new_run_moves_the_old_one_aside_and_leaves_tagged_runs_and_other_files(toy, toy_folder):
    toy().succeeded()
    old = contents(toy_folder)
    toy("--callback_tag", "other").succeeded()
    (toy_folder / "notes.md").write_text("mine")
    out = toy("epochs=1").succeeded().out
    (aside,) = (toy_folder / "previous").iterdir()
    assert aside.name in out and contents(aside) == {name: data for name, data in old.items() if name.name != ".lock"}
    assert last_checkpoint(toy_folder)["step"] == 6 and last_checkpoint(toy_folder / "other")["step"] == 18
    assert (toy_folder / "notes.md").exists()


def test_a_second_run_on_a_live_folder_is_refused_and_ctrl_c_is_not_success(toy, toy_config, toy_folder, tmp_path):
    live = Command("-c", toy_config, "epochs=3000", cwd=tmp_path)
    try:
        wait_until((toy_folder / "best.ckpt").exists)
        toy("--load_last").refused("another run is training")
    finally:
        os.kill(live.pid, 2)
    result = live.wait()
    assert result.status == 130 and "Traceback" not in result.err


def test_dated_folders_and_names_set_in_the_config(toy, toy_config, tmp_path):
    toy_config.write_text(toy_config.read_text() + "callback_path, callback_tag, datetime_callback = 'out', 'a', True")
    (tmp_path / "out/a/2001-01-01_00-00-00").mkdir(parents=True)
    toy("--max_steps", 2, "epochs=1").succeeded()
    toy("--load_last").succeeded()
    _, newest = sorted((tmp_path / "out/a").iterdir())
    assert last_checkpoint(newest)["step"] == 6


def test_several_evaluation_sets_and_a_test_set_are_named(toy, toy_config, toy_folder):
    toy_config.write_text(
        toy_config.read_text() + "evaluation_dataset = [Points(3, 2), Points(5, 2)]\ntest_dataset = Points(2, 2)"
    )
    toy("epochs=1").succeeded()
    toy("-m", "evaluation").succeeded()
    datasets = json.loads((toy_folder / "evaluation.json").read_text())["datasets"]
    assert {name: scores["samples"] for name, scores in datasets.items()} == {"val_0": 3, "val_1": 5, "test": 2}


def test_a_users_own_class_needs_its_config_and_the_helpers_find_everything(toy, toy_config, toy_folder):
    toy("width=5").succeeded()
    with pytest.raises(nnet.UserError, match=r"holds a Plane.*config="):
        nnet.load(toy_folder)
    last = functions.find_last_checkpoint(toy_folder)
    training, (validation,) = functions.load_datasets(toy_config, batch_size=2)
    assert (len(training), validation.batch_size, last.name) == (21, 2, "checkpoints_epoch_3_step_18.ckpt")
    for model in (nnet.load(last, config=toy_folder / "config.py"), functions.load_model(toy_config, last)):
        assert model.evaluate(validation)["loss"] == pytest.approx(metrics(toy_folder, "val")[-1]["loss"])


def test_help_lists_a_configs_options_and_alone_imports_nothing_slow(cli):
    assert "size=small" in cli("-c", CONFIG, "--help").succeeded().out
    command = [sys.executable, "-X", "importtime", "main.py", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--load_last" in result.stdout and "torch" not in result.stderr and "numpy" not in result.stderr


def test_a_terminal_gets_a_bar_and_a_model_without_atoms_imports_no_chemistry(toy_config, tmp_path):
    check = "import sys; assert not {'ase', 'lmdb', 'vesin', 'torch_geometric'} & sys.modules.keys()"
    toy_config.write_text(f"{toy_config.read_text()}\n{check}")
    reader, terminal = pty.openpty()
    command = ["sh", "-c", 'stty cols 100 rows 30; exec "$@"', "-", sys.executable, ROOT / "main.py", "-c", toy_config]
    subprocess.run(command, cwd=tmp_path, stdin=terminal, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    shown = os.read(reader, 4000).decode(errors="ignore")
    assert "%|" in shown and "step/s" in shown
