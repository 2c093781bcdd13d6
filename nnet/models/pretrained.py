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
    """Return `task(trained)`, a new model around `trained.network`, with the weights of `source`.

    That is a model, a run folder, or a checkpoint of ours or of the authors'. Of proteins only the encoder is taken.
    Of atoms the statistics are too, and with `refit` the reference energies move to meet the new training set.
    In a config that continues a run, that run's checkpoint replaces the source.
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
    model.start_from(trained, weights, name, refit)
    return model.train()
