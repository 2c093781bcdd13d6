"""GauntNet as nnet 0.1.0 had it."""

from torch import nn

from nnet.networks.atoms.gaunt.base import GauntBase
from nnet.networks.atoms.gaunt.block import Block, Messages, Products
from nnet.networks.atoms.gaunt.edges import EdgeEncoder


class GauntNet(GauntBase):
    """A smooth many-body network whose edges carry only scalars. For a potential, `GauntNetV2` is more accurate.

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
        sizes = {
            "blocks": blocks,
            "channels": channels,
            "max_degree": max_degree,
            "edge_channels": edge_channels,
            "product_channels": product_channels,
            "radial_channels": radial_channels,
            "basis_size": basis_size,
        }
        super().__init__(sizes, cutoff, force_head)
        self.edges = EdgeEncoder(self.cutoff, max_degree, basis_size, radial_channels)
        self.blocks = nn.ModuleList(
            Block(
                Messages(max_degree, channels, edge_channels, radial_channels, first=number == 0),
                Products(max_degree, channels, product_channels, scalars_only=number == blocks - 1 and not force_head),
            )
            for number in range(blocks)
        )
        self._add_heads(channels)
