"""`nnet.fine_tuning`: a new model that starts from a trained one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nnet.architecture import SourceRecord
from nnet.errors import UserError
from nnet.experiments.loading import load, rebuild_source
from nnet.models import registry
from nnet.models.importing import open_any
from nnet.models.model import Model
from nnet.options import earlier_run

M = TypeVar("M", bound=Model)


def fine_tuning(
    source: str | Path | Model, task: Callable[[Any], M], *, refit: bool = True, config: str | Path | None = None
) -> M:
    """Build a new model that starts from a trained one's weights.

    Of a protein model only the encoder is taken. Of a model of atoms the normalisers are too. In a config that
    continues a run, the architecture comes from that run's checkpoint, so `source` is not opened again.

    Args:
        source: A model, a run folder, or a checkpoint of nnet's or of a network's authors.
        task: A function that takes the trained model, and returns the new model around its `network`.
        refit: For atoms, fit the reference energies of the elements again, to the new training set.
        config: The config that defines the source's network or model, if either is a class of your own.

    Returns:
        What `task` returned, with the trained weights.

    Example:
        ```python
        model = nnet.fine_tuning("callbacks/custom/potential", lambda trained: nnet.models.ForceField(trained.network))
        ```
    """
    if config is not None and isinstance(source, Model):
        raise UserError("config= opens a checkpoint, and the source is a model already. Leave it out.")
    own = earlier_run().architecture
    if own and config is not None and "source" in own:
        model = task(rebuild_source(config, own["source"]))
        model._source_record = own["source"]
        return model
    brings_code = config is not None or (isinstance(source, Model) and source._training_code())
    if own and not brings_code and not registry.missing_class(own):
        return task(registry.build(own))
    if isinstance(source, Model):
        trained, name = source, "the given model"
    else:
        trained, name = open_any(source) if config is None else load(source, config), str(source)
    weights = trained.state_dict() | (trained.ema.weights if trained.ema is not None else {})
    if not hasattr(trained, "network"):
        raise UserError(
            f"{name} is a {type(trained).__name__}, which has no `network`. Give a model of atoms or proteins."
        )
    spec = trained.architecture_spec()  # before `task`, which may change the model
    model = task(trained)
    model._start_from(trained, weights, name, refit)
    model._note_training_code_of(spec)
    if config is not None:
        model._source_record = SourceRecord(architecture=spec, options=spec.get("options", {}))
    return model.train()
