"""`configs/custom/active_learning.py`, with EMT and faulty versions of it as the teacher. All data are generated."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import ase.build
import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.constraints import FixAtoms
from harness import ROOT, Command, assert_same_run, last_checkpoint, wait_until
from vasp_runs import write_run

import nnet
from nnet.simulation.active_learning.exploration import Condition, Trajectory, explore
from nnet.simulation.active_learning.selection import choose, descriptor
from nnet.simulation.active_learning.starts import closest_contact, rattled, read_starts
from nnet.simulation.active_learning.teacher_process import calculate
from nnet.simulation.active_learning.workers import Workers

CONFIG = "configs/custom/active_learning.py"
TINY = "structures=start.cif", "min_atoms=8", "cutoff=3.5", "labels=12", "rounds=2", "committee=2", "md_steps=60"
TINY += "committee_epochs=3", "epochs=2", "temperatures=1500"
LOOP = "-c", CONFIG, "--callback_path", "run", *TINY
TEACHER = '''
import os, signal, subprocess, time
from pathlib import Path

from ase.calculators.emt import EMT


class Teacher(EMT):
    """Notes each frame that it is asked for. The variable FAULTS says what goes wrong on which."""

    def calculate(self, atoms, *arguments):
        frame = str(atoms.info["frame"])
        with open(Path(__file__).with_name("calls.txt"), "a") as calls:
            print(frame, os.getpid(), file=calls)
        faults = dict(each.split(":") for each in os.environ.get("FAULTS", "").split())
        fault = faults.get(frame, faults.get("all"))
        if fault == "raise":
            raise RuntimeError("no convergence")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            child = subprocess.Popen(["/bin/sleep", "600"])
            Path(__file__).with_name("hanging.txt").write_text(f"{os.getpid()} {child.pid}")
            child.wait()
        if fault == "relax":
            atoms.rattle(0.05)
        if fault == "slow":
            time.sleep(0.2)
        super().calculate(atoms, *arguments)
        if fault == "nan":
            self.results["forces"][0] = float("nan")
'''


@pytest.fixture(autouse=True)
def _start_and_teacher(tmp_path):
    ase.build.bulk("AuCu", "cesiumchloride", a=3.1).write(tmp_path / "start.cif")
    (tmp_path / "mine.py").write_text(TEACHER)


@pytest.fixture
def loop(tmp_path):
    """Start the tiny loop with the teacher above."""
    return lambda *words, **variables: Command(*LOOP, "teacher=mine:Teacher", *words, cwd=tmp_path, **variables)


def labels_in(run):
    return ase.io.read(run / "results/labelled.extxyz", ":")


def calls_in(folder):
    path = folder / "calls.txt"
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


def asked_in(folder):
    return Counter(frame for frame, _ in calls_in(folder))


def is_alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][0] != "Z"


def assert_emt_labels(labels):
    for label in labels:
        again = ase.Atoms(label.numbers, label.positions, cell=label.cell, pbc=label.pbc, calculator=EMT())
        assert label.get_potential_energy() == pytest.approx(again.get_potential_energy(), abs=1e-5)
        np.testing.assert_allclose(label.get_forces(), again.get_forces(), atol=1e-5)
        if label.pbc.all():
            np.testing.assert_allclose(label.get_stress(), again.get_stress(), atol=1e-5)


def test_a_loop_spends_its_budget_once_and_leaves_a_potential_and_a_report(loop, cli, tmp_path):
    run = tmp_path / "run"
    loop("teacher_processes=2", FAULTS="all:slow").wait().succeeded()
    labels = labels_in(run)
    assert_emt_labels(labels)
    assert asked_in(tmp_path) == dict.fromkeys(range(12), 1)
    assert len({pid for frame, pid in calls_in(tmp_path) if labels[frame].info["round"] == 1}) == 2
    assert [each.info["round"] for each in labels] == [0] * 2 + [1] * 6 + [2] * 4
    held_out = {each.info["frame"] for each in labels if each.info["held_out"]}
    for path in run.glob("active_learning/**/training.extxyz"):
        assert held_out.isdisjoint(each.info["frame"] for each in ase.io.read(path, ":"))
    assert len(held_out) == 2 and last_checkpoint(run)["training"]["data"]["size"] == 10
    assert nnet.Calculator(run).get_forces(labels[0]).shape == (8, 3)

    later = "-c", CONFIG, "--callback_path", "run"
    assert "Nothing to do" in cli(*later, "--load_last").succeeded().out
    cli(*later, "--mode", "report", "--md_steps", 0).succeeded()
    checks = json.loads((run / "results/report.json").read_text())["checks"]
    assert "with 6 labels" in checks["labels"]["finding"] and "rank correlation" in checks["spread"]["finding"]
    cli(*later, "--load_last", "min_atoms=16").refused("other structures", "structures.extxyz")

    cli(*LOOP, "data=run/results/labelled.extxyz").refused("files that this run writes")

    assert "Moved the model" in cli(*later, "--load_last", "labels=14", "temperatures=700").succeeded().out
    assert labels_in(run)[-1].info["config_type"].startswith("700K")
    assert asked_in(tmp_path) == dict.fromkeys(range(14), 1)
    assert last_checkpoint(run)["training"]["data"]["size"] == 12 and list(run.glob("previous/*/best.ckpt"))


@pytest.mark.slow
def test_a_frame_that_fails_crashes_hangs_or_is_not_finite_costs_only_itself(loop, tmp_path):
    result = loop("teacher_minutes=0.05", FAULTS="1:raise 3:crash 4:hang 10:nan").wait().succeeded()
    for words in ("00001, which is left out: RuntimeError: no convergence", "Segmentation", "no answer", "not finite"):
        assert words in result.err
    labels = labels_in(tmp_path / "run")
    assert [each.info["frame"] for each in labels] == sorted(set(range(16)) - {1, 3, 4, 10})
    assert set(asked_in(tmp_path).values()) == {1}
    assert not any(map(is_alive, (tmp_path / "hanging.txt").read_text().split()))


def test_a_teacher_that_never_works_stops_the_loop_and_its_frames_are_asked_for_again(loop, tmp_path):
    loop("labels=100", FAULTS="all:raise").wait().refused("8 frames in a row", "no convergence", "teacher.log")
    assert len(calls_in(tmp_path)) == 8 and not list(tmp_path.glob("run/active_learning/labels/*"))


@pytest.mark.slow
def test_a_teacher_that_breaks_late_stops_the_loop_although_its_batches_are_small(loop, tmp_path):
    faults = " ".join(["all:relax", *(f"{frame}:none" for frame in range(5))])
    loop("labels=8", "rounds=1", "md_steps=20", FAULTS=faults).wait().refused("8 frames in a row", "moved the atoms")
    assert len(labels_in(tmp_path / "run")) == 5 and len(calls_in(tmp_path)) < 20


def test_an_unconverged_calculator_inside_a_sum_gives_no_label():
    inner = EMT()
    assert calculate(SumCalculator([inner, EMT()]), crystal()).keys() == {"energy", "forces", "stress"}
    inner.converged = False
    with pytest.raises(RuntimeError, match="converge"):
        calculate(SumCalculator([inner, EMT()]), crystal())


def test_vacuum_is_neither_repeated_nor_strained_and_a_charged_cell_is_not_repeated(tmp_path):
    model = nnet.models.ForceField(nnet.networks.GauntNetV2(blocks=1, channels=4))
    slab = ase.build.fcc100("Cu", (1, 1, 4), vacuum=5.0, periodic=True)
    ase.io.write(tmp_path / "boxes.extxyz", [ase.build.molecule("H2O", vacuum=4.0, pbc=True), slab])
    molecule, repeated = read_starts(tmp_path / "boxes.extxyz", model, 16)
    assert (len(molecule), len(repeated)) == (3, 16)
    copy = rattled(repeated, np.random.default_rng(0))
    assert np.allclose(copy.cell[2], slab.cell[2]) and not np.allclose(copy.cell[0], repeated.cell[0])
    slab.info["charge"] = 1
    slab.write(tmp_path / "charged.extxyz")
    with pytest.raises(nnet.UserError, match="min_atoms=1"):
        read_starts(tmp_path / "charged.extxyz", model, 16)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_loop_ends_its_teacher_and_blames_no_frame(loop, tmp_path, number):
    live = loop(FAULTS="1:hang")
    hanging = tmp_path / "hanging.txt"
    wait_until(lambda: hanging.exists() and hanging.read_text())
    os.kill(live.pid, number)
    assert live.wait().status == (128 + number if number == signal.SIGTERM else -number)
    wait_until(lambda: not any(map(is_alive, hanging.read_text().split())))
    assert [path.name for path in tmp_path.glob("run/active_learning/labels/*")] == ["00000.extxyz"]


@pytest.mark.slow
def test_killed_ten_times_a_loop_ends_with_the_labels_and_the_model_of_an_uninterrupted_one(loop, tmp_path):
    words = "labels=20", "epochs=30", "--saving_period_step", 10, "--load_last"
    loop(*words, "--callback_path", "whole", FAULTS="all:slow").wait().succeeded()
    (tmp_path / "calls.txt").unlink()
    run = tmp_path / "run"

    def stages():
        """Count the labels, members and trajectories, which a resume keeps."""
        patterns = "labels/*.extxyz", "*/member_*/*.ckpt", "*/trajectories/*.extxyz"
        return sum(len(list(run.glob(f"active_learning/{each}"))) for each in patterns)

    whole = sum(1 for _ in tmp_path.glob("whole/active_learning/*/trajectories/*")) + 20 + 4
    generator = random.Random(0)
    kept = set()
    for goal in [*sorted(generator.sample(range(1, whole), 9)), None]:
        live = loop(*words, FAULTS="all:slow")
        wait_until(lambda goal=goal: stages() >= goal if goal else list(run.glob("*.ckpt")))
        time.sleep(generator.uniform(0, 0.25))
        os.killpg(live.pid, signal.SIGKILL)
        assert live.wait().status == -signal.SIGKILL
        wait_until(lambda: not any(is_alive(pid) for _, pid in calls_in(tmp_path)))
        asked = asked_in(tmp_path).keys()
        assert asked.isdisjoint(kept)
        kept = {int(path.stem) for path in run.glob("active_learning/labels/*.extxyz")}
        assert len(asked - kept) <= 1  # the frame in flight
        (tmp_path / "calls.txt").write_text("")
    loop(*words).wait().succeeded()
    assert not calls_in(tmp_path)
    assert (run / "results/labelled.extxyz").read_bytes() == (tmp_path / "whole/results/labelled.extxyz").read_bytes()
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.slow
def test_a_submitted_loop_on_a_molecule_adds_earlier_labels_and_ends_on_two_ranks(loop, tmp_path):
    ase.build.molecule("CH3OH").write(tmp_path / "methanol.xyz")
    earlier = [ase.build.molecule("CH4", calculator=EMT()) for _ in range(3)]
    for seed, atoms in enumerate(earlier):
        atoms.rattle(0.05, seed=seed)
        atoms.get_forces()
    ase.io.write(tmp_path / "earlier.extxyz", earlier)
    words = "structures=methanol.xyz", "data=earlier.extxyz", "labels=8", "rounds=1", "temperatures=300"
    loop(*words, "--submit", "--cpu", "--world_size", 2, PATH=tmp_path, PYTHONPATH=ROOT).wait().succeeded()
    assert_emt_labels(labels_in(tmp_path / "run"))
    assert last_checkpoint(tmp_path / "run/active_learning/round_1/member_0")["training"]["data"]["size"] == 2 + 3
    final = last_checkpoint(tmp_path / "run")["training"]
    assert (final["data"]["size"], final["recipe"]["processes"]) == (6 + 3, 2)


def run_by_hand(request, folder):
    """As VASP's users do: sorted by element, wrapped, and under a name of their own."""
    atoms = ase.build.sort(ase.io.read(request))
    atoms.rotate(30, "z", rotate_cell=True)
    atoms.wrap()
    atoms.calc = EMT()
    write_run(folder / f"job{random.Random(request.name).randrange(10**6)}", [atoms])


