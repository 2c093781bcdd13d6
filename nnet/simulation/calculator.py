"""`nnet.Calculator`: trained potentials as an ASE calculator."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ase
import numpy as np
import torch
from ase.calculators import calculator

from nnet.console import show_logs
from nnet.datasets.atoms.fields import HEAD, head_name
from nnet.datasets.atoms.sample import as_sample
from nnet.errors import UserError, one_of
from nnet.experiments.loading import load
from nnet.models.atoms.batch import to_structure
from nnet.models.atoms.checks import warn_of_no_tags
from nnet.models.atoms.fields.values import differ_in, head_of
from nnet.models.atoms.force_field import ForceField, require_force_field
from nnet.models.atoms.heads import DEFAULT
from nnet.models.atoms.output_atoms import is_ase_output
from nnet.models.model import Model
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.evaluation import evaluating

Source = str | Path | Model
_OUTPUTS = ("energy", "forces", "stress")


class _Results(dict[str, Any]):
    """A calculator's results. Those that ASE does not know are found by name, but are not among the keys.

    ASE refuses keys that it does not know, in `get_properties` and in `SinglePointCalculator(atoms, **results)`.
    """

    def __init__(self, known: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        super().__init__(known)
        self.others = dict(others)

    def __missing__(self, name: str) -> Any:
        return self.others[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.others

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self.others.get(name, default))

    def copy(self) -> "_Results":
        return _Results(self, self.others)


class Calculator(calculator.Calculator):
    """A trained potential as an ASE calculator of `energy`, `forces` and `stress`.

    It also gives a model's extra targets: `charges`, `magmoms` and `dipole` through ASE's own methods, and any other
    through `get_property(name, atoms)`. It reads extra inputs from `atoms.info` and `atoms.arrays`.

    Args:
        path: A checkpoint, a run folder for its best checkpoint, or a model. A list of them is a committee: it gives
            their mean, and their standard deviation as `energy_std`, `forces_std` and `stress_std`.
        device: Where the model runs. The default is a GPU if there is one.
        dtype: "float32" or "float64". The default is that of the weights.
        config: The config that defines the model or its network, if either is a class of your own, as for
            `nnet.load`. A committee takes one for all its checkpoints, or a list with a config or None for each.
        head: The head to use, of a model with several. The default is `atoms.info["head"]`.

    Example:
        ```python
        atoms.calc = nnet.Calculator("callbacks/custom/potential")
        print(atoms.get_potential_energy(), atoms.get_forces())
        ```
    """

    def __init__(
        self,
        path: Source | Sequence[Source],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        config: str | Path | Sequence[str | Path | None] | None = None,
        head: str | None = None,
    ) -> None:
        super().__init__()
        show_logs()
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
            models = map(_ready, sources, configs)
            self._models = [model.to(device, getattr(torch, dtype) if dtype else None) for model in models]
        self._to_check_tags = [model for model in self._models if model.normaliser.tagged]
        self._head = head_name(head)
        for model in self._models:
            if self._head not in (None, *(model.head_names or [DEFAULT])):
                heads = f"its heads are {', '.join(model.head_names)}" if model.head_names else "it has no heads"
                raise UserError(f"head is '{self._head}', which the model does not have: {heads}.")
        self._inputs = list(dict.fromkeys(name for model in self._models for name in model.extra_inputs))
        self._reads_head = self._head is None and any(model.head_names for model in self._models)
        layouts = [model._target_layouts for model in self._models]
        targets = {name: x for name, x in layouts[0].items() if all(each.get(name) == x for each in layouts)}
        self._outputs = [*_OUTPUTS, *targets]
        self._unknown_to_ase = [name for name, layout in targets.items() if not is_ase_output(name, layout)]
        spreads = [f"{name}_std" for name in self._outputs] if len(sources) > 1 else []
        self.implemented_properties = [*self._outputs, "free_energy", *spreads]

    def check_state(self, atoms: ase.Atoms, tol: float = 1e-15) -> list[str]:
        changes: list[str] = super().check_state(atoms, tol)
        if not changes and not np.array_equal(self.atoms.get_tags(), atoms.get_tags()):
            return ["tags"]
        if not changes and (self._inputs or self._reads_head):
            before, now = as_sample(self.atoms), as_sample(atoms)
            changes = [name for name in self._inputs if differ_in(name, before, now)]
            if self._reads_head and head_of(before) != head_of(now):
                changes.append(HEAD)
        return changes

    def calculate(
        self, atoms: ase.Atoms | None = None, properties: Sequence[str] = ("energy",), *_: Any, **__: Any
    ) -> None:
        super().calculate(atoms)
        sample = as_sample(self.atoms)
        if self._head is not None:
            sample[HEAD] = self._head
        if self._to_check_tags and not self.atoms.get_tags().any():
            warn_of_no_tags(self._to_check_tags[0].normaliser, sample.origin)
            self._to_check_tags = []
        rows = [
            model.predict_structures([to_structure(sample, model.network)], MicroBatchBudget(None, "edges"))[0]
            for model in self._models
        ]
        means = {}
        spreads = {}
        for name in (name for name in self._outputs if all(name in row for row in rows)):
            values = np.array([row[name] for row in rows], dtype=np.float64)
            means[name] = values.mean(axis=0)
            if len(rows) > 1:
                spreads[f"{name}_std"] = values.std(axis=0, ddof=1)
        others = {name: means.pop(name) for name in self._unknown_to_ase}
        self.results = _Results(means | {"free_energy": means["energy"]}, others | spreads)
        if "stress" not in self.results and any(name.startswith("stress") for name in properties):
            raise calculator.PropertyNotImplementedError(
                "stress needs a structure that is periodic along all three axes, "
                "and a model with gradient forces or a stress head."
            )


def _ready(source: Source, config: str | Path | None) -> ForceField:
    """Return a model of our own, with its averaged weights in place."""
    if not isinstance(source, Model):
        return require_force_field(load(source, config), "a calculator")
    if config is not None:
        raise UserError("config= opens a checkpoint, and the calculator was given a model. Leave it out for that one.")
    with evaluating(source):
        return require_force_field(copy.deepcopy(source).set_ema(None), "a calculator")
