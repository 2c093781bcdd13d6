"""What a force field learns from its training set before the first step."""

from collections import ChainMap
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from nnet.console import Progress
from nnet.models.atom_batch import free_atoms, label_of, neighbours_of, numbers_of, origin_of, stress_of, tags_of
from nnet.networks.atomistic import ELEMENTS, AtomisticNetwork
from nnet.training.processes import Processes
from nnet.training.sources import Source, fixed_subset, open_source
from nnet.training.task import Dataset

MOST_STRUCTURES = 100_000
MOST_GRAPHS = 10_000


@dataclass(frozen=True)
class Survey:
    """The compositions and labels of a fixed subset of a dataset. Reading it also checks those structures."""

    compositions: np.ndarray  # [structures, ELEMENTS]: atoms of each element
    energies: np.ndarray  # [structures], in eV
    force_sizes: np.ndarray  # [structures with free atoms]: the mean absolute component, in eV/Å
    stress_sizes: np.ndarray  # [crystals with a stress]: likewise, in eV/Å³
    graph_sizes: np.ndarray  # [graphs, 2]: edges and atoms
    tagged: bool  # whether the network reads tags, and some are not 0
    first_with: dict[int, str]  # for each element, where it first appears

    @classmethod
    def of(cls, dataset: Dataset, network: AtomisticNetwork, labels: Collection[str], most: int) -> "Survey":
        """Every process reads a stretch, and all get the survey that one alone would."""
        source = open_source(dataset, "the dataset", needs_size=False)
        indices, processes = source.subset(most), Processes.current()
        with_graph = set(indices[fixed_subset(len(indices), MOST_GRAPHS)].tolist())
        mine = indices.tensor_split(processes.size)[processes.rank].tolist()
        parts = processes.gather(cls._read(source, network, labels, mine, with_graph))
        return cls(
            np.concatenate([part.compositions for part in parts]),
            np.concatenate([part.energies for part in parts]),
            np.concatenate([part.force_sizes for part in parts]),
            np.concatenate([part.stress_sizes for part in parts]),
            np.concatenate([part.graph_sizes for part in parts]),
            any(part.tagged for part in parts),
            dict(ChainMap(*(part.first_with for part in parts))),
        )

    @classmethod
    def _read(
        cls,
        source: Source,
        network: AtomisticNetwork,
        labels: Collection[str],
        indices: list[int],
        with_graph: set[int],
    ) -> "Survey":
        compositions = np.zeros((len(indices), ELEMENTS), dtype=np.int32)
        energies, force_sizes, stress_sizes, graph_sizes, tagged = np.zeros(len(indices)), [], [], [], False
        first_with: dict[int, str] = {}
        with Progress("surveying", len(indices), "structure") as progress:
            for row, index in enumerate(indices):
                sample = source.read(index)
                numbers = numbers_of(sample, network)
                compositions[row] = np.bincount(numbers, minlength=ELEMENTS)
                for number in compositions[row].nonzero()[0].tolist():
                    first_with.setdefault(number, origin_of(sample))
                tagged |= bool(tags_of(sample, network).any())
                energies[row] = label_of(sample, "energy").item()
                if "forces" in labels and len(forces := label_of(sample, "forces")[free_atoms(sample)]):
                    force_sizes.append(np.abs(forces).mean())
                if "stress" in labels and (stress := stress_of(sample)) is not None:
                    stress_sizes.append(np.abs(stress).mean())
                if index in with_graph:
                    graph_sizes.append((len(neighbours_of(sample, network).source), len(numbers)))
                progress.update()
        sizes = np.array(force_sizes), np.array(stress_sizes), np.reshape(graph_sizes, (-1, 2))
        return cls(compositions, energies, *sizes, tagged, first_with)

    @property
    def mean_degree(self) -> float:
        edges, atoms = self.graph_sizes.sum(axis=0)
        return float(edges / atoms)

    @property
    def mean_atoms(self) -> float:
        return float(self.compositions.sum(axis=1).mean())

    def fit_references(self) -> tuple[np.ndarray, int]:
        """Return the least-squares energy per element (of minimum norm if not unique), and the rank of the fit."""
        present = sorted(self.first_with)
        solution, _, rank, _ = np.linalg.lstsq(self.compositions[:, present].astype(float), self.energies, rcond=1e-9)
        references = np.zeros(ELEMENTS)
        references[present] = solution
        return references, int(rank)


def robust_rms(values: np.ndarray) -> float:
    """Return the root mean square with the largest 2% capped: a few optimiser overshoots must not set a scale."""
    if not len(values):
        return 0.0
    sizes = np.abs(values)
    return float(np.sqrt(np.mean(np.minimum(sizes, np.quantile(sizes, 0.98)) ** 2)))
