"""Consecutive blocks of a GauntNet force field, with their gradient, as a function of plain tensors."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnet.models.atoms.force_field import ForceField
from nnet.networks.atoms.gaunt.base import GauntBase
from nnet.networks.atoms.gaunt.edges import EdgeRows
from nnet.simulation.engine.ghosts import with_ghosts
from nnet.simulation.engine.messages import fused_sums
from nnet.simulation.engine.rows import RowGraph

Tensors = dict[str, Tensor]


class Span(NamedTuple):
    start: int
    stop: int
    with_gradient: bool


class Blocks(nn.Module):
    """Runs a span. A whole system takes one that has all blocks, and a piece of a system takes one block at a time.

    The inputs are the fields of `EdgeRows`, and these, if they apply:
        numbers, head, conditioning: Those of the sources.
        x: The sources' features before the span, unless it is the first.
        by_y: The energy's gradient by the targets' features after the span, unless it is the last.

    The outputs are these, if they apply:
        y: The targets' features after a span without the gradient.
        by_vectors, by_x: The energy's gradient, through this span.
        energies, features: The targets', after the last span.
    """

    def __init__(self, model: ForceField) -> None:
        super().__init__()
        self.model = model

    def forward(self, span: Span, inputs: Mapping[str, Tensor], fused: bool = False) -> Tensors:
        """`fused` calls messages.cpp."""
        if not span.with_gradient:
            return self._run(span, inputs, fused)
        with torch.enable_grad():
            leaves = {name: inputs[name].detach().requires_grad_() for name in ("vectors", "x") if name in inputs}
            outputs = self._run(span, {**inputs, **leaves}, fused)
            end = outputs.pop("y") if "y" in outputs else outputs["energies"].sum()
            gradients = torch.autograd.grad(end, list(leaves.values()), inputs.get("by_y"))
        outputs |= {f"by_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {name: value.detach() for name, value in outputs.items()}

    def _run(self, span: Span, inputs: Mapping[str, Tensor], fused: bool) -> Tensors:
        network = self.model.network
        assert isinstance(network, GauntBase)
        rows = EdgeRows(*(inputs[name] for name in EdgeRows._fields))
        edges = network.edges.of_rows(rows, network.mean_degree)
        numbers = inputs["numbers"]
        x = inputs["x"] if span.start else (network.embedding(numbers) + inputs.get("conditioning", 0))[None]
        for number in range(span.start, span.stop):
            x = x if number == span.start else with_ghosts(x, numbers.shape[0])
            x = network.blocks[number](x, edges, fused_sums(rows) if fused else None)
        if span.stop < len(network.blocks):
            return {"y": x}
        graph = RowGraph.of(rows, numbers, inputs.get("head"))
        outputs = network._read_out(x, graph)
        assert outputs.features is not None
        return {"energies": self.model._atom_energies(outputs, graph), "features": outputs.features}