@pytest.mark.slow
def test_without_a_teacher_each_start_reads_the_outputs_and_writes_the_next_frames(cli, tmp_path):
    folder = tmp_path / "run/active_learning"
    assert "2 frames wait" in cli(*LOOP).succeeded().out
    first, second = sorted((folder / "to_label").iterdir())
    run_by_hand(first, folder / "outputs")
    stranger = ase.io.read(second)
    stranger.rattle(0.02)
    stranger.calc = EMT()
    write_run(folder / "outputs/relaxed", [stranger])
    result = cli(*LOOP).succeeded()  # the same command goes on, even without --load_last
    assert "1 frames wait" in result.out and "relaxed" in result.err and "no chosen frame" in result.err
    starts = 0
    while requests := sorted((folder / "to_label").iterdir()):
        for request in requests:
            if request.stem == "00003":
                (folder / "labels/00003.failed").touch()
            else:
                run_by_hand(request, folder / "outputs")
        cli("-c", CONFIG, "--callback_path", "run", "--load_last").succeeded()
        starts += 1
        assert starts < 6
    labels = labels_in(tmp_path / "run")
    assert [each.info["frame"] for each in labels] == [0, 1, 2, *range(4, 13)]
    assert_emt_labels(labels)
    assert (tmp_path / "run/best.ckpt").exists()


