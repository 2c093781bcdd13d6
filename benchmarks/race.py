"""`configs/custom/potential.py` against MACE: the error by training time, and by the time of a dynamics step.

Every run has one thread and the same training, validation and test frames, and is timed from the start of its process.
MACE is the PyPI package `mace-torch`, in an environment of its own. Runs that the folder has are kept.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import ase.io
from dynamics import Contender
from race_plots import Entry, Point, plot_by_step, plot_by_training
from timing import ENVIRONMENT, outside_data, restart_on_one_thread

from nnet.console import table


class Data(NamedTuple):
    folder: str
    validation: slice  # of the training file
    structure: str  # whose dynamics step is timed
    mace_options: list[str]


DATA = {
    # The loss weights and the batch size are those of MACE's paper on rMD17.
    "rmd17_ethanol": Data(
        "md/rmd17_ethanol",
        slice(950, None),
        "ethanol",
        ["--batch_size=5", "--forces_weight=1000", "--stage_two_forces_weight=1000"],
    ),
    "mlearn_si": Data("periodic/mlearn_si", slice(4, None, 10), "Si3", ["--batch_size=2", "--loss=stress"]),
}
NNET = {"nnet small": "small", "nnet medium": "medium"}
MACE = {"MACE 32x0e+32x1o": ("32x0e+32x1o", 2), "MACE 128x0e+128x1o": ("128x0e+128x1o", 3)}  # with max_ell
DEFAULT_RUNNERS = [*NNET, "MACE 32x0e+32x1o"]
# Force MAE on ethanol after 1,000 epochs on a GPU, in meV/Å, from github.com/kcheng0407/mace-rmd17-benchmark.
CONVERGED_MACE = {"256x0e": 6.4, "128x0e+128x1o+128x2e": 4.3, "256x0e+256x1o+256x2e+256x3o": 2.7}
MACE_PAPER = {"256x0e+256x1o+256x2e": 2.1}  # Batatia et al. 2022

_SCORE_MACE = """
import json, sys, ase.io, numpy
from mace.calculators import MACECalculator
calculator = MACECalculator(sys.argv[1], default_dtype="float32")
frames = ase.io.read("../test.xyz", ":")
forces = numpy.concatenate([calculator.get_forces(each) - each.arrays["REF_forces"] for each in frames])
energies = [(calculator.get_potential_energy(each) - each.info["REF_energy"]) / len(each) for each in frames]
print(json.dumps([float(numpy.abs(forces).mean()), float(numpy.abs(energies).mean())]))
"""


def write_split(data: Data, folder: Path) -> None:
    """Both sides read the labels under MACE's default keys."""
    train, test = (ase.io.read(outside_data(f"data/atoms/{data.folder}/{name}.xyz"), ":") for name in ("train", "test"))
    for atoms in train + test:
        labels = atoms.calc.results
        atoms.calc = None
        atoms.arrays["REF_forces"] = labels.pop("forces")
        atoms.info |= {f"REF_{key}": value for key, value in labels.items()}
    ase.io.write(folder / "val.xyz", train[data.validation])
    del train[data.validation]
    ase.io.write(folder / "train.xyz", train)
    ase.io.write(folder / "test.xyz", test)


def watch(
    command: list[str], folder: Path, log: str, errors: Callable[[Any], tuple[float, float] | None]
) -> list[Point]:
    """Run a command, and note when each validation appears in its log of JSON lines."""
    points: list[Point] = []
    start = time.monotonic()
    seen = 0  # bytes
    shutil.rmtree(folder, ignore_errors=True)  # of a race that was interrupted
    folder.mkdir(parents=True)
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | ENVIRONMENT, stdout=output, stderr=output)
        status = None
        while status is None:
            time.sleep(0.1)
            status = process.poll()
            lines = b"".join(_read_from(path, seen) for path in folder.glob(log)).split(b"\n")[:-1]
            found = filter(None, (errors(json.loads(line)) for line in lines))
            points += [Point(time.monotonic() - start, 1000 * forces, 1000 * energy) for forces, energy in found]
            seen += sum(len(line) + 1 for line in lines)
    if status:
        raise SystemExit(f"{command[0]} failed. See {output.name}.")
    return points


def _read_from(path: Path, place: int) -> bytes:
    with path.open("rb") as file:
        file.seek(place)
        return file.read()


