"""One row of gpu.py's table: a shipped config trained through `fit` with its loader, or a calculator in dynamics.

After a warm-up, steps are timed for some seconds. A few more then run under torch's profiler:

- launches: the kernels and copies of a step. On a CPU, its operator calls;
- waits: how often in a step the host waits for a GPU;
- busy: the time in which a kernel runs, as a share of a step without the profiler, which slows the host.

The force error is the RMS difference from float32's forces over their RMS, with the weights that these steps left.
"""

import argparse
import json
import math
import resource
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ase.build
import ase.io
import numpy as np
import torch
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.verlet import VelocityVerlet
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import nnet
from nnet.datasets.scenes.generated import write_scene
from nnet.experiments.config import Config, find_config, run_config
from nnet.options import Options
from nnet.subprocesses import keep_freed_memory
from nnet.training.optim.amp import autocast

PROFILED_STEPS = 3
WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize")  # not cudaDeviceSynchronize, which the profiler calls


class Subject(NamedTuple):
    config: str
    size: str
    batch_size: int
    unit: str = "structures"
    atoms: int = 0  # of the calculator's cell


SUBJECTS = {
    "v1": Subject("oc20/equiformer", "paper", 16),
    "v2_31M": Subject("oc20/equiformer_v2", "31M", 16),
    "v3": Subject("oc20/equiformer_v3", "paper", 8),
    "gaunt": Subject("custom/potential", "medium", 32),
    "calculator_64": Subject("custom/potential", "medium", 1, "MD steps", atoms=64),
    "calculator_1000": Subject("custom/potential", "medium", 1, "MD steps", atoms=1000),
    "gearnet": Subject("proteins/classify", "paper", 8, "proteins"),
    "grid": Subject("scenes/grid", "large", 8192, "rays"),
    "nerf": Subject("scenes/nerf", "paper", 4096, "rays"),
}


class Scale(NamedTuple):
    batches: int  # in the training set
    slab: tuple[int, int, int]  # atoms along each axis; an adsorbate adds 4 to 8
    residues: int
    image_side: int
    warm_up: int  # steps
    seconds: float


FULL = Scale(batches=4, slab=(4, 4, 4), residues=250, image_side=160, warm_up=6, seconds=5.0)
TINY = Scale(batches=2, slab=(2, 2, 1), residues=20, image_side=16, warm_up=2, seconds=0.1)


class Finished(Exception):
    """The row has all its figures."""


