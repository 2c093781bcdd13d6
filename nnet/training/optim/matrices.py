"""The base of optimisers that have a rule of their own for matrices."""

from typing import Any

import torch


class MatricesAndAdamW(torch.optim.AdamW):
    """Steps the groups marked `matrices` with `_step_matrices`, and the others with AdamW.

    AdamW's `load_state_dict` expects a `step` in every parameter's state.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("matrices")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("matrices") and group["params"]:
                self._step_matrices(group)

    def _step_matrices(self, group: dict[str, Any]) -> None:
        raise NotImplementedError
