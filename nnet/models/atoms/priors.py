"""What a potential knows without data: nuclei repel, and an atom alone has its own energy."""

import torch
from ase.data import covalent_radii
from torch import Tensor

from nnet.geometry.graph import AtomGraph, envelope
from nnet.models.atoms.normaliser import Float64Buffers, of_atoms
from nnet.networks.atoms.base import ELEMENTS

COULOMB = 14.399645  # e² / 4πε₀, in eV Å
# The universal screening function of Ziegler, Biersack and Littmark (1985).
SCREENING_LENGTH = 0.4685  # Å
SCREENING_POWER = 0.23  # of the atomic number
SCREENING = ((0.18175, 3.1998), (0.50986, 0.94229), (0.28022, 0.4029), (0.02817, 0.20162))  # weights and decays


class PhysicalLimits(Float64Buffers):
    """Adds a screened repulsion below the sum of two covalent radii, and `lone_offsets` as an atom loses neighbours."""

    lone_offsets: Tensor  # shaped like the references, in eV: an isolated atom's energy minus its element's reference
    radii: Tensor
    screening: Tensor

    def __init__(self, cutoff: float) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.register_buffer("lone_offsets", torch.zeros(ELEMENTS, dtype=torch.float64))
        self.register_buffer("radii", torch.tensor(covalent_radii[:ELEMENTS]), persistent=False)
        self.register_buffer("screening", torch.tensor(SCREENING, dtype=torch.float64).T, persistent=False)

    def forward(self, graph: AtomGraph) -> Tensor:
        """Return [atoms], float64, in eV."""
        dtype = graph.vectors.dtype
        ends = graph._elements_at_ends()
        charges = ends.to(dtype)
        (weights, decays) = self.screening.to(dtype)
        reach = self.radii[ends].sum(dim=0).clamp(max=self.cutoff).to(dtype)
        rates = charges.pow(SCREENING_POWER).sum(dim=0)[:, None] * (-decays / SCREENING_LENGTH)
        lengths = graph.lengths()
        screened = (
            (torch.exp(lengths[:, None] * rates) * weights).sum(dim=1) * (COULOMB * charges.prod(dim=0)) / lengths
        )
        repulsion = graph.sum_at_targets(screened * envelope(lengths / reach).square() / 2)  # each pair has two edges
        lone = of_atoms(self.lone_offsets, graph) * graph.solitude(self.cutoff)
        return repulsion.double() + lone
