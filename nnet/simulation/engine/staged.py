"""GauntNet's energies and their gradient: whole if that fits the memory budget, and otherwise block by block in pieces.

In pieces, each block runs once for its output, and again for its gradient. Only the atoms' features are kept between.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnet.models.atoms.force_field import ForceField
from nnet.networks.atoms.gaunt.edges import EdgeRows
from nnet.simulation.engine.compiling import Policy, Spans
from nnet.simulation.engine.ghosts import has_ghosts, with_ghosts, without_ghosts
from nnet.simulation.engine.pieces import Piece, cut_into_pieces
from nnet.simulation.engine.rows import SMALLEST, Edges, lay_out
from nnet.simulation.engine.span import Blocks, Span, Tensors
from nnet.subprocesses import keep_freed_memory

# The numbers that a pass holds for each block, as measured. What is outside the blocks takes about as much as one more.
PER_EDGE_CHANNEL = 7
PER_FUSED_EDGE = 100  # in place of that, with messages.cpp
PER_ATOM_CHANNEL = 12  # and component
# GauntNetV2's further numbers are estimates.
PER_SECOND_PRODUCT = 6  # per atom, channel and component
PER_FILTERED_NUMBER = 2


class AtomTerms(NamedTuple):
    energies: np.ndarray  # [targets], float64, in eV
    gradient: np.ndarray  # [edges, 3], float64: of the total energy by each edge's vector
    features: Tensor | None  # [targets, feature_size]


def _padded(values: Tensor, axis: int = 0) -> Tensor:
    """Add the rows of zeros that `lay_out` adds for fewer than two atoms."""
    if values.shape[axis] >= SMALLEST:
        return values
    shape = [SMALLEST - size if place == axis else size for place, size in enumerate(values.shape)]
    return torch.cat([values, values.new_zeros(shape)], dim=axis)


def _by_edge(outputs: Tensors, slot: np.ndarray) -> np.ndarray:
    return outputs["by_vectors"].numpy(force=True).reshape(3, -1).take(slot, axis=1).astype(np.float64).T


class Staged:
    def __init__(self, model: ForceField, policy: Policy, memory_budget: float) -> None:
        self._spans = Spans(Blocks(model), policy)
        self._bytes = memory_budget * 1e9
        self._sizes = model.network.architecture_spec()["arguments"]
        self._like = next(model.parameters())
        keep_freed_memory()

    def terms(self, edges: Edges, per_atom: Mapping[str, Tensor], positions: Callable[[], np.ndarray]) -> AtomTerms:
        """`per_atom` has the sources' inputs to `Blocks`, and `positions` returns the targets'."""
        whole = Span(0, self._sizes["blocks"], True)
        width = int(np.bincount(edges.target).max(initial=0))
        is_compiled = self._spans.is_compiled(whole, [*EdgeRows._fields, *per_atom])
        if edges.targets > self._atoms_that_fit(whole.stop, width, is_compiled):
            largest = self._atoms_that_fit(1, width, self._spans.policy.is_due)
            return self._in_pieces(edges, per_atom, cut_into_pieces(edges, positions(), largest))
        outputs, slot = self._run(whole, edges, {name: _padded(x) for name, x in per_atom.items()})
        energies, features = (outputs[name][: edges.targets] for name in ("energies", "features"))
        return AtomTerms(energies.numpy(force=True), _by_edge(outputs, slot), features)

    def _atoms_that_fit(self, blocks: int, width: int, is_compiled: bool) -> int:
        sizes = self._sizes
        components = (sizes["max_degree"] + 1) ** 2
        filtered = sizes.get("filter_channels", 0)  # only GauntNetV2 has a filter, and a second product
        if is_compiled and self._like.is_cpu:
            per_edge = PER_FUSED_EDGE + PER_FILTERED_NUMBER * filtered
        else:
            per_edge = PER_EDGE_CHANNEL * sizes["edge_channels"] + PER_FILTERED_NUMBER * components * filtered
        per_channel = PER_ATOM_CHANNEL + (PER_SECOND_PRODUCT if filtered else 0)
        per_atom = per_edge * width + per_channel * components * sizes["channels"]
        return max(int(self._bytes / ((blocks + 1) * per_atom * self._like.element_size())), 1)

    def _run(self, span: Span, edges: Edges, inputs: Mapping[str, Tensor]) -> tuple[Tensors, np.ndarray]:
        rows, slot = lay_out(edges, self._sizes["cutoff"], self._like)
        return self._spans.run(span, {**rows._asdict(), **inputs}), slot

    def _in_pieces(self, edges: Edges, per_atom: Mapping[str, Tensor], pieces: list[Piece]) -> AtomTerms:
        last = self._sizes["blocks"] - 1
        indices = [torch.from_numpy(piece.atoms).to(self._like.device) for piece in pieces]
        shape = (self._sizes["max_degree"] + 1) ** 2, edges.targets, self._sizes["channels"]

        def run(
            span: Span, piece: Piece, atoms: Tensor, x: Tensor | None, by_y: Tensor | None = None
        ) -> tuple[Tensors, np.ndarray]:
            inputs = {name: _padded(values[atoms]) for name, values in per_atom.items()}
            if x is not None:
                inputs["x"] = _padded(x.index_select(1, atoms), axis=1)
            if by_y is not None:
                inputs["by_y"] = _padded(by_y.index_select(1, atoms[: piece.edges.targets]), axis=1)
            return self._run(span, piece.edges, inputs)

        before: list[Tensor | None] = [None]  # the sources' features before each block
        for block in range(last):
            y = self._like.new_empty(shape)
            for piece, atoms in zip(pieces, indices, strict=True):
                outputs, _ = run(Span(block, block + 1, False), piece, atoms, before[-1])
                y.index_copy_(1, atoms[: piece.edges.targets], outputs["y"][:, : piece.edges.targets])
            before.append(with_ghosts(y, edges.sources) if has_ghosts() else y)
            del y

        terms = AtomTerms(np.empty(edges.targets), np.zeros((len(edges.source), 3)), self._like.new_empty(shape[1:]))
        assert terms.features is not None
        by_y = None
        for block in range(last, -1, -1):
            x = before.pop()
            by_x = None if x is None else torch.zeros_like(x)
            for piece, atoms in zip(pieces, indices, strict=True):
                outputs, slot = run(Span(block, block + 1, True), piece, atoms, x, by_y)
                terms.gradient[piece.edge_numbers] += _by_edge(outputs, slot)
                if by_x is not None:
                    by_x.index_add_(1, atoms, outputs["by_x"][:, : len(atoms)])
                if block == last:
                    own = piece.edges.targets
                    terms.energies[piece.atoms[:own]] = outputs["energies"][:own].numpy(force=True)
                    terms.features[atoms[:own]] = outputs["features"][:own]
            x = by_y = None  # frees them before the next is made
            by_y = without_ghosts(by_x, edges.targets) if by_x is not None and has_ghosts() else by_x
        return terms
