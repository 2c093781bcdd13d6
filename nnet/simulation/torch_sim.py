"""`nnet.TorchSimModel`: trained potentials in TorchSim, which simulates many systems in one batch."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor

from nnet.console import show_logs
from nnet.errors import UserError
from nnet.models.atoms.output_atoms import SPREAD
from nnet.simulation.committee import Committee, Source
from nnet.training.protocol import device_of

try:
    from torch_sim.models.interface import ModelInterface
except ImportError:
    ModelInterface = torch.nn.Module


class TorchSimModel(ModelInterface):
    """A trained potential as a TorchSim model of `energy`, `forces` and `stress`.

    It needs the extra `nnet[torchsim]`. It also returns a model's extra targets and a committee's deviations. It reads
    extra inputs from the state's attributes of their names.

    Args:
        path: A checkpoint, a run folder, a model, or a committee, as for `nnet.Calculator`.
        device: Where the model runs. The default is a GPU if there is one.
        dtype: "float32" or "float64". The default is that of the weights.
        config: The config that defines a model or network of your own.
        head: The head to use, of a model with several.
        compile: "auto", "on" or "off", as for `nnet.Calculator`.
        memory_budget: The GB that a GauntNet's pass may take, as for `nnet.Calculator`.

    Example:
        ```python
        model = nnet.TorchSimModel("callbacks/custom/potential")
        relaxed = torch_sim.optimize(structures, model, optimizer=torch_sim.Optimizer.fire)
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
        compile: Literal["auto", "on", "off"] = "auto",
        memory_budget: float | None = None,
    ) -> None:
        if ModelInterface is torch.nn.Module:
            raise UserError("TorchSimModel needs TorchSim and Python 3.12 or later: pip install torch-sim-atomistic")
        super().__init__()
        show_logs()
        self._committee = Committee.open(path, config, device, dtype, compile, memory_budget, "TorchSim")
        self._head = self._committee.checked_head(head)
        models = self._committee.models
        if any(model.normaliser.tagged for model in models):
            raise UserError("this model needs OC20's tags, which TorchSim lacks. Use nnet.Calculator or nnet.relax.")
        self._inputs = {name: layout for model in models for name, layout in model._input_layouts.items()}
        self._device = device_of(models[0])
        self._dtype = next(models[0].parameters()).dtype
        self._compute_forces = True
        self._compute_stress = all(model.forces == "gradient" or model.network.has_stress_head for model in models)

    def forward(self, state: Any, **_: Any) -> dict[str, Tensor]:
        """Return the outputs for a `torch_sim.SimState`, with zero stress for a system that has no volume."""
        rows = self._committee.predict(self._samples(state))
        per_atom = {"forces", *(name for name, layout in self._committee.targets.items() if layout.per_atom)}
        stresses = ["stress", "stress" + SPREAD][: len(self._committee.members)] if self._compute_stress else []
        outputs = {
            name: (np.concatenate if name.removesuffix(SPREAD) in per_atom else np.stack)([row[name] for row in rows])
            for name in rows[0]
            if name not in stresses
        }
        for name in stresses:
            outputs[name] = voigt_6_to_full_3x3_stress(np.stack([row.get(name, np.zeros(6)) for row in rows]))
        return {name: torch.from_numpy(values).to(self._device, self._dtype) for name, values in outputs.items()}

    def _samples(self, state: Any) -> list[SimpleNamespace]:
        ends = state.n_atoms_per_system.cumsum(dim=0).tolist()[:-1]

        def by_atom(values: Tensor) -> list[np.ndarray]:
            return np.split(values.numpy(force=True), ends)

        columns = {
            "pos": by_atom(state.positions),
            "atomic_numbers": by_atom(state.atomic_numbers),
            "cell": state.row_vector_cell.numpy(force=True),
            "pbc": state.pbc.expand(len(ends) + 1, 3).numpy(force=True),
        }
        for name, layout in self._inputs.items():
            if (values := getattr(state, name, None)) is None:
                raise UserError(f"the state has no '{name}', which this model needs as an input. Add it to the state.")
            columns[name] = by_atom(values) if layout.per_atom else values.numpy(force=True)
        return [
            SimpleNamespace(origin=f"system {number}", head=self._head, **dict(zip(columns, values, strict=True)))
            for number, values in enumerate(zip(*columns.values(), strict=True))
        ]
