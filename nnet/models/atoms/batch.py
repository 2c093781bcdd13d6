"""From samples to the graph and labels of a batch, checked on the way."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor

from nnet.datasets.atoms.labels import RELAXED_POSITIONS
from nnet.datasets.atoms.sample import Sample, origin_of
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph, Noised
from nnet.geometry.neighbours import Neighbours, find_neighbours, nearest_image
from nnet.models.atoms.denoising import DeNS
from nnet.models.atoms.fields.values import fields_on, join_fields
from nnet.networks.atoms.base import AtomisticNetwork

MASKED = "masked"  # among a model's labels: a structure may lack its energy or its forces
UNWEIGHTED = "unweighted"  # among them: the samples' `label_weights` are ignored
# Each label's column in `label_weights`. Relaxed positions take the place of the forces.
WEIGHT_COLUMNS = {"energy": 0, "forces": 1, RELAXED_POSITIONS: 1, "stress": 2}


class Structure(NamedTuple):
    """One sample with its edges, checked."""

    sample: Any
    neighbours: Neighbours
    pos: np.ndarray  # those that `neighbours` were found at
    numbers: np.ndarray
    tags: np.ndarray
    free: np.ndarray
    cell: np.ndarray
    per_volume: np.ndarray
    has_energy: np.ndarray
    has_forces: np.ndarray
    has_stress: np.ndarray
    has_relaxed: np.ndarray
    weights: np.ndarray
    energy: np.ndarray | None
    forces: np.ndarray | None
    stress: np.ndarray | None
    noise: np.ndarray | None  # for denoising: the displacement that `neighbours` already has
    to_relaxed: np.ndarray | None
    fields: Mapping[str, np.ndarray]
    field_weights: Mapping[str, np.ndarray] = {}
    inputs: Mapping[str, np.ndarray] = {}
    head: int | None = None


@dataclass(frozen=True)
class AtomBatch:
    graph: AtomGraph
    cell: Tensor  # [structures, 3, 3], in Å; the rows of open axes are zero
    per_volume: Tensor  # [structures], in Å⁻³; 0 unless all three axes are periodic
    has_energy: Tensor  # [structures]: where `energy` holds a label, of a weight above 0
    has_forces: Tensor  # [atoms]: the free ones for which `forces` does
    has_stress: Tensor  # [structures]
    has_relaxed: Tensor  # [atoms]: the free ones for which `to_relaxed` does
    weights: Tensor  # [structures, 3], float64: see `WEIGHT_COLUMNS`
    energy: Tensor | None  # [structures], float64, in eV
    forces: Tensor | None  # [atoms, 3], in eV/Å
    stress: Tensor | None  # [structures, 3, 3], in eV/Å³
    noise: Tensor | None  # [atoms, 3], in units of its spread; zero on atoms that were not moved
    to_relaxed: Tensor | None  # [atoms, 3], in Å: to the nearest image of each atom's relaxed position
    origins: tuple[str, ...]
    elements: tuple[frozenset[int], ...]  # of each structure, known without asking the device
    # The samples' further fields and the extra targets, [atoms, ...] or [structures, ...]. Floats are float64.
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    field_weights: Mapping[str, Tensor] = field(default_factory=dict)  # [structures]: 0 where a target is missing

    @property
    def free(self) -> Tensor:
        return self.graph.free

    def weighted_sum(self, errors: Tensor, label: str) -> Tensor:
        """Add up a label's errors, each times its structure's weight.

        `errors` is [atoms, ...] for forces and relaxed positions, and otherwise [structures].
        """
        weights = self.weights[:, WEIGHT_COLUMNS[label]]
        if label in ("forces", RELAXED_POSITIONS):
            weights = weights[self.graph.structure]
        return (errors * weights.reshape(-1, *[1] * (errors.ndim - 1))).sum()

    def energy_errors(self, predicted: Tensor) -> Tensor:
        """Return [structures], zero where there is no label."""
        assert self.energy is not None
        return (predicted - self.energy) * self.has_energy


_JOINED = [name for name in Structure._fields if name in AtomBatch.__annotations__ and not name.startswith("field")]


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
        called = getattr(sample, "energy_name", name) if name == "energy" else name
        if name == RELAXED_POSITIONS or called not in (name, "relaxed energy"):  # no argument can name these
            cure = f"It has {found}. Use a file with that label, or" if found else "Use a file with that label, or"
        raise UserError(f"{origin_of(sample)}: no {called}. {cure} remove the frame.")
    if not np.isfinite(value).all():
        raise UserError(f"{origin_of(sample)}: a value of the {name} is not finite. Remove the frame.")
    return value.astype(np.float64)


def weights_of(sample: Any, labels: Collection[str]) -> list[float]:
    """Return the weights of the energy, the forces and the stress."""
    given = None if UNWEIGHTED in labels or not labels else array_of(sample, "label_weights")
    if given is None:
        return [1.0, 1.0, 1.0]
    weights: list[float] = given.astype(np.float64).ravel().tolist()
    if len(weights) != 3 or not all(0 <= weight < np.inf for weight in weights):
        raise UserError(
            f"{origin_of(sample)}: label_weights is {weights}. "
            "Give three finite numbers of at least 0, for the energy, the forces and the stress."
        )
    return weights


def is_wanted(sample: Any, name: str, labels: Collection[str]) -> bool:
    """Whether a label is among `labels`, with a weight above 0. Any other may be a placeholder, and is not read."""
    return name in labels and weights_of(sample, labels)[WEIGHT_COLUMNS[name]] > 0


def wanted_label(sample: Any, name: str, labels: Collection[str]) -> np.ndarray | None:
    """Return a label if it is wanted, unless the sample lacks it and `labels` has `MASKED`."""
    if not is_wanted(sample, name, labels):
        return None
    if array_of(sample, name) is None and (MASKED in labels or (name == "forces" and len(sample.pos) == 1)):
        return None  # a single atom has no force to learn
    return label_of(sample, name)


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
    cell = array_of(sample, "cell")
    pbc = array_of(sample, "pbc")
    pbc = np.full(3, cell is not None and cell.any()) if pbc is None else pbc.astype(bool).reshape(3)
    return np.zeros((3, 3)) if cell is None else cell.astype(np.float64).reshape(3, 3), pbc


def stress_of(sample: Any, labels: Collection[str] = ("stress",)) -> np.ndarray | None:
    """Return the label [3, 3] if it is wanted, and the structure has one and a volume that gives it meaning."""
    if (
        not is_wanted(sample, "stress", labels)
        or array_of(sample, "stress") is None
        or not periodicity(sample)[1].all()
    ):
        return None
    stress = label_of(sample, "stress").ravel()
    if len(stress) not in (6, 9):
        raise UserError(f"{origin_of(sample)}: the stress has {len(stress)} numbers. Give ASE's six, or all nine.")
    return voigt_6_to_full_3x3_stress(stress) if len(stress) == 6 else stress.reshape(3, 3)


def displacement_to_relaxed(sample: Any) -> np.ndarray:
    """Return each atom's displacement to its relaxed position, which files may have wrapped into the cell."""
    cell, pbc = periodicity(sample)
    return nearest_image(label_of(sample, RELAXED_POSITIONS) - required(sample, "pos"), cell * pbc[:, None])