class Meter(nnet.Callback):
    """Hands each figure to `note` as soon as it is known."""

    def __init__(self, device: torch.device, scale: Scale, batch_size: int, note: Callable[..., None]) -> None:
        self.device = device
        self.scale = scale
        self.batch_size = batch_size
        self.note = note
        self.first_step_only = False
        self._steps = 0
        self._start = time.perf_counter()
        self._timed_steps = 0
        self._step_seconds = math.nan
        self._profiler: Any = None

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_start(self, run: Any) -> None:
        self._start = self._clock()

    def after_step(self, run: Any) -> None:
        self._steps += 1
        timed = self._steps - self.scale.warm_up
        if self._steps == 1:
            self.note(**{"compile_seconds" if self.first_step_only else "first_step": self._clock() - self._start})
            if self.first_step_only:
                raise Finished
        if timed == 0:
            self._start = self._clock()
        elif self._profiler is not None:
            if timed == self._timed_steps + PROFILED_STEPS:
                self._end_profile()
                raise Finished
        elif timed >= PROFILED_STEPS and time.perf_counter() - self._start >= self.scale.seconds:
            self._end_timing(timed, run)

    def _end_timing(self, steps: int, run: Any) -> None:
        self._timed_steps = steps
        self._step_seconds = (self._clock() - self._start) / steps
        on_gpu = self.device.type == "cuda"
        peak = (
            torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        was_divided = run is not None and run.loader.budget.limit is not None  # for lack of memory
        self.note(
            batch=f"{self.batch_size}{', divided' if was_divided else ''}",
            rate=self.batch_size / self._step_seconds,
            step_ms=1000 * self._step_seconds,
            peak_mib=peak / 2**20,
        )
        if run is not None and run.skipped:
            raise SystemExit(f"{run.skipped} steps made no update")
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        self._profiler = torch.profiler.profile(activities=activities)
        self._profiler.start()

    def _end_profile(self) -> None:
        self._profiler.stop()
        events = self._profiler.events()
        if self.device.type == "cuda":
            work = [each for each in events if each.device_type == DeviceType.CUDA and not each.is_user_annotation]
        else:
            work = [each for each in events if _is_operator(each) and not _is_operator(each.cpu_parent)]
        if not work:
            raise SystemExit("the profiler saw no kernel")
        waits = [each for each in events if each.name in WAITS]
        busy = covered((each.time_range.start, each.time_range.end) for each in work) / 1e6
        self.note(
            launches=len(work) / PROFILED_STEPS,
            waits=len(waits) / PROFILED_STEPS,
            busy=busy / PROFILED_STEPS / self._step_seconds,
        )


def _is_operator(event: Any) -> bool:
    return event is not None and event.name.startswith("aten::")


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the length of the union of intervals."""
    total = 0.0
    reached = -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def slab(scale: Scale, generator: np.random.Generator) -> ase.Atoms:
    """A rattled metal slab with an adsorbate, labelled by EMT. At full scale it has 70 atoms on average."""
    atoms = ase.build.fcc111(generator.choice(["Cu", "Pd", "Pt"]), scale.slab, vacuum=10.0, periodic=True)
    atoms.set_tags(atoms.get_tags() == 1)
    atoms.info = {}
    top = atoms.positions[atoms.get_tags() == 1]
    for number in range(generator.integers(4, 9)):
        layer, site = divmod(number, len(top))
        atoms.append(ase.Atom("CHO"[number % 3], top[site] + [0, 0, 1.9 + 1.4 * layer], tag=2))
    atoms.rattle(0.1, rng=generator)
    atoms.calc = EMT()
    atoms.calc = SinglePointCalculator(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
    return atoms


def write_proteins(folder: Path, count: int, residues: int, generator: np.random.Generator) -> None:
    """Bundles of helices, of alpha carbons alone."""
    labels = ["file,label,split"]
    for number in range(count):
        helix, place = np.divmod(np.arange(int(residues * generator.uniform(0.8, 1.2))), 25)
        x = 2.3 * np.cos(1.745 * place) + 10 * (helix % 3)
        y = 2.3 * np.sin(1.745 * place) + 10 * (helix // 3)
        points = np.stack([x, y, 1.5 * np.where(helix % 2, 24 - place, place)], axis=1)
        lines = [
            f"ATOM  {n:5d}  CA  ALA A{n:4d}    {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00           C\n"
            for n, (x, y, z) in enumerate(points + generator.normal(0, 0.2, points.shape), 1)
        ]
        (folder / f"{number}.pdb").write_text("".join(lines))
        labels.append(f"{number}.pdb,{'ab'[number % 2]},{'valid' if number < 2 else 'train'}")
    (folder / "labels.csv").write_text("\n".join(labels) + "\n")


def config_on_generated_data(subject: Subject, scale: Scale, folder: Path) -> Config:
    generator = np.random.default_rng(0)
    count = scale.batches * subject.batch_size
    options = {"data": str(folder)}
    if subject.unit == "rays":
        write_scene(folder, {"train": 12, "val": 1}, scale.image_side)
    elif subject.unit == "proteins":
        write_proteins(folder, count + 2, scale.residues, generator)
    else:
        options = {split: str(folder / f"{split}.extxyz") for split in ("train", "val")}
        ase.io.write(options["train"], [slab(scale, generator) for _ in range(count)])
        ase.io.write(options["val"], slab(scale, generator))
    options |= {"size": subject.size, "batch_size": str(subject.batch_size)}
    return run_config(find_config(f"configs/{subject.config}.py"), Options(options), seed=0)


def train(config: Config, meter: Meter, precision: str, is_compiled: bool) -> None:
    model = config.model.set_ema(config.get("ema_tau"))
    if isinstance(model, nnet.models.ViewSynthesis):
        model.network.advance = _in_few_steps(model.network.advance, meter)  # type: ignore[method-assign]
    with suppress(Finished):
        model.fit(
            config.require("training_dataset"),
            callbacks=[meter],
            steps_per_epoch=100_000,
            precision=precision,
            compile="on" if is_compiled else "off",
        )


def _in_few_steps(advance: Callable[[float], bool], meter: Meter) -> Any:
    """Let a grid reach its final resolution in the first half of the warm-up."""
    steps = iter(range(2**62))
    return lambda _: advance(next(steps) / meter.scale.warm_up / 1.5)


def run_dynamics(config: Config, meter: Meter, count: int) -> None:
    config.model.prepare(config.require("training_dataset"))
    element = int(config.require("training_dataset")[0].atomic_numbers[0])
    atoms = ase.build.bulk(ase.Atom(element).symbol).repeat(round(count ** (1 / 3)))
    atoms.rattle(0.05)
    atoms.calc = nnet.Calculator(config.model, device=meter.device)
    dynamics = VelocityVerlet(atoms, timestep=0.01)
    meter.on_start(None)
    with suppress(Finished):
        while True:
            dynamics.step()
            meter.after_step(None)


def force_error(model: nnet.Model, device: torch.device, precision: str, structures: list[ase.Atoms]) -> float:
    def forces(precision: str) -> np.ndarray:
        with autocast(device, precision):
            return np.concatenate([row["forces"] for row in model.predict(structures)])

    exact = forces("fp32")
    return float(np.linalg.norm(forces(precision) - exact) / np.linalg.norm(exact))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=SUBJECTS)
    parser.add_argument("precision")
    parser.add_argument("mode", choices=("eager", "compiled"))
    parser.add_argument("device", type=torch.device)
    parser.add_argument("results", type=Path, help="the file to add lines of JSON to")
    parser.add_argument("--first_step_only", action="store_true", help="only compile, on a small batch")
    arguments = parser.parse_args()

    def note(**values: Any) -> None:
        with arguments.results.open("a") as file:
            name = f"{arguments.subject}-{arguments.precision}-{arguments.mode}"
            print(json.dumps({"row": name, **values}), file=file)

    device = arguments.device
    subject = SUBJECTS[arguments.subject]
    scale = FULL if device.type == "cuda" else TINY
    if scale is TINY:
        subject = subject._replace(size="small", atoms=subject.atoms // 8)
    if (scale is TINY or arguments.first_step_only) and not subject.atoms:
        subject = subject._replace(batch_size=128 if subject.unit == "rays" else 2)
    if scale is FULL and arguments.subject == "grid":  # a step is faster once the grid has learned where space is empty
        scale = scale._replace(warm_up=300)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU, at tiny sizes"
    note(machine=f"{machine}; torch {torch.__version__}; generated data", unit=subject.unit)

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        config = config_on_generated_data(subject, scale, Path(scratch))
        config.model.to(device)
        meter = Meter(device, scale, subject.batch_size, note)
        meter.first_step_only = arguments.first_step_only
        if subject.atoms:
            run_dynamics(config, meter, subject.atoms)
            return
        train(config, meter, arguments.precision, arguments.mode == "compiled")
        if subject.unit == "structures" and arguments.precision != "fp32" and arguments.mode == "eager":
            structures = ase.io.read(Path(scratch, "train.extxyz"), ":4")
            note(force_error=force_error(config.model, device, arguments.precision, structures))


if __name__ == "__main__":
    main()
