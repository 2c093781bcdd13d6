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
from nnet.training.evaluation import name_datasets
from nnet.training.protocol import Dataset
from nnet.training.seeding import generators_restored


def load(path: str | Path, config: str | Path | None = None) -> Model:
    """Return the model of a checkpoint, or of a run folder's best one: on the CPU, with EMA weights, ready to predict.

    A class of the user's own is built by running `config` with the run's options.
    """
    return _load(checkpoint_in(path), config, {})


def load_model(config: str | Path, checkpoint: str | Path | None = None, **options: Any) -> Model:
    """Return a config's model: untrained, or as `nnet.load` gives it if there is a `checkpoint`."""
    return _run(config, {}, options).model if checkpoint is None else _load(checkpoint_in(checkpoint), config, options)


def load_datasets(config: str | Path, **options: Any) -> tuple[Dataset, list[Dataset]]:
    """Return a config's training set and the list of its evaluation sets."""
    names = _run(config, {}, options)
    return names.get("training_dataset"), list(name_datasets(names.get("evaluation_dataset"), "val").values())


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
