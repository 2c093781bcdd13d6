"""The embedding and the stack of blocks. A version supplies the layers and adds its heads."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs, conditioned
from nnet.networks.atoms.so2.attention import Attention
from nnet.networks.atoms.so2.edges import EdgeGeometry, Edges
from nnet.networks.atoms.so2.layers import DegreeLinear, Radial, Table, add_to_scalars
from nnet.networks.atoms.so2.shape import Shape
from nnet.networks.precision import full_precision

ModuleFactory = Callable[[], nn.Module]


class Block(nn.Module):
    def __init__(self, norm: ModuleFactory, attention: Attention, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention_norm = norm()
        self.attention = attention
        self.feed_forward_norm = norm()
        self.feed_forward = feed_forward

    def forward(self, x: Tensor, edges: Edges, kept: Tensor) -> Tensor:
        """`kept` [2, atoms, 1] weighs the two branches, for stochastic depth."""
        x = x + kept[0] * self.attention(self.attention_norm(x), edges)
        return x + kept[1] * self.feed_forward(self.feed_forward_norm(x))


class Transformer(AtomisticNetwork):
    """The base class of EquiformerV2 and V3."""

    norm: nn.Module
    mean_degree: Tensor
    mean_atoms: Tensor
    element_row: Tensor

    def __init__(
        self, arguments: Mapping[str, Any], settings: Mapping[str, float], tables_decay: bool, has_envelope: bool
    ) -> None:
        """`arguments` and `settings` are the version's constructor arguments, as a checkpoint stores them."""
        super().__init__()
        self._spec_arguments = dict(arguments)
        self._spec_settings = {name: float(x) for name, x in settings.items()}
        _check(arguments, settings)
        self.elements: Sequence[int] = [int(number) for number in arguments["elements"]]
        self._spec_arguments |= {"elements": self.elements, "cutoff": float(arguments["cutoff"])}
        self.shape = shape = Shape(
            l_max=arguments["max_degree"],
            m_max=arguments["max_order"],
            channels=arguments["channels"],
            attention_channels=arguments["attention_channels"],
            heads=arguments["heads"],
            logit_channels=arguments["logit_channels"],
            value_channels=arguments["value_channels"],
            feed_forward_channels=arguments["feed_forward_channels"],
            edge_channels=arguments["edge_channels"],
            basis_size=arguments["basis_size"],
            elements=len(self.elements),
            attention_dropout=settings["attention_dropout"],
            tables_decay=tables_decay,
        )
        if shape.m_max > shape.l_max:
            raise UserError(f"max_order is {shape.m_max}. It cannot exceed max_degree, {shape.l_max}.")
        self.feature_size = self.embedding_size = shape.channels
        self.cutoff = arguments["cutoff"]
        self.max_neighbors = arguments["max_neighbors"]
        self.has_force_head = arguments["force_head"]
        self.has_denoising_head = arguments["denoising_head"]
        if self.has_denoising_head and not self.has_force_head:
            raise UserError("denoising goes with direct forces. Add force_head=True.")

        # The authors' OC20 values, until `calibrate` replaces them.
        self.register_buffer("mean_degree", torch.tensor(23.395238876342773, dtype=torch.float64))
        self.register_buffer("mean_atoms", torch.tensor(77.81317, dtype=torch.float64))
        element_row = torch.full((max(ELEMENTS, max(self.elements) + 1),), -1)
        element_row[self.elements] = torch.arange(shape.elements)
        self.register_buffer("element_row", element_row, persistent=False)

        self.geometry = EdgeGeometry(shape, self.cutoff, has_envelope)
        self.element_embedding = Table(torch.randn(shape.elements, shape.channels), shape.tables_decay)
        self.degree_embedding = Radial(shape, (shape.l_max + 1) * shape.channels)
        self.blocks = nn.ModuleList()

    def add_vector_heads(self, head: ModuleFactory) -> None:
        self.force_head = head() if self.has_force_head else None
        self.denoising_head = head() if self.has_denoising_head else None
        if self.has_denoising_head:
            self.force_embedding = DegreeLinear(self.shape.l_max, 1, self.shape.channels)

    def features_and_atom_vectors(self, graph: AtomGraph) -> tuple[Tensor, Tensor | None]:
        """Return the final features, [components, atoms, channels], and the vector heads' output, [atoms, 3]."""
        x, edges = self._embed(graph)
        noised = graph.noised
        if noised is not None:
            x = x + self._embed_forces(noised.forces.to(x.dtype)) * noised.atoms[:, None]
        x = self.norm(self._transform(x, graph, edges))
        if self.force_head is None:
            return x, None
        atom_vectors = self.force_head(x, edges)
        if noised is not None and self.denoising_head is not None:
            atom_vectors = torch.where(noised.atoms[:, None], self.denoising_head(x, edges), atom_vectors)
        return x, atom_vectors

    def _embed_forces(self, forces: Tensor) -> Tensor:
        """Encode the forces that denoising is conditioned on, as harmonics of their direction times their size."""
        with full_precision(forces):
            sizes = forces.norm(dim=1, keepdim=True)
            directions = torch.where(sizes > 0, forces / sizes, 3**-0.5)
            return self.force_embedding(self.geometry.harmonics(directions)[..., None] * sizes / 3**0.5)

    def _embed(self, graph: AtomGraph) -> tuple[Tensor, Edges]:
        with full_precision(graph.vectors):
            elements = self.element_row[graph.atomic_numbers]
            degrees = self.shape.l_max + 1
            edges = self.geometry(graph, elements)
            values = self.degree_embedding(*edges.radial).unflatten(1, (degrees, -1))  # of order 0, in the edge's frame
            rotations = edges.out_of_frames[:, :, :degrees] * (edges.envelope[..., None] / self.mean_degree)
            x = edges.sum(values, rotations)
            return add_to_scalars(x, conditioned(self.element_embedding()[elements], graph)), edges

    def _transform(self, x: Tensor, graph: AtomGraph, edges: Edges) -> Tensor:
        # Stochastic depth removes a branch for whole structures.
        kept = x.new_ones(len(self.blocks), 2, graph.structures, 1)
        kept = nn.functional.dropout(kept, self._spec_settings["drop_path"], self.training)[:, :, graph.structure]
        for block, block_kept in zip(self.blocks, kept, strict=True):
            x = block(x, edges, block_kept)
        return x

    def outputs(self, atom_energies: Tensor, atom_vectors: Tensor | None, x: Tensor, graph: AtomGraph) -> AtomOutputs:
        energies = atom_energies.flatten().double()
        energy = graph.sum_per_structure(energies) * self.atom_share()
        return AtomOutputs(energy, atom_vectors, features=x[0], energies=energies * self.atom_share())

    def atom_share(self) -> Tensor:
        return 1 / self.mean_atoms

    def calibrate(self, mean_degree: float, mean_atoms: float) -> None:
        self.mean_degree.fill_(max(mean_degree, 1.0))
        self.mean_atoms.fill_(mean_atoms)

    def hot_blocks(self) -> list[nn.Module]:
        return [*self.blocks, *(head for head in self.children() if isinstance(head, Attention))]


def _check(arguments: Mapping[str, Any], rates: Mapping[str, float]) -> None:
    for name, value in arguments.items():
        if isinstance(value, int | float) and not isinstance(value, bool) and value <= 0:
            raise UserError(f"{name} must be positive, not {value}.")
        if isinstance(value, float) and name not in ("cutoff", "attention_epsilon"):
            raise UserError(f"{name} must be a whole number, not {value}.")
    elements = arguments["elements"]
    if not (len(elements) and all(isinstance(each, Integral) for each in elements)):
        raise UserError(f"elements must be a list of atomic numbers, not {elements!r}.")
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise UserError(f"{name} must be at least 0 and below 1, not {rate}.")
