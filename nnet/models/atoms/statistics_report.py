"""`--mode compute_stats`: what datasets hold, as a table, JSON and histograms."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase.data import chemical_symbols

from nnet.arithmetic import ceil_div
from nnet.console import Progress, table
from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.sample import as_sample
from nnet.files import atomic_write, make_folder, write_json
from nnet.models.atoms import batch
from nnet.models.atoms.statistics import MAX_STRUCTURES, fit_references
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork
from nnet.training.data.sources import describe, is_generated, open_source
from nnet.training.distributed.context import DistributedContext
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)

UNITS = {"forces": "eV/Å", "stress": "eV/Å³", "displacement": "Å"}
MEANINGS = {
    "atoms": "atoms per structure",
    "edges": "edges per structure",
    "degree": "edges per atom, by structure",
    "forces": "force components of free atoms",
    "stress": "stress components",
    "displacement": "way of free atoms to their relaxed place",
}
BINS = 40
COLUMNS = 3


class DatasetSummary(NamedTuple):
    size: int
    values: dict[str, np.ndarray]
    compositions: np.ndarray  # [structures, ELEMENTS]
    has_energy: np.ndarray  # [structures]


def report(datasets: Mapping[str, Dataset], network: AtomisticNetwork, target: str, unit: str, folder: Path) -> None:
    summaries = {name: _read_summary(name, dataset, network, target) for name, dataset in datasets.items()}
    if not DistributedContext.current().is_main:
        return
    units = UNITS | {target: unit, f"{target}_per_atom": unit}
    all_figures = {name: _figures(summaries[name], dataset, target) for name, dataset in datasets.items()}
    for name, figures in all_figures.items():
        log.info(_tables(name, figures, units))
    make_folder(folder, "Choose another with --callback_path.")
    graph = {"cutoff": network.cutoff, "max_neighbors": network.max_neighbors}
    write_json(folder / "statistics.json", {**graph, "units": units, "datasets": all_figures})
    labels = {f"{name} (generated)" if is_generated(datasets[name]) else name: each for name, each in summaries.items()}
    _plot(labels, units, folder / "statistics.pdf")
    log.info("\nWrote %s and statistics.pdf", folder / "statistics.json")


def _read_summary(name: str, dataset: Dataset, network: AtomisticNetwork, target: str) -> DatasetSummary:
    distributed = DistributedContext.current()
    with distributed.main_first():
        source = open_source(dataset, f"the dataset '{name}'")
    mine = source.subset(MAX_STRUCTURES).tensor_split(distributed.world_size)[distributed.rank].tolist()
    found: dict[str, list[Any]] = defaultdict(list)
    with Progress(f"reading {name}", len(mine), "structure") as progress:
        for index in mine:
            sample = as_sample(source.read(index), f"structure {index} of {name}", labelled=True)
            for key, values in _measure(sample, network, target).items():
                found[key].append(np.ravel(values))
            progress.update()
    parts = distributed.all_gather({key: np.concatenate(values) for key, values in found.items()})
    keys = dict.fromkeys(key for part in parts for key in part)
    values = {key: np.concatenate([part[key] for part in parts if key in part]) for key in keys}
    compositions = values.pop("composition").reshape(-1, ELEMENTS)
    has_energy = values.pop("has_energy")
    return DatasetSummary(
        source.size, {key: each for key, each in values.items() if len(each)}, compositions, has_energy
    )


def _measure(sample: Any, network: AtomisticNetwork, target: str) -> dict[str, Any]:
    numbers = batch.required(sample, "atomic_numbers").astype(int)
    free = batch.free_atoms(sample)
    edges = len(batch.neighbours_of(sample, network).source)
    labels = [name for name in batch.WEIGHT_COLUMNS if hasattr(sample, name)]
    has_energy = batch.is_wanted(sample, "energy", labels)
    values: dict[str, Any] = {"composition": np.bincount(numbers, minlength=ELEMENTS), "has_energy": has_energy}
    values |= {"atoms": len(numbers), "edges": edges, "degree": edges / len(numbers)}
    if has_energy:
        values[target] = batch.label_of(sample, "energy")
        values[f"{target}_per_atom"] = values[target] / len(numbers)
    if batch.is_wanted(sample, "forces", labels):
        values["forces"] = batch.label_of(sample, "forces")[free]
    if (stress := batch.stress_of(sample)) is not None:
        values["stress"] = stress[np.triu_indices(3)]
    if batch.is_wanted(sample, RELAXED_POSITIONS, labels):
        values["displacement"] = np.linalg.norm(batch.displacement_to_relaxed(sample)[free], axis=1)
    return values


def _figures(summary: DatasetSummary, dataset: Dataset, target: str) -> dict[str, Any]:
    figures: dict[str, Any] = {"source": describe(dataset), "generated": is_generated(dataset)}
    figures |= {"structures": summary.size, "read": len(summary.compositions)}
    figures["quantities"] = {
        key: {"count": len(x), "mean": x.mean(), "std": x.std(), "min": float(x.min()), "max": float(x.max())}
        for key, x in summary.values.items()
    }
    figures["elements"] = {
        chemical_symbols[number]: {"atoms": int(counts.sum()), "structures": int(np.count_nonzero(counts))}
        for number, counts in enumerate(summary.compositions.T)
        if counts.any()
    }
    if summary.has_energy.any():
        labelled = summary.compositions[summary.has_energy]
        references, rank = fit_references(labelled, summary.values[target])
        present = np.flatnonzero(labelled.any(axis=0))
        figures["references"] = {chemical_symbols[number]: references[number] for number in present}
        figures["references_are_unique"] = rank == len(present)
        figures["mae_of_references"] = np.abs(summary.values[target] - labelled @ references).mean()
    return figures


def _tables(name: str, figures: Mapping[str, Any], units: Mapping[str, str]) -> str:
    subset = f"; a fixed subset of {figures['read']:,} was read" if figures["read"] < figures["structures"] else ""
    rows = [
        [key, *(f"{x[column]:.5g}" for column in ("mean", "std", "min", "max")), units.get(key, "")]
        for key, x in figures["quantities"].items()
    ]
    references = figures.get("references", {})
    elements = [
        [symbol, f"{x['atoms']:,}", f"{x['structures']:,}", f"{references[symbol]:.6g}" if symbol in references else ""]
        for symbol, x in figures["elements"].items()
    ]
    lines = ["", f"{name}: {figures['structures']:,} structures from {figures['source']}{subset}"]
    lines += [table([["", "mean", "std", "min", "max", ""], *rows]), ""]
    lines.append(table([["element", "atoms", "structures", "reference" if references else ""], *elements]))
    if references:
        caveat = (
            ""
            if figures["references_are_unique"]
            else " These compositions do not fix them, so they will not transfer."
        )
        lines.append(f"The references leave a mean absolute error of {figures['mae_of_references']:.4g}.{caveat}")
    return "\n".join(lines)


def _plot(summaries: Mapping[str, DatasetSummary], units: Mapping[str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    keys = list(dict.fromkeys(key for summary in summaries.values() for key in summary.values))
    rows = ceil_div(len(keys), COLUMNS) + 1
    figure = Figure(figsize=(4 * COLUMNS, 2.8 * rows), layout="constrained")
    for number, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, COLUMNS, number)
        bins = _bins(np.concatenate([summary.values[key] for summary in summaries.values() if key in summary.values]))
        for colour, summary in enumerate(summaries.values()):
            if key in summary.values:
                shares = np.histogram(summary.values[key], bins)[0] / len(summary.values[key])
                axes.stairs(shares, bins, color=f"C{colour}", linewidth=1.5)
        unit = f" ({units[key]})" if units.get(key) else ""
        axes.set_xlabel(MEANINGS.get(key, key.replace("_", " ")) + unit, parse_math=False)
        axes.set(ylabel="share", yscale="log" if key in UNITS else "linear")

    last_row = (rows - 1) * COLUMNS + 1, rows * COLUMNS
    axes = figure.add_subplot(rows, COLUMNS, last_row)
    width = 0.8 / len(summaries)
    numbers = np.flatnonzero(np.any([summary.compositions.any(axis=0) for summary in summaries.values()], axis=0))
    for place, (name, summary) in enumerate(summaries.items()):
        shares = (summary.compositions[:, numbers] > 0).mean(axis=0)
        axes.bar(np.arange(len(numbers)) - 0.4 + (place + 0.5) * width, shares, width, label=name)
    axes.set_xticks(range(len(numbers)), [chemical_symbols[number] for number in numbers], fontsize="small")
    axes.set_ylabel("share of structures")
    for text in figure.legend(loc="outside upper center", ncols=5, frameon=False).get_texts():
        text.set_parse_math(False)
    with atomic_write(path) as file:
        figure.savefig(file, format="pdf")


def _bins(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "i" and np.ptp(values) <= 2 * BINS:
        return np.arange(values.min() - 0.5, values.max() + 1)
    return np.histogram_bin_edges(values, BINS)
