"""The whole network."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import AtomOutputs
from nnet.networks.atoms.equiformer_v3.layers import FeedForward, Gate, MergedNorm, SphereSwiGLU, StressHead
from nnet.networks.atoms.so2.attention import Attention
from nnet.networks.atoms.so2.layers import dense
from nnet.networks.atoms.so2.transformer import Block, Transformer
from nnet.networks.precision import full_precision


class EquiformerV3(Transformer):
    """EquiformerV3 (arXiv:2604.09130), which is exactly equivariant and smooth at the cutoff.

    The defaults are the authors' OC20 network, without dropout or a force head, and their names for the arguments
    stand in brackets. It always takes the smallest grid on the sphere that is exact. Its energy jumps when an edge
    crosses the neighbour limit, so pass `max_neighbors=None` for a smooth potential.

    Args:
        blocks: The number of transformer blocks (`num_layers`).
        max_degree: The highest degree of the spherical harmonics, l_max (`lmax`).
        max_order: The highest order that edges keep, m_max (`mmax`). It cannot exceed `max_degree`.
        channels: The width of an atom's features, at each degree (`num_channels`).
        attention_channels: The width of a message between its two SO(2) convolutions (`attn_hidden_channels`).
        heads: The number of attention heads (`num_heads`).
        logit_channels: The scalars per head from which an attention logit is computed (`attn_alpha_channels`).
        value_channels: The width of a head's values (`attn_value_channels`).
        feed_forward_channels: The hidden width of the feed-forward layers (`ffn_hidden_channels`).
        edge_channels: The width of the radial MLP and of its element embeddings.
        basis_size: The number of Gaussians that encode a distance (`num_radial_basis`).
        attention_epsilon: What the attention's softmax adds to its denominator (`attn_eps`).
        cutoff: The radius of the neighbour list, in Å (`max_radius`).
        max_neighbors: How many of its nearest neighbours an atom keeps, or None for all.
        elements: The atomic numbers that get weights (`range(max_num_elements)`).
        force_head: Whether to add a head that gives a vector per atom, for direct forces or displacements.
        stress_head: Whether to add a head for direct stress. It needs `force_head`, and a `max_degree` of 2 or more.
            Its output means nothing unless it is imported, or trained with a `stress_weight`.
        denoising_head: Whether to add the head and the force embedding that `DeNS` needs. It needs `force_head`.
        attention_dropout: The dropout rate of the attention weights (`attn_weights_drop`).
        drop_path: The rate of stochastic depth, which drops a branch for a whole structure (`drop_path_rate`).

    Example:
        ```python
        import nnet

        network = nnet.networks.EquiformerV3(blocks=2, max_degree=2, force_head=True, denoising_head=True)
        model = nnet.models.ForceField(network, forces="direct", denoising=nnet.models.DeNS())
        ```
    """

    NAME = "equiformer_v3"

    def __init__(
        self,
        *,
        blocks: int = 8,
        max_degree: int = 6,
        max_order: int = 2,
        channels: int = 128,
        attention_channels: int = 64,
        heads: int = 8,
        logit_channels: int = 64,
        value_channels: int = 16,
        feed_forward_channels: int = 512,
        edge_channels: int = 128,
        basis_size: int = 128,
        attention_epsilon: float = 1e-16,
        cutoff: float = 12.0,
        max_neighbors: int | None = 20,
        elements: Sequence[int] = range(128),
        force_head: bool = False,
        stress_head: bool = False,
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
            "attention_epsilon": attention_epsilon,
            "cutoff": cutoff,
            "max_neighbors": max_neighbors,
            "elements": elements,
            "force_head": force_head,
            "stress_head": stress_head,
            "denoising_head": denoising_head,
        }
        settings = {"attention_dropout": attention_dropout, "drop_path": drop_path}
        super().__init__(arguments, settings, tables_decay=False, has_envelope=True)
        if stress_head and (max_degree < 2 or not force_head):
            raise UserError("a stress head needs force_head=True, and max_degree=2 or more.")
        shape = self.shape
        norm = partial(MergedNorm, self.shape)
        attention = partial(Attention, shape, radial_per_order=False, epsilon=attention_epsilon)

        for _ in range(blocks):
            block = Block(norm, attention(SphereSwiGLU(shape)), FeedForward(shape))
            with torch.no_grad():  # as the authors do, for the two paths that meet in degree 0
                block.attention.second.order_0.weight[:attention_channels] *= 0.5**0.5
            self.blocks.append(block)
        self.norm = norm()
        self.energy_head = nn.Sequential(
            dense(channels, feed_forward_channels), nn.SiLU(), dense(feed_forward_channels, 1)
        )
        self.add_vector_heads(lambda: attention(Gate(shape), is_head=True))
        self.has_stress_head = stress_head
        self.stress_head = StressHead(shape) if stress_head else None

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        x, atom_vectors = self.features_and_atom_vectors(graph)
        with full_precision(x):
            outputs = self.outputs(self.energy_head(x[0]), atom_vectors, x, graph)
            if self.stress_head is None:
                return outputs
            atoms = graph.sum_per_structure(x.new_ones(graph.atoms, 1, 1))
            stress = graph.sum_per_structure(self.stress_head(x)) / atoms
            return outputs._replace(stress=stress)