def neighbours_of(sample: Any, network: AtomisticNetwork, displacement: np.ndarray | float = 0.0) -> Neighbours:
    positions = required(sample, "pos").astype(np.float64) + displacement
    if not network.takes_periodic and periodicity(sample)[1].any():
        raise UserError(
            f"{origin_of(sample)} is periodic, and this network sees only positions, so it would miss the images. "
            "For a molecule in a box, set pbc to False. Otherwise use a network that takes `cell` or graph.vectors."
        )
    try:
        return find_neighbours(positions, *periodicity(sample), network.cutoff, network.max_neighbors)
    except UserError as error:
        raise UserError(f"{origin_of(sample)}: {error}") from None


def _as_arrays(sample: Any) -> Any:
    """Return a plain view of one of our samples. Each field is read several times, slowly in torch-geometric."""
    if type(sample) is not Sample:
        return sample
    return SimpleNamespace(**{name: x.numpy(force=True) if isinstance(x, Tensor) else x for name, x in sample})


def to_structure(
    sample: Any,
    network: AtomisticNetwork,
    labels: Collection[str] = (),
    denoising: DeNS | None = None,
    displacement: np.ndarray | float = 0.0,
) -> Structure:
    """The atoms are moved by `displacement`, or by what `denoising` draws."""
    given, sample = sample, _as_arrays(sample)
    free = free_atoms(sample)
    noise = None
    energy = wanted_label(sample, "energy", labels)
    label = wanted_label(sample, "forces", labels)
    has_forces = free & (label is not None)
    forces = np.zeros((len(free), 3)) if label is None else label.reshape(-1, 3)
    if denoising is not None:
        noise = denoising.draw(has_forces, forces)
        displacement = noise * denoising.spread
    stress = None if np.any(displacement) else stress_of(sample, labels)
    has_relaxed = is_wanted(sample, RELAXED_POSITIONS, labels)
    to_relaxed = displacement_to_relaxed(sample) - displacement if has_relaxed else np.zeros((len(free), 3))
    cell, pbc = periodicity(sample)
    return Structure(
        sample=given,
        neighbours=neighbours_of(sample, network, displacement),
        pos=required(sample, "pos").astype(np.float64) + displacement,
        numbers=numbers_of(sample, network),
        tags=tags_of(sample, network),
        free=free,
        cell=(cell * pbc[:, None])[None],
        per_volume=np.array([1 / abs(np.linalg.det(cell)) if pbc.all() else 0.0]),
        has_energy=np.array([energy is not None]),
        has_forces=has_forces,
        has_stress=np.array([stress is not None]),
        has_relaxed=free & has_relaxed,
        weights=np.array([weights_of(sample, labels)]),
        energy=(np.zeros(1) if energy is None else energy.reshape(1)) if "energy" in labels else None,
        forces=forces if "forces" in labels else None,
        stress=(np.zeros((3, 3)) if stress is None else stress)[None] if "stress" in labels else None,
        noise=noise,
        to_relaxed=to_relaxed if RELAXED_POSITIONS in labels else None,
        fields=fields_on(sample),
    )


