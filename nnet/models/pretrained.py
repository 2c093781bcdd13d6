"""`nnet.fine_tuning`: a new model that starts from a trained one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnet.errors import UserError
from nnet.models import catalogue
from nnet.models.atom_model import Adaptation, AtomModel
from nnet.models.importing import architecture_of, import_checkpoint
from nnet.models.model import Model
from nnet.models.property import Property
from nnet.options import earlier_run
from nnet.training.run_folder import checkpoint_in
from nnet.weights_file import read_weights_file


def fine_tuning(source: str | Path | Model, task: Callable[[Any], AtomModel], *, refit: bool = True) -> AtomModel:
    """Return `task(trained)`, a new model around `trained.network`, with the weights and statistics of `source`.

    That is a model, a run folder, or a checkpoint of ours or of the authors'. With `refit`, the reference energies
    move to meet the new training set. In a config that continues a run, that run's checkpoint replaces the source.
    """
    if (own := earlier_run().get("architecture")) and not catalogue.missing_class(own):
        return task(catalogue.build(own))
    trained = source if isinstance(source, Model) else _open(checkpoint_in(source))
    if not isinstance(trained, AtomModel):
        raise UserError(f"{source} holds a {type(trained).__name__}. Give a model of atomic structures.")
    model, weights = task(trained), trained.state_dict()
    if trained.ema is not None:
        weights |= trained.ema.weights
    # The references and scales of one quantity say nothing about another, and properties may share a name.
    same = (
        type(model) is type(trained) and model.target == trained.target and not (refit and isinstance(model, Property))
    )
    taken = {
        name: weights[name] for name in model.state_dict() if name in weights and (same or name.startswith("network."))
    }
    model.load_state_dict(taken, strict=False)
    unused = [name for name in weights if name not in taken]
    model.adaptation = Adaptation(str(source) if trained is not source else "the given model", refit, unused)
    return model.train()


def _open(path: Path) -> Model:
    architecture = architecture_of(read_weights_file(path))
    return catalogue.open_model(path) if architecture is None else import_checkpoint(path, architecture)
