"""The random split that Equiformer's authors use for molecules."""

import numpy as np

from nnet.errors import UserError

SPLITS = ("train", "val", "test")


def equiformer_split(source: object, total: int, training: int, validation: int) -> dict[str, np.ndarray]:
    """Return the places of each split. Those left over are the test set."""
    if min(training, validation) < 1:
        raise UserError(f"{source} has {total} structures, too few to split. Give more.")
    order = np.random.default_rng(1).permutation(total)
    return dict(zip(SPLITS, np.split(order, [training, training + validation]), strict=True))
