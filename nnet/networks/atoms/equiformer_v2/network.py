"""The whole network."""

from collections.abc import Sequence
from functools import partial

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.geometry.sphere import SphereGrid
from nnet.networks.atoms.base import AtomOutputs
from nnet.networks.atoms.equiformer_v2.layers import FeedForward, SeparableNorm, SeparableS2
from nnet.networks.atoms.so2.attention import Attention
from nnet.networks.atoms.so2.transformer import Block, Transformer
from nnet.networks.precision import full_precision


class EquiformerV2(Transformer):
    """EquiformerV2 (Liao, Wood, Das and Smidt 2024), whose SO(2) convolutions make higher degrees affordable.

    The defaults are the authors' 31M network, without dropout or a force head, and their names for the arguments
    stand in brackets. Its activation on a finite grid is only nearly equivariant: outputs differ between orientations
    by up to about 1e-3 of their size. Its energy jumps when an edge crosses the cutoff or the neighbour limit.

    Args:
        blocks: The number of transformer blocks (`num_layers`).
        max_degree: The highest degree of the spherical harmonics, l_max (`lmax_list`).
        max_order: The highest order that edges keep, m_max (`mmax_list`). It cannot exceed `max_degree`.
        channels: The width of an atom's features, at each degree (`sphere_channels`).
        attention_channels: The width of a message between its two SO(2) convolutions (`attn_hidden_channels`).
        heads: The number of attention heads (`num_heads`).
        logit_channels: The scalars per head from which an attention logit is computed (`attn_alpha_channels`).
        value_channels: The width of a head's values (`attn_value_channels`).
        feed_forward_channels: The hidden width of the feed-forward layers (`ffn_hidden_channels`).
        edge_channels: The width of the radial MLP and of its element embeddings.
        basis_size: The number of Gaussians that encode a distance.
        grid_size: The number of latitudes, and of longitudes, of the grid on the sphere (`grid_resolution`). It must
            be at least `2 * max_degree + 2`.
        cutoff: The radius of the neighbour list, in Å (`max_radius`).
        max_neighbors: How many of its nearest neighbours an atom keeps, or None for all.
        elements: The atomic numbers that get weights (`range(max_num_elements)`).
        force_head: Whether to add a head that gives a vector per atom, for direct forces or displacements.
        denoising_head: Whether to add the head and the force embedding that `DeNS` needs. It needs `force_head`.
        attention_dropout: The dropout rate of the attention weights (`alpha_drop`).
        drop_path: The rate of stochastic depth, which drops a branch for a whole structure (`drop_path_rate`).

    Example:
        ```python
        import nnet

        network = nnet.networks.EquiformerV2(blocks=2, max_degree=2, channels=32, force_head=True)
        model = nnet.models.ForceField(network, forces="direct")
        ```
    """

    NAME = "equiformer_v2"
    rotation_tolerance = 1e-3  # SiLU on a finite grid is only nearly equivariant

    def __init__(
        self,
        *,
        blocks: int = 8,
        max_degree: int = 4,
        max_order: int = 2,
        channels: int = 128,
        attention_channels: int = 64,
        heads: int = 8,
        logit_channels: int = 64,
        value_channels: int = 16,
        feed_forward_channels: int = 128,
        edge_channels: int = 128,
        basis_size: int = 600,
        grid_size: int = 18,
        cutoff: float = 12.0,
        max_neighbors: int | None = 20,
        elements: Sequence[int] = range(90),
        force_head: bool = False,
        denoising_head: bool = False,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
    ) -> None:
        arguments = {
            "blocks": blocks,
            "max_degree": max_degree,
            "max_order": max_order,
            "channels": channels,
            "attention_channels": attention_channels,
            "heads": heads,
            "logit_channels": logit_channels,
            "value_channels": value_channels,
            "feed_forward_channels": feed_forward_channels,
            "edge_channels": edge_channels,
            "basis_size": basis_size,
            "grid_size": grid_size,
            "cutoff": cutoff,
            "max_neighbors": max_neighbors,
            "elements": elements,
            "force_head": force_head,
            "denoising_head": denoising_head,
        }
        settings = {"attention_dropout": attention_dropout, "drop_path": drop_path}
        super().__init__(arguments, settings, tables_decay=True, has_envelope=False)
        if grid_size < 2 * max_degree + 2:
            raise UserError(
                f"a grid_size of {grid_size} cannot hold degree {max_degree}. Give {2 * max_degree + 2} or more."
            )
        shape = self.shape
        points = SphereGrid.equiangular(grid_size, grid_size)

        def attention(is_head: bool = False) -> Attention:
            return Attention(shape, SeparableS2(shape, points), radial_per_order=True, epsilon=1e-16, is_head=is_head)

        norm = partial(SeparableNorm, shape)
        self.blocks.extend(Block(norm, attention(), FeedForward(shape, points, channels)) for _ in range(blocks))
        self.norm = norm()
        self.energy_head = FeedForward(shape, points, 1)
        self.add_vector_heads(partial(attention, is_head=True))

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        x, atom_vectors = self.features_and_atom_vectors(graph)
        with full_precision(x):
            return self.outputs(self.energy_head.scalars(x), atom_vectors, x, graph)
