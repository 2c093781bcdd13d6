"""`--mode prediction` and `compute_stats`, and the test sets at the end of training."""

import json

import ase.io
import numpy as np
import pytest
from ase.neighborlist import neighbor_list
from harness import PARTS, ROOT, extend, metrics, run_ranks
from structures import labelled_slabs, write_lmdb

import nnet
from functions import load_model

CONFIG = "configs/oc20/equiformer.py"
PREDICT = "-c", CONFIG, "-m", "prediction", "-i", "model.ckpt", "--callback_path"


@pytest.fixture
def model(tmp_path, slabs):
    model = load_model(CONFIG)
    model.prepare(nnet.datasets.Structures(slabs / "train"))
    model.save(tmp_path / "model.ckpt")
    return model


def test_one_and_three_processes_write_what_predict_gives_in_input_order(model, cli, tmp_path):
    structures = labelled_slabs(11)
    structures[4].calc = None
    ase.io.write(tmp_path / "0.extxyz", structures)
    expected = model.predict(structures)
    for count in (1, 3):
        for result in run_ranks(
            count, *PREDICT, "run", "--input", "0.extxyz", "--micro_batch_budget", 200, cwd=tmp_path
        ):
            result.succeeded()
        written = ase.io.read(tmp_path / "run/results/predictions.extxyz", ":")
        for given, atoms, row in zip(structures, written, expected, strict=True):
            np.testing.assert_allclose(atoms.positions, given.positions, atol=1e-5)
            np.testing.assert_allclose(atoms.get_forces(apply_constraint=False), row["forces"], atol=1e-4)
            assert atoms.get_potential_energy() == pytest.approx(row["energy"], abs=1e-4)
            assert atoms.info.get("REF_energy") == (given.calc and given.get_potential_energy())
            assert ("REF_forces" in atoms.arrays) == (given.calc is not None)
            assert atoms.constraints[0].index.tolist() == given.constraints[0].index.tolist()
    assert len(list(tmp_path.glob("run/results/previous/*/predictions.extxyz"))) == 1
    assert not list(tmp_path.rglob("*.journal"))


def test_s2ef_test_sets_give_the_leaderboards_file(model, cli, tmp_path):
    structures = labelled_slabs(4)
    for part in PARTS:
        write_lmdb(tmp_path / f"all/test_{part}/data.0000.lmdb", structures, sid=[9, 10, 10, 9], fid=[1, 2, 11, 1])
    cli(*PREDICT, "run", "test=all").succeeded()
    arrays, rows = np.load(tmp_path / "run/results/s2ef_predictions.npz"), model.predict(structures)
    assert list(arrays) == [f"{part}_{name}" for part in PARTS for name in ("ids", "energy", "forces", "chunk_idx")]
    assert arrays["ood_both_ids"].tolist() == ["10_11", "10_2", "9_1"] and arrays["id_forces"].dtype == np.float16
    assert arrays["id_chunk_idx"].tolist() == [4, 7]
    for place, energy, forces in zip(
        (2, 1, 0), arrays["id_energy"], np.split(arrays["id_forces"], [4, 7]), strict=True
    ):
        assert energy == pytest.approx(rows[place]["energy"], abs=1e-4)
        np.testing.assert_allclose(
            forces, rows[place]["forces"][structures[place].get_tags() > 0], rtol=2e-3, atol=1e-4
        )
    relaxing = cli(*PREDICT, "run", "-m", "relaxation", "--input", "all", "--relaxation_steps", 0).succeeded()
    assert "is a frame of S2EF" in relaxing.err and not list(tmp_path.rglob("*_relaxed.npz"))
    assert "lacks id, ood_ads, ood_both" in cli(*PREDICT, "run", "--input", "all/test_ood_cat").succeeded().err


def test_input_that_cannot_be_predicted_is_refused_and_earlier_results_stay(model, cli, tmp_path):
    (tmp_path / "run/results").mkdir(parents=True)
    (tmp_path / "run/results/predictions.extxyz").write_text("earlier")
    ase.io.write(tmp_path / "gold.xyz", labelled_slabs(3, metals=("Cu", "Cu", "Au")))
    cli(*PREDICT, "run", "--input", "gold.xyz").refused("gold.xyz, frame 2", "Au was not seen")
    cli(*PREDICT, "run").refused("Pass --input")
    cli("-c", CONFIG, "-m", "prediction", "--input", "gold.xyz").refused("Train first")
    assert (tmp_path / "run/results/predictions.extxyz").read_text() == "earlier"


