"""Peak memory of training size=paper on the generated sample, with and without a budget of edges."""

import tempfile
from pathlib import Path

from timing import run_oc20

from nnet.console import table

BATCH_SIZES = (4, 40)
CASES = {
    "no budget": ["--micro_batch_budget", "0"],
    "a budget of 2,000 edges": ["--micro_batch_budget", "2000"],
    "no budget, activation checkpointing": ["--micro_batch_budget", "0", "--activation_checkpointing"],
}


def main(folder: Path) -> None:
    rows = [["", *(f"batch of {size}, GB" for size in BATCH_SIZES), "ratio"]]
    for name, words in CASES.items():
        small, large = (
            run_oc20(folder, "size=paper", f"batch_size={size}", "--max_steps", 4, *words).peak_bytes / 1e9
            for size in BATCH_SIZES
        )
        rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}"])
    print("The largest resident size of the whole process over four steps")
    print(table(rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
