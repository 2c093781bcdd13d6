"""One trained force field, ready for a simulation."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from nnet.datasets.atoms.labels import voigt
from nnet.errors import UserError
from nnet.geometry.graph import AtomGraph
from nnet.geometry.neighbours import nearest_image
from nnet.models.atoms.base import per_structure
from nnet.models.atoms.batch import Structure, make_batch
from nnet.models.atoms.checks import refuse_unseen_elements
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.prediction import checked_outputs
from nnet.networks.atoms.base import AtomOutputs
from nnet.networks.atoms.gaunt.v1 import GauntNet
from nnet.networks.atoms.gaunt.v2 import GauntNetV2
from nnet.simulation.engine.compiling import Policy
from nnet.simulation.engine.ghosts import Ghosts, exchanging
from nnet.simulation.engine.rows import Edges
from nnet.simulation.engine.staged import AtomTerms, Staged
from nnet.training.collate import to_device
from nnet.training.compile.blocks import Replacement, compiled_methods, installed, missing_compiler
from nnet.training.compile.whole_step import has_hooks
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.protocol import device_of

log = logging.getLogger(__name__)

MEMORY_BUDGET = 1.0  # GB
SAME_SUM = 1e-3  # of the forces' or the energies' scale: far above rounding, and far below a missing term

VOIGT = (0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)

Row = dict[str, Any]


class NoAtomEnergies(Exception):
    """The network's energy is not a sum over atoms, or it does not return the terms."""


