"""Between a network's outputs of order one and energies in eV."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import ELEMENTS


class Float64Buffers(nn.Module):
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `model.float()` must not round energies: float32 is 63 meV apart at a million eV.
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def of_head(table: Tensor, head: int) -> Tensor:
    """Return a view, [ELEMENTS], of a table that is [heads, ELEMENTS] if there are several heads."""
    return table if table.ndim == 1 else table[head]


def of_atoms(table: Tensor, graph: AtomGraph) -> Tensor:
    """Look each atom up in such a table."""
    if graph.head is None:
        return table[graph.atomic_numbers]
    return table[graph.head[graph.structure], graph.atomic_numbers]


class Normaliser(Float64Buffers):
    """energy = raw * energy_scale + energy_shift + the atoms' references; direct forces = raw * vector_scale."""

    references: Tensor  # [ELEMENTS], or [heads, ELEMENTS]
    energy_shift: Tensor
    energy_scale: Tensor
    vector_scale: Tensor
    stress_scale: Tensor  # of a stress head
    seen: Tensor  # [ELEMENTS]: those in the training data; none until the model is prepared
    tagged: Tensor  # whether training gave the network tags

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("references", torch.zeros(ELEMENTS, dtype=torch.float64))
        for name, value in {"energy_shift": 0.0, "energy_scale": 1.0, "vector_scale": 1.0, "stress_scale": 1.0}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros(ELEMENTS, dtype=torch.bool))
        self.register_buffer("tagged", torch.tensor(False))
        self._known: tuple[object, frozenset[int]] = None, frozenset()

    def knows(self, elements: frozenset[int]) -> bool:
        """Return whether training had all these elements, or has yet to begin.

        The device is asked only if `seen` has changed, or before a no: compiled code adds to it unnoticed.
        """
        version = object() if self.seen.is_inference() else (id(self.seen), self.seen._version)
        if version != self._known[0] or not elements <= self._known[1]:
            self._known = version, frozenset(self.seen.nonzero().flatten().tolist() or range(ELEMENTS))
        return elements <= self._known[1]

    def baseline(self, graph: AtomGraph) -> Tensor:
        """Return the energy [structures] that the composition alone gives."""
        return graph.sum_per_structure(of_atoms(self.references, graph)) + self.energy_shift
