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
    """The defaults are the authors' 31M network; docs/equiformer-v2-v3.md explains each argument."""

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
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        settings = {name: arguments.pop(name) for name in ("attention_dropout", "drop_path")}
        super().__init__(arguments, settings, tables_decay=True, has_envelope=False)
        if grid_size < 2 * max_degree + 2:
            raise UserError(
                f"a grid_size of {grid_size} cannot hold degree {max_degree}. Give {2 * max_degree + 2} or more."
            )
        shape, points = self.shape, SphereGrid.equiangular(grid_size, grid_size)

        def attention(is_head: bool = False) -> Attention:
            return Attention(shape, SeparableS2(shape, points), radial_per_order=True, epsilon=1e-16, is_head=is_head)

        norm = partial(SeparableNorm, shape)
        self.blocks.extend(Block(norm, attention(), FeedForward(shape, points, channels)) for _ in range(blocks))
        self.norm = norm()
        self.energy_head = FeedForward(shape, points, 1)
        self.add_vector_heads(partial(attention, is_head=True))

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        x, vectors = self.features_and_vectors(graph)
        with full_precision(x):
            return AtomOutputs(self.total_energy(self.energy_head.scalars(x), graph), vectors)