SBATCH = """
import os, re, subprocess, sys
from pathlib import Path

script = Path(sys.argv[-1]).read_text()
jobs = Path(__file__).with_name("jobs.txt")
number = 70 + len(jobs.read_text().splitlines())
print(number, file=jobs.open("a"))
tasks = re.search(r"--array=0-(\\d+)", script)
for task in range(int(tasks[1]) + 1) if tasks else [None]:
    ids = {"SLURM_JOB_ID": str(number)}
    ids |= {} if task is None else {"SLURM_ARRAY_JOB_ID": str(number), "SLURM_ARRAY_TASK_ID": str(task)}
    if (number, task) != (71, 0):  # this one is lost with its node
        with Path(__file__).with_name("output.txt").open("a") as output:
            job = subprocess.Popen(["/bin/bash", "-c", script], env=os.environ | ids, stdout=output, stderr=output)
        print(job.pid, file=Path(__file__).with_name("pids.txt").open("a"))
print("Submitted batch job", number)
"""
SQUEUE = """
from pathlib import Path

for pid in Path(__file__).with_name("pids.txt").read_text().split():
    status = Path(f"/proc/{pid}/stat")
    if status.exists() and status.read_text().rpartition(") ")[2][0] != "Z":
        print(pid)
"""


@pytest.mark.slow
def test_slurm_jobs_outlive_the_loop_and_a_resume_waits_for_them(loop, tmp_path):
    programs = tmp_path / "programs"  # the only folder on PATH, so that a real SLURM is never reached
    programs.mkdir()
    for name, code in {"sbatch": SBATCH, "squeue": SQUEUE, "srun": "", "jobs.txt": None, "pids.txt": None}.items():
        (programs / name).write_text("" if code is None else f"#!{sys.executable}\n{code}")
        (programs / name).chmod(0o755)
    words = "teacher_slurm=partition=cpu nodes=2 ntasks=4 'account=our lab'", "rounds=1", "labels=8", "--load_last"
    live = loop(*words, PATH=programs, PYTHONPATH=ROOT)
    wait_until(lambda: "Submitted 2 frames" in Path(live.streams[0].name).read_text())
    os.kill(live.pid, signal.SIGKILL)
    live.wait()
    (programs / "pids.txt").write_text((pids := (programs / "pids.txt").read_text()) + str(os.getpid()))
    loop(PATH=programs).wait().refused("still has labelling jobs", "scancel")
    (programs / "pids.txt").write_text(pids)
    assert "its job ended without a result" in loop(*words, PATH=programs, PYTHONPATH=ROOT).wait().succeeded().err
    assert asked_in(tmp_path) == dict.fromkeys([0, 1, *range(3, 9)], 1)
    script = (tmp_path / "run/active_learning/slurm/70_submission.sh").read_text()
    assert (
        all(each in script for each in ("--partition=cpu", "--nodes=2", "--ntasks=4", "'our lab'"))
        and "srun " not in script
    )


