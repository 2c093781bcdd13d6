"""The whole network: embedding, transformer blocks and heads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph, edge_slots
from nnet.geometry.rotations import Wigner, edge_frames
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs
from nnet.networks.atoms.equiformer.attention import Attention, AttentionShape, EdgeAttention
from nnet.networks.atoms.equiformer.edges import Edges
from nnet.networks.atoms.equiformer.embedding import DegreeEmbedding, Table
from nnet.networks.atoms.equiformer.irreps import SCALAR, Features, Irreps, degree, parse_irreps
from nnet.networks.atoms.equiformer.layers import FeedForward, Linear, Norm, add
from nnet.networks.atoms.equiformer.messages import Couplings
from nnet.networks.atoms.equiformer.radial import BASES
from nnet.networks.precision import full_precision


class Stage(nn.Module):
    """Makes a method of another module a hot block. The weights stay in that module, under their names."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = method


class Block(nn.Module):
    def __init__(
        self, inputs: Irreps, hidden: Irreps, outputs: Irreps, shape: AttentionShape, drop_path: float
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.attention_norm = Norm(inputs)
        self.attention = Attention(inputs, inputs, shape)
        self.feed_forward_norm = Norm(inputs)
        self.feed_forward = FeedForward(inputs, hidden, outputs)
        self.shortcut = Linear(inputs, outputs) if inputs != outputs else nn.Identity()
        self.before_edges = Stage(self._before_edges)
        self.after_edges = Stage(self._after_edges)

    def forward(self, x: Features, graph: AtomGraph, edges: Edges, couplings: dict[str, Tensor]) -> Features:
        attention = self.attention
        if attention._forward_hooks or attention._forward_pre_hooks or type(attention) is not Attention:
            # A user's code must see it called whole, and not in the stages that compile best.
            attended = attention(self.attention_norm(x), edges, couplings)
            return self._after_attention(x, attended, self._kept(graph), self._kept(graph))
        sums = attention.over_edges(*self.before_edges(x), edges, couplings)
        return self.after_edges(x, sums, self._kept(graph), self._kept(graph))

    def _before_edges(self, x: Features) -> tuple[Features, Features]:
        x = self.attention_norm(x)
        return self.attention.from_source(x), self.attention.from_target(x)

    def _after_edges(self, x: Features, sums: Features, first: Tensor | None, second: Tensor | None) -> Features:
        return self._after_attention(x, self.attention.project(sums), first, second)

    def _after_attention(
        self, x: Features, attended: Features, first: Tensor | None, second: Tensor | None
    ) -> Features:
        """`first` and `second` weigh the two branches."""
        x = add(x, _weighted(attended, first))
        with full_precision(x[SCALAR]):
            shortcut = self.shortcut(x)
        return add(shortcut, _weighted(self.feed_forward(self.feed_forward_norm(x)), second))

    def _kept(self, graph: AtomGraph) -> Tensor | None:
        """Stochastic depth: return a branch's weight, [atoms, 1, 1], which is 0 for whole structures."""
        if not (self.training and self.drop_path):
            return None
        return nn.functional.dropout(graph.vectors.new_ones(graph.structures, 1, 1), self.drop_path)[graph.structure]


def _weighted(branch: Features, weight: Tensor | None) -> Features:
    return branch if weight is None else {kind: value * weight for kind, value in branch.items()}


class Equiformer(AtomisticNetwork):
    """Equiformer (Liao and Smidt 2023), an equivariant graph attention transformer.

    It computes the function of the authors' code. The defaults are their OC20 network, without dropout, and their
    names for the arguments stand in brackets. Its energy jumps when an edge crosses the cutoff or the neighbour limit.

    Features are given as irreps, in e3nn's notation: `"256x0e+128x1e"` is 256 scalar and 128 vector channels. List
    the types by degree, with `e` (even) before `o` (odd). If every type is `e`, the outputs follow rotations but not
    reflections.

    Args:
        blocks: The number of transformer blocks (`num_layers`).
        features: The irreps of an atom (`irreps_node_embedding`).
        message_features: The irreps of an edge's message (`irreps_pre_attn`). None takes those of the layer's input.
        head_features: The irreps of one attention head (`irreps_head`).
        heads: The number of attention heads (`num_heads`).
        hidden_features: The irreps inside the feed-forward layers (`irreps_mlp_mid`).
        output_features: The irreps after the last block (`irreps_feature`). A force head needs vectors here.
        harmonics: The spherical harmonics of an edge's direction (`irreps_sh`).
        nonlinear_messages: Whether messages pass a gate and a second tensor product (`nonlinear_message`).
        cutoff: The radius of the neighbour list, in Å (`max_radius`).
        max_neighbors: How many of its nearest neighbours an atom keeps, or None for all.
        basis: The radial basis: `"gaussian"`, `"exp"` or `"bessel"` (`basis_type`).
        basis_size: The number of radial basis functions (`number_of_basis`).
        radial_widths: The hidden widths of the radial MLP (`fc_neurons`).
        elements: The atomic numbers that get weights.
        tags: Whether to embed OC20's tags 0, 1 and 2.
        force_head: Whether to add an attention layer that gives a vector per atom, for direct forces or
            displacements (`use_auxiliary_task`).
        attention_dropout: The dropout rate of the attention weights (`alpha_drop`).
        drop_path: The rate of stochastic depth, which drops a branch for a whole structure (`drop_path_rate`).

    Example:
        ```python
        import nnet

        network = nnet.networks.Equiformer(blocks=2, output_features="128x0e+32x1e", force_head=True)
        model = nnet.models.ForceField(network, forces="direct")
        ```
    """

    NAME = "equiformer"
    mean_degree: Tensor
    mean_atoms: Tensor
    element_row: Tensor

    def __init__(
        self,
        *,
        blocks: int = 6,
        features: str = "256x0e+128x1e",
        message_features: str | None = None,
        head_features: str = "32x0e+16x1e",
        heads: int = 8,
        hidden_features: str = "768x0e+384x1e",
        output_features: str = "512x0e",
        harmonics: str = "1x0e+1x1e",
        nonlinear_messages: bool = True,
        cutoff: float = 5.0,
        max_neighbors: int | None = 500,
        basis: str = "gaussian",
        basis_size: int = 128,
        radial_widths: Sequence[int] = (64, 64),
        elements: Sequence[int] = range(84),
        tags: bool = True,
        force_head: bool = False,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        self._spec_arguments = {
            "blocks": int(blocks),
            "features": features,
            "message_features": message_features,
            "head_features": head_features,
            "heads": int(heads),
            "hidden_features": hidden_features,
            "output_features": output_features,
            "harmonics": harmonics,
            "nonlinear_messages": bool(nonlinear_messages),
            "cutoff": float(cutoff),
            "max_neighbors": None if max_neighbors is None else int(max_neighbors),
            "basis": basis,
            "basis_size": int(basis_size),
            "radial_widths": [int(width) for width in radial_widths],
            "elements": [int(number) for number in elements],
            "tags": bool(tags),
            "force_head": bool(force_head),
        }
        self._spec_settings = {"attention_dropout": float(attention_dropout), "drop_path": float(drop_path)}
        if basis not in BASES:
            raise UserError(f"basis='{basis}' is unknown. Choose from {', '.join(BASES)}.")
        if min(blocks, heads, basis_size, cutoff, 1 if max_neighbors is None else max_neighbors) <= 0:
            raise UserError("blocks, heads, basis_size, cutoff and max_neighbors must all be positive.")
        self.cutoff = cutoff
        self.max_neighbors = max_neighbors
        self.elements = self._spec_arguments["elements"]
        self.uses_tags = tags
        self.has_force_head = force_head

        node, hidden, output = map(parse_irreps, (features, hidden_features, output_features))
        self.embedding_size = node[SCALAR]
        self.feature_size = output[SCALAR]
        shape = AttentionShape(
            messages=parse_irreps(message_features or features),
            harmonics=list(parse_irreps(harmonics)),
            head=parse_irreps(head_features),
            heads=heads,
            nonlinear=nonlinear_messages,
            radial_widths=[basis_size, *radial_widths],
            dropout=attention_dropout,
        )
        unreachable = shape.head.keys() - {path.output for path in shape.paths_to(shape.head)}
        if unreachable:
            raise UserError(f"head_features has {min(unreachable)}, which these features and harmonics cannot form.")

        # The authors' OC20 values, until `calibrate` replaces them.
        self.register_buffer("mean_degree", torch.tensor(23.395238876342773, dtype=torch.float64))
        self.register_buffer("mean_atoms", torch.tensor(77.81317, dtype=torch.float64))
        element_row = torch.full((ELEMENTS,), -1)
        element_row[self.elements] = torch.arange(len(self.elements))
        self.register_buffer("element_row", element_row, persistent=False)

        self.wigner = Wigner(max(map(degree, [*node, *output, *shape.messages, *shape.head, *shape.harmonics])))
        self.basis = BASES[basis](basis_size, cutoff)
        self.element_embedding = Table(len(self.elements), node[SCALAR])
        self.tag_embedding = Table(3, node[SCALAR]) if tags else None
        self.degree_embedding = DegreeEmbedding(node, shape.harmonics, shape.radial_widths)
        self.couplings = Couplings(shape.coupled_paths)
        self.blocks = nn.ModuleList(
            Block(node, hidden, output if number == blocks - 1 else node, shape, drop_path) for number in range(blocks)
        )
        self.norm = Norm(output)
        scalars = {SCALAR: output[SCALAR]}
        self.energy_head = FeedForward(scalars, scalars, {SCALAR: 1})
        self.force_head: Attention | None = None
        if force_head:
            vector_kind = "1o" if "1o" in output else "1e"
            if vector_kind not in output or vector_kind not in shape.head:
                raise UserError("a force head needs vectors in output_features and head_features: add '+16x1e', say.")
            shape = replace(shape, messages=parse_irreps(message_features or output_features))
            self.force_couplings = Couplings(shape.coupled_paths)
            self.force_head = Attention(output, {vector_kind: 1}, shape)

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        with full_precision(graph.vectors):
            edges = self._edges(graph)
            couplings = self.couplings(edges)
            x = self._embed(graph, edges)
        for block in self.blocks:
            x = block(x, graph, edges, couplings)
        x = self.norm(x)

        with full_precision(graph.vectors):
            energies = self.energy_head(x)[SCALAR].flatten().double()
        energy = graph.sum_per_structure(energies) * self.atom_share()
        outputs = AtomOutputs(energy, features=x[SCALAR][:, 0], energies=energies * self.atom_share())
        if self.force_head is None:
            return outputs
        if self.force_couplings.paths != self.couplings.paths:
            with full_precision(graph.vectors):
                couplings = self.force_couplings(edges)
        (atom_vectors,) = self.force_head(x, edges, couplings).values()
        return outputs._replace(vectors=atom_vectors.squeeze(2))

    def _edges(self, graph: AtomGraph) -> Edges:
        lengths = graph.vectors.square().sum(dim=1, keepdim=True).sqrt()
        slot, width = edge_slots(graph)
        filled = lengths.new_zeros(graph.atoms * width).index_fill_(0, slot, 1.0).view(graph.atoms, width)
        wigner = self.wigner(edge_frames(graph.vectors / lengths))
        return Edges(graph.source, graph.target, slot, filled, self.basis(lengths), wigner)

    def _embed(self, graph: AtomGraph, edges: Edges) -> Features:
        x = {kind: value * self.mean_degree.rsqrt() for kind, value in self.degree_embedding(edges).items()}
        x[SCALAR] = x[SCALAR] + self.element_embedding(self.element_row[graph.atomic_numbers])
        if self.tag_embedding is not None:
            x[SCALAR] = x[SCALAR] + self.tag_embedding(graph.tags)
        if graph.conditioning is not None:
            x[SCALAR] = x[SCALAR] + graph.conditioning[:, None]
        return x

    def calibrate(self, mean_degree: float, mean_atoms: float) -> None:
        self.mean_degree.fill_(max(mean_degree, 1.0))
        self.mean_atoms.fill_(mean_atoms)

    def atom_share(self) -> Tensor:
        return self.mean_atoms.rsqrt()

    def hot_blocks(self) -> list[nn.Module]:
        # The blocks share their compiled code, so depth adds no compile time. The force head shares that of the edges.
        return [module for module in self.modules() if isinstance(module, EdgeAttention | Stage)]
