"""`train_stats.pdf`: one panel per metric."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnet.arithmetic import ceil_div
from nnet.files import atomic_write
from nnet.training.evaluation import BASELINE

BOOKKEEPING = ("step", "epoch", "split", "seconds", "samples", "generated", "skipped")
MAX_POINTS = 1000
COLUMNS = 3

Records = Sequence[Mapping[str, Any]]


def plot_curves(records: Records, units: Mapping[str, str], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    numeric = (name for record in records for name, value in record.items() if isinstance(value, int | float))
    names = [name for name in dict.fromkeys(numeric) if name not in BOOKKEEPING and not name.startswith(BASELINE)]
    rows = max(1, ceil_div(len(names), COLUMNS))
    with rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        # A fixed layout and plain tick labels draw several times faster, and training waits for this.
        height = 2.8 * rows + 0.8
        figure = Figure(figsize=(4 * COLUMNS, height))
        figure.subplots_adjust(0.06, 0.55 / height, 0.98, 1 - 1.1 / height, wspace=0.25, hspace=0.45)
        for number, name in enumerate(names, start=1):
            axes = figure.add_subplot(rows, COLUMNS, number)
            _draw(axes, records, name)
            axes.set_title(f"{name} ({units[name]})" if units.get(name) else name, y=1, parse_math=False)
        lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
        title = "Generated data" if any(record.get("generated") for record in records) else None
        legend = figure.legend(handles=list(lines.values()), loc="upper center", ncols=7, frameon=False, title=title)
        for text in legend.get_texts():
            text.set_parse_math(False)
        with atomic_write(path) as file:
            figure.savefig(file, format="pdf")


def _draw(axes: Any, records: Records, name: str) -> None:
    from matplotlib import ticker

    everything = []
    for colour, split in enumerate(dict.fromkeys(record["split"] for record in records)):
        for key, label, style in ((name, split, "-"), (BASELINE + name, f"{split}, baseline", "--")):
            points = [
                (r["step"], r[key]) for r in records if r["split"] == split and isinstance(r.get(key), int | float)
            ]
            if points:
                groups = np.array_split(np.array(points, dtype=float), min(len(points), MAX_POINTS))
                steps, values = np.array([group.mean(axis=0) for group in groups]).T
                axes.plot(steps, values, style, color=f"C{colour}", marker="." if len(points) < 40 else "", label=label)
                everything.extend(values)
    if min(everything) > 0 and max(everything) > 10 * min(everything):
        axes.set_yscale("log")
        fine = max(everything) < 100 * min(everything)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if fine else (1,), numticks=7))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    else:
        axes.locator_params(axis="y", nbins=4)
    axes.locator_params(axis="x", nbins=4)
    axes.set_xlabel("step")
    axes.xaxis.set_label_coords(0.5, -0.15)
    axes.yaxis.set_label_coords(0, 0)  # left to itself, it would measure every tick
    axes.grid(alpha=0.3)
