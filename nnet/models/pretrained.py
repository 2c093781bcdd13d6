"""`nnet.fine_tuning`: a new model that starts from a trained one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nnet.errors import UserError
from nnet.models import registry
from nnet.models.importing import open_any
from nnet.models.model import Model
from nnet.options import earlier_run

M = TypeVar("M", bound=Model)


def fine_tuning(source: str | Path | Model, task: Callable[[Any], M], *, refit: bool = True) -> M:
    """Build a new model that starts from a trained one's weights.

    Of a protein model only the encoder is taken. Of a model of atoms the normalisers are too. In a config that
    continues a run, the architecture comes from that run's checkpoint, so `source` is not opened again.

    Args:
        source: A model, a run folder, or a checkpoint of nnet's or of a network's authors.
        task: A function that takes the trained model, and returns the new model around its `network`.
        refit: For atoms, fit the reference energies of the elements again, to the new training set.

    Returns:
        What `task` returned, with the trained weights.

    Example:
        ```python
        model = nnet.fine_tuning("callbacks/custom/potential", lambda trained: nnet.models.ForceField(trained.network))
        ```
    """
    if (own := earlier_run().architecture) and not registry.missing_class(own):
        return task(registry.build(own))
    trained, name = (source, "the given model") if isinstance(source, Model) else (open_any(source), str(source))
    weights = trained.state_dict() | (trained.ema.weights if trained.ema is not None else {})
    if not hasattr(trained, "network"):
        raise UserError(
            f"{name} is a {type(trained).__name__}, which has no `network`. Give a model of atoms or proteins."
        )
    model = task(trained)
    model._start_from(trained, weights, name, refit)
    return model.train()
