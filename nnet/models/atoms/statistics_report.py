"""`--mode compute_stats`: what datasets hold, as a table, JSON and histograms."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase.data import chemical_symbols

from nnet.console import Progress, table
from nnet.datasets.atoms.labels import RELAXED_POSITIONS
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
BINS, COLUMNS = 40, 3


class DatasetSummary(NamedTuple):
    size: int
    values: dict[str, np.ndarray]
    compositions: np.ndarray  # [structures, ELEMENTS]
    has_energy: np.ndarray  # [structures]


def report(datasets: Mapping[str, Dataset], network: AtomisticNetwork, target: str, unit: str, folder: Path) -> None:
    censuses = {name: _census(name, dataset, network, target) for name, dataset in datasets.items()}
    if not DistributedContext.current().is_main:
        return
    units = UNITS | {target: unit, f"{target}_per_atom": unit}
    summaries = {name: _summary(censuses[name], dataset, target) for name, dataset in datasets.items()}
    for name, summary in summaries.items():
        log.info(_tables(name, summary, units))
    make_folder(folder, "Choose another with --callback_path.")
    graph = {"cutoff": network.cutoff, "max_neighbors": network.max_neighbors}
    write_json(folder / "statistics.json", {**graph, "units": units, "datasets": summaries})
    labels = {name + " (generated)" * is_generated(datasets[name]): each for name, each in censuses.items()}
    _plot(labels, units, folder / "statistics.pdf")
    log.info("\nWrote %s and statistics.pdf", folder / "statistics.json")


def _census(name: str, dataset: Dataset, network: AtomisticNetwork, target: str) -> DatasetSummary:
    processes = DistributedContext.current()
    with processes.main_first():
        source = open_source(dataset, f"the dataset '{name}'")
    mine = source.subset(MAX_STRUCTURES).tensor_split(processes.world_size)[processes.rank].tolist()
    found: dict[str, list[Any]] = defaultdict(list)
    with Progress(f"reading {name}", len(mine), "structure") as progress:
        for index in mine:
            for key, values in _measure(source.read(index), network, target).items():
                found[key].append(np.ravel(values))
            progress.update()
    parts = processes.all_gather({key: np.concatenate(values) for key, values in found.items()})
    keys = dict.fromkeys(key for part in parts for key in part)
    values = {key: np.concatenate([part[key] for part in parts if key in part]) for key in keys}
    compositions, has_energy = values.pop("composition").reshape(-1, ELEMENTS), values.pop("has_energy")
    return DatasetSummary(
        source.size, {key: each for key, each in values.items() if len(each)}, compositions, has_energy
    )


def _measure(sample: Any, network: AtomisticNetwork, target: str) -> dict[str, Any]:
    numbers, free = batch.required(sample, "atomic_numbers").astype(int), batch.free_atoms(sample)
    edges, has_energy = len(batch.neighbours_of(sample, network).source), hasattr(sample, "energy")
    values: dict[str, Any] = {"composition": np.bincount(numbers, minlength=ELEMENTS), "has_energy": has_energy}
    values |= {"atoms": len(numbers), "edges": edges, "degree": edges / len(numbers)}
    if has_energy:
        values[target] = batch.label_of(sample, "energy")
        values[f"{target}_per_atom"] = values[target] / len(numbers)
    if hasattr(sample, "forces"):
        values["forces"] = batch.label_of(sample, "forces")[free]
    if (stress := batch.stress_of(sample)) is not None:
        values["stress"] = stress[np.triu_indices(3)]
    if hasattr(sample, RELAXED_POSITIONS):
        values["displacement"] = np.linalg.norm(batch.way_to_relaxed(sample)[free], axis=1)
    return values


def _summary(census: DatasetSummary, dataset: Dataset, target: str) -> dict[str, Any]:
    summary: dict[str, Any] = {"source": describe(dataset), "generated": is_generated(dataset)}
    summary |= {"structures": census.size, "read": len(census.compositions)}
    summary["quantities"] = {
        key: {"count": len(x), "mean": x.mean(), "std": x.std(), "min": float(x.min()), "max": float(x.max())}
        for key, x in census.values.items()
    }
    summary["elements"] = {
        chemical_symbols[number]: {"atoms": int(counts.sum()), "structures": int(np.count_nonzero(counts))}
        for number, counts in enumerate(census.compositions.T)
        if counts.any()
    }
    if census.has_energy.any():
        labelled = census.compositions[census.has_energy]
        references, rank = fit_references(labelled, census.values[target])
        present = np.flatnonzero(labelled.any(axis=0))
        summary["references"] = {chemical_symbols[number]: references[number] for number in present}
        summary["references_are_unique"] = rank == len(present)
        summary["mae_of_references"] = np.abs(census.values[target] - labelled @ references).mean()
    return summary


def _tables(name: str, summary: Mapping[str, Any], units: Mapping[str, str]) -> str:
    subset = f"; a fixed subset of {summary['read']:,} was read" * (summary["read"] < summary["structures"])
    rows = [
        [key, *(f"{x[column]:.5g}" for column in ("mean", "std", "min", "max")), units.get(key, "")]
        for key, x in summary["quantities"].items()
    ]
    references = summary.get("references", {})
    elements = [
        [symbol, f"{x['atoms']:,}", f"{x['structures']:,}", f"{references[symbol]:.6g}" if symbol in references else ""]
        for symbol, x in summary["elements"].items()
    ]
    lines = ["", f"{name}: {summary['structures']:,} structures from {summary['source']}{subset}"]
    lines += [table([["", "mean", "std", "min", "max", ""], *rows]), ""]
    lines.append(table([["element", "atoms", "structures", "reference" * bool(references)], *elements]))
    if references:
        caveat = " These compositions do not fix them, so they will not transfer." * (
            not summary["references_are_unique"]
        )
        lines.append(f"The references leave a mean absolute error of {summary['mae_of_references']:.4g}.{caveat}")
    return "\n".join(lines)


def _plot(censuses: Mapping[str, DatasetSummary], units: Mapping[str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    keys = list(dict.fromkeys(key for census in censuses.values() for key in census.values))
    rows = -(-len(keys) // COLUMNS) + 1
    figure = Figure(figsize=(4 * COLUMNS, 2.8 * rows), layout="constrained")
    for number, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, COLUMNS, number)
        bins = _bins(np.concatenate([census.values[key] for census in censuses.values() if key in census.values]))
        for colour, census in enumerate(censuses.values()):
            if key in census.values:
                shares = np.histogram(census.values[key], bins)[0] / len(census.values[key])
                axes.stairs(shares, bins, color=f"C{colour}", linewidth=1.5)
        unit = f" ({units[key]})" if units.get(key) else ""
        axes.set_xlabel(MEANINGS.get(key, key.replace("_", " ")) + unit, parse_math=False)
        axes.set(ylabel="share", yscale="log" if key in UNITS else "linear")

    last_row = (rows - 1) * COLUMNS + 1, rows * COLUMNS
    axes, width = figure.add_subplot(rows, COLUMNS, last_row), 0.8 / len(censuses)
    numbers = np.flatnonzero(np.any([census.compositions.any(axis=0) for census in censuses.values()], axis=0))
    for place, (name, census) in enumerate(censuses.items()):
        shares = (census.compositions[:, numbers] > 0).mean(axis=0)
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
