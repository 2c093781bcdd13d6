"""GauntNetV2: the default potential."""

from torch import nn

from nnet.networks.atoms.gaunt.base import GauntBase
from nnet.networks.atoms.gaunt.block import Block, Filter, Messages, Products, ProductsInARow
from nnet.networks.atoms.gaunt.edges import EdgeEncoder

LIMIT = 4.0  # of the features' RMS. Below it the blocks are nearly polynomials, which extrapolate better
RADIAL_GAIN = 0.3  # weak messages at first leave less to unlearn where data are few
STEEPNESS = 3.0


class GauntNetV2(GauntBase):
    """nnet's default interatomic potential. It is about as quick as `GauntNet`, and far more accurate.

    It differs from that in three ways. Its messages damp the higher radial frequencies and degrees, so they stay smooth
    at distances and angles that training lacks. An edge also passes some of its source's features on whole, so that a
    torsion reaches across a bond. Each block has two Gaunt products in a row.

    The energy is exactly invariant under rotations and reflections. An atom's energy is bounded, and exactly zero if
    it has no neighbour. An atom sees as far as `blocks * cutoff`, and there is no limit on its neighbours.

    Args:
        blocks: The number of rounds of message passing.
        channels: The width of an atom's features, at each degree.
        max_degree: The highest degree of the spherical harmonics, l_max.
        edge_channels: The number of scalars in a message.
        filter_channels: The number of channels that an edge passes on with all their degrees.
        product_channels: The width of each Gaunt product.
        basis_size: The number of radial basis functions.
        cutoff: The radius of the neighbour list, in Å.
        force_head: Whether to add a head that gives a vector per atom, for direct forces or displacements.

    Example:
        ```python
        import nnet

        network = nnet.networks.GauntNetV2(blocks=2, channels=32, cutoff=4.5)
        model = nnet.models.ForceField(network, optimizer=nnet.SOAP(lr=5e-3), schedule=nnet.WarmupLinear())
        ```
    """

    NAME = "gaunt_v2"
    _scaled_per_atom = True
    _rescaled_for_new_elements = True

    def __init__(
        self,
        *,
        blocks: int = 3,
        channels: int = 64,
        max_degree: int = 3,
        edge_channels: int = 128,
        filter_channels: int = 32,
        product_channels: int = 48,
        basis_size: int = 12,
        cutoff: float = 5.0,
        force_head: bool = False,
    ) -> None:
        sizes = {
            "blocks": blocks,
            "channels": channels,
            "max_degree": max_degree,
            "edge_channels": edge_channels,
            "filter_channels": filter_channels,
            "product_channels": product_channels,
            "basis_size": basis_size,
        }
        super().__init__(sizes, cutoff, force_head)
        self.edges = EdgeEncoder(self.cutoff, max_degree, basis_size, radial_channels=None, steepness=STEEPNESS)
        self.blocks = nn.ModuleList()
        for number in range(blocks):
            messages = Messages(
                max_degree, channels, edge_channels, basis_size, number == 0, LIMIT, RADIAL_GAIN, damped=True
            )
            if number > 0:  # before that, atoms have only scalars
                messages.filter = Filter(max_degree, channels, filter_channels, basis_size, RADIAL_GAIN)
            ends_in_scalars = number == blocks - 1 and not force_head
            products = [
                Products(max_degree, channels, product_channels, scalars_only, LIMIT, gated=False)
                for scalars_only in (False, ends_in_scalars)
            ]
            self.blocks.append(Block(messages, ProductsInARow(products)))
        self._add_heads(channels)
