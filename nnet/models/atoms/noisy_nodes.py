"""Noisy nodes (Godwin et al. 2022), as Equiformer uses it for IS2RE."""

from dataclasses import dataclass

import numpy as np

from nnet.errors import UserError


@dataclass(frozen=True, kw_only=True)
class NoisyNodes:
    """Free atoms are moved part of the way to their relaxed positions, with noise, and learn the way that is left."""

    weight: float = 15.0  # in the loss, at the first step
    final_weight: float = 1.0
    probability: float = 0.5  # that a structure is moved
    spread: float = 0.3  # Å, per coordinate

    def __post_init__(self) -> None:
        if not (0 <= self.probability <= 1 and min(self.weight, self.final_weight, self.spread) >= 0):
            raise UserError(f"{self}: give a probability from 0 to 1, and no negative weight or spread.")

    def draw(self, free: np.ndarray, to_relaxed: np.ndarray) -> np.ndarray:
        random = np.random.default_rng(np.random.randint(2**32))  # noqa: NPY002 (the loader seeds it per sample)
        moves = random.random((len(free), 1)) * to_relaxed + random.normal(0, self.spread, to_relaxed.shape)
        return moves * free[:, None] * (random.random() < self.probability)

    def weight_at(self, progress: float) -> float:
        return self.weight + (self.final_weight - self.weight) * progress
