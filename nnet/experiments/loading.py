"""Models and datasets from checkpoints and configs, for use in Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnet.experiments.config import Config, find_config, run_config
from nnet.experiments.stored_options import earlier_run_of, remembered_options
from nnet.models import registry
from nnet.models.model import Model
from nnet.options import Options
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.checkpointing.run_folder import checkpoint_in
from nnet.training.protocol import Dataset
from nnet.training.seeding import generators_restored


def load(path: str | Path, config: str | Path | None = None) -> Model:
    """Open a trained model. No code in the checkpoint is run.

    Args:
        path: A checkpoint, or a run folder for its best one.
        config: The config that defines the model, if that is a class of your own. It is run with the run's options.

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
    return _run(config, {}, options).model if checkpoint is None else _load(checkpoint_in(checkpoint), config, options)


def load_datasets(config: str | Path, **options: Any) -> tuple[Dataset, list[Dataset]]:
    """Return a config's training set, and the list of its validation sets.

    Args:
        config: The config's path.
        **options: The config's options, as they would be typed.
    """
    experiment = _run(config, {}, options)
    return experiment.get("training_dataset"), list(experiment.validation_sets.values())


def _run(config: str | Path, earlier: Mapping[str, Any], options: Mapping[str, Any]) -> Config:
    typed = {name: "" if value is None else str(value) for name, value in options.items()}
    seed = earlier.get("remembered", {}).get("flags", {}).get("seed", 0)
    remembered = remembered_options(earlier, with_defaults=True)
    with generators_restored():
        result = run_config(find_config(config), Options(remembered | typed, earlier_run_of(earlier)), seed)
    result.options.refuse_unknown(list(options), config)
    return result


def _load(path: Path, config: str | Path | None, options: Mapping[str, Any]) -> Model:
    checkpoint = read_checkpoint(path)
    return registry.restored(checkpoint, path, None if config is None else _run(config, checkpoint, options).model)
