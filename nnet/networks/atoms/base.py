"""What every network on atoms offers to the models that train it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor, nn

from nnet.architecture import ArchitectureSpec, HasArchitectureSpec
from nnet.geometry.graph import AtomGraph

ELEMENTS = 119  # atomic numbers 0 to 118


class CoreOutputs(NamedTuple):
    """The three outputs that unpack as a tuple. A subclass adds others as attributes, so that unpacking stays valid."""

    energy: Tensor
    vectors: Tensor | None = None
    stress: Tensor | None = None


class AtomOutputs(CoreOutputs):
    """What an `AtomisticNetwork` returns: raw outputs of order one, which the model scales to physical units.

    Each argument is also a field. The first three unpack as a named tuple.

    Args:
        energy: One scalar per structure, [structures]. It is the energy, or the target of a `Property` model.
        vectors: One vector per atom, [atoms, 3], from a network with a force head or one that predicts positions.
            `ForceField` reads them as direct forces, and for the atoms that `DeNS` moved as their noise.
            `RelaxedEnergy` and `RelaxedPositions` read them as displacements to the relaxed structure.
        stress: The direct stress, [structures, 3, 3], from a network with a stress head.
        features: Each atom's last features that do not change under rotations, [atoms, feature_size]. From these
            a `ForceField` reads its `extra_targets` and its heads.
        fields: Extra targets that the network predicts itself, by name, each in the shape of its label.
        energies: Each atom's part of `energy`, [atoms], if that is their sum. The calculator's per-atom energies and
            LAMMPS need them.
    """

    features: Tensor | None = None
    fields: Mapping[str, Tensor] = {}
    energies: Tensor | None = None

    def __new__(
        cls,
        energy: Tensor,
        vectors: Tensor | None = None,
        stress: Tensor | None = None,
        features: Tensor | None = None,
        fields: Mapping[str, Tensor] | None = None,
        energies: Tensor | None = None,
    ) -> Self:
        self = super().__new__(cls, energy, vectors, stress)
        self.features = features
        self.fields = fields or {}
        self.energies = energies
        return self

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | vars(self) | changes)


class AtomisticNetwork(HasArchitectureSpec, nn.Module):
    """The base class of networks on atoms: a `torch.nn.Module` that maps an `AtomGraph` to `AtomOutputs`.

    A subclass sets `cutoff` and writes `forward`. The other attributes and the hooks have defaults. The model that
    wraps the network builds the neighbour lists, scales the outputs, and takes the gradients for forces and stress.

    Attributes:
        cutoff: The radius of the neighbour list, in Å.
        max_neighbors: How many of its nearest neighbours an atom keeps, or None for all. A limit that falls among
            equidistant neighbours keeps their whole shell, so an atom may have more.
        elements: The atomic numbers that the network has weights for. A structure with any other is refused.
        uses_tags: Whether the network reads OC20's tags. If it does not, `graph.tags` is all zeros.
        has_force_head: Whether `forward` returns `vectors`, as direct forces and displacements need.
        has_stress_head: Whether `forward` returns `stress`.
        has_denoising_head: Whether the network reads `graph.noised`, and returns the noise of the moved atoms in
            their `vectors`, as `DeNS` needs.
        predicts_positions: Whether `vectors` is each atom's displacement to its relaxed position, already in Å.
            Such a network has no energy, and only `RelaxedPositions` takes it.
        samples_interact: Set it if the structures of a batch affect each other in training, as through batch norm.
            A process then never divides its batch into micro-batches.
        extensive: Whether a supercell of n cells has n times the energy. Set it to False for a network that
            averages over atoms. Models choose the scale and the pooling of the output by it.
        takes_periodic: Set it to False for a network that would miss periodic images. Such structures are then refused.
        feature_size: The width of the `features` that `forward` returns, or None if it returns none.
        embedding_size: The width of `graph.conditioning`, if `forward` adds that to its embedding of the elements.
            With None, the network reads the model's `extra_inputs` from `graph.fields` itself.
        rotation_tolerance: The relative error of the outputs under a rotation, in float64. `nnet.testing` reads it.

    Example:
        ```python
        import torch

        import nnet


        class PairPotential(nnet.networks.AtomisticNetwork):
            cutoff = 5.0

            def __init__(self):
                super().__init__()
                self.pair = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.SiLU(), torch.nn.Linear(32, 1))

            def forward(self, graph):
                lengths = graph.lengths()
                pairs = self.pair(lengths[:, None])[:, 0] * (1 - lengths / self.cutoff) ** 2
                energies = graph.sum_at_targets(pairs)
                return nnet.networks.AtomOutputs(graph.sum_per_structure(energies), energies=energies)


        model = nnet.models.ForceField(PairPotential(), forces="gradient")
        ```
    """

    cutoff: float
    max_neighbors: int | None = None
    elements: Sequence[int] = range(ELEMENTS)
    uses_tags = False
    has_force_head = False
    has_stress_head = False
    has_denoising_head = False
    predicts_positions = False
    samples_interact = False
    extensive = True
    takes_periodic = True
    feature_size: int | None = None
    embedding_size: int | None = None
    rotation_tolerance = 1e-10
    _is_traceable = False  # whether it is small enough to compile a whole training step as one graph
    _scaled_per_atom = False  # whether a force field's energy scale is that of an atom, and not of a structure
    _rescaled_for_new_elements = False  # whether fine-tuning on new elements alone takes their scales

    def architecture_spec(self) -> ArchitectureSpec:
        spec = super().architecture_spec()
        if not spec["built_in"]:  # no weight would show that a user's config now has another neighbour list
            limit = self.max_neighbors and int(self.max_neighbors)
            spec["arguments"] = {"cutoff": float(self.cutoff), "max_neighbors": limit}
        return spec

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        """Compute the outputs for a batch. Every subclass writes this.

        Args:
            graph: The structures of the batch, on the network's device.

        Returns:
            The raw outputs.
        """
        raise NotImplementedError

    def calibrate(self, mean_degree: float, mean_atoms: float) -> None:
        """Receive statistics of the training set, to normalise sums with. By default it does nothing.

        The model calls it before it trains from scratch, and not when it resumes or fine-tunes. So keep the values
        in buffers, which checkpoints hold.

        Args:
            mean_degree: The mean number of neighbours of an atom.
            mean_atoms: The mean number of atoms in a structure.
        """

    def _start_elements(self, numbers: Sequence[int]) -> None:
        """Prepare a trained network for elements that it has not seen, before it is fine-tuned on them."""

    def atom_share(self) -> Tensor | float:
        """Report the factor with which one atom's output enters `energy`.

        Override it if `forward` scales its sum over atoms. Models use it to keep gradients and outputs of order one.

        Returns:
            The factor. The default, 1, is that of a plain sum.
        """
        return 1.0

    def hot_blocks(self) -> list[nn.Module]:
        """Name the modules that take most of the time, for `torch.compile` and activation checkpointing.

        Returns:
            The modules, each of which is compiled or recomputed on its own. The default is the whole network.
        """
        return [self]


def conditioned(embedding: Tensor, graph: AtomGraph) -> Tensor:
    """Add the graph's extra inputs, if it has any, to an embedding of the elements, [atoms, embedding_size]."""
    return embedding if graph.conditioning is None else embedding + graph.conditioning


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
