"""A sum of atomic energies, each a smooth function of all neighbours within the cutoff."""

from numbers import Integral

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs, conditioned
from nnet.networks.atoms.gaunt.block import Block, Messages, Products, bounded
from nnet.networks.atoms.gaunt.edges import EdgeEncoder
from nnet.networks.precision import full_precision


class GauntNet(AtomisticNetwork):
    """nnet's own interatomic potential: a smooth many-body network whose edges carry only scalars.

    In each block, an edge reads the features of its two atoms along its own direction, and their product is summed
    into the target's spherical harmonics. Each atom then multiplies pairs of its features as functions on the sphere
    (the Gaunt product of Luo et al. 2024), which raises the body order.

    The energy is exactly invariant under rotations and reflections. An atom's energy is bounded, and exactly zero if
    it has no neighbour. An atom sees as far as `blocks * cutoff`, and there is no limit on its neighbours.

    Args:
        blocks: The number of rounds of message passing.
        channels: The width of an atom's features, at each degree.
        max_degree: The highest degree of the spherical harmonics, l_max.
        edge_channels: The number of scalars in a message.
        product_channels: The number of Gaunt products per atom and block.
        radial_channels: The width of the learned function of the distance.
        basis_size: The number of radial basis functions.
        cutoff: The radius of the neighbour list, in Å.
        force_head: Whether to add a head that gives a vector per atom, for direct forces or displacements.

    Example:
        ```python
        import nnet

        network = nnet.networks.GauntNet(blocks=2, channels=32, cutoff=4.5)
        model = nnet.models.ForceField(network, forces="gradient")
        ```
    """

    NAME = "gaunt"
    _is_traceable = True
    mean_degree: Tensor

    def __init__(
        self,
        *,
        blocks: int = 3,
        channels: int = 64,
        max_degree: int = 3,
        edge_channels: int = 128,
        product_channels: int = 64,
        radial_channels: int = 32,
        basis_size: int = 8,
        cutoff: float = 5.0,
        force_head: bool = False,
    ) -> None:
        super().__init__()
        sizes = {
            "blocks": blocks,
            "channels": channels,
            "max_degree": max_degree,
            "edge_channels": edge_channels,
            "product_channels": product_channels,
            "radial_channels": radial_channels,
            "basis_size": basis_size,
        }
        for name, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise UserError(f"{name} is {size!r}. Give a positive whole number.")
        if not isinstance(cutoff, int | float) or cutoff <= 0:
            raise UserError(f"cutoff must be a positive length in Å, not {cutoff!r}.")
        self.cutoff = float(cutoff)
        self.has_force_head = bool(force_head)
        self.feature_size = self.embedding_size = channels
        self._spec_arguments = {name: int(size) for name, size in sizes.items()}
        self._spec_arguments |= {"cutoff": self.cutoff, "force_head": self.has_force_head}
        self.register_buffer("mean_degree", torch.tensor(1.0))
        self.embedding = nn.Embedding(ELEMENTS, channels)
        self.edges = EdgeEncoder(self.cutoff, max_degree, basis_size, radial_channels)
        self.blocks = nn.ModuleList(
            Block(
                Messages(max_degree, channels, edge_channels, radial_channels, first=number == 0),
                Products(max_degree, channels, product_channels, scalars_only=number == blocks - 1 and not force_head),
            )
            for number in range(blocks)
        )
        self.energy_head = nn.Sequential(nn.Linear(channels, channels), nn.SiLU(), nn.Linear(channels, 1))
        self.force_head = nn.Linear(channels, 1, bias=False) if force_head else None

    def calibrate(self, mean_degree: float, mean_atoms: float) -> None:
        self.mean_degree.fill_(max(mean_degree, 1.0))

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
