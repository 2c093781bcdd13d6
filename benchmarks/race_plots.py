"""The two pictures of race.py."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import ticker
from matplotlib.figure import Figure


class Point(NamedTuple):
    seconds: float
    forces: float  # MAE, in meV/Å
    energy: float  # MAE, in meV per atom


class Entry(NamedTuple):
    curve: list[Point]  # on the validation frames
    test: Point
    step: float  # of dynamics, in ms


Entries = Mapping[str, Mapping[str, Entry]]  # by data, and by runner


def _panels(entries: Entries, xlabel: str, ylabel: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9.5, 4.2), layout="constrained")
    panels = figure.subplots(1, len(entries), squeeze=False)[0]
    for axes, data in zip(panels, entries, strict=True):
        axes.set(title=data, xlabel=xlabel, ylabel=ylabel, xscale="log", yscale="log")
        axes.grid(alpha=0.3)
        axes.margins(0.12)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5) if axis is axes.yaxis else (1, 3)))
            axis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    return figure, panels


def _save(figure: Figure, path: Path) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def plot_by_training(entries: Entries, path: Path) -> None:
    figure, panels = _panels(entries, "minutes of training on one thread", "validation force MAE, meV/Å")
    for axes, runners in zip(panels, entries.values(), strict=True):
        for name, entry in runners.items():
            axes.plot([each.seconds / 60 for each in entry.curve], [each.forces for each in entry.curve], label=name)
    _save(figure, path)


def plot_by_step(entries: Entries, published: Mapping[str, Mapping[str, tuple[float, float]]], path: Path) -> None:
    """`published` has the time of a step and the error, by data and by MACE's irreps."""
    figure, panels = _panels(entries, "ms per dynamics step on one thread", "test force MAE, meV/Å")
    for axes, (data, runners) in zip(panels, entries.items(), strict=True):
        for name, entry in runners.items():
            axes.plot(entry.step, entry.test.forces, "o", label=name)
        if points := published.get(data):
            axes.plot(*zip(*points.values(), strict=True), "s", color="0.4", fillstyle="none", label="MACE, published")
            for irreps, point in points.items():
                size = f"{irreps.partition('x')[0]}, L={irreps.count('+')}"
                axes.annotate(size, point, (-6, 0), textcoords="offset points", ha="right", va="center", fontsize=8)
    _save(figure, path)
