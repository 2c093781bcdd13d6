"""Peak memory of `--mode prediction` on a generated file, and on one ten times as long."""

import tempfile
from pathlib import Path

import ase.io
from timing import run_oc20

from nnet.console import table
from nnet.datasets.atoms.oc20.generated import generate

DISTINCT = 100
SIZES = (1000, 10_000)


def main(folder: Path) -> None:
    run_oc20(folder / "run", "--max_steps", 1)
    ase.io.write(folder / "distinct.extxyz", [generate(system, {})[0] for system in range(DISTINCT)])
    rows = [["structures", "seconds", "peak memory, MB"]]
    for size in SIZES:
        path = folder / f"{size}.extxyz"
        path.write_text((folder / "distinct.extxyz").read_text() * (size // DISTINCT))
        cost = run_oc20(folder / "run", "--mode", "prediction", "--input", path, "batch_size=16")
        rows.append([f"{size:,}", f"{cost.seconds:.0f}", f"{cost.peak_bytes / 1e6:.0f}"])
    print(f"The whole command on one thread, conversion included\n{table(rows)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
