"""OC20's metrics for relaxed energies (IS2RE) and positions (IS2RS), as sums and counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nnet.geometry.neighbours import nearest_image
from nnet.models.atoms.batch import AtomBatch
from nnet.models.atoms.metrics import ENERGY_THRESHOLD
from nnet.training.distributed.context import added
from nnet.training.protocol import SumAndCount

DISTANCE_THRESHOLDS = np.arange(10, 500) / 1000  # Å
UNITS: Mapping[str, str] = {"energy_mae": "eV", "positions_error": "Å"}


def energy_metrics(error: Any) -> dict[str, SumAndCount]:
    """Score [structures], a tensor or an array."""
    return {"energy_mae": (abs(error).sum(), len(error)), "ewt": ((abs(error) < ENERGY_THRESHOLD).sum(), len(error))}


def position_metrics(error: np.ndarray, periodic_cell: np.ndarray) -> dict[str, np.ndarray]:
    """Score the free atoms [atoms, 3] of one structure."""
    distances = np.linalg.norm(nearest_image(error, periodic_cell), axis=1)
    if not len(distances):
        return {}
    within = (distances.mean() < DISTANCE_THRESHOLDS).mean()
    return {"positions_error": np.array([distances.sum(), len(distances)]), "adwt": np.array([within, 1])}


def displacement_metrics(predicted: Tensor, batch: AtomBatch) -> dict[str, SumAndCount]:
    assert batch.to_relaxed is not None
    error = (predicted - batch.to_relaxed)[batch.free].numpy(force=True)
    structure = batch.graph.structure[batch.free].numpy(force=True)
    cells = enumerate(batch.cell.numpy(force=True))
    totals = added(position_metrics(error[structure == number], cell) for number, cell in cells)
    return {name: (total, count) for name, (total, count) in totals.items()}
