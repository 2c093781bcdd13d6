"""Forces and stress as derivatives of an energy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.networks.precision import without_autocast

T = TypeVar("T")


def differentiate(
    run: Callable[[AtomGraph], tuple[T, Tensor]], graph: AtomGraph, unit: Tensor
) -> tuple[T, Tensor, Tensor, Tensor]:
    """Return `run`'s outputs and energies, the forces, and the derivatives by a strain, [structures, 3, 3].

    The backward pass runs in multiples of the energy `unit`, so that it does not underflow in float16.
    """
    will_train = torch.is_grad_enabled()
    assert graph.pos is not None and graph.cell is not None
    vectors, pos, cell = (each.detach().requires_grad_() for each in (graph.vectors, graph.pos, graph.cell))
    with torch.enable_grad():
        outputs, energy = run(replace(graph, vectors=vectors, pos=pos, cell=cell))
        gradients: Sequence[Tensor | None] = [None] * 3
        with without_autocast(energy):  # each operation keeps its forward type
            if energy.requires_grad:
                gradients = torch.autograd.grad(
                    energy.sum() / unit, (vectors, pos, cell), create_graph=will_train, allow_unused=True
                )
    by_vectors, by_pos, by_cell = gradients
    if by_vectors is None and by_pos is None:
        raise UserError(
            "the network's energy has no gradient by graph.vectors or graph.pos, so it gives no forces. "
            "Compute it from those with torch's operations, without detach() or NumPy."
        )
    gradient = torch.zeros_like(vectors) if by_vectors is None else by_vectors * unit
    # An edge's vector v is its source's position minus its target's, and a strain moves it by strain @ v.
    forces = graph.sum_at_targets(gradient).index_add(0, graph.source, -gradient)
    per_edge = graph.vectors[:, :, None] * gradient[:, None]
    by_strain = graph.sum_per_structure(graph.sum_at_targets(per_edge))
    if by_pos is not None:
        forces = forces - by_pos * unit
        by_strain = by_strain + graph.sum_per_structure(graph.pos[:, :, None] * by_pos[:, None]) * unit
    if by_cell is not None:
        by_strain = by_strain + (graph.cell[..., None] * by_cell[:, :, None]).sum(dim=1) * unit
    return outputs, energy, forces, (by_strain + by_strain.mT) / 2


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