def make_batch(structures: Sequence[Structure]) -> AtomBatch:
    """Each tensor of the batch joins the structures' arrays of the same name."""
    tensors: dict[str, Any] = {}
    for name in _JOINED:
        arrays = [getattr(structure, name) for structure in structures]
        tensors[name] = None if arrays[0] is None else torch.from_numpy(np.concatenate(arrays))
    graph = AtomGraph.join(
        numbers=[structure.numbers for structure in structures],
        tags=[structure.tags for structure in structures],
        neighbours=[structure.neighbours for structure in structures],
        free=[structure.free for structure in structures],
    )
    pos = torch.from_numpy(np.concatenate([structure.pos for structure in structures]))
    graph = replace(
        graph,
        pos=pos,
        cell=tensors["cell"],
        pbc=tensors["cell"].any(dim=2),
        fields=_concatenated([structure.inputs for structure in structures]),
        head=None if structures[0].head is None else torch.tensor([structure.head for structure in structures]),
    )
    if tensors["noise"] is not None:
        graph = replace(graph, noised=Noised(tensors["noise"].any(dim=1), tensors["forces"]))
    return AtomBatch(
        graph,
        **tensors,
        elements=tuple(frozenset(structure.numbers.tolist()) for structure in structures),
        origins=tuple(origin_of(structure.sample) for structure in structures),
        fields=join_fields([each.fields for each in structures], [len(each.numbers) for each in structures]),
        field_weights=_concatenated([structure.field_weights for structure in structures]),
    )


def _concatenated(mappings: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.concatenate([each[name] for each in mappings])) for name in mappings[0]}
