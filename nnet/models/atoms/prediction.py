"""A model's outputs in physical units, and the check of the raw outputs that they are made from."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import AtomisticNetwork, AtomOutputs, CoreOutputs


class Prediction(CoreOutputs):
    """What `model(batch)` returns.

    Attributes:
        energy: [structures], float64, in eV. A `Property` has its target here, as its samples do.
        vectors: [atoms, 3], also called `forces`, in eV/Å, or `displacements` to the relaxed positions, in Å.
        stress: [structures, 3, 3], in eV/Å³. It means nothing unless all three axes are periodic.
        fields: The extra targets by name, in the shapes and units of their labels.
    """

    fields: Mapping[str, Tensor] = {}

    def __new__(
        cls,
        energy: Tensor,
        vectors: Tensor | None = None,
        stress: Tensor | None = None,
        fields: Mapping[str, Tensor] | None = None,
    ) -> Self:
        self = super().__new__(cls, energy, vectors, stress)
        self.fields = fields or {}
        return self

    @property
    def forces(self) -> Tensor | None:
        return self.vectors

    @property
    def displacements(self) -> Tensor | None:
        return self.vectors

    def _replace(self, **changes: Any) -> Self:
        changes = {"vectors" if name in ("forces", "displacements") else name: x for name, x in changes.items()}
        return type(self)(**self._asdict() | vars(self) | changes)


def checked_outputs(network: AtomisticNetwork, graph: AtomGraph) -> AtomOutputs:
    """Run the network, and refuse an output of a shape that would broadcast against its label."""
    outputs = network(graph)
    source = f"{type(network).__name__}.forward"
    if not isinstance(outputs, AtomOutputs):
        raise UserError(f"{source} returned a {type(outputs).__name__}. Return nnet.networks.AtomOutputs(energy).")
    check_shape(outputs.energy, (graph.structures,), f"{source} returned energy", "[structures]")
    if outputs.vectors is not None:
        check_shape(outputs.vectors, (graph.atoms, 3), f"{source} returned vectors", "[atoms, 3]")
    if outputs.stress is not None:
        check_shape(outputs.stress, (graph.structures, 3, 3), f"{source} returned stress", "[structures, 3, 3]")
    if outputs.energies is not None:
        check_shape(outputs.energies, (graph.atoms,), f"{source} returned energies", "[atoms]")
    return outputs


def features_of(outputs: AtomOutputs, graph: AtomGraph, network: AtomisticNetwork) -> Tensor:
    """Return the atoms' features, in the type of the graph."""
    subject = f"{type(network).__name__} has a feature_size, and its forward returned features"
    check_shape(outputs.features, (graph.atoms, network.feature_size), subject, "[atoms, feature_size]")
    assert outputs.features is not None
    return outputs.features.to(graph.vectors.dtype)


def check_shape(value: Any, shape: tuple[int | None, ...], subject: str, in_words: str) -> None:
    if not isinstance(value, Tensor):
        raise UserError(f"{subject} as {type(value).__name__}. Give a tensor of shape {in_words}.")
    if value.shape != shape:
        raise UserError(f"{subject} of shape {list(value.shape)}. It must be {in_words}, here {list(shape)}.")