def test_a_config_builds_its_teacher_whose_files_stay_apart_and_a_loop_with_nothing_new_ends_early(cli, tmp_path):
    slab = ase.build.fcc111("Cu", (2, 2, 2), vacuum=5.0)
    slab.set_constraint(FixAtoms(range(4)))
    slab.set_initial_magnetic_moments(np.full(8, 0.5))
    ase.io.write(tmp_path / "starts.extxyz", [slab, ase.build.molecule("H2O")])
    (tmp_path / "own.py").write_text(
        """
import nnet
from ase.calculators.emt import EMT

class Writing(EMT):
    def calculate(self, atoms, *arguments):
        open("input", "x").write(str(atoms.get_initial_magnetic_moments().sum()))
        super().calculate(atoms, *arguments)

loop = nnet.ActiveLearning(
    "starts.extxyz", Writing(), labels=20, temperatures=300, committee=2, committee_epochs=2, md_steps=20,
    tolerance=1e3, min_atoms=1,
)
training_dataset = loop.training
evaluation_dataset = loop.held_out
model = nnet.models.ForceField(nnet.networks.GauntNetV2(blocks=1, channels=4, edge_channels=4, cutoff=3.0))
"""
    )
    assert "finds nothing new" in cli("-c", "own.py", "--callback_path", "run").succeeded().out
    labels = labels_in(tmp_path / "run")
    assert len(labels) < 20
    assert_emt_labels(labels)
    for label in labels:
        told = tmp_path / f"run/active_learning/calculations/{label.info['frame']:05}/input"
        assert float(told.read_text()) == (4 if len(label) == 8 else 0)
        if len(label) == 8:
            np.testing.assert_allclose(label.positions[:4, 2], slab.positions[:4, 2], atol=1e-6)


