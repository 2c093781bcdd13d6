"""A force field's batch as a list of tensors, from which its whole training step can be traced."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nnet.models.atoms.batch import AtomBatch
from nnet.models.atoms.fields.values import Layout
from nnet.training.protocol import FlatBatch

TYPICAL_SIZES = {"structures": 5, "atoms": 199, "edges": 5003, "width": 37}
LOSS_WEIGHTS = ("energy_weight", "force_weight", "stress_weight")  # inputs of the trace, so a callback may change them

# What the first axis of each tensor counts.
_OF_GRAPH = {
    **dict.fromkeys(("atomic_numbers", "tags", "free", "structure", "pos"), "atoms"),
    **dict.fromkeys(("source", "target", "vectors", "rank"), "edges"),
    **dict.fromkeys(("cell", "pbc", "head"), "structures"),
}
_OF_BATCH = {
    **dict.fromkeys(("has_forces", "forces"), "atoms"),
    **dict.fromkeys(("per_volume", "has_energy", "has_stress", "weights", "energy", "stress"), "structures"),
}


def flatten(model: Any, batch: AtomBatch) -> FlatBatch:
    graph = batch.graph
    # By part of the batch, and by name: a tensor and its axis.
    parts: dict[str, dict[str, tuple[Tensor, str | None]]] = {
        "graph": _present(graph, _OF_GRAPH),
        "batch": _present(batch, _OF_BATCH),
        "inputs": _by_layout(graph.fields, model._input_layouts),
        "targets": _by_layout(batch.fields, model._target_layouts),
        "target_weights": {name: (weights, "structures") for name, weights in batch.field_weights.items()},
    }
    weights = torch.tensor([getattr(model, name) for name in LOSS_WEIGHTS], dtype=torch.float64)
    parts["other"] = {
        "width": (graph.rank.new_empty(max(graph.max_degree, 2)), "width"),  # only its size is read
        "loss_weights": (weights.to(graph.rank.device, non_blocking=True), None),
    }

    def losses(tensors: Sequence[Tensor]) -> Mapping[str, Tensor]:
        given = iter(tensors)
        own: dict[str, Any] = {part: {name: next(given) for name in names} for part, names in parts.items()}
        sizes = {"structures": own["graph"]["cell"].shape[0], "max_degree": own["other"]["width"].shape[0]}
        traced = replace(
            batch,
            graph=replace(graph, **own["graph"], **sizes, fields=own["inputs"]),
            cell=own["graph"]["cell"],
            fields=own["targets"],
            field_weights=own["target_weights"],
            **own["batch"],
        )
        weighted = copy.copy(model)  # it shares the modules
        vars(weighted).update(zip(LOSS_WEIGHTS, own["other"]["loss_weights"].unbind(), strict=True))
        return dict(weighted.losses(traced))

    arguments, settings = model._arguments_and_settings()
    fixed = {name: value for name, value in (arguments | settings).items() if name not in LOSS_WEIGHTS}
    pairs = [pair for part in parts.values() for pair in part.values()]
    key = repr(fixed), model.training, *(tuple(part) for part in parts.values())
    return FlatBatch(key, [tensor for tensor, _ in pairs], [axis for _, axis in pairs], TYPICAL_SIZES, losses)


def _present(owner: object, axes: Mapping[str, str]) -> dict[str, tuple[Tensor, str | None]]:
    return {name: (tensor, axis) for name, axis in axes.items() if (tensor := getattr(owner, name)) is not None}


def _by_layout(fields: Mapping[str, Tensor], layouts: Mapping[str, Layout]) -> dict[str, tuple[Tensor, str | None]]:
    return {name: (fields[name], "atoms" if layout.per_atom else "structures") for name, layout in layouts.items()}