def test_a_test_set_is_scored_once_with_the_best_checkpoint_when_training_ends(toy, toy_config, toy_folder):
    extend(
        toy_config,
        """
        class Spoil(nnet.Callback):
            def after_step(self, run):
                if run.step == 13:
                    run.model.layers[2].bias.data += 100

        test_dataset, callbacks = evaluation_dataset, [Spoil()]
        """,
    )
    toy("--max_steps", 7).succeeded()
    assert not metrics(toy_folder, "test")
    toy("--load_last").succeeded()
    (line,), losses = metrics(toy_folder, "test"), [each["loss"] for each in metrics(toy_folder, "val")]
    assert line["loss"] == min(losses) < losses[-1]
    assert json.loads((toy_folder / "evaluation.json").read_text())["datasets"]["test"]["loss"] == line["loss"]
    assert "best.ckpt" not in toy("--load_last").succeeded().out
    lines = (toy_folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (toy_folder / "metrics.jsonl").write_text("".join(lines[:-1]))  # as after a kill during the test
    toy("--load_last").succeeded()
    assert metrics(toy_folder, "test") == [line]

    toy("-m", "prediction").succeeded()
    rows = [json.loads(row) for row in (toy_folder / "results/predictions.jsonl").read_text().splitlines()]
    assert len(rows) == 7 and all(row["output"] > 10 for row in rows)
    toy("-m", "compute_stats").refused("Plane reads none")


def test_statistics_are_those_of_the_files_on_two_processes(slabs, tmp_path):
    main, _ = run_ranks(2, "-c", CONFIG, "-m", "compute_stats", f"data={slabs}", "--callback_path", "run", cwd=tmp_path)
    assert "val: 7 structures" in main.succeeded().out
    found = json.loads((tmp_path / "run/results/statistics.json").read_text())["datasets"]["train"]
    structures = ase.io.read(slabs / "train/slabs.extxyz", ":")
    expected = {
        "atoms": list(map(len, structures)),
        "edges": [len(neighbor_list("i", atoms, 5.0)) for atoms in structures],
        "energy": [atoms.get_potential_energy() for atoms in structures],
        "forces": np.concatenate([atoms.get_forces()[atoms.get_tags() > 0] for atoms in structures]),
    }
    for name, values in expected.items():
        ours = found["quantities"][name]
        assert (ours["mean"], ours["std"]) == pytest.approx((np.mean(values), np.std(values)), rel=1e-5), name
    assert found["elements"]["Cu"]["structures"] == 12
    counts = [[atoms.symbols.count(symbol) for symbol in found["references"]] for atoms in structures]
    assert list(found["references"].values()) == pytest.approx(np.linalg.lstsq(counts, expected["energy"])[0])
    assert (tmp_path / "run/results/statistics.pdf").read_bytes().startswith(b"%PDF")


def test_s2ef_test_sets_also_give_the_current_leaderboards_file(model, cli, tmp_path):
    structures = labelled_slabs(3)
    for part in PARTS:
        write_lmdb(tmp_path / f"all/test_{part}/data.0000.lmdb", structures, sid=[10, 9, 10], fid=[1, 2, 3])
    out = cli(*PREDICT, "run", "test=all").succeeded().out
    assert "oc20_s2ef_predictions.npz is for the current" in out and "\ns2ef_predictions.npz is for the earlier" in out
    arrays = np.load(tmp_path / "run/results/oc20_s2ef_predictions.npz")
    assert arrays["ood_cat_ids"].tolist() == [10, 9, 10]
    forces = np.split(arrays["id_forces"], arrays["id_chunk_idx"])
    for atoms, row, energy, own in zip(structures, model.predict(structures), arrays["id_energy"], forces, strict=True):
        assert energy == pytest.approx(row["energy"], abs=1e-4)
        np.testing.assert_allclose(own, row["forces"] * (atoms.get_tags() > 0)[:, None], atol=1e-4)


@pytest.mark.parametrize(("mode", "output"), [("prediction", "predictions"), ("relaxation", "relaxed")])
@pytest.mark.parametrize("name", ["in.traj", "in.extxyz"])
def test_outputs_keep_the_inputs_keys_columns_and_digits(model, cli, tmp_path, mode, output, name):
    (atoms,) = labelled_slabs(1)
    atoms.calc = None
    atoms.translate([1000.123456789012, 0, 0])
    atoms.cell[0, 0] += 1e-9
    atoms.info = {"note": "two words", "temperature": 300.5, "grid": np.array([4, 4, 1]), "steps": "mine"}
    atoms.set_momenta(np.random.default_rng(0).normal(size=(len(atoms), 3)).round(6), apply_constraint=False)
    ase.io.write(tmp_path / name, atoms)
    given = ase.io.read(tmp_path / name)
    flags = ["--relaxation_steps", 1] if mode == "relaxation" else []
    cli(*PREDICT, "run", "-m", mode, "--input", name, *flags).succeeded()
    written = ase.io.read(tmp_path / f"run/results/{output}.extxyz")
    kept = given.constraints[0].index if mode == "relaxation" else slice(None)
    assert np.array_equal(written.positions[kept], given.positions[kept]) and np.array_equal(written.cell, given.cell)
    assert np.array_equal(written.get_momenta(), given.get_momenta())
    assert (written.info["note"], written.info["temperature"]) == ("two words", 300.5)
    assert written.info["grid"].tolist() == [4, 4, 1]
    assert written.info["input_steps" if mode == "relaxation" else "steps"] == "mine"


@pytest.mark.parametrize("name", ["in.traj", "in.extxyz"])
def test_predictions_keep_labels_that_were_in_doubt_and_write_a_sure_one_once(model, cli, tmp_path, name):
    (atoms,) = labelled_slabs(1)
    energy, stress = atoms.get_potential_energy(), np.array([[1.0, 6, 5], [6, 2, 4], [5, 4, 3]]) / 100
    atoms.calc.results.pop("stress", None)
    atoms.info = {"dft_energy": -7.5, "REF_stress": stress.ravel()}
    ase.io.write(tmp_path / name, atoms)
    cli(*PREDICT, "run", "-c", "configs/custom/potential.py", "--input", name).succeeded()
    info = ase.io.read(tmp_path / "run/results/predictions.extxyz").info
    assert info["dft_energy"] == -7.5 and info["REF_energy"] == pytest.approx(energy)
    assert info["REF_stress"].tolist() == [0.01, 0.02, 0.03, 0.04, 0.05, 0.06] and "input_REF_stress" not in info


@pytest.mark.parametrize(
    ("mode", "file"), [(["prediction"], "predictions"), (["relaxation", "--relaxation_steps", 2], "relaxed")]
)
def test_workers_find_the_neighbours_and_a_run_that_loses_one_continues_to_the_same_file(
    model, cli, tmp_path, mode, file
):
    ase.io.write(tmp_path / "0.extxyz", labelled_slabs(11))
    config = tmp_path / "own.py"
    config.write_text((ROOT / CONFIG).read_text())
    extend(
        config,
        """
        import os, pathlib, time
        from nnet.models.atoms import base

        def to_structure(sample, network, original=base.to_structure):
            assert (torch.utils.data.get_worker_info() is None) == pathlib.Path("alone").exists()
            if sample.origin.endswith("frame 10") and pathlib.Path("fatal").exists():
                while not any(path.stat().st_size for path in pathlib.Path().rglob("*.journal")):
                    time.sleep(0.01)
                os.kill(os.getpid(), 9)
            return original(sample, network)

        base.to_structure = to_structure
        """,
    )
    words = "-c", config, "-i", "model.ckpt", "--input", "0.extxyz", "-m", *mode, "--callback_path"
    (tmp_path / "alone").touch()
    cli(*words, "none").succeeded()
    (tmp_path / "alone").rename(tmp_path / "fatal")
    cli(*words, "two", "-j", 2).refused("a loader worker was killed by SIGKILL")
    (tmp_path / "fatal").unlink()
    assert "were done before" in cli(*words, "two", "-j", 2).succeeded().out
    assert len({(tmp_path / name / f"results/{file}.extxyz").read_text() for name in ("none", "two")}) == 1


def test_a_structure_that_a_worker_refuses_gives_one_message(model, cli, tmp_path):
    structures = labelled_slabs(3)
    structures[2].positions[1] = structures[2].positions[0]
    ase.io.write(tmp_path / "0.extxyz", structures)
    cli(*PREDICT, "run", "--input", "0.extxyz", "-j", 1).refused("0.extxyz, frame 2")
