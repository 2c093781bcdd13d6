"""What the benchmarks share: one thread, a steady allocator, a clock, whole runs, and the outside data."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import ase

# Read by OpenMP and glibc when a process starts. Without the last two, page faults blur the timings.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "68719476736"}
# A process inherits its parent's peak memory, so a small one has to start the command.
_PEAK_OF_COMMAND = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def restart_on_one_thread() -> None:
    if any(os.environ.get(name) != value for name, value in ENVIRONMENT.items()):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # resident, of the largest process


def run_oc20(folder: Path, *words: object) -> Cost:
    """Run the OC20 config on one thread per process, with `folder` as its run folder."""
    command = [sys.executable, str(Path(__file__).parents[1] / "main.py"), "-c", "configs/oc20/equiformer.py", "--cpu"]
    command += map(str, ["--callback_path", folder, "--compile", "off", *words])
    start = time.perf_counter()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    kibibytes = subprocess.check_output([sys.executable, "-c", _PEAK_OF_COMMAND, *command], env=environment)
    return Cost(time.perf_counter() - start, int(kibibytes) * 1024)


def md17_ethanol(numbers: range) -> list["ase.Atoms"]:
    """Return frames of the original MD17's ethanol, with their labels in eV and Å."""
    import ase
    from ase.calculators.singlepoint import SinglePointCalculator

    from nnet.datasets import Structures

    samples = Structures(outside_data("data/atoms/md/md17_ethanol"))
    frames = []
    for sample in map(samples.__getitem__, numbers):
        atoms = ase.Atoms(sample.atomic_numbers.numpy(), sample.pos.numpy())
        atoms.calc = SinglePointCalculator(atoms, energy=sample.energy.item(), forces=sample.forces.numpy())
        frames.append(atoms)
    return frames


def outside_data(name: str) -> Path:
    path = Path(os.environ.get("NNET_TEST_DATA", ""), name)
    if not path.exists():
        raise SystemExit(f"{path} is missing. Set NNET_TEST_DATA to the folder of reference files and data.")
    return path
