"""`PyGAdapter`: a module that takes `(z, pos, batch)`, as a network on atoms."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import SumAggregation
from torch_geometric.nn.models.schnet import RadiusInteractionGraph, SchNet

from nnet.architecture import ArchitectureSpec
from nnet.errors import UserError, first_line
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import ELEMENTS, AtomisticNetwork, AtomOutputs, conditioned
from nnet.networks.atoms.pyg.add_ons import stand_in_for_missing


class PyGAdapter(AtomisticNetwork):
    """Adapts a module that is called as `module(z, pos, batch)`, such as torch-geometric's SchNet, DimeNet++ or ViSNet.

    The module returns energies of order one, per structure or per atom, as [n] or [n, 1]. They may be the first item of
    a tuple, or the `energy` of a dict, whose other entries serve as extra targets. If `forward` has further arguments
    named `cell` ([structures, 3, 3]), `pbc` ([structures, 3]) or like the model's `extra_inputs`, it receives those.

    Positions alone say nothing of periodic images. So periodic structures are refused, unless the module takes `cell`,
    or is torch-geometric's `SchNet` with its default `interaction_graph`, which nnet's neighbour list then replaces.

    Where torch-geometric's compiled add-ons are missing, plain torch stands in for `radius_graph` and DimeNet's
    triplets.

    Args:
        module: The network.
        cutoff: The radius within which atoms interact, in Å. The default is the module's own `cutoff`.
        force_head: Whether the module also returns forces, [atoms, 3], as the second item of its tuple or the `forces`
            of its dict. `forces="direct"` trains those.
        extensive: False for a module that averages over atoms. The default is True, or follows SchNet's `readout`.
        elements: The atomic numbers that the module has weights for. The default is all, or those of SchNet's table.

    Example:
        ```python
        from torch_geometric.nn.models import SchNet

        model = nnet.models.ForceField(nnet.networks.PyGAdapter(SchNet(cutoff=5.0)))
        ```
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        cutoff: float | None = None,
        force_head: bool = False,
        extensive: bool | None = None,
        elements: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module) or isinstance(module, AtomisticNetwork):
            raise UserError(
                f"PyGAdapter was given a {type(module).__name__}. Give it a module that takes (z, pos, batch)."
            )
        self.module = module
        self._name = type(module).__name__
        self._further_arguments = _further_arguments(module)
        self.cutoff = self._cutoff(cutoff)
        self.has_force_head = force_head
        self.samples_interact = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in module.modules())
        self.takes_periodic = "cell" in self._further_arguments
        self._takes_edges = False
        if isinstance(module, SchNet):
            self._follow_schnet(module)
        if extensive is not None:
            self.extensive = extensive
        if elements is not None:
            self.elements = elements
        if not self._takes_edges:
            stand_in_for_missing(module)

    def _cutoff(self, given: float | None) -> float:
        stated = [getattr(each, "cutoff", None) for each in self.module.modules()]
        own = {float(each) for each in stated if isinstance(each, int | float)}
        if given is None and not own:
            raise UserError(
                f"{self._name} has no `cutoff`. Give its radius in Å, as in PyGAdapter(module, cutoff=5.0)."
            )
        if given is not None and (not given > 0 or (own and given not in own)):
            raise UserError(f"cutoff is {given}. Give the radius in Å that {self._name} itself uses, or leave it out.")
        return max(own) if given is None else float(given)

    def _follow_schnet(self, schnet: SchNet) -> None:
        if schnet.atomref is not None or schnet.mean is not None or schnet.std is not None:
            raise UserError(
                "nnet fits the reference energies and the scale itself, so SchNet's would count twice. "
                "Leave out atomref, mean and std."
            )
        self.extensive = isinstance(schnet.readout, SumAggregation) and not schnet.dipole
        self.elements = range(min(schnet.embedding.num_embeddings, ELEMENTS))
        # Any other code may read the positions, which know nothing of images.
        is_stock = type(schnet).forward is SchNet.forward and type(schnet.interaction_graph) is RadiusInteractionGraph
        if is_stock and not schnet.dipole:
            self._takes_edges = self.takes_periodic = True
            self.max_neighbors = schnet.interaction_graph.max_num_neighbors
            self.feature_size = self.embedding_size = schnet.hidden_channels

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        if self._takes_edges:
            return self._on_edges(graph)
        if unread := [name for name in graph.fields if name not in self._further_arguments]:
            raise UserError(
                f"{self._name}.forward has no argument for the extra input '{unread[0]}'. Add one of that name."
            )
        offered = {"cell": graph.cell, "pbc": graph.pbc, **graph.fields}
        if absent := [name for name, needed in self._further_arguments.items() if needed and name not in offered]:
            raise UserError(
                f"{self._name}.forward needs '{absent[0]}', which nnet does not have. Give it a default, "
                "name it among the model's extra_inputs, or subclass nnet.networks.AtomisticNetwork for the edges."
            )
        further = {name: value for name, value in offered.items() if name in self._further_arguments}
        try:
            returned = self.module(graph.atomic_numbers, graph.pos, graph.structure, **further)
        except ImportError as error:
            raise UserError(f"{self._name} needs a package that is missing: {first_line(error)}. Install it.") from None
        return self._as_outputs(returned, graph)

    def _on_edges(self, graph: AtomGraph) -> AtomOutputs:
        """Run SchNet on the graph's edges, which cross periodic boundaries and carry the stress."""
        schnet: SchNet = self.module
        own = schnet.interaction_graph
        features: list[Tensor] = []
        with ExitStack() as stack:
            stack.callback(setattr, schnet, "interaction_graph", own)
            schnet.interaction_graph = _GivenEdges(graph)
            stack.enter_context(schnet.embedding.register_forward_hook(lambda _, __, x: conditioned(x, graph)))
            stack.enter_context(schnet.lin1.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)))
            # Energies are pooled in float64, also under mixed precision.
            stack.enter_context(schnet.lin2.register_forward_hook(lambda _, __, x: x.double()))
            energy = schnet(graph.atomic_numbers, graph.pos, graph.structure)
        return self._as_outputs(energy, graph)._replace(features=features[0])

    def _as_outputs(self, returned: Any, graph: AtomGraph) -> AtomOutputs:
        energy = returned
        forces = None
        fields = {}
        if isinstance(returned, Mapping):
            fields = dict(returned)
            energy = fields.pop("energy", None)
            forces = fields.pop("forces", None)
        elif isinstance(returned, tuple | list) and len(returned) == 2:
            energy, forces = returned
        if not isinstance(energy, Tensor):
            raise UserError(
                f"{self._name}.forward returned a {type(returned).__name__} with no energy that nnet can find. "
                "Return a tensor, a pair (energy, forces or None), or a dict with 'energy'."
            )
        if (forces is not None) != self.has_force_head:
            raise UserError(
                f"{self._name}.forward returned {'no ' if forces is None else ''}forces, and force_head is "
                f"{self.has_force_head}. Set it only for direct forces: nnet takes the energy's gradient itself."
            )
        if energy.shape[1:] not in ((), (1,)) or energy.numel() not in (graph.structures, graph.atoms):
            raise UserError(
                f"{self._name}.forward returned the shape {list(energy.shape)} for {graph.structures} structures of "
                f"{graph.atoms} atoms in all. Return one number per structure or per atom, as [n] or [n, 1]."
            )
        energy = energy.reshape(-1).double()
        energies = energy if len(energy) == graph.atoms and self.extensive else None
        if len(energy) != graph.structures:
            energy = graph.sum_per_structure(energy) / (1 if self.extensive else graph.sizes())
        return AtomOutputs(energy, forces, fields=fields, energies=energies)

    def hot_blocks(self) -> list[nn.Module]:
        schnet: SchNet = self.module
        return list(schnet.interactions) if self._takes_edges else [self.module]

    def architecture_spec(self) -> ArchitectureSpec:
        spec = super().architecture_spec()
        spec["name"] = self._name
        return spec


class _GivenEdges(nn.Module):
    def __init__(self, graph: AtomGraph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        return torch.stack([self.graph.source, self.graph.target]), self.graph.lengths()


def _further_arguments(module: nn.Module) -> dict[str, bool]:
    """Return the names of `forward`'s arguments after the first three, and whether each needs a value."""
    signature = inspect.signature(module.forward)
    try:
        first = signature.bind_partial("z", "pos", "batch").arguments
    except TypeError:
        raise UserError(
            f"{type(module).__name__}.forward takes ({', '.join(signature.parameters)}), not (z, pos, batch). "
            "Wrap it in a module that does, or subclass nnet.networks.AtomisticNetwork."
        ) from None
    if "edge_index" in first or ("batch" in signature.parameters and first.get("batch") != "batch"):
        raise UserError(
            f"{type(module).__name__}.forward begins with ({', '.join(first)}), not (z, pos, batch). "
            "Reorder them, or subclass nnet.networks.AtomisticNetwork, whose graph has the edges."
        )
    named = [each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: each.default is each.empty for each in named if each.name not in first}
