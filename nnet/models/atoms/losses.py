"""What a config chooses of a force field's loss: the error function, and further terms."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import UserError, first_line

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

    def extra_terms(self, predicted: Any, batch: Any) -> dict[str, Tensor]:
        terms = {name: function(predicted, batch) for name, function in self.extra.items()}
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim:
                found = f"a tensor of shape {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
                raise UserError(f"the extra loss '{name}' returned {found}. Return its sum over the batch, a tensor.")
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
    except (RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(
            f"the function given as loss= failed under torch.vmap: {first_line(error)} It must take (predicted, label) "
            "and return a tensor, with torch.where in place of `if`. For more freedom, override losses(batch)."
        ) from None
    return torch.where(counted, _row_means(values), 0)
