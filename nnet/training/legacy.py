"""Runs that nnet 0.1.0 began. It ignored some things that a config can say, and such a run continues as it began."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from nnet.architecture import differences
from nnet.training.checkpointing.checkpoints import Checkpoint
from nnet.training.data.attributes import attributes_of, own_batch_size
from nnet.training.protocol import Dataset, TrainableModel
from nnet.training.settings import Settings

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


def with_legacy_batch_size(
    settings: Settings, training: Dataset, validation: Mapping[str, Dataset], checkpoint: Checkpoint
) -> Settings:
    """Leave each dataset its default size, unless the config now states at its top the size that the run had."""
    if not settings.batch_size:
        return settings
    datasets = {"train": training, **validation}
    sizes = {name: attributes_of(each).batch_size for name, each in datasets.items() if not own_batch_size(each)}
    if sizes.get("train", settings.batch_size) != settings.batch_size == checkpoint["training"]["data"]["batch_size"]:
        return settings
    if kept := [f"{name} keeps {size}" for name, size in sizes.items() if size != settings.batch_size]:
        warn_of_kept(f"batch_size={settings.batch_size} is not used, and {', '.join(kept)}")
    return replace(settings, batch_size=None)


def warn_of_kept(effect: str) -> None:
    log.warning(
        "this run began with an earlier nnet, and continues as it began: %s. "
        "To change that, start a new run, without --load_last or -i.",
        effect,
    )
