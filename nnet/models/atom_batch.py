"""From samples to the graph and labels of a batch, checked on the way. This runs in loader workers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.geometry.neighbours import Neighbours, find_neighbours
from nnet.networks.atomistic import AtomisticNetwork


@dataclass(frozen=True)
class AtomBatch:
    graph: AtomGraph
    free: Tensor  # [atoms]: False for fixed atoms
    energy: Tensor | None  # [structures], float64, in eV
    forces: Tensor | None  # [atoms, 3], in eV/Å
    origins: tuple[str, ...]


def origin_of(sample: Any) -> str:
    return str(getattr(sample, "origin", "a sample"))


def array_of(sample: Any, name: str) -> np.ndarray | None:
    value = getattr(sample, name, None)
    return None if value is None else np.asarray(value.numpy(force=True) if isinstance(value, Tensor) else value)


def required(sample: Any, name: str) -> np.ndarray:
    value = array_of(sample, name)
    if value is None:
        raise UserError(f"{origin_of(sample)} has no '{name}'. Give samples the fields of nnet.datasets.Structures.")
    return value


def label_of(sample: Any, name: str) -> np.ndarray:
    value = array_of(sample, name)
    if value is None:
        found = getattr(sample, "other_keys", None)
        cure = f"It has {found}. Name the label with {name}_key=, or" if found else "Use a file with labels, or"
        raise UserError(f"{origin_of(sample)}: no {name}. {cure} remove the frame.")
    if not np.isfinite(value).all():
        raise UserError(f"{origin_of(sample)}: a value of the {name} is not finite. Remove the frame.")
    return value.astype(np.float64)


def symbols(numbers: Collection[int]) -> str:
    return ", ".join(chemical_symbols[number] for number in sorted(numbers))


def numbers_of(sample: Any, network: AtomisticNetwork) -> np.ndarray:
    numbers = required(sample, "atomic_numbers").astype(np.int64)
    if beyond := set(numbers.tolist()).difference(network.elements):
        raise UserError(
            f"{origin_of(sample)}: the network has no weights for {symbols(beyond)}. "
            "Remove the structure, or train a network with it in `elements`."
        )
    return numbers


def tags_of(sample: Any, network: AtomisticNetwork) -> np.ndarray:
    tags = array_of(sample, "tags")
    if tags is None or not network.uses_tags:
        return np.zeros(len(sample.pos), dtype=np.int64)
    if tags.min() < 0 or tags.max() > 2:
        raise UserError(
            f"{origin_of(sample)}: tags run from {tags.min()} to {tags.max()}, but this network reads OC20's: "
            "0 sub-surface, 1 surface, 2 adsorbate. Set those, or train a network with tags=False."
        )
    return tags.astype(np.int64)


def free_atoms(sample: Any) -> np.ndarray:
    fixed = array_of(sample, "fixed")
    return np.ones(len(sample.pos), dtype=bool) if fixed is None else ~fixed.astype(bool)


def periodicity(sample: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the cell and pbc. A cell without pbc is periodic, as in OC20's records."""
    cell, pbc = array_of(sample, "cell"), array_of(sample, "pbc")
    pbc = np.full(3, cell is not None and cell.any()) if pbc is None else pbc.astype(bool).reshape(3)
    return np.zeros((3, 3)) if cell is None else cell.astype(np.float64).reshape(3, 3), pbc


def neighbours_of(sample: Any, network: AtomisticNetwork) -> Neighbours:
    positions = required(sample, "pos").astype(np.float64)
    try:
        return find_neighbours(positions, *periodicity(sample), network.cutoff, network.max_neighbors)
    except UserError as error:
        raise UserError(f"{origin_of(sample)}: {error}") from None


def make_batch(samples: Sequence[Any], network: AtomisticNetwork, labels: Collection[str]) -> AtomBatch:
    def joined(name: str, shape: tuple[int, ...]) -> Tensor | None:
        if name not in labels:
            return None
        return torch.from_numpy(np.concatenate([label_of(sample, name).reshape(shape) for sample in samples]))

    neighbours = [neighbours_of(sample, network) for sample in samples]
    numbers = [numbers_of(sample, network) for sample in samples]
    return AtomBatch(
        AtomGraph.join(numbers, [tags_of(sample, network) for sample in samples], neighbours),
        torch.from_numpy(np.concatenate([free_atoms(sample) for sample in samples])),
        joined("energy", (1,)),
        joined("forces", (-1, 3)),
        tuple(map(origin_of, samples)),
    )