class Potential:
    """A stock GauntNet with gradient forces takes the staged route, and any other model runs as it does in training."""

    def __init__(self, model: ForceField, compile: str = "auto", memory_budget: float | None = None) -> None:
        self.model = model.requires_grad_(False)
        self._policy = Policy(compile)
        self._compiled_blocks: list[Replacement] = []  # on the route of training
        self._device = device_of(model)
        self._shift = float(model.normaliser.energy_shift)
        self._is_conditioned = bool(model.extra_inputs) or len(model.head_names) > 1
        is_stock = type(model.network) in (GauntNet, GauntNetV2) and not (model._has_own_modules() or has_hooks(model))
        is_staged = is_stock and model.forces == "gradient"
        if memory_budget is not None and not (isinstance(memory_budget, Real) and 0 < memory_budget < math.inf):
            raise UserError(f"memory_budget is {memory_budget!r}. Give a positive number of GB.")
        if memory_budget is not None and not is_staged:
            raise UserError("only a GauntNet with gradient forces can be worked in pieces. Leave out memory_budget.")
        self._staged = Staged(model, self._policy, memory_budget or MEMORY_BUDGET) if is_staged else None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_compiled_blocks": []}

    @property
    def is_staged(self) -> bool:
        return self._staged is not None

    def predict(self, structures: Sequence[Structure], per_atom: bool = False) -> list[Row]:
        """Return what `model.predict` does. `per_atom` adds `energies` and `stresses`, where they exist."""
        if self._staged is None:
            with self._as_in_training():
                rows = self.model.predict_structures(structures, MicroBatchBudget(None, "edges"))
            if per_atom:
                for row, structure in zip(rows, structures, strict=True):
                    row |= self._parts_of(row, structure)
            return rows
        with torch.inference_mode(False), torch.no_grad():
            batch = make_batch(list(map(self.model._with_inputs, structures)))
            refuse_unseen_elements(self.model.normaliser, batch)
            terms = self.terms(batch.graph, lambda: _compact_positions(structures))
            rows = list(self._rows(structures, terms, per_atom))
            if self.model.extra_targets:
                self._add_targets(rows, structures, batch.graph, terms)
        return rows

    def terms(self, graph: AtomGraph, positions: Callable[[], np.ndarray], ghosts: Ghosts | None = None) -> AtomTerms:
        """Return the atoms' energies, without the shift per structure, and their sum's gradient by the edges.

        The graph is on the host. `positions` is a function that returns those of the owned atoms.
        """
        assert self._staged is not None
        inputs = {"numbers": graph.atomic_numbers.to(self._device)}
        if self._is_conditioned:
            conditioned = self.model._graph(to_device(graph, self._device))
            assert conditioned.conditioning is not None
            inputs["conditioning"] = conditioned.conditioning
            if conditioned.head is not None:
                inputs["head"] = conditioned.head[conditioned.structure]
        targets = graph.atoms if ghosts is None else ghosts.owned
        edges = Edges(graph.source.numpy(), graph.target.numpy(), graph.vectors.numpy(), targets, graph.atoms)
        with exchanging(ghosts), torch.autocast(self._device.type, enabled=False):
            return self._staged.terms(edges, inputs, positions)

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        strict = self._policy.choice == "on"
        if self._policy.is_due and not self._compiled_blocks:
            if obstacle := missing_compiler(self._device):
                self._policy.give_up(obstacle)
            else:
                log.info("Compiling the potential's blocks (%s). This takes minutes.", self._policy.reason)
                self._compiled_blocks = compiled_methods(self.model, strict)
        with installed(self._compiled_blocks, strict) if self._compiled_blocks else self._policy.timing():
            yield

    def plain_terms(self, graph: AtomGraph) -> AtomTerms:
        """Return the same for any network, through its `forward`."""
        with torch.inference_mode(False), torch.enable_grad(), self._as_in_training():
            graph = self.model._graph(to_device(graph, self._device))
            graph = replace(graph, vectors=graph.vectors.detach().requires_grad_())
            outputs = checked_outputs(self.model.network, graph)
            if outputs.energies is None:
                raise NoAtomEnergies
            energies = self.model._atom_energies(outputs, graph)
            gradient = torch.zeros_like(graph.vectors)
            if energies.requires_grad:
                (gradient,) = torch.autograd.grad(energies.sum(), graph.vectors, materialize_grads=True)
        return AtomTerms(energies.numpy(force=True), gradient.double().numpy(force=True), outputs.features)

    def _parts_of(self, row: Row, structure: Structure) -> Row:
        """Return the per-atom values that add up to a prediction. A model's own code may add what no atom has."""
        with torch.inference_mode(False):
            graph = make_batch([self.model._with_inputs(structure)]).graph
        try:
            terms = self.plain_terms(graph)
        except NoAtomEnergies:
            return {}
        (parts,) = self._rows([structure], terms, per_atom=True)
        if abs(parts["energy"] - row["energy"]) > SAME_SUM * float(self.model.normaliser.energy_scale):
            return {}
        scale = max(np.abs(row["forces"]).max(), np.abs(terms.gradient).max(initial=1e-3))
        from_edges = (
            self.model.forces == "gradient" and np.abs(parts["forces"] - row["forces"]).max() < SAME_SUM * scale
        )
        return {name: parts[name] for name in ("energies", "stresses")[: 1 + from_edges] if name in parts}

    def _rows(self, structures: Sequence[Structure], terms: AtomTerms, per_atom: bool) -> Iterator[Row]:
        first_atom = first_edge = 0
        for structure in structures:
            atoms = len(structure.numbers)
            source, target, vectors, _ = structure.neighbours
            energies = terms.energies[first_atom : first_atom + atoms]
            gradient = terms.gradient[first_edge : first_edge + len(source)]
            first_atom += atoms
            first_edge += len(source)
            forces = [np.bincount(target, each, atoms) - np.bincount(source, each, atoms) for each in gradient.T]
            row = {"energy": energies.sum() + self._shift, "forces": np.array(forces, dtype=np.float64).T.copy()}
            if per_volume := structure.per_volume[0]:
                virial = vectors.T @ gradient
                row["stress"] = voigt(virial + virial.T) * (per_volume / 2)
            if per_atom:
                row["energies"] = energies + self._shift / atoms
            if per_atom and per_volume:  # as in LAMMPS, each end of an edge gets half of its virial's upper triangle
                halves = (vectors[:, i] * gradient[:, j] / 2 for i, j in VOIGT)
                virials = [np.bincount(target, each, atoms) + np.bincount(source, each, atoms) for each in halves]
                row["stresses"] = np.array(virials).T * per_volume
            yield row

    def _add_targets(
        self, rows: list[Row], structures: Sequence[Structure], graph: AtomGraph, terms: AtomTerms
    ) -> None:
        graph = self.model._graph(to_device(graph, self._device))
        outputs = AtomOutputs(graph.vectors.new_zeros(graph.structures), features=terms.features)
        for target in self.model.target_readouts:
            values = target(outputs, graph, self.model.network)
            parts = per_structure(values, structures) if target.known_layout().per_atom else values.numpy(force=True)
            for row, part in zip(rows, parts, strict=True):
                row[target.name] = part


def _compact_positions(structures: Sequence[Structure]) -> np.ndarray:
    """Return positions at which neighbours are near: in their cell, with a fourth axis that parts the structures."""
    parts = [nearest_image(each.pos, each.cell[0]) for each in structures]
    apart = 1 + max(np.ptp(each) for each in parts)
    return np.concatenate([np.c_[each, np.full(len(each), number * apart)] for number, each in enumerate(parts)])
