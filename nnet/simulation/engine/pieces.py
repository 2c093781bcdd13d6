"""Cutting a large system into compact pieces, each with the edges that lead to its atoms."""

from typing import NamedTuple

import numpy as np

from nnet.arithmetic import ceil_div
from nnet.simulation.engine.rows import Edges


class Piece(NamedTuple):
    atoms: np.ndarray  # the sources, as numbered in the system: first the piece's own, then their other neighbours
    edge_numbers: np.ndarray  # in the system
    edges: Edges  # numbered as in `atoms`


def compact_groups(positions: np.ndarray, largest: int) -> list[np.ndarray]:
    """Divide the atoms into equal groups, by cutting again and again across the longest extent."""

    def cut(atoms: np.ndarray, parts: int) -> list[np.ndarray]:
        if parts <= 1:
            return [np.sort(atoms)]
        points = positions[atoms]
        ordered = atoms[np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")]
        middle = len(atoms) * (parts // 2) // parts
        return cut(ordered[:middle], parts // 2) + cut(ordered[middle:], parts - parts // 2)

    return cut(np.arange(len(positions)), ceil_div(len(positions), largest))


def cut_into_pieces(edges: Edges, positions: np.ndarray, largest: int) -> list[Piece]:
    """`positions` are the targets'. They decide only how many neighbours the pieces share."""
    degrees = np.bincount(edges.target, minlength=edges.targets)
    first_edges = np.cumsum(degrees) - degrees
    local = np.empty(edges.sources, dtype=np.int64)
    pieces = []
    for own in compact_groups(positions, largest):
        counts = degrees[own]
        numbers = np.arange(counts.sum()) + np.repeat(first_edges[own] - (np.cumsum(counts) - counts), counts)
        source = edges.source[numbers]
        atoms = np.concatenate([own, np.setdiff1d(source, own)])
        local[atoms] = np.arange(len(atoms))
        target = np.repeat(np.arange(len(own)), counts)
        pieces.append(Piece(atoms, numbers, Edges(local[source], target, edges.vectors[numbers], len(own), len(atoms))))
    return pieces
