"""Denoising non-equilibrium structures, DeNS (Liao et al. 2024; arXiv:2403.09549)."""

from dataclasses import dataclass

import numpy as np

from nnet.errors import UserError

MAX_CHOSEN = 0.75  # of a structure's atoms; with more, it is left as it is


@dataclass(frozen=True, kw_only=True)
class DeNS:
    """Some free atoms are moved. The network is told their true forces, and learns the displacement in their place."""

    weight: float = 10.0  # in the loss, of the error in units of `spread`
    probability: float = 0.5  # that a structure is noised
    share: float = 0.5  # of its atoms
    spread: float = 0.025  # Å, per coordinate
    max_force: float | None = None  # eV/Å: a structure with a larger one is left as it is

    def __post_init__(self) -> None:
        if not (0 <= self.probability <= 1 and 0 <= self.share <= 1 and self.spread > 0 and self.weight >= 0):
            raise UserError(f"{self}: give a probability and a share from 0 to 1, and a positive spread and weight.")

    def draw(self, free: np.ndarray, forces: np.ndarray) -> np.ndarray:
        """Return each atom's displacement in units of `spread`: zero for those not chosen."""
        random = np.random.default_rng(np.random.randint(2**32))  # noqa: NPY002 (the loader seeds it per sample)
        chosen = (random.random(len(free)) < self.share) & (random.random() < self.probability)
        too_strong = self.max_force is not None and np.linalg.norm(forces, axis=1).max() > self.max_force
        chosen &= free & (chosen.mean() <= MAX_CHOSEN and not too_strong)
        return random.normal(size=forces.shape) * chosen[:, None]
