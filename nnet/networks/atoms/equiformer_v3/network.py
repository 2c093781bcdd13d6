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
    """The defaults are the authors' OC20 network; docs/equiformer-v2-v3.md explains each argument."""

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
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        settings = {name: arguments.pop(name) for name in ("attention_dropout", "drop_path")}
        super().__init__(arguments, settings, tables_decay=False, has_envelope=True)
        if stress_head and (max_degree < 2 or not force_head):
            raise UserError("a stress head needs force_head=True, and max_degree=2 or more.")
        shape, norm = self.shape, partial(MergedNorm, self.shape)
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
        x, vectors = self.features_and_vectors(graph)
        with full_precision(x):
            energy = self.total_energy(self.energy_head(x[0]), graph)
            if self.stress_head is None:
                return AtomOutputs(energy, vectors)
            atoms = graph.sum_per_structure(x.new_ones(graph.atoms, 1, 1))
            return AtomOutputs(energy, vectors, graph.sum_per_structure(self.stress_head(x)) / atoms)
