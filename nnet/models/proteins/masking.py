"""What the four self-prediction tasks hide of a protein and then ask (Zhang et al. 2023)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from nnet.geometry.residue_graph import ANGLE_BINS, MASKED, TYPES, Protein, ResidueEdges, angle_bins

TYPES_MASKED = 0.15
DISTANCES = 256
PATHS = 512
SPARE = 4  # times as many paths are drawn, since some turn back. Of real chains' about a sixth do


class Questions(NamedTuple):
    protein: Protein  # with the answers hidden
    residues: np.ndarray  # [questions, residues that each is about]
    answers: np.ndarray  # [questions]


def _below(limits: np.ndarray) -> np.ndarray:
    """Draw a number under each limit. All draws here are with replacement."""
    return torch.randint(2**62, limits.shape).numpy() % limits


def residue_types(protein: Protein) -> Questions:
    """A residue that is none of the twenty is masked like any other, but not asked for."""
    drawn = torch.randint(len(protein.types), (max(int(TYPES_MASKED * len(protein.types)), 1),)).numpy()
    types = protein.types.copy()
    asked = drawn[protein.types[drawn] < TYPES]
    types[drawn] = MASKED
    return Questions(protein._replace(types=types).with_masked_letters(), asked[:, None], protein.types[asked])


def distances(protein: Protein) -> Questions:
    drawn = torch.randint(len(protein.edges.source), (DISTANCES,)).numpy()
    source, target, _ = protein.edges.only(drawn)
    lengths = np.linalg.norm(protein.positions[source] - protein.positions[target], axis=1)
    return Questions(protein.without_edges(drawn), np.stack([source, target], axis=1), lengths)


def _paths(edges: ResidueEdges, length: int) -> np.ndarray:
    """Draw walks of two or three edges, [walks, length], each as likely as any other, without listing them all."""
    # A self-loop puts every residue in both counts.
    into = np.bincount(edges.target)
    out_of = np.bincount(edges.source)
    walks_through = into[edges.source] * (out_of[edges.target] if length == 3 else 1)
    ends = walks_through.cumsum()
    second = np.searchsorted(ends, _below(np.full(SPARE * PATHS, ends[-1])), side="right")
    start = edges.source[second]
    end = edges.target[second]
    first = (into.cumsum() - into)[start] + _below(into[start])
    third = np.argsort(edges.source, kind="stable")[(out_of.cumsum() - out_of)[end] + _below(out_of[end])]
    return np.stack([first, second, third][:length], axis=1)


def angles(protein: Protein) -> Questions:
    """Of k → j → i, the angle at j."""
    (source, target, _) = protein.edges
    paths = _paths(protein.edges, 2)
    paths = paths[source[paths[:, 0]] != target[paths[:, 1]]][:PATHS]
    residues = np.stack([target[paths[:, 1]], source[paths[:, 1]], source[paths[:, 0]]], axis=1)
    i, j, k = protein.positions.astype(np.float64)[residues.T]
    return Questions(protein.without_edges(paths), residues, angle_bins(i - j, k - j))


def dihedrals(protein: Protein) -> Questions:
    """Of k → t → j → i, the unsigned angle about the middle edge."""
    (source, target, _) = protein.edges
    paths = _paths(protein.edges, 3)
    (k, t, j) = source[paths].T
    i = target[paths[:, 2]]
    kept = np.flatnonzero((k != j) & (t != i) & (paths[:, 0] != paths[:, 2]))[:PATHS]
    residues = np.stack([i, j, k, t], axis=1)[kept]
    i, j, k, t = protein.positions.astype(np.float64)[residues.T]
    bins = angle_bins(np.cross(t - j, i - j), np.cross(t - j, k - t))
    return Questions(protein.without_edges(paths[kept]), residues, bins)


class Target(NamedTuple):
    ask: Callable[[Protein], Questions]
    residues: int  # that a question is about
    classes: int  # 1 for a number


TARGETS = {
    "residue_type": Target(residue_types, 1, TYPES),
    "distance": Target(distances, 2, 1),
    "angle": Target(angles, 3, ANGLE_BINS),
    "dihedral": Target(dihedrals, 4, ANGLE_BINS),
}
