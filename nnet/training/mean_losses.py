"""The training loss as it is logged: a mean over the steps since the last line."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nnet.training.distributed.context import DistributedContext, sum_by_key


class MeanLosses:
    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._sums: dict[str, Any] = {}  # this process's part, which stays on the device until it is needed
        self._steps = 0

    def add(self, losses: Mapping[str, Tensor]) -> None:
        for name, loss in losses.items():
            self._sums[name] = loss.double() + self._sums.get(name, 0.0)
        self._steps += 1

    def clear(self) -> None:
        self._sums = {}
        self._steps = 0

    def take(self) -> dict[str, float]:
        """Return the means, and begin anew. Every rank must call this."""
        state = self.gathered()
        self.clear()
        return {name: total / state["steps"] for name, total in sum_by_key(state["sums"]).items()}

    def gathered(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, with the sums of each rank. Every rank must call this."""
        sums = self._distributed.all_gather({name: float(total) for name, total in self._sums.items()})
        return {"sums": sums, "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = sum_by_key(state["sums"][self._distributed.rank :: self._distributed.world_size])
        self._steps = state["steps"]
