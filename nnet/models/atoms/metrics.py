"""OC20's metrics for structure to energy and forces, as sums and counts. Forces count on free atoms only."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nnet.training.protocol import SumAndCount

ENERGY_THRESHOLD = 0.02  # eV
FORCE_THRESHOLD = 0.03  # eV/Å

UNITS: Mapping[str, str] = {
    "energy_mae": "eV",
    "forces_mae": "eV/Å",
    "forces_x_mae": "eV/Å",
    "forces_y_mae": "eV/Å",
    "forces_z_mae": "eV/Å",
    "forces_magnitude_mae": "eV/Å",
}


def force_metrics(predicted: Tensor, label: Tensor, structure: Tensor, energy_error: Tensor) -> dict[str, SumAndCount]:
    """Score the free atoms' forces [atoms, 3]. `structure` [atoms] indexes `energy_error` [structures]."""
    error, atoms = (predicted - label).abs(), len(label)
    worst = torch.zeros_like(energy_error).scatter_reduce(0, structure, error.amax(dim=1), "amax")
    within = (energy_error.abs() < ENERGY_THRESHOLD) & (worst < FORCE_THRESHOLD)
    return {
        "forces_mae": (error.sum(), 3 * atoms),
        **{f"forces_{axis}_mae": (error[:, column].sum(), atoms) for column, axis in enumerate("xyz")},
        "forces_cosine": (torch.cosine_similarity(predicted, label, dim=1).sum(), atoms),
        "forces_magnitude_mae": ((predicted.norm(dim=1) - label.norm(dim=1)).abs().sum(), atoms),
        "efwt": (within.sum(), len(energy_error)),
    }
