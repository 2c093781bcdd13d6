"""Forces and stress as derivatives of an energy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from nnet.geometry.graph import AtomGraph
from nnet.networks.precision import full_precision


def differentiate(
    energy_of: Callable[[AtomGraph], Tensor], graph: AtomGraph, unit: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the energies, the forces [atoms, 3], and the energies' derivatives by a strain, [structures, 3, 3].

    The backward pass runs in multiples of the energy `unit`, so that it does not underflow in float16.
    """
    will_train = torch.is_grad_enabled()
    vectors = graph.vectors.detach().requires_grad_()
    with torch.enable_grad():
        energy = energy_of(replace(graph, vectors=vectors))
        with full_precision(energy):  # each operation keeps its forward type
            (gradient,) = torch.autograd.grad(energy.sum() / unit, vectors, create_graph=will_train)
    gradient = gradient * unit
    # An edge's vector v is its source's position minus its target's, and a strain moves it by strain @ v.
    forces = graph.sum_at_targets(gradient).index_add(0, graph.source, -gradient)
    per_edge = graph.vectors[:, :, None] * gradient[:, None]
    by_strain = graph.sum_per_structure(graph.sum_at_targets(per_edge))
    return energy, forces, (by_strain + by_strain.mT) / 2


@contextmanager
def frozen_unless_training(network: nn.Module) -> Iterator[None]:
    """Forces alone need no gradient of the weights, which compiled code would compute, and eager code prepare for."""
    weights = [] if torch.is_grad_enabled() else [each for each in network.parameters() if each.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
