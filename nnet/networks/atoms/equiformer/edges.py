"""What all blocks share about the edges of a batch, computed once."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnet.networks.atoms.equiformer.irreps import Features, degree
from nnet.networks.precision import full_precision


class Edges(NamedTuple):
    """Edges as a list, and as a table with one row per target atom.

    Work on single edges uses the list, which has no padding. Softmaxes and sums over an atom's edges use the table,
    where they are dense reductions and batched matrix products.
    """

    source: Tensor  # [edges]
    target: Tensor  # [edges]
    slot: Tensor  # [edges]: each edge's place in the flattened table
    filled: Tensor  # [atoms, width]: 1 where the table holds an edge
    basis: Tensor  # [edges, basis size]
    wigner: list[Tensor]  # [edges, 2l+1, 2l+1] per degree: from the global frame into the edge's

    def to_table(self, values: Tensor, fill: float = 0.0) -> Tensor:
        """Map [edges, ...] to [atoms, width, ...]."""
        table = values.new_full((self.filled.numel(), *values.shape[1:]), fill)
        return table.index_copy_(0, self.slot, values).unflatten(0, self.filled.shape)

    def softmax(self, logits: Tensor) -> Tensor:
        """Normalise [edges, heads] over the edges of each target, giving [atoms, heads, width]."""
        table = self.to_table(logits, fill=torch.finfo(logits.dtype).min).transpose(1, 2)
        return table.softmax(dim=2) * self.filled[:, None]

    def gather(self, at_source: Features, at_target: Features, fused: bool) -> Features:
        """Add the features of each edge's two atoms, and turn the sum into the edge's frame."""
        messages = {}
        for kind in at_source:
            sources, targets = at_source[kind].to(self.basis.dtype), at_target[kind].to(self.basis.dtype)
            message = sources.index_select(0, self.source) + targets.index_select(0, self.target)
            if degree(kind) and fused:  # a compiler joins this sum with the gather, as it cannot a matrix product
                message = (self.wigner[degree(kind)][..., None] * message[:, None]).sum(dim=2)
            elif degree(kind):
                with full_precision(message):
                    message = self.wigner[degree(kind)] @ message
            messages[kind] = message
        return messages
