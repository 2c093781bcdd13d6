"""The base class of the networks that see only the lengths of edges."""

from numbers import Integral, Real

import torch
from torch import Tensor

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import AtomisticNetwork


class InvariantNetwork(AtomisticNetwork):
    basis_size: int

    def __init__(self, cutoff: float, max_neighbors: int | None, basis_size: int, **sizes: int) -> None:
        super().__init__()
        sizes["basis_size"] = basis_size
        if max_neighbors is not None:
            sizes["max_neighbors"] = max_neighbors
        for name, size in sizes.items():
            minimum = 2 if name in ("basis_size", "channels") else 1
            if not isinstance(size, Integral) or size < minimum:
                raise UserError(f"{name} is {size!r}. Give a positive whole number; a width needs at least 2.")
        if not isinstance(cutoff, Real) or cutoff <= 0:
            raise UserError(f"cutoff must be a positive length in Å, not {cutoff!r}.")
        self.cutoff = float(cutoff)
        self.max_neighbors = max_neighbors
        self.basis_size = basis_size
        self._spec_arguments = {"cutoff": self.cutoff, "max_neighbors": None}
        self._spec_arguments |= {name: int(size) for name, size in sizes.items()}

    def lengths_and_basis(self, graph: AtomGraph) -> tuple[Tensor, Tensor]:
        """Return [edges, 1] in Å, and Gaussians [edges, basis_size] that are as wide as their spacing."""
        lengths = graph.vectors.square().sum(dim=1, keepdim=True).sqrt()
        steps = lengths * ((self.basis_size - 1) / self.cutoff) - torch.arange(self.basis_size, device=lengths.device)
        # exp(-40) is 4e-18. Far below that lie subnormal numbers, which slow a CPU's matrix products many times over.
        return lengths, torch.exp(-(steps.square() / 2).clamp(max=40.0))


def sum_at_targets(messages: Tensor, target: Tensor, like: Tensor) -> Tensor:
    """Add [edges, channels] at each atom, in the type of `like` [atoms, ...]."""
    return like.new_zeros(like.shape[0], messages.shape[1]).index_add(0, target, messages.to(like.dtype))
