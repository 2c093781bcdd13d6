"""Relaxation against ASE's L-BFGS, from Python and from the command line."""

import json
import os
import shutil
import signal

import ase.io
import numpy as np
import pytest
import torch
from ase.optimize import LBFGS
from harness import PARTS, Command, metrics, run_ranks, wait_until
from structures import relaxations

import nnet
from functions import load_model

MORSE = """
import os, pathlib, time

import torch

import nnet


class Morse(nnet.networks.AtomisticNetwork):
    cutoff = 5.0

    def __init__(self):
        super().__init__()
        self.depth = torch.nn.Parameter(torch.tensor(0.2))

    def forward(self, graph):
        with open("passes", "a") as file:
            print(graph.structures, file=file)
        while os.path.exists("hold") and any(path.stat().st_size for path in pathlib.Path().rglob("*.journal")):
            pathlib.Path("held").touch()
            time.sleep(0.01)
        lengths = graph.vectors.norm(dim=1)
        pairs = self.depth * ((1 - (1.4 * (2.6 - lengths)).exp()) ** 2 - 1) * (lengths * torch.pi / 10).cos() ** 2
        per_atom = pairs.new_zeros(graph.atoms).index_add(0, graph.target, pairs)
        return nnet.networks.AtomOutputs(graph.sum_per_structure(per_atom))


model = nnet.models.ForceField(Morse()).double()
test_dataset = nnet.datasets.Structures("initial.extxyz", batch_size=3)
"""


