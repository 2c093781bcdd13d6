"""What the benchmarks share: one thread, a steady allocator, a clock, and the outside data."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

# Read by OpenMP and glibc when a process starts. Without the last two, page faults blur the timings.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "68719476736"}


def restart_on_one_thread() -> None:
    if any(os.environ.get(name) != value for name, value in ENVIRONMENT.items()):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def outside_data(name: str) -> Path:
    path = Path(os.environ.get("NNET_TEST_DATA", ""), name)
    if not path.exists():
        raise SystemExit(f"{path} is missing. Set NNET_TEST_DATA to the folder of reference files and data.")
    return path
