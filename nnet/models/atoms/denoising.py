"""Auxiliary tasks that displace atoms at random: DeNS for force fields, and Noisy Nodes for relaxed energies."""

from dataclasses import dataclass

import numpy as np

from nnet.errors import UserError

MAX_CHOSEN = 0.75  # of a structure's atoms; with more, it is left as it is


@dataclass(frozen=True, kw_only=True)
class DeNS:
    """Denoising non-equilibrium structures (Liao et al. 2024, arXiv:2403.09549), an auxiliary task of `ForceField`.

    Some free atoms are displaced at random. The network is given their true forces, and predicts their displacement.

    Args:
        weight: The weight in the loss of the displacement's error, which is in units of `spread`.
        probability: The probability that a structure gets noise.
        share: The probability that each of its atoms does (the corruption ratio).
        spread: The standard deviation of the noise in each coordinate, in Å.
        max_force: A structure with a larger force than this, in eV/Å, gets no noise.
    """

    weight: float = 10.0
    probability: float = 0.5
    share: float = 0.5
    spread: float = 0.025
    max_force: float | None = None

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


@dataclass(frozen=True, kw_only=True)
class NoisyNodes:
    """Noisy Nodes (Godwin et al. 2022) as Equiformer uses it, an auxiliary task of `RelaxedEnergy`.

    Free atoms are moved part of the way to their relaxed positions, with noise. The network predicts each atom's
    remaining displacement.

    Args:
        weight: The weight of the displacement's error in the loss, at the first step.
        final_weight: That weight at the last step. It changes linearly in between.
        probability: The probability that a structure is moved.
        spread: The standard deviation of the noise in each coordinate, in Å.
    """

    weight: float = 15.0
    final_weight: float = 1.0
    probability: float = 0.5
    spread: float = 0.3

    def __post_init__(self) -> None:
        if not (0 <= self.probability <= 1 and min(self.weight, self.final_weight, self.spread) >= 0):
            raise UserError(f"{self}: give a probability from 0 to 1, and no negative weight or spread.")

    def draw(self, free: np.ndarray, to_relaxed: np.ndarray) -> np.ndarray:
        random = np.random.default_rng(np.random.randint(2**32))  # noqa: NPY002 (the loader seeds it per sample)
        moves = random.random((len(free), 1)) * to_relaxed + random.normal(0, self.spread, to_relaxed.shape)
        return moves * free[:, None] * (random.random() < self.probability)

    def weight_at(self, progress: float) -> float:
        return self.weight + (self.final_weight - self.weight) * progress
