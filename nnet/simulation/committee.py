"""One trained potential or several, opened for a simulation: their mean, and how far they disagree."""

import copy
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnet.datasets.atoms.fields import head_name
from nnet.errors import UserError, one_of
from nnet.experiments.loading import load
from nnet.models.atoms.batch import Structure, to_structure
from nnet.models.atoms.fields.values import Layout
from nnet.models.atoms.force_field import ForceField, require_force_field
from nnet.models.atoms.heads import DEFAULT
from nnet.models.atoms.output_atoms import SPREAD
from nnet.models.model import Model
from nnet.networks.atoms.base import AtomisticNetwork
from nnet.simulation.engine.potential import Potential, Row
from nnet.training.checkpointing.run_folder import sweep_folders
from nnet.training.evaluation import evaluating

log = logging.getLogger(__name__)

Source = str | Path | Model
Configs = str | Path | Sequence[str | Path | None] | None
PER_ATOM = ("energies", "stresses")


class Committee:
    def __init__(self, members: Sequence[Potential]) -> None:
        self.members = members
        self.models = [each.model for each in members]
        self.targets = shared_targets(self.models)

    @classmethod
    def open(
        cls,
        path: Source | Sequence[Source],
        config: Configs,
        device: str | torch.device | None,
        dtype: str | torch.dtype | None,
        compile: str,
        memory_budget: float | None,
        purpose: str,
    ) -> "Committee":
        """The arguments are those of `nnet.Calculator`. `purpose` names the caller in errors."""
        dtype = str(dtype).removeprefix("torch.") if dtype else None
        one_of("dtype", dtype, (None, "float32", "float64"))
        sources = [path] if isinstance(path, Source) else list(path)
        if not sources:
            raise UserError("the list of checkpoints is empty. Give at least one.")
        configs = [config] * len(sources) if isinstance(config, str | Path | None) else list(config)
        if len(configs) != len(sources):
            raise UserError(f"there are {len(configs)} configs for {len(sources)} checkpoints. Give one, or one each.")
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if str(device).startswith("cuda") and not torch.cuda.is_available():
            raise UserError(f"device is '{device}', but torch sees no GPU. Leave it out to use the CPU.")
        with torch.inference_mode(False):  # autograd could not use weights that were made in that mode
            models = [
                _ready(member, own, purpose).to(device, getattr(torch, dtype) if dtype else None)
                for source, own in zip(sources, configs, strict=True)
                for member in members_of(source)
            ]
        return cls([Potential(model, compile, memory_budget) for model in models])

    def checked_head(self, head: str | None) -> str | None:
        name = head_name(head)
        for model in self.models:
            if name not in (None, *(model.head_names or [DEFAULT])):
                heads = f"its heads are {', '.join(model.head_names)}" if model.head_names else "it has no heads"
                raise UserError(f"head is '{name}', which the model does not have: {heads}.")
        return name

    def predict(self, samples: Sequence[Any], per_atom: bool = False) -> list[Row]:
        """Return each sample's outputs, as `combined` gives them."""
        first = self.models[0].network
        structures = [to_structure(sample, first) for sample in samples]
        predictions = [
            each.predict(for_network(structures, first, each.model.network), per_atom) for each in self.members
        ]
        return [combined(rows, self.targets) for rows in zip(*predictions, strict=True)]


def shared_targets(models: Sequence[ForceField]) -> dict[str, Layout]:
    layouts = [model._target_layouts for model in models]
    return {name: layout for name, layout in layouts[0].items() if all(each.get(name) == layout for each in layouts)}


def for_network(structures: list[Structure], made_for: AtomisticNetwork, network: AtomisticNetwork) -> list[Structure]:
    """Networks of one kind share their neighbour lists."""
    traits = "cutoff", "max_neighbors", "uses_tags", "takes_periodic", "elements"
    if all(getattr(made_for, name) == getattr(network, name) for name in traits):
        return structures
    return [to_structure(each.sample, network) for each in structures]


def combined(rows: Sequence[Row], targets: Iterable[str]) -> Row:
    """Return the members' mean of each output that all have. Several members add their sample standard deviation."""
    result = {}
    for name in ("energy", "forces", "stress", *PER_ATOM, *targets):
        if all(name in row for row in rows):
            values = np.array([row[name] for row in rows], dtype=np.float64)
            result[name] = values.mean(axis=0) if len(rows) > 1 else values[0]
            if len(rows) > 1:
                result[name + SPREAD] = values.std(axis=0, ddof=1)
    return result


def members_of(source: Source) -> list[Source]:
    """Return the runs in a sweep's folder, and any other source as it is."""
    runs = [] if isinstance(source, Model) else sweep_folders(Path(source).expanduser())
    if runs:
        log.info("A committee of the %d runs in %s.", len(runs), source)
    return [*runs] or [source]


def _ready(source: Source, config: str | Path | None, purpose: str) -> ForceField:
    """Return a model of our own, with its averaged weights in place."""
    if not isinstance(source, Model):
        return require_force_field(load(source, config), purpose)
    if config is not None:
        raise UserError(f"config= opens a checkpoint, and {purpose} was given a model. Leave it out for that one.")
    with evaluating(source):
        return require_force_field(copy.deepcopy(source).set_ema(None), purpose)