def run_mace(python: str, data: Data, size: tuple[str, int], folder: Path, seconds: float) -> dict[str, Any]:
    """A trial, which is not counted, finds how many epochs fit. The last quarter of them is MACE's second stage."""
    command = [
        python,
        "-m",
        "mace.cli.run_train",
        "--name=race",
        "--train_file=../train.xyz",
        "--valid_file=../val.xyz",
    ]
    command += ["--E0s=average", "--device=cpu", "--default_dtype=float32", "--ema", "--ema_decay=0.99", "--amsgrad"]
    command += ["--seed=0", "--plot=False", f"--hidden_irreps={size[0]}", f"--max_ell={size[1]}", *data.mace_options]

    def train(place: Path, *options: str) -> list[Point]:
        def errors(line: Any) -> tuple[float, float] | None:
            return (line["mae_f"], line["mae_e_per_atom"]) if line["mode"] == "eval" else None

        return watch([*command, *options], place, "results/*.txt", errors)

    *_, first, second = train(folder.with_name(f"{folder.name}_trial"), "--max_num_epochs=2")
    epochs = max(2 + int((seconds - second.seconds) / (second.seconds - first.seconds)), 2)
    curve = train(folder, f"--max_num_epochs={epochs}", "--stage_two", f"--start_stage_two={3 * epochs // 4}")
    scores = [
        json.loads(subprocess.check_output([python, "-c", _SCORE_MACE, model], cwd=folder).splitlines()[-1])
        for model in ("race.model", "race_stagetwo.model")
        if (folder / model).exists()
    ]
    forces, energy = map(min, zip(*scores, strict=True))  # for each error, MACE gets the better of its two stages
    return {"curve": curve, "test": Point(curve[-1].seconds, 1000 * forces, 1000 * energy)}


def run_nnet(size: str, folder: Path) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).absolute().parents[1] / "main.py"), "--cpu", "--callback_path", "run"]
    command += [
        "-c",
        "configs/custom/potential.py",
        f"size={size}",
        *(f"{x}=../{x}.xyz" for x in ("train", "val", "test")),
    ]

    def errors(line: Any) -> tuple[float, float] | None:
        return None if line["split"] == "train" else (line["forces_mae"], line["energy_per_atom_mae"])

    *curve, test = watch(command, folder, "run/metrics.jsonl", errors)
    return {"curve": curve, "test": test._replace(seconds=curve[-1].seconds)}


def step_times(runners: list[str], data: list[str], python: str) -> dict[str, dict[str, float]]:
    """Return the milliseconds by data and runner. MACE gets the quicker of its eager and its compiled calculator."""
    mace = {name: MACE[name] for name in runners if name in MACE}
    published = {irreps: (irreps, 3) for irreps in CONVERGED_MACE | MACE_PAPER} if mace else {}
    contenders = {name: [Contender(NNET[name], "on")] for name in runners if name in NNET}
    for name, (irreps, max_ell) in (mace | published).items():
        contenders[name] = [Contender(f"mace {irreps} {max_ell}", mode, python=python) for mode in ("", "default")]
    times = {}
    for name in data:
        able = {label: each for label, each in contenders.items() if label in runners or name == "rmd17_ethanol"}
        rounds = [[min(x.seconds(DATA[name].structure) for x in each) for each in able.values()] for _ in range(3)]
        times[name] = {label: 1000 * median(own) for label, own in zip(able, zip(*rounds, strict=True), strict=True)}
    return times


def train_missing(arguments: argparse.Namespace) -> None:
    for name in arguments.data:
        home = arguments.folder / name
        if not (home / "test.xyz").exists():
            home.mkdir(parents=True, exist_ok=True)
            write_split(DATA[name], home)
        for runner in arguments.runners:
            folder = home / runner.replace(" ", "_")
            if folder.with_suffix(".json").exists():
                continue
            if runner in NNET:
                result = run_nnet(NNET[runner], folder)
            else:
                result = run_mace(arguments.mace, DATA[name], MACE[runner], folder, 60 * arguments.minutes)
            folder.with_suffix(".json").write_text(json.dumps(result))


def report(arguments: argparse.Namespace) -> None:
    times = step_times(arguments.runners, arguments.data, arguments.mace)
    entries: dict[str, dict[str, Entry]] = {name: {} for name in arguments.data}
    rows = [["", "", "minutes", "test forces, meV/Å", "energy, meV/atom", "step, ms"]]
    for name in arguments.data:
        for runner in arguments.runners:
            result = json.loads((arguments.folder / name / f"{runner.replace(' ', '_')}.json").read_text())
            entry = Entry([Point(*each) for each in result["curve"]], Point(*result["test"]), times[name][runner])
            entries[name][runner] = entry
            figures = entry.test.seconds / 60, entry.test.forces, entry.test.energy, entry.step
            rows.append([name, runner, *(f"{each:.3g}" for each in figures)])
    measured = times.get("rmd17_ethanol", {})
    published = {x: (measured[x], error) for x, error in (CONVERGED_MACE | MACE_PAPER).items() if x in measured}
    rows += [["published", irreps, "", f"{error}", "", f"{step:.3g}"] for irreps, (step, error) in published.items()]
    print(table(rows))
    plot_by_training(entries, arguments.folder / "race_training.png")
    plot_by_step(entries, {"rmd17_ethanol": published}, arguments.folder / "race_step.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs, their curves and the two plots")
    parser.add_argument("--mace", default=sys.executable, help="a Python that has mace-torch")
    parser.add_argument("--minutes", type=float, default=60, help="for each run of MACE")
    parser.add_argument("--runners", nargs="+", choices=[*NNET, *MACE], default=DEFAULT_RUNNERS)
    parser.add_argument("--data", nargs="+", choices=list(DATA), default=list(DATA))
    parser.add_argument("--only_train", action="store_true", help="leave the timing and the plots for a quiet machine")
    arguments = parser.parse_args()
    train_missing(arguments)
    if not arguments.only_train:
        report(arguments)


if __name__ == "__main__":
    restart_on_one_thread()
    main()
