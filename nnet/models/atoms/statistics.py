"""What a model of atoms learns from its training set before the first step."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnet.console import Progress
from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.sample import as_sample, origin_of
from nnet.errors import UserError
from nnet.geometry.neighbours import is_isolated_atom
from nnet.models.atoms.batch import (
    array_of,
    displacement_to_relaxed,
    free_atoms,
    is_wanted,
    neighbours_of,
    numbers_of,
    periodicity,
    stress_of,
    tags_of,
    wanted_label,
    weights_of,
)
from nnet.models.atoms.fields.values import Example, head_of
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork
from nnet.training.data.sources import Source, describe, fixed_subset, open_source
from nnet.training.distributed.context import DistributedContext
from nnet.training.protocol import Dataset

MAX_STRUCTURES = 100_000
MAX_GRAPHS = 10_000

FieldReader = Callable[[Any], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class DatasetStatistics:
    """The compositions and labels of a fixed subset of a dataset. Reading it also checks those structures."""

    compositions: np.ndarray  # [structures, ELEMENTS]: atoms of each element
    energies: np.ndarray  # [structures], in eV; NaN where there is none, or they are not among the labels
    weights: np.ndarray  # [structures, 3]: of the energy, the forces and the stress
    isolated: np.ndarray  # [structures]: single atoms, far from any image
    force_sizes: np.ndarray  # [structures with free atoms]: the mean absolute component, in eV/Å
    stress_sizes: np.ndarray  # [crystals with a stress]: the same, in eV/Å³
    move_sizes: np.ndarray  # [structures with free atoms]: the same of the displacement to relaxed positions, in Å
    graph_sizes: np.ndarray  # [graphs, 2]: edges and atoms
    has_crystals: bool
    tagged: bool  # whether the network reads tags, and some are not 0
    first_with: dict[int, str]  # for each element, where it first appears
    indices: np.ndarray  # [structures]: their places in the dataset
    heads: np.ndarray  # [structures]: the head that each names, or ""
    first_in_head: dict[str, str]  # for each of those names, where it first appears
    fields: list[tuple[str, Example]]  # the further fields that were asked for, each with its name
    head: int = 0  # after `of_rows`: the index of the head that all these structures belong to

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        network: AtomisticNetwork,
        labels: Collection[str],
        max_samples: int,
        read_fields: FieldReader = lambda _: {},
    ) -> "DatasetStatistics":
        """Every process reads a shard, and all get the statistics that one process alone would."""
        source = open_source(dataset, "the dataset", needs_size=False)
        indices = source.subset(max_samples)
        distributed = DistributedContext.current()
        with_graph = set(indices[fixed_subset(len(indices), MAX_GRAPHS)].tolist())
        mine = indices.tensor_split(distributed.world_size)[distributed.rank].tolist()
        parts = distributed.all_gather(cls._read(source, network, labels, mine, with_graph, read_fields))
        return cls(
            np.concatenate([part.compositions for part in parts]),
            np.concatenate([part.energies for part in parts]),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.isolated for part in parts]),
            np.concatenate([part.force_sizes for part in parts]),
            np.concatenate([part.stress_sizes for part in parts]),
            np.concatenate([part.move_sizes for part in parts]),
            np.concatenate([part.graph_sizes for part in parts]),
            any(part.has_crystals for part in parts),
            any(part.tagged for part in parts),
            dict(ChainMap(*(part.first_with for part in parts))),
            indices.numpy(),
            np.concatenate([part.heads for part in parts]),
            dict(ChainMap(*(part.first_in_head for part in parts))),
            [each for part in parts for each in part.fields],
        )

    @classmethod
    def _read(
        cls,
        source: Source,
        network: AtomisticNetwork,
        labels: Collection[str],
        indices: list[int],
        with_graph: set[int],
        read_fields: FieldReader,
    ) -> "DatasetStatistics":
        compositions = np.zeros((len(indices), ELEMENTS), dtype=np.int32)
        energies = np.full(len(indices), np.nan)
        weights = np.ones((len(indices), 3))
        isolated = np.zeros(len(indices), dtype=bool)
        force_sizes = []
        stress_sizes = []
        graph_sizes = []
        has_crystals = False
        tagged = False
        move_sizes = []
        first_with = dict[int, str]()
        subject = describe(source.dataset)
        heads = []
        first_in_head = dict[str, str]()
        fields = []
        with Progress("surveying", len(indices), "structure") as progress:
            for row, index in enumerate(indices):
                sample = as_sample(source.read(index), f"structure {index} of {subject}", labelled=True)
                numbers = numbers_of(sample, network)
                compositions[row] = np.bincount(numbers, minlength=ELEMENTS)
                for number in compositions[row].nonzero()[0].tolist():
                    first_with.setdefault(number, origin_of(sample))
                heads.append(head_of(sample) or "")
                first_in_head.setdefault(heads[-1], origin_of(sample))
                fields += [(name, Example(x, numbers, origin_of(sample))) for name, x in read_fields(sample).items()]
                has_crystals |= bool(periodicity(sample)[1].all())
                tagged |= bool(tags_of(sample, network).any())
                weights[row] = weights_of(sample, labels)
                if (energy := wanted_label(sample, "energy", labels)) is not None:
                    energies[row] = energy.item()
                if "forces" in labels and hasattr(sample, RELAXED_POSITIONS):
                    raise UserError(
                        f"{origin_of(sample)} is an IS2RE record: its energy is that of the relaxed structure. "
                        "Train forces on S2EF data, or use this with an IS2RE config."
                    )
                if is_wanted(sample, RELAXED_POSITIONS, labels) and len(
                    moves := displacement_to_relaxed(sample)[free_atoms(sample)]
                ):
                    move_sizes.append(np.abs(moves).mean())
                if (forces := wanted_label(sample, "forces", labels)) is not None and free_atoms(sample).any():
                    force_sizes.append(np.abs(forces[free_atoms(sample)]).mean())
                if (stress := stress_of(sample, labels)) is not None:
                    stress_sizes.append(np.abs(stress).mean())
                if index in with_graph or len(numbers) == 1:
                    graph_sizes.append((len(neighbours_of(sample, network).source), len(numbers)))
                    isolated[row] = is_isolated_atom(len(numbers), *periodicity(sample))
                progress.update()
        return cls(
            compositions,
            energies,
            weights,
            isolated,
            np.array(force_sizes),
            np.array(stress_sizes),
            np.array(move_sizes),
            np.reshape(graph_sizes, (-1, 2)),
            has_crystals,
            tagged,
            first_with,
            np.array(indices),
            np.array(heads, dtype=str),
            first_in_head,
            fields,
        )

    def of_rows(self, rows: np.ndarray, head: int = 0) -> "DatasetStatistics":
        """Return the compositions and energies of some structures. The sizes and the fields stay those of all."""
        names = "compositions", "energies", "weights", "isolated", "indices", "heads"
        return replace(self, head=head, **{name: getattr(self, name)[rows] for name in names})

    def examples_of(self, field: str) -> list[Example]:
        return [example for name, example in self.fields if name == field]

    @property
    def bonded(self) -> np.ndarray:
        """Which structures are not isolated atoms; all, if there are no others."""
        return ~self.isolated | self.isolated.all()

    @property
    def elements(self) -> list[int]:
        """Those that can be learnt: an isolated atom teaches nothing about its bonds."""
        return np.flatnonzero(self.compositions[self.bonded].any(axis=0)).tolist()

    @property
    def with_energy(self) -> tuple[np.ndarray, np.ndarray]:
        """The compositions and energies to fit references to."""
        rows = self.bonded & np.isfinite(self.energies)
        return self.compositions[rows], self.energies[rows]

    @property
    def isolated_energies(self) -> np.ndarray:
        """[ELEMENTS]: the lowest energy of each element's isolated atoms, or NaN."""
        energies = np.full(ELEMENTS, np.nan)
        np.fmin.at(energies, self.compositions[self.isolated].argmax(axis=1), self.energies[self.isolated])
        return energies

    @property
    def mean_degree(self) -> float:
        edges, atoms = self.graph_sizes.sum(axis=0)
        return float(edges / atoms)

    @property
    def mean_atoms(self) -> float:
        return float(self.compositions.sum(axis=1).mean())


