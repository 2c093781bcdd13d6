"""Clebsch-Gordan coefficients for real spherical harmonics with polar axis y (the convention of e3nn 0.5 and later)."""

from fractions import Fraction
from functools import cache
from math import factorial, sqrt

import numpy as np


@cache
def coupling(a: int, b: int, c: int) -> np.ndarray:
    """Return the invariant tensor of degrees a, b and c: [2a+1, 2b+1, 2c+1], float64, Frobenius norm 1."""
    complex_coupling = np.zeros((2 * a + 1, 2 * b + 1, 2 * c + 1))
    for m1 in range(-a, a + 1):
        for m2 in range(max(-b, -c - m1), min(b, c - m1) + 1):
            complex_coupling[a + m1, b + m2, c + m1 + m2] = _clebsch_gordan(a, m1, b, m2, c)
    bases = _real_to_complex(a), _real_to_complex(b), _real_to_complex(c).conj()
    return np.einsum("pi,qj,rk,pqr->ijk", *bases, complex_coupling, optimize=True).real / sqrt(2 * c + 1)


def _clebsch_gordan(a: int, m1: int, b: int, m2: int, c: int) -> float:
    """Return <a m1 b m2 | c m1+m2> by Racah's formula."""
    f = factorial
    m = m1 + m2
    triangle = Fraction((2 * c + 1) * f(c + a - b) * f(c - a + b) * f(a + b - c), f(a + b + c + 1))
    orders = f(c + m) * f(c - m) * f(a - m1) * f(a + m1) * f(b - m2) * f(b + m2)
    series = sum(
        Fraction((-1) ** k, f(k) * f(a + b - c - k) * f(a - m1 - k) * f(b + m2 - k))
        / (f(c - b + m1 + k) * f(c - a - m2 + k))
        for k in range(max(0, b - c - m1, a + m2 - c), min(a + b - c, a - m1, b + m2) + 1)
    )
    return sqrt(triangle * orders) * float(series)


def _real_to_complex(degree: int) -> np.ndarray:
    basis = np.zeros((2 * degree + 1, 2 * degree + 1), dtype=complex)
    basis[degree, degree] = 1
    for m in range(1, degree + 1):
        columns = [degree + m, degree - m]
        basis[degree - m, columns] = np.array([1, -1j]) / sqrt(2)
        basis[degree + m, columns] = (-1) ** m * np.array([1, 1j]) / sqrt(2)
    # This phase makes the coupling of three real bases real.
    return (-1j) ** degree * basis
