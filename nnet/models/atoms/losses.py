"""What a config chooses of a force field's loss: the error function, and further terms."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import UserError, first_line

log = logging.getLogger(__name__)

Loss = str | Callable[[Tensor, Tensor], Tensor]
ExtraLoss = Callable[[Any, Any], Tensor]

LOSSES = ("l1", "mse", "huber")
HUBER_DELTA = 0.01  # in eV, eV/Å or eV/Å³, or in units of an extra target's scale


class LossChoices(nn.Module):
    """A force field's `loss` and `extra_losses`. Any that is a module is trained and saved with the model."""

    def __init__(self, loss: Loss, extra: Mapping[str, ExtraLoss] | None, taken: Collection[str]) -> None:
        super().__init__()
        if isinstance(loss, type) or not (callable(loss) or str(loss).lower() in LOSSES):
            raise UserError(
                f"loss is {loss!r}. Give {', '.join(LOSSES)}, or a function of (predicted, label) such as "
                "torch.nn.HuberLoss(delta=0.1)."
            )
        extra = {} if extra is None else extra
        if not (isinstance(extra, Mapping) and all(isinstance(x, str) and callable(extra[x]) for x in extra)):
            raise UserError("extra_losses must be a dict from names to functions of (predicted, batch).")
        if clashes := [name for name in extra if name in taken]:
            raise UserError(f"extra_losses has '{clashes[0]}', which is a term of the loss already. Rename it.")
        self.error_function = loss.lower() if isinstance(loss, str) else loss
        self.extra = dict(extra)
        self.extra_modules = nn.ModuleList(each for each in extra.values() if isinstance(each, nn.Module))
        self._without_gradient: set[str] = set()

    def extra_terms(self, predicted: Any, batch: Any) -> dict[str, Tensor]:
        terms = {name: function(predicted, batch) for name, function in self.extra.items()}
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim:
                found = f"a tensor of shape {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
                raise UserError(f"the extra loss '{name}' returned {found}. Return its sum over the batch, a tensor.")
            # A term may be a plain zero for a batch that has nothing to say about it.
            if self.training and predicted.energy.requires_grad and not term.requires_grad and term != 0:
                if name not in self._without_gradient:
                    log.warning("the extra loss '%s' has no gradient, so it is logged and trains nothing.", name)
                self._without_gradient.add(name)
        return terms


def errors(loss: Loss, predicted: Tensor, label: Tensor, counted: Tensor, unit: Tensor | float | None = None) -> Tensor:
    """Return the error of each row, [rows], which is zero where `counted` is False. Values are divided by `unit`."""
    if not isinstance(loss, str):
        pair = (predicted.double(), label) if unit is None else (predicted.double() / unit, label / unit)
        return _of_function(loss, *pair, counted)
    difference = predicted - label if unit is None else (predicted - label) / unit
    if loss == "l1" and difference.shape[1:] == (3,):
        return difference.norm(dim=1) * counted  # the length, which is the same however the structure is turned
    if loss == "l1":
        components = difference.abs()
    elif loss == "mse":
        components = difference.square()
    else:  # in the form whose slope is 1 for large errors, so that the weights of l1 suit it
        components = functional.smooth_l1_loss(difference, 0 * difference.detach(), reduction="none", beta=HUBER_DELTA)
    return _row_means(components) * counted


def _row_means(values: Tensor) -> Tensor:
    return values.mean(dim=tuple(range(1, values.ndim))) if values.ndim > 1 else values


def _of_function(loss: Callable[[Tensor, Tensor], Tensor], predicted: Tensor, label: Tensor, counted: Tensor) -> Tensor:
    """Give the function each row as a batch of one, so that it may return a mean, a sum, or each component's error."""
    # A row that does not count has a placeholder for a label, at which the function may have no finite gradient.
    predicted = torch.where(counted.reshape(-1, *[1] * (predicted.ndim - 1)), predicted, predicted.detach())
    try:
        values = torch.vmap(loss, randomness="different")(predicted[:, None], label[:, None])
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(
            f"the function given as loss= failed under torch.vmap, on values of shape {[1, *label.shape[1:]]}: "
            f"{first_line(error).rstrip('.')}. It must take (predicted, label) of every label and return a tensor, "
            "with torch.where in place of `if`. For a term on one label, use extra_losses."
        ) from None
    _check_returned(values, predicted)
    return torch.where(counted, _row_means(values), 0)


def _check_returned(values: Any, predicted: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise UserError(f"the function given as loss= returned a {type(values).__name__}. Return one tensor.")
    if values.shape[1:].numel() > predicted.shape[1:].numel():
        raise UserError(
            f"the function given as loss= returned the shape {list(values.shape[1:])} for values of shape "
            f"{[1, *predicted.shape[1:]]}, as a broadcast does. Return one number, or an error for each value."
        )
    if predicted.requires_grad and not values.requires_grad:
        raise UserError("the function given as loss= has no gradient. Compute it from `predicted`, without detach().")
