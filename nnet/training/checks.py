"""What is refused or warned of before a run takes its first step."""

import logging
import math
from collections.abc import Mapping, Sequence

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from nnet.errors import UserError
from nnet.training.callback import Callback
from nnet.training.callbacks.wandb import require_wandb
from nnet.training.data.attributes import own_batch_size
from nnet.training.optim.arguments import check_kinds
from nnet.training.optim.rates import TorchRates
from nnet.training.optim.schedules import Plateau
from nnet.training.protocol import Dataset, TrainableModel
from nnet.training.settings import Settings
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)

# What Lightning would call or read, and what does that job here.
_OF_MODELS = {
    "configure_optimizers": "Give the model optimizer= and schedule=.",
    "training_step": "Write losses(batch).",
    "validation_step": "Write metrics(batch).",
}
_CALLBACK_PREFIXES = ("on_fit_", "on_train_", "on_validation_", "on_epoch_", "on_batch_", "on_before_", "on_after_")


def check_arguments(
    model: TrainableModel, validation: Mapping[str, Dataset], settings: Settings, callbacks: Sequence[Callback]
) -> None:
    check_kinds(model.optimizer, model.schedule)
    if not validation and (isinstance(model.schedule, Plateau) or settings.patience):
        follower = "patience" if settings.patience else "a Plateau schedule"
        raise UserError(f"{follower} follows the validation metric. Give an evaluation_dataset.")
    if "train" in validation:
        raise UserError("an evaluation set may not be named 'train', which is the training log's name. Rename it.")
    if not isinstance(callbacks, list | tuple) or not all(isinstance(each, Callback) for each in callbacks):
        raise UserError("callbacks must be a list of instances of nnet.Callback.")
    if settings.activation_checkpointing and not model.hot_blocks():
        raise UserError(
            f"activation checkpointing recomputes a model's blocks. Give {type(model).__name__} hot_blocks."
        )
    for name in ("load_last", "wandb"):
        if getattr(settings, name) and settings.callback_path is None:
            raise UserError(f"{name} needs a run folder. Give callback_path.")
    if settings.wandb:
        require_wandb()


def warn_of_unused_batch_size(training: Dataset, batch_size: int | None) -> None:
    if batch_size and (own := own_batch_size(training)) not in (None, batch_size):
        log.warning("batch_size=%s is not used in training: the training set carries its own, %s.", batch_size, own)


def warn_of_foreign_hooks(model: TrainableModel, callbacks: Sequence[Callback]) -> None:
    for name, cure in _OF_MODELS.items():
        if hasattr(type(model), name):
            log.warning("nnet does not call %s.%s. %s", type(model).__name__, name, cure)
    if isinstance(vars(model).get("scheduler"), LRScheduler) and vars(model)["scheduler"] is not model.schedule:
        log.warning("nnet does not step model.scheduler. Set model.schedule.")
    for kind in dict.fromkeys(map(type, callbacks)):
        for name in dir(kind):
            if name.startswith(_CALLBACK_PREFIXES) or name in ("before_step", "after_epoch"):
                hooks = "on_start, after_step, on_log, on_picture and on_end"
                log.warning("nnet does not call %s.%s. A callback's hooks are %s.", kind.__name__, name, hooks)


def check_optimization(run: Trainer, validates: bool, typed_lr: object) -> None:
    """Check the optimiser and schedule once they are built. `typed_lr` is the option `lr`, if it was typed."""
    model = run.model
    optimization = run.optimization
    rates = optimization.rates
    if rates.follows_validation and not validates:
        raise UserError(f"{rates.name} follows the validation metric. Give an evaluation_dataset.")
    if isinstance(rates, TorchRates):
        rates.check_length(run.position, run.last_step - run.skipped)
    if model.lr_ratios and optimization.ours is None:
        log.warning(
            "the model's lr_ratios, %s, apply only to nnet's optimisers. Give the %s a group for each.",
            *(dict(model.lr_ratios), type(run.optimizer).__name__),
        )
    if model._optimizer_modes and isinstance(model, nn.Module) and batch_norms(model):
        log.warning("batch norm keeps the statistics of the weights that are trained, not of those that are evaluated.")
    used = optimization.peak_rates()
    if isinstance(typed_lr, int | float) and not any(math.isclose(typed_lr, rate, rel_tol=1e-6) for rate in used):
        log.warning(
            "lr=%g was typed, but the learning rate is %s. Unless the config derives one from the other, lr= has no "
            "effect: pass it to the optimiser in use, or to a scheduler that sets the rate itself.",
            *(typed_lr, ", ".join(f"{rate:g}" for rate in dict.fromkeys(used)) or "the optimiser's own"),
        )


def batch_norms(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
