"""Feature types, such as "128x0e+64x1e", and the ways in which they couple with spherical harmonics."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nnet.errors import UserError
from nnet.geometry.coupling import coupling

SCALAR = "0e"

Irreps = dict[str, int]  # channels by type; a type is a degree and a parity, such as "1o"
Features = dict[str, Tensor]  # [rows, 2 * degree + 1, channels] by type


def parse_irreps(text: str) -> Irreps:
    terms = [re.fullmatch(r"([1-9]\d*)x(\d[eo])", term.strip()) for term in str(text).split("+")]
    irreps = {term[2]: int(term[1]) for term in terms if term}
    if len(irreps) != len(terms) or list(irreps) != sorted(irreps) or SCALAR not in irreps:
        raise UserError(
            f"'{text}' is not a list of feature types. Write it like '128x0e+64x1e': "
            "0e first, each type once, by degree, even parity before odd."
        )
    return irreps


def degree(kind: str) -> int:
    return int(kind[0])


def components(kind: str) -> int:
    return 2 * degree(kind) + 1


class Path(NamedTuple):
    """One term of the depth-wise tensor product: an input type times a harmonic gives an output type."""

    input: str
    harmonic: int
    output: str
    channels: int

    @property
    def name(self) -> str:
        return f"{self.input}_{self.harmonic}_{self.output}"

    def in_edge_frame(self) -> np.ndarray:
        """Return the path as a matrix [output components, input components], for an edge along the polar axis.

        Only order 0 of the harmonic is left there, so each row has at most one entry, at order m or -m.
        """
        tensor = coupling(degree(self.input), self.harmonic, degree(self.output))
        matrix = tensor[:, self.harmonic, :].T * (components(self.output) * (2 * self.harmonic + 1)) ** 0.5
        return np.where(np.abs(matrix) > 1e-12, matrix, 0.0)


def tensor_product_paths(inputs: Irreps, harmonics: Collection[str], outputs: Collection[str]) -> list[Path]:
    """List the paths that end in one of `outputs`, in the order of the authors' weights."""
    paths = []
    for kind, channels in inputs.items():
        for harmonic in harmonics:
            parity = "e" if kind[1] == harmonic[1] else "o"
            for result in range(abs(degree(kind) - degree(harmonic)), degree(kind) + degree(harmonic) + 1):
                if f"{result}{parity}" in outputs:
                    paths.append(Path(kind, degree(harmonic), f"{result}{parity}", channels))
    return paths