@pytest.fixture
def morse(tmp_path, monkeypatch):
    """A smooth potential, with its config and checkpoint, and seven structures to relax."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "morse.py").write_text(MORSE)
    ase.io.write("initial.extxyz", relaxations(7))
    model = load_model("morse.py")
    model.save("morse.ckpt")
    return model


WORDS = "-c", "morse.py", "-m", "relaxation", "-i", "morse.ckpt", "--fmax", 0.01, "--callback_path"


def test_a_structure_relaxes_alone_as_in_a_batch_and_as_with_ase(morse):
    structures = ase.io.read("initial.extxyz", ":")
    together, alone = (nnet.relax(morse, structures, fmax=1e-3, batch_size=size) for size in (4, 1))
    assert len({each.info["steps"] for each in together}) > 3
    for initial, first, second in zip(structures, together, alone, strict=True):
        assert first.info["converged"] and np.linalg.norm(first.get_forces(), axis=1).max() < 1e-3
        np.testing.assert_allclose(first.positions, second.positions, atol=1e-7)
        fixed = initial.get_tags() == 0
        assert (first.positions[fixed] == initial.positions[fixed]).all()
        initial.calc = nnet.Calculator(morse)
        optimiser = LBFGS(initial, maxstep=0.04, memory=50, logfile=None)
        assert optimiser.run(1e-3, 200) and optimiser.nsteps == first.info["steps"]
        np.testing.assert_allclose(first.positions, initial.positions, atol=1e-5)


def test_a_structure_that_fails_is_marked_and_the_others_go_on(morse):
    class Collapsing(nnet.networks.AtomisticNetwork):
        cutoff, has_force_head = 5.0, True

        def __init__(self):
            super().__init__()
            self.unused = torch.nn.Linear(1, 1)

        def forward(self, graph):
            pull = torch.zeros(graph.atoms, 3).index_add(0, graph.target, 100 * graph.vectors.sign())
            return nnet.networks.AtomOutputs(torch.zeros(graph.structures), pull)

    pair, lone = ase.Atoms("H2", [(0, 0, 0), (0.4, 0, 0)]), ase.Atoms("H")
    results = nnet.relax(nnet.models.ForceField(Collapsing(), forces="direct"), [pair, lone])
    assert [(each.info["converged"], each.info["steps"]) for each in results] == [(False, 4), (True, 0)]


def test_the_mode_writes_structures_trajectories_and_metrics_on_two_processes(morse, tmp_path):
    needed = [each.info["steps"] for each in nnet.relax(morse, ase.io.read("initial.extxyz", ":"), fmax=0.01)]
    steps = sorted(needed)[3]
    for result in run_ranks(2, *WORDS, "run", "--trajectories", "--relaxation_steps", steps, cwd=tmp_path):
        result.succeeded()
    initial, written = ase.io.read("initial.extxyz", ":"), ase.io.read("run/results/relaxed.extxyz", ":")
    expected = nnet.relax(morse, nnet.datasets.Structures("initial.extxyz"), fmax=0.01, steps=steps)
    for number, (start, ours, theirs) in enumerate(zip(initial, written, expected, strict=True)):
        np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-6)
        assert ours.info["REF_energy"] == start.info["y_relaxed"]
        trajectory = ase.io.read(f"run/results/trajectories/{number}.extxyz", ":")
        assert len(trajectory) == ours.info["steps"] + 1 and (trajectory[-1].positions == ours.positions).all()
    report = json.loads((tmp_path / "run/results/relaxation.json").read_text())
    assert report["not_converged"] == [n for n, each in enumerate(written) if not each.info["converged"]]
    assert 0 < len(report["not_converged"]) < 7
    errors = [each.get_potential_energy() - each.info["REF_energy"] for each in written]
    moves = [np.linalg.norm(a.positions - a.arrays["REF_pos_relaxed"], axis=1)[a.get_tags() > 0] for a in written]
    scores = report["datasets"]["test"]
    assert scores["energy_mae"] == pytest.approx(np.abs(errors).mean())
    assert scores["positions_error"] == pytest.approx(np.concatenate(moves).mean(), rel=1e-5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_relaxation_continues_with_what_is_left(morse, cli, tmp_path, number):
    def work(*words):
        (tmp_path / "passes").unlink(missing_ok=True)
        result = cli(*words).succeeded()
        return sum(map(int, (tmp_path / "passes").read_text().split())), result

    whole, _ = work(*WORDS, "whole")
    (tmp_path / "hold").touch()
    command = Command(*WORDS, "cut", cwd=tmp_path)
    wait_until((tmp_path / "held").exists)
    os.kill(command.pid, number)
    (tmp_path / "hold").unlink()
    assert command.wait().status in (-number, 128 + number) and not (tmp_path / "cut/results/relaxed.extxyz").exists()
    with next(tmp_path.rglob("*.journal")).open("a") as journal:
        journal.write('["test", 6, {"te')
    if number == signal.SIGKILL:
        shutil.copytree("cut", "other")
        assert "starts afresh" in work(*WORDS, "other", "--max_move", 0.1)[1].err
    rest, result = work(*WORDS, "cut")
    assert rest < whole and "were done before" in result.out
    ours, theirs = (ase.io.read(f"{name}/results/relaxed.extxyz", ":") for name in ("cut", "whole"))
    for first, second in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(first.positions, second.positions, atol=1e-7)


def test_what_cannot_be_relaxed_is_refused(morse, cli):
    cli("-c", "configs/oc20/equiformer_is2re.py", "-m", "relaxation").refused("relaxing needs forces")
    cli(*WORDS, "run", "--max_move", 0).refused("max_move")
    cli(*WORDS, "run", "--input", "absent.xyz").refused("absent.xyz: no such file")
    cli("-c", "morse.py", "-m", "prediction", "--fmax", 1).refused("--fmax is for --mode relaxation")


def test_validation_relaxes_a_few_and_the_test_sets_give_the_leaderboards_files(cli, slabs, is2re, tmp_path):
    words = "-c", "configs/oc20/schnet.py", "--callback_path", "run"
    options = f"data={slabs}", "size=small", "epochs=1", f"relax={is2re / 'all/val_id'}", "relax_in_validation=2"
    cli(*words, *options).succeeded()
    (line,) = metrics(tmp_path / "run", "relaxation")
    assert line["samples"] == 2 and 0 <= line["adwt"] <= 1 and line["energy_mae"] > 0
    cli(*words, "-m", "relaxation", "--input", is2re / "all", "--relaxation_steps", 2).succeeded()
    written = ase.io.read(tmp_path / "run/results/relaxed.extxyz", ":")
    positions, energies = (np.load(tmp_path / f"run/results/{task}_relaxed.npz") for task in ("is2rs", "is2re"))
    assert list(positions) == [f"{part}_{name}" for part in PARTS for name in ("ids", "pos", "chunk_idx")]
    assert positions["ood_ads_ids"].tolist() == ["10", "21", "9"]
    chunks = np.split(positions["ood_ads_pos"], positions["ood_ads_chunk_idx"])
    for place, chunk, energy in zip((4, 5, 3), chunks, energies["ood_ads_energy"], strict=True):
        np.testing.assert_allclose(chunk, written[place].positions, atol=1e-5)
        assert energy == pytest.approx(written[place].get_potential_energy(), rel=1e-6)
