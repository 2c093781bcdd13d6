"""Time and memory of opening a tree of generated pw.x calculations, with an empty cache and with a full one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nnet.console import table

OUTPUT = Path(__file__).parents[1] / "tests/datasets/atoms/cases/espresso_scf_failed/good/pw.out"
SIZES = (1250, 5000)
# A process of its own for each figure, which counts from after the imports.
OPEN = """
import resource, sys, time
from nnet.datasets import Structures
before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
frames = len(Structures(sys.argv[1]))
print(frames, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def write_tree(root: Path, size: int, layout: str) -> None:
    """Give each calculation an output, an input and a job's log, in a folder of its own or all in one."""
    for number in range(size):
        folder = root / f"group{number // 100}/run{number}" if layout == "nested" else root
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(OUTPUT, folder / f"pw{number}.out")
        (folder / f"pw{number}.in").write_text("&control\n/\n")
        (folder / f"slurm-{number}.out").write_text("done\n")


def open_tree(root: Path, cache: Path) -> tuple[int, float, float]:
    """Return the number of frames, the seconds, and the growth of the peak memory in MB."""
    output = subprocess.check_output([sys.executable, "-c", OPEN, root], env=os.environ | {"NNET_CACHE": str(cache)})
    frames, seconds, kibibytes = output.split()
    return int(frames), float(seconds), int(kibibytes) * 1024 / 1e6


def main() -> None:
    rows = [["layout", "calculations", "frames", "first, s", "again, s", "memory, MB"]]
    for layout in ("nested", "flat"):
        for size in SIZES:
            with tempfile.TemporaryDirectory() as scratch:
                root, cache = Path(scratch, "data"), Path(scratch, "cache")
                write_tree(root, size, layout)
                frames, first, memory = open_tree(root, cache)
                _, again, _ = open_tree(root, cache)
            rows.append([layout, f"{size:,}", f"{frames:,}", f"{first:.1f}", f"{again:.1f}", f"{memory:.0f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
