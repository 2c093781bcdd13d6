"""Which rank owns each neighbour, and the exchange of features with those ranks.

The stock ML-IAP has no exchange of its own. So atoms are known by their IDs, which also folds periodic images.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Halo:
    """One step's `Ghosts`: each atom of another rank that an owned atom has within the cutoff, once."""

    def __init__(self, communicator: Any, owned_ids: np.ndarray, wanted_ids: np.ndarray) -> None:
        """`wanted_ids` are sorted, distinct, and of other ranks."""
        self._communicator = communicator
        self.owned = len(owned_ids)
        counts = np.array(communicator.allgather(self.owned))
        everyone = np.empty(counts.sum(), dtype=owned_ids.dtype)
        communicator.Allgatherv(owned_ids, [everyone, counts])
        places = np.flatnonzero(np.isin(everyone, wanted_ids))  # in the order of the ranks
        self.ids = everyone[places]
        owners = np.searchsorted(np.cumsum(counts), places, side="right")
        self._received = np.bincount(owners, minlength=len(counts))
        self._sent = np.empty_like(self._received)
        communicator.Alltoall(self._received, self._sent)
        at_owner = places - (np.cumsum(counts) - counts)[owners]
        self._shared = torch.from_numpy(self._exchange(at_owner, self._received, self._sent))

    def _exchange(self, rows: np.ndarray, to_each: np.ndarray, from_each: np.ndarray) -> np.ndarray:
        size = int(np.prod(rows.shape[1:]))
        arrived = np.empty((from_each.sum(), *rows.shape[1:]), dtype=rows.dtype)
        self._communicator.Alltoallv([np.ascontiguousarray(rows), to_each * size], [arrived, from_each * size])
        return arrived

    def fetch(self, x: Tensor) -> Tensor:
        rows = x.transpose(0, 1)[self._shared].numpy(force=True)
        return torch.from_numpy(self._exchange(rows, self._sent, self._received)).to(x.device).transpose(0, 1)

    def hand_back(self, of_ghosts: Tensor, of_owned: Tensor) -> None:
        rows = of_ghosts[:, : len(self.ids)].transpose(0, 1).numpy(force=True)
        arrived = torch.from_numpy(self._exchange(rows, self._received, self._sent)).to(of_owned.device)
        of_owned.index_add_(1, self._shared.to(of_owned.device), arrived.transpose(0, 1))
