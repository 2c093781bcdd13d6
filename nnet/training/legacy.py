"""Runs that nnet 0.1.0 began. It ignored some things that a config can say, and such a run continues as it began."""

import logging

from nnet.architecture import differences
from nnet.training.checkpointing.checkpoints import Checkpoint
from nnet.training.protocol import TrainableModel

log = logging.getLogger(__name__)


def continues_legacy_run(model: TrainableModel, checkpoint: Checkpoint | None, no_strict: bool) -> bool:
    if checkpoint is None or checkpoint["training"] is None or not checkpoint["training"].get("legacy", True):
        return False
    if not no_strict:
        return True
    # Weights that do not all fit start a new run.
    saved, current = (
        {name: getattr(value, "shape", None) for name, value in weights.items()}
        for weights in (checkpoint["weights"], model.state_dict())
    )
    return saved == current and not any(differences(checkpoint["architecture"], model.architecture_spec()))


def warn_of_kept(effect: str) -> None:
    log.warning(
        "this run began with an earlier nnet, and continues as it began: %s. "
        "To change that, start a new run, without --load_last or -i.",
        effect,
    )
