"""What every network on atoms offers to the models that train it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor, nn

from nnet.architecture import HasArchitectureSpec
from nnet.geometry.graph import AtomGraph

ELEMENTS = 119  # atomic numbers 0 to 118


class AtomOutputs(NamedTuple):
    """Raw outputs, of order one: the model scales them to physical units."""

    energy: Tensor  # [structures]
    vectors: Tensor | None = None  # [atoms, 3], from a network with a force head
    stress: Tensor | None = None  # [structures, 3, 3], from a network with a stress head


class AtomisticNetwork(HasArchitectureSpec, nn.Module):
    """Maps an `AtomGraph` to `AtomOutputs`. A subclass sets `cutoff` and writes `forward`."""

    cutoff: float  # Å
    max_neighbors: int | None = None
    elements: Sequence[int] = range(ELEMENTS)  # the atomic numbers that it has weights for
    uses_tags = False
    has_force_head = False
    has_stress_head = False
    has_denoising_head = False  # for a graph's `noised` atoms, `vectors` is then their noise
    predicts_positions = (
        False  # if so, `vectors` is each atom's way to its relaxed position, in Å, and there is no energy
    )
    samples_interact = False  # through batch norm

    # Declarations that the shared test suite holds every network to.
    extensive = True  # a supercell of n cells has n times the energy
    rotation_tolerance = 1e-10  # relative error of the outputs under a rotation, in float64

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        raise NotImplementedError

    def calibrate(self, mean_degree: float, mean_atoms: float) -> None:
        """Take the training set's mean number of edges per atom and atoms per structure."""

    def atom_share(self) -> Tensor | float:
        """Return the factor with which one atom's output enters the energy."""
        return 1.0

    def hot_blocks(self) -> list[nn.Module]:
        """Return the modules worth compiling."""
        return [self]


class ImportedNetwork(NamedTuple):
    """A network from its authors' checkpoint, with what turns its raw outputs into physical ones."""

    network: AtomisticNetwork
    forces: Literal["direct", "gradient"] | None
    energy_shift: float
    energy_scale: float
    vector_scale: float
    stress_scale: float = 1.0
    references: Tensor | None = None  # in eV, by atomic number
    relaxed: bool = False  # whether it predicts the relaxed state of a structure
