"""Models and datasets from checkpoints and configs, for use in Python."""

import hashlib
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from nnet.architecture import SourceRecord
from nnet.errors import UserError
from nnet.experiments.config import MODULE_NAME, Config, find_config, run_config
from nnet.experiments.stored_options import earlier_run_of, remembered_options
from nnet.models import registry
from nnet.models.model import Model
from nnet.options import EarlierRun, Options
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.checkpointing.run_folder import checkpoint_in
from nnet.training.protocol import Dataset
from nnet.training.seeding import generators_restored

MAX_NESTED = 20  # configs, each of which opens a model with the next
_nesting: ContextVar[int] = ContextVar("nesting", default=0)


def load(path: str | Path, config: str | Path | None = None) -> Model:
    """Open a trained model. No code in the checkpoint is run.

    Args:
        path: A checkpoint, or a run folder for its best one.
        config: The config that defines the model or its network, if either is a class of your own. It is run with the
            run's options. A model of atoms that changes only how it trains, as by its loss, needs none.

    Returns:
        The model on the CPU and in evaluation mode, with the moving average of its weights if the run kept one.

    Example:
        ```python
        model = nnet.load("callbacks/custom/potential")
        (result,) = model.predict([atoms])
        ```
    """
    return _load(checkpoint_in(path), config, {})


def load_model(config: str | Path, checkpoint: str | Path | None = None, **options: Any) -> Model:
    """Return a config's model.

    Args:
        config: The config's path.
        checkpoint: A checkpoint or run folder to take the weights from, as `nnet.load` does. By default the model is
            untrained.
        **options: The config's options, as they would be typed.
    """
    return _run(config, options).model if checkpoint is None else _load(checkpoint_in(checkpoint), config, options)


def load_datasets(config: str | Path, **options: Any) -> tuple[Dataset, list[Dataset]]:
    """Return a config's training set, and the list of its validation sets.

    Args:
        config: The config's path.
        **options: The config's options, as they would be typed.
    """
    experiment = _run(config, options)
    return experiment.get("training_dataset"), list(experiment.validation_sets.values())


def rebuild_source(config: str | Path, source: SourceRecord) -> Model:
    """Return the model that a fine-tuning began from, without its weights."""
    return _model_of(config, Options(source["options"], EarlierRun(source["architecture"])), seed=0)


def _as_typed(options: Mapping[str, Any]) -> dict[str, str]:
    return {name: "" if value is None else str(value) for name, value in options.items()}


def _run(config: str | Path, options: Mapping[str, Any]) -> Config:
    with generators_restored():
        result = run_config(find_config(config), Options(_as_typed(options)), seed=0)
    result.options.refuse_unknown(list(options), config)
    return result


def _load(path: Path, config: str | Path | None, typed: Mapping[str, Any]) -> Model:
    checkpoint = read_checkpoint(path)
    if config is None:
        return registry.restored(checkpoint, path)
    # The config may be that of the run which this one was fine-tuned from, since that defines the network.
    source = checkpoint["architecture"].get("source", {"options": {}})
    inherited = {name: text for name, text in source["options"].items() if name not in checkpoint["options"]}
    texts = inherited | remembered_options(checkpoint, with_defaults=True) | _as_typed(typed)
    options = Options(texts, earlier_run_of(checkpoint))
    model = _model_of(config, options, checkpoint["remembered"].get("flags", {}).get("seed", 0))
    options.refuse_unknown(list(typed), config)
    return registry.restored(checkpoint, path, model)


def _model_of(config: str | Path, options: Options, seed: int) -> Model:
    """Run a config for its model, which keeps the options. Another config may be running, and keeps its module."""
    path = find_config(config)
    if _nesting.get() >= MAX_NESTED:
        raise UserError(f"{path} opens a model with itself, without end. Open it only if an option is set.")
    name = f"{MODULE_NAME}_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]}"
    token = _nesting.set(_nesting.get() + 1)
    try:
        with generators_restored():
            model = run_config(path, options, seed, name=name).model
    finally:
        _nesting.reset(token)
    kept = {name: str(option.value) for name, option in options.declared.items() if option.is_kept}
    model._config_options = kept | {name: text for name, text in options.typed.items() if name in options.declared}
    return model
