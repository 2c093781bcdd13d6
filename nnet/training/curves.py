"""`train_stats.pdf`: one panel per metric."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnet.files import atomic_write
from nnet.training.evaluation import BASELINE

BOOKKEEPING = ("step", "epoch", "split", "seconds", "samples", "generated", "skipped")
MOST_POINTS = 1000
COLUMNS = 3

Records = Sequence[Mapping[str, Any]]


def plot_curves(records: Records, units: Mapping[str, str], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    numeric = (name for record in records for name, value in record.items() if isinstance(value, int | float))
    names = [name for name in dict.fromkeys(numeric) if name not in BOOKKEEPING and not name.startswith(BASELINE)]
    rows = max(1, -(-len(names) // COLUMNS))
    with rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(4 * COLUMNS, 2.8 * rows + 0.4), layout="constrained")
        for number, name in enumerate(names, start=1):
            axes = figure.add_subplot(rows, COLUMNS, number)
            _draw(axes, records, name)
            axes.set_title(f"{name} ({units[name]})" if units.get(name) else name, parse_math=False)
        if any(record.get("generated") for record in records):
            figure.suptitle("Generated data")
        with atomic_write(path) as file:
            figure.savefig(file, format="pdf")


def _draw(axes: Any, records: Records, name: str) -> None:
    everything = []
    for colour, split in enumerate(dict.fromkeys(record["split"] for record in records)):
        for key, label, style in ((name, split, "-"), (BASELINE + name, f"{split}, baseline", "--")):
            points = [
                (r["step"], r[key]) for r in records if r["split"] == split and isinstance(r.get(key), int | float)
            ]
            if points:
                groups = np.array_split(np.array(points, dtype=float), min(len(points), MOST_POINTS))
                steps, values = np.array([group.mean(axis=0) for group in groups]).T
                axes.plot(steps, values, style, color=f"C{colour}", marker="." * (len(points) < 40), label=label)
                everything.extend(values)
    if min(everything) > 0 and max(everything) > 10 * min(everything):
        axes.set_yscale("log")
    axes.set_xlabel("step")
    axes.grid(alpha=0.3)
    for text in axes.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
