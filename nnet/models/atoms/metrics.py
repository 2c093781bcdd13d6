"""OC20's metrics of forces (S2EF), relaxed energies (IS2RE) and relaxed positions (IS2RS), as sums and counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnet.geometry.neighbours import nearest_image
from nnet.models.atoms.batch import AtomBatch
from nnet.models.atoms.losses import errors
from nnet.models.atoms.prediction import Prediction
from nnet.training.display import Display
from nnet.training.distributed.context import sum_by_key
from nnet.training.protocol import SumAndCount

ENERGY_THRESHOLD = 0.02  # eV
FORCE_THRESHOLD = 0.03  # eV/Å
DISTANCE_THRESHOLDS = np.arange(10, 500) / 1000  # Å

FORCE_UNITS: Mapping[str, str] = {
    "energy_mae": "eV",
    "forces_mae": "eV/Å",
    "forces_x_mae": "eV/Å",
    "forces_y_mae": "eV/Å",
    "forces_z_mae": "eV/Å",
    "forces_magnitude_mae": "eV/Å",
}
POTENTIAL_UNITS: Mapping[str, str] = {
    **FORCE_UNITS,
    "energy_per_atom_mae": "eV",
    "stress_mae": "eV/Å³",
    "energy_per_atom_rmse": "eV",
    "forces_rmse": "eV/Å",
    "stress_rmse": "eV/Å³",
}
ROOT_MEAN_SQUARES: Mapping[str, str] = {
    f"_{name}_squared": f"{name}_rmse" for name in ("energy_per_atom", "forces", "stress")
}
OF_OC20 = ("forces_x_mae", "forces_y_mae", "forces_z_mae", "forces_cosine", "forces_magnitude_mae", "efwt")
HEADLINE = ("energy_per_atom_mae", "forces_mae", "forces_rmse", "stress_mae")
RELAXED_UNITS: Mapping[str, str] = {"energy_mae": "eV", "positions_error": "Å"}


def masked_mae(error: Tensor, mask: Tensor) -> SumAndCount:
    """Score the rows that `mask` marks. Indexing by it would wait for the device to count them."""
    marked = torch.where(mask.reshape(-1, *[1] * (error.ndim - 1)), error, 0)
    return marked.abs().sum(), mask.sum() * error.shape[1:].numel()


def force_metrics(predicted: Tensor, batch: AtomBatch, energy_error: Tensor) -> dict[str, SumAndCount]:
    """Score the labelled free atoms among the forces [atoms, 3]. `energy_error` is [structures]."""
    assert batch.forces is not None
    # As zeros, the other atoms add nothing to any sum.
    predicted, label = (torch.where(batch.has_forces[:, None], each, 0) for each in (predicted.double(), batch.forces))
    error = (predicted - label).abs()
    atoms = batch.has_forces.sum()
    worst = torch.zeros_like(energy_error).scatter_reduce(0, batch.graph.structure, error.amax(dim=1), "amax")
    within = (energy_error.abs() < ENERGY_THRESHOLD) & (worst < FORCE_THRESHOLD)
    has_both = batch.weights[:, :2].all(dim=1)
    return {
        "forces_mae": (error.sum(), 3 * atoms),
        **{f"forces_{axis}_mae": (total, atoms) for axis, total in zip("xyz", error.sum(dim=0), strict=True)},
        "forces_cosine": (torch.cosine_similarity(predicted, label, dim=1).sum(), atoms),
        "forces_magnitude_mae": ((predicted.norm(dim=1) - label.norm(dim=1)).abs().sum(), atoms),
        "efwt": ((within & has_both).sum(), has_both.sum()),
    }


def potential_metrics(predicted: Prediction, batch: AtomBatch, per_atom: bool) -> dict[str, SumAndCount]:
    """`per_atom` adds the energy per atom, and the squares for `ROOT_MEAN_SQUARES`."""
    error = batch.energy_errors(predicted.energy)
    metrics: dict[str, SumAndCount] = {"energy_mae": (error.abs().sum(), batch.has_energy.sum())}
    if per_atom:
        error_per_atom = error / batch.graph.sizes()
        metrics["energy_per_atom_mae"] = error_per_atom.abs().sum(), batch.has_energy.sum()
        metrics["_energy_per_atom_squared"] = error_per_atom.square().sum(), batch.has_energy.sum()
    if predicted.forces is not None and batch.forces is not None:
        metrics |= force_metrics(predicted.forces, batch, error)
        if per_atom:
            metrics["_forces_squared"] = masked_mae((predicted.forces - batch.forces).square(), batch.has_forces)
    if batch.stress is not None:
        assert predicted.stress is not None
        rows = errors("l1", predicted.stress, batch.stress, batch.has_stress)
        metrics["stress_mae"] = rows.sum(), batch.has_stress.sum()
        if per_atom:
            rows = errors("mse", predicted.stress, batch.stress, batch.has_stress)
            metrics["_stress_squared"] = rows.sum(), batch.has_stress.sum()
    return metrics


def per_atom_display(units: Mapping[str, str], heads: Sequence[str]) -> Display:
    """Show what papers on potentials do: meV per atom and meV/Å, without the metrics of OC20."""
    usual = {**POTENTIAL_UNITS, **units_by_head(heads)}
    in_ev = [name for name, unit in usual.items() if units.get(name) == unit]
    per_atom = {name: "eV/atom" for name in in_ev if "per_atom" in name}
    return Display({**units, **per_atom}, in_thousandths=in_ev, hidden=OF_OC20, headline=HEADLINE)


def metrics_by_head(predicted: Prediction, batch: AtomBatch, names: Sequence[str]) -> dict[str, SumAndCount]:
    assert batch.graph.head is not None
    metrics: dict[str, SumAndCount] = {}
    energy_error = batch.energy_errors(predicted.energy)
    for index, name in enumerate(names):
        own = batch.graph.head == index
        metrics[f"energy_mae_{name}"] = masked_mae(energy_error, batch.has_energy & own)
        if predicted.forces is not None and batch.forces is not None:
            scored = batch.has_forces & own[batch.graph.structure]
            metrics[f"forces_mae_{name}"] = masked_mae(predicted.forces - batch.forces, scored)
    return metrics


def units_by_head(names: Sequence[str]) -> dict[str, str]:
    return {f"{metric}_{name}": FORCE_UNITS[metric] for name in names for metric in ("energy_mae", "forces_mae")}


def energy_metrics(error: Any, scored: Any) -> dict[str, SumAndCount]:
    """Score [structures], as tensors or arrays. `error` is zero where `scored` is false."""
    within = (abs(error) < ENERGY_THRESHOLD) & scored
    return {"energy_mae": (abs(error).sum(), scored.sum()), "ewt": (within.sum(), scored.sum())}


def position_metrics(error: np.ndarray, periodic_cell: np.ndarray) -> dict[str, np.ndarray]:
    """Score the free atoms [atoms, 3] of one structure."""
    distances = np.linalg.norm(nearest_image(error, periodic_cell), axis=1)
    if not len(distances):
        return {}
    within = (distances.mean() < DISTANCE_THRESHOLDS).mean()
    return {"positions_error": np.array([distances.sum(), len(distances)]), "adwt": np.array([within, 1])}


def displacement_metrics(predicted: Tensor, batch: AtomBatch) -> dict[str, SumAndCount]:
    assert batch.to_relaxed is not None
    error = (predicted - batch.to_relaxed)[batch.has_relaxed].numpy(force=True)
    structure = batch.graph.structure[batch.has_relaxed].numpy(force=True)
    cells = enumerate(batch.cell.numpy(force=True))
    totals = sum_by_key(position_metrics(error[structure == number], cell) for number, cell in cells)
    return {name: (total, count) for name, (total, count) in totals.items()}
