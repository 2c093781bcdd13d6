"""Hooks into a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from nnet.training.trainer import Trainer


class Callback:
    """Your own code at fixed points of training. Override any hook, and list instances in the config's `callbacks`.

    The hooks run on every process. Checkpoints hold what `state_dict` returns. Each hook gets `run`, which has:

    - `model`, whose parameters a hook may freeze or release with `requires_grad_`;
    - `optimizer`, the torch optimiser, and `scheduler`, the torch scheduler or None;
    - `step` and `epoch`, both counted from 1;
    - `path`, the run folder or None;
    - `is_main`, which is true on the one process that writes files;
    - `log(split, values)`, which adds a dict of numbers to `metrics.jsonl` and TensorBoard.

    Example:
        ```python
        class WeightNorm(nnet.Callback):
            def after_step(self, run):
                if run.step % 100 == 0:
                    run.log("weights", {"norm": sum(p.square().sum() for p in run.model.parameters()).sqrt()})
        ```
    """

    def on_start(self, run: Trainer) -> None:
        """Called before the first step, also of a resumed run.

        Args:
            run: The run in progress.
        """

    def after_step(self, run: Trainer) -> None:
        """Called after each step, and after its validation if it has one.

        Args:
            run: The run in progress.
        """

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        """Called with each line of `metrics.jsonl`: a logged step or a validation.

        Args:
            run: The run in progress.
            record: The line: `step`, `epoch`, `split`, `seconds`, and the logged values by name.
        """

    def on_picture(self, run: Trainer, name: str, picture: np.ndarray) -> None:
        """Called with each picture of a validation, on the main process only.

        Args:
            run: The run in progress.
            name: The validation set's name and the picture's, with a slash between them.
            picture: [height, width, 3] of uint8.
        """

    def on_end(self, run: Trainer) -> None:
        """Called after the last step that this command takes, also when a signal stops it.

        Args:
            run: The run in progress.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume must restore, as tensors, arrays and plain values. The main process's state is saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Called on every process when a run resumes, before `on_start`.

        Args:
            state_dict: What `state_dict` returned, with its tensors on the CPU.
        """