def test_a_teacher_runs_in_another_environment_without_nnet(cli, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    words = *LOOP, "--mode", "pass", "teacher=./mine.py:Teacher", "teacher_python=env/bin/python"
    cli(*words).refused("env/bin/python", "No module named 'ase'")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "ours.pth").write_text(str(Path(np.__file__).parents[1]))
    (tmp_path / "mine.py").write_text(TEACHER + "import sys; assert not {'nnet', 'torch'} & sys.modules.keys()")
    cli(*words).succeeded()
    assert not (tmp_path / "run").exists() and not calls_in(tmp_path)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["structures="], "Pass structures="),
        (["structures=absent.cif"], "absent.cif: no such file"),
        (["teacher=absent:Teacher"], "No module named 'absent'"),
        (["teacher=os:getcwd"], "gives a str"),
        (["temperatures=300K"], "temperatures has '300K'"),
        (["teacher_processes=2"], "Add teacher="),
        (["teacher=mine:Teacher", "teacher_slurm=array=3"], "nnet sets itself"),
        (["structures=water.xyz", "pressures=1"], "pressures= needs a periodic cell"),
        (["teacher=mine:Teacher", "data=absent.xyz"], "absent.xyz: no such file"),
        (["labels=3"], "labels"),
    ],
)
def test_a_mistake_is_refused_before_any_label_is_paid_for(cli, tmp_path, words, expected):
    ase.build.molecule("H2O").write(tmp_path / "water.xyz")
    cli(*LOOP, *words).refused(expected)
    assert not calls_in(tmp_path)


def crystal():
    return ase.build.bulk("AuCu", "cesiumchloride", a=3.1).repeat(2)


@pytest.mark.parametrize("seed", range(5))
def test_copies_keep_their_atoms_apart_and_a_descriptor_knows_a_frame_in_any_orientation_and_order(seed):
    generator = np.random.default_rng(seed)
    atoms = rattled(crystal(), generator)
    assert closest_contact(atoms) > 0.7
    same = atoms[generator.permutation(len(atoms))]
    same.rotate(generator.uniform(0, 360), generator.normal(size=3), rotate_cell=True)
    same.wrap()
    np.testing.assert_allclose(descriptor(same), descriptor(atoms), atol=1e-6)
    atoms.numbers[[0, 1]] = atoms.numbers[[1, 0]]
    assert np.linalg.norm(descriptor(same) - descriptor(atoms)) > 0.01


def test_the_choice_prefers_the_uncertain_but_takes_neither_a_twin_nor_a_known_frame():
    generator = np.random.default_rng(0)
    known, uncertain, other = (rattled(crystal(), generator) for _ in range(3))
    candidates = [other.copy(), known.copy(), uncertain.copy(), uncertain.copy()]
    candidates[3].rattle(1e-4)
    for frame, spread in zip(candidates, (0.1, 50, 10, 5), strict=True):
        frame.info["spread"] = spread
    assert [each.info["spread"] for each in choose(candidates, [known], 2)] == [10, 0.1]


class Collapsing:
    """Members that agree on a potential without any repulsion."""

    class Calculator(EMT):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            self.results["forces"] = 0.3 * (atoms.positions.mean(axis=0) - atoms.positions)

        def get_property(self, name, atoms=None, *arguments):
            return np.zeros((len(atoms), 3)) if name == "forces_std" else super().get_property(name, atoms, *arguments)

    def calculator(self, member=None):
        return self.Calculator()


def test_a_collapsing_trajectory_stops_and_keeps_only_physical_frames(tmp_path):
    cluster = ase.Atoms("Au2", [(0, 0, 0), (0, 0, 2.5)])
    explore(Collapsing(), Trajectory(tmp_path / "out.extxyz", cluster, cluster, Condition(1, None), 500, seed=0))
    start, *frames = ase.io.read(tmp_path / "out.extxyz", ":")
    assert start.info["stopped"] == "two atoms came too close"
    assert frames and min(each.get_distance(0, 1) for each in frames) > 1.6


def leave_a_folder_in_a_reference_cycle(parent):
    """As a compiled calculator leaves its unpacked kernels."""
    cycle = [tempfile.TemporaryDirectory(dir=parent)]
    cycle.append(cycle)
    return Path(cycle[0].name)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_workers_leave_no_temporary_folders(tmp_path):
    workers = Workers("cpu")
    try:
        folders = workers.map("exploring", "trajectory", leave_a_folder_in_a_reference_cycle, [tmp_path] * 3)
    finally:
        workers.close()
    assert [folder.exists() for folder in folders] == [False] * 3
