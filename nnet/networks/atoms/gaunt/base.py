"""A sum of atomic energies, each a smooth function of all neighbours within the cutoff."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs, conditioned
from nnet.networks.atoms.gaunt.block import bounded
from nnet.networks.atoms.gaunt.edges import EdgeEncoder
from nnet.networks.precision import full_precision


class GauntBase(AtomisticNetwork):
    """What the versions of GauntNet share. A subclass makes `edges` and `blocks`, and then calls `_add_heads`."""

    _is_traceable = True
    mean_degree: Tensor
    edges: EdgeEncoder
    blocks: nn.ModuleList

    def __init__(self, sizes: Mapping[str, int], cutoff: float, force_head: bool) -> None:
        super().__init__()
        for name, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise UserError(f"{name} is {size!r}. Give a positive whole number.")
        if not isinstance(cutoff, int | float) or cutoff <= 0:
            raise UserError(f"cutoff must be a positive length in Å, not {cutoff!r}.")
        self.cutoff = float(cutoff)
        self.has_force_head = bool(force_head)
        self.feature_size = self.embedding_size = sizes["channels"]
        self._spec_arguments = {name: int(size) for name, size in sizes.items()}
        self._spec_arguments |= {"cutoff": self.cutoff, "force_head": self.has_force_head}
        self.register_buffer("mean_degree", torch.tensor(1.0))
        self.embedding = nn.Embedding(ELEMENTS, sizes["channels"])

    def _add_heads(self, channels: int) -> None:
        self.energy_head = nn.Sequential(nn.Linear(channels, channels), nn.SiLU(), nn.Linear(channels, 1))
        self.force_head = nn.Linear(channels, 1, bias=False) if self.has_force_head else None

    def calibrate(self, mean_degree: float, mean_atoms: float) -> None:
        self.mean_degree.fill_(max(mean_degree, 1.0))

    @torch.no_grad()
    def _start_elements(self, numbers: Sequence[int]) -> None:
        # Trained weights make large, wrong forces of a random embedding. An atom with zeros sends no first message.
        self.embedding.weight[list(numbers)] = 0

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        with full_precision(graph.vectors):
            edges = self.edges(graph, self.mean_degree)
        x = conditioned(self.embedding(graph.atomic_numbers), graph)[None]
        for block in self.blocks:
            x = block(x, edges)
        return self._read_out(x, graph)

    def _read_out(self, x: Tensor, graph: AtomGraph) -> AtomOutputs:
        with full_precision(x):
            x = x.to(graph.vectors.dtype)
            bonded = 1 - graph.solitude(self.cutoff)
            # Bounding the last features bounds each atom's energy.
            scalars = 4 * bounded(x[:1] / 4)
            energies = (self.energy_head(scalars).flatten() * bonded).double()
            atom_vectors = None if self.force_head is None else (self.force_head(x[1:4])[..., 0] * bonded).T
            return AtomOutputs(graph.sum_per_structure(energies), atom_vectors, features=scalars[0], energies=energies)

    def hot_blocks(self) -> list[nn.Module]:
        return list(self.blocks)
