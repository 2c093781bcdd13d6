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
from nnet.errors import UserError, one_of
from nnet.experiments.loading import load
from nnet.models.atoms.batch import as_sample, to_structure
from nnet.models.atoms.checks import warn_of_no_tags
from nnet.models.atoms.force_field import ForceField, require_force_field
from nnet.models.model import Model
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.evaluation import evaluating

Source = str | Path | Model
_OUTPUTS = ("energy", "forces", "stress")


class _Results(dict[str, Any]):
    """A calculator's results. A committee's `spreads` are found by name, but are not among the keys.

    ASE refuses keys that it does not know, in `get_properties` and in `SinglePointCalculator(atoms, **results)`.
    """

    def __init__(self, means: Mapping[str, Any], spreads: Mapping[str, Any]) -> None:
        super().__init__(means)
        self.spreads = dict(spreads)

    def __missing__(self, name: str) -> Any:
        return self.spreads[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.spreads

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self.spreads.get(name, default))

    def copy(self) -> "_Results":
        return _Results(self, self.spreads)


class Calculator(calculator.Calculator):
    """A trained potential as an ASE calculator of `energy`, `forces` and `stress`.

    Args:
        path: A checkpoint, a run folder for its best checkpoint, or a model. A list of them is a committee: it gives
            their mean, and their standard deviation as `energy_std`, `forces_std` and `stress_std`.
        device: Where the model runs. The default is a GPU if there is one.
        dtype: "float32" or "float64". The default is that of the weights.
        config: The config that defines the model or its network, if either is a class of your own, as for
            `nnet.load`. A committee takes one for all its checkpoints, or a list with a config or None for each.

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
        spreads = [f"{name}_std" for name in _OUTPUTS] if len(sources) > 1 else []
        self.implemented_properties = [*_OUTPUTS, "free_energy", *spreads]

    def check_state(self, atoms: ase.Atoms, tol: float = 1e-15) -> list[str]:
        changes: list[str] = super().check_state(atoms, tol)
        if not changes and not np.array_equal(self.atoms.get_tags(), atoms.get_tags()):
            return ["tags"]
        return changes

    def calculate(
        self, atoms: ase.Atoms | None = None, properties: Sequence[str] = ("energy",), *_: Any, **__: Any
    ) -> None:
        super().calculate(atoms)
        sample = as_sample(self.atoms, f"the structure {self.atoms.get_chemical_formula()}")
        if self._to_check_tags and not self.atoms.get_tags().any():
            warn_of_no_tags(self._to_check_tags[0].normaliser, sample.origin)
            self._to_check_tags = []
        rows = [
            model.predict_structures([to_structure(sample, model.network)], MicroBatchBudget(None, "edges"))[0]
            for model in self._models
        ]
        means = {}
        spreads = {}
        for name in (name for name in _OUTPUTS if all(name in row for row in rows)):
            values = np.array([row[name] for row in rows], dtype=np.float64)
            means[name] = values.mean(axis=0)
            if len(rows) > 1:
                spreads[f"{name}_std"] = values.std(axis=0, ddof=1)
        self.results = _Results(means | {"free_energy": means["energy"]}, spreads)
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