def first_sample(dataset: Dataset) -> Any:
    return as_sample(open_source(dataset, "the dataset", needs_size=False).read(0), labelled=True)


def has_weights(dataset: Dataset, max_samples: int) -> bool:
    """Whether any of a fixed subset of the samples has a weight other than 1."""
    source = open_source(dataset, "the dataset", needs_size=False)
    weights = (array_of(source.read(index), "label_weights") for index in source.subset(max_samples).tolist())
    return any(each is not None and (each != 1).any() for each in weights)


def fit_references(compositions: np.ndarray, energies: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the least-squares energy per element (of minimum norm if not unique), and the rank of the fit."""
    present = compositions.any(axis=0)
    solution, _, rank, _ = np.linalg.lstsq(compositions[:, present].astype(float), energies, rcond=1e-9)
    references = np.zeros(ELEMENTS)
    references[present] = solution
    return references, int(rank)


def robust_rms(values: np.ndarray) -> float:
    """Return the root mean square with the largest 2% capped: a few optimiser overshoots must not set a scale."""
    if not len(values):
        return 0.0
    sizes = np.abs(values)
    return float(np.sqrt(np.mean(np.minimum(sizes, np.quantile(sizes, 0.98)) ** 2)))


def grows_with_size(compositions: np.ndarray, values: np.ndarray) -> bool:
    """Return whether the numbers of atoms explain the values clearly better than their proportions do."""
    by_number, by_share = (
        np.abs(values - features @ fit_references(features, values)[0]).mean()
        for features in (compositions, compositions / compositions.sum(axis=1, keepdims=True))
    )
    return len(values) > compositions.any(axis=0).sum() and bool(by_number < 0.7 * by_share)
