"""Real spherical harmonics about the y axis, and grids that integrate over the sphere."""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre


class SphereGrid(NamedTuple):
    heights: np.ndarray  # [latitudes]: the y of each circle of points
    weights: np.ndarray  # [latitudes], adding up to 1
    longitudes: int

    @classmethod
    def equiangular(cls, latitudes: int, longitudes: int) -> "SphereGrid":
        """Evenly spaced latitudes with Fejér's weights, as in e3nn."""
        angles = (np.arange(latitudes) + 0.5) * np.pi / latitudes
        odd = 2 * np.arange(latitudes // 2) + 1
        weights = 2 / latitudes * np.sin(angles) * (np.sin(angles[:, None] * odd) / odd).sum(axis=1)
        return cls(np.cos(angles), weights, longitudes)

    @classmethod
    def exact(cls, degree: int, order: int) -> "SphereGrid":
        """The fewest Gauss-Legendre circles and longitudes that integrate every harmonic up to these exactly."""
        heights, weights = legendre.leggauss(degree // 2 + 1)
        return cls(heights, weights / 2, order + 1)

    def harmonic(self, degree: int, order: int) -> np.ndarray:
        """Return Y_lm at each point. Its mean square over the sphere is 1, and Y_1 is √3 (x, y, z)."""
        m = abs(order)
        angles = 2 * np.pi * np.arange(self.longitudes) / self.longitudes
        size = (2 * degree + 1) * (2 if m else 1) * math.factorial(degree - m) / math.factorial(degree + m)
        along = size**0.5 * (1 - self.heights**2) ** (m / 2) * legendre.Legendre.basis(degree).deriv(m)(self.heights)
        return np.outer(along, np.sin(m * angles) if order < 0 else np.cos(m * angles)).ravel()

    def point_weights(self) -> np.ndarray:
        return np.repeat(self.weights / self.longitudes, self.longitudes)
