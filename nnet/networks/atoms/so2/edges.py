"""What all blocks share about the edges of a batch, computed once."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.geometry.graph import AtomGraph, edge_slots
from nnet.geometry.rotations import Wigner, edge_frames
from nnet.networks.atoms.so2.shape import Shape
from nnet.networks.precision import full_precision


class Edges(NamedTuple):
    """Edges as a list, and as a table with one row per target atom, where sums are batched matrix products."""

    ends: Tensor  # [edges, atom components, 2]: the source's and the target's rows of the flattened features
    slot: Tensor  # [edges]: each edge's place in the flattened table
    radial: tuple[Tensor, Tensor, Tensor]  # the basis [edges, size], and the source's and target's rows of a `Table`
    envelope: Tensor  # [atoms, width, 1]: 0 where the table holds no edge
    frames: Tensor  # [atoms, width, 3, 3]: from the global frame into the edge's
    into_frames: Tensor  # [edges, edge components, atom components]
    out_of_frames: Tensor  # [atoms, width, edge components, atom components]

    def gather(self, x: Tensor, shape: Shape, components: int) -> Tensor:
        """Return the source's and target's features side by side in the edge's frame: [edges, components, channels]."""
        x = x.to(self.frames.dtype)
        if self.frames.requires_grad:  # `embedding` compiles to a faster kernel, but its second derivative fails
            both = x.transpose(0, 1).contiguous().flatten(1).index_select(0, self.ends[:, 0].flatten())
            both = both.view(-1, 2, x.shape[0], x.shape[2]).transpose(1, 2).flatten(2)
        else:
            # Compiled kernels would take these sizes for variables, and divide by them in their inner loops.
            torch._check(x.shape[0] == (shape.l_max + 1) ** 2)
            torch._check(x.shape[2] == shape.channels)
            torch._check(self.ends.shape[2] == 2)
            both = functional.embedding(self.ends, x.flatten(0, 1)).flatten(2)
        with full_precision(x):
            return self.into_frames[:, :components] @ both

    def to_table(self, values: Tensor, fill: float = 0.0) -> Tensor:
        return _to_table(values, self.slot, self.envelope.shape[:2], fill)

    def softmax(self, logits: Tensor, epsilon: float) -> Tensor:
        """Normalise [edges, heads] over each target's edges, which fade out under the envelope."""
        table = self.to_table(logits, fill=torch.finfo(logits.dtype).min)
        weights = self.envelope * (table - table.amax(dim=1, keepdim=True).detach()).exp()
        weights = self.envelope * weights / (weights.sum(dim=1, keepdim=True) + epsilon)
        return weights.flatten(0, 1).index_select(0, self.slot)

    def sum(self, values: Tensor, rotations: Tensor) -> Tensor:
        """Turn [edges, rows, channels] by [atoms, width, rows, components], and add: [components, atoms, channels]."""
        with full_precision(values):
            table = self.to_table(values.to(rotations.dtype))
            return (rotations.flatten(1, 2).mT @ table.flatten(1, 2)).transpose(0, 1)


def _to_table(values: Tensor, slot: Tensor, size: tuple[int, ...], fill: float = 0.0) -> Tensor:
    """Map [edges, ...] to [atoms, width, ...]."""
    table = values.new_full((size[0] * size[1], *values.shape[1:]), fill)
    return table.index_copy_(0, slot, values).unflatten(0, size)


class EdgeGeometry(nn.Module):
    def __init__(self, shape: Shape, cutoff: float, has_envelope: bool) -> None:
        super().__init__()
        self.shape = shape
        self.cutoff = cutoff
        self.has_envelope = has_envelope
        self.wigner = Wigner(shape.l_max)
        rows = [shape.atom_components.index(component) for component in shape.edge_components]
        gains = [[shape.truncation_gain(degree)] for degree, _ in shape.edge_components]
        self.register_buffer("rows", torch.tensor(rows), persistent=False)
        self.register_buffer("gains", torch.tensor(gains, dtype=torch.float64), persistent=False)

    def forward(self, graph: AtomGraph, elements: Tensor) -> Edges:
        lengths = graph.vectors.square().sum(dim=1, keepdim=True).sqrt()
        slot, width = edge_slots(graph)
        size = graph.atoms, width
        frames = self.frames(graph.vectors / lengths)
        components = len(self.shape.atom_components)
        blocks = [
            functional.pad(matrix, (degree**2, components - (degree + 1) ** 2))
            for degree, matrix in enumerate(self.wigner(frames))
        ]
        rotations = torch.cat(blocks, dim=1).index_select(1, self.get_buffer("rows"))
        firsts = graph.atoms * torch.arange(components, device=slot.device)[:, None]
        return Edges(
            ends=torch.stack([graph.source, graph.target], dim=1)[:, None] + firsts,
            slot=slot,
            radial=(self._basis(lengths), elements[graph.source], elements[graph.target]),
            envelope=_to_table(self._envelope(lengths / self.cutoff), slot, size),
            frames=_to_table(frames, slot, size),
            into_frames=rotations,
            out_of_frames=_to_table(rotations * self.get_buffer("gains").to(rotations.dtype), slot, size),
        )

    def frames(self, directions: Tensor) -> Tensor:
        return edge_frames(directions)

    def harmonics(self, directions: Tensor) -> Tensor:
        """Map unit vectors [n, 3] to [atom components, n]."""
        matrices = self.wigner(edge_frames(directions))
        return torch.cat([(2 * degree + 1) ** 0.5 * each[:, degree].T for degree, each in enumerate(matrices)])

    def _basis(self, lengths: Tensor) -> Tensor:
        size = self.shape.basis_size
        steps = lengths * ((size - 1) / self.cutoff) - torch.arange(size, device=lengths.device)
        # exp(-40) is 4e-18. Far below that lie subnormal numbers, which slow a CPU's matrix products many times over.
        return torch.exp(-(steps.square() / 8).clamp(max=40.0))

    def _envelope(self, q: Tensor) -> Tensor:
        if not self.has_envelope:
            return torch.ones_like(q)
        # 1 - 21 q⁵ + 35 q⁶ - 15 q⁷, factored so that rounding cannot make it negative near the cutoff.
        return (1 - q).clamp(min=0) ** 3 * (1 + q * (3 + q * (6 + q * (10 + 15 * q))))
