"""The two tensor products of an attention layer, each fused with the linear layer that follows it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nnet.networks.atoms.equiformer.edges import Edges
from nnet.networks.atoms.equiformer.irreps import SCALAR, Features, Irreps, Path, components, degree
from nnet.networks.atoms.equiformer.layers import normal_weight
from nnet.networks.atoms.equiformer.radial import RadialNetwork


def path_weights(paths: Sequence[Path], outputs: Irreps) -> nn.ParameterDict:
    """Make the linear layer after a tensor product, as one block [path's channels, output channels] per path."""
    fan_in = {kind: sum(path.channels for path in paths if path.output == kind) for kind in outputs}
    return nn.ParameterDict(
        [(path.name, normal_weight(path.channels, outputs[path.output], fan_in[path.output])) for path in paths]
    )


class RadialConvolution(nn.Module):
    """Linear(tensor product(message, harmonics; weights from the edge's length)), all in the edge's frame.

    There a path only scales order m into order m or -m, so each output component is one matrix product
    over the few input components that reach it.
    """

    def __init__(self, paths: Sequence[Path], outputs: Irreps, radial_widths: Sequence[int]) -> None:
        super().__init__()
        self.paths = list(paths)
        self.outputs = outputs
        self.radial = RadialNetwork(radial_widths, sum(path.channels for path in paths))
        self.weights = path_weights(paths, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs[SCALAR]))
        # For each output type and component: (path's number, input component, coefficient).
        self.terms: dict[str, list[list[tuple[int, int, float]]]] = {
            kind: [[] for _ in range(components(kind))] for kind in outputs
        }
        for number, path in enumerate(paths):
            matrix = path.in_edge_frame()
            for row, column in zip(*matrix.nonzero(), strict=True):
                self.terms[path.output][row].append((number, int(column), float(matrix[row, column])))

    def forward(self, messages: Features, basis: Tensor) -> Features:
        radial = self.radial(basis).split([path.channels for path in self.paths], dim=1)
        parts = {kind: value.unbind(dim=1) for kind, value in messages.items()}
        y = {}
        for kind, rows in self.terms.items():
            results = []
            for terms in rows:
                if not terms:
                    results.append(basis.new_zeros(basis.shape[0], self.outputs[kind]))
                    continue
                inputs = torch.cat([parts[self.paths[n].input][i] * radial[n] for n, i, _ in terms], dim=1)
                weight = torch.cat([self.weights[self.paths[n].name] * factor for n, _, factor in terms])
                results.append(torch.addmm(self.bias, inputs, weight) if kind == SCALAR else inputs @ weight)
            y[kind] = torch.stack(results, dim=1) if len(results) > 1 else results[0][:, None]
        return y


class Couplings(nn.Module):
    """The geometry of the second tensor product: from a message in its edge's frame to every path's global output."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        self.paths = list(paths)
        for path in paths:
            self.register_buffer(path.name, torch.from_numpy(np.array(path.in_edge_frame())), persistent=False)

    def forward(self, edges: Edges) -> dict[str, Tensor]:
        """Return [atoms, output components of all its paths, width * input components] per input type."""
        rows: dict[str, list[Tensor]] = {}
        for path in self.paths:
            back = edges.wigner[degree(path.output)].mT
            rows.setdefault(path.input, []).append(back @ self.get_buffer(path.name).to(back.dtype))
        return {
            kind: edges.to_table(torch.cat(parts, dim=1)).transpose(1, 2).flatten(2) for kind, parts in rows.items()
        }


class CoupledSum(nn.Module):
    """The sum over edges of attention * Linear(tensor product(message, harmonics; learned weights)).

    Everything here is linear, so the sum comes first and the linear layer runs once per atom, not once per edge.
    """

    def __init__(self, paths: Sequence[Path], outputs: Irreps, heads: int) -> None:
        super().__init__()
        self.paths = list(paths)
        self.heads = heads
        self.scales = nn.ParameterDict([(path.name, normal_weight(path.channels, 1, fan_in=1)) for path in paths])
        self.weights = path_weights(paths, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs[SCALAR]))

    def forward(
        self, messages: Features, attention: Tensor, edges: Edges, couplings: dict[str, Tensor], fused: bool
    ) -> Features:
        """Reduce messages in their edges' frames, under `attention` [atoms, heads, width], to features of atoms."""
        bias = attention.sum(dim=2).T[:, :, None, None] * self.bias.view(self.heads, 1, 1, -1)
        y = {SCALAR: bias}  # [heads, atoms, components, channels of a head]
        totals: dict[str, dict[str, Tensor]] = {}  # by output type and path
        for kind, coupling in couplings.items():
            paths = [path for path in self.paths if path.input == kind]
            per_component = attention[..., None].expand(-1, -1, -1, components(kind)).flatten(2)
            coefficients = (per_component[:, :, None] * coupling[:, None]).flatten(1, 2)
            sums = (coefficients @ edges.to_table(messages[kind]).flatten(1, 2)).unflatten(1, (self.heads, -1))
            for path, total in zip(paths, sums.split([components(path.output) for path in paths], dim=2), strict=True):
                if fused:
                    totals.setdefault(path.output, {})[path.name] = total
                    continue
                weight = (self.scales[path.name] * self.weights[path.name]).unflatten(1, (self.heads, -1))
                value = torch.einsum("nhku,uhc->hnkc", total, weight)
                y[path.output] = y[path.output] + value if path.output in y else value
        for kind, of_paths in totals.items():
            value = self._joint_linear(of_paths)
            y[kind] = y[kind] + value if kind in y else value
        return {kind: value.permute(1, 2, 0, 3).flatten(2) for kind, value in y.items()}

    def _joint_linear(self, totals: dict[str, Tensor]) -> Tensor:
        """Map [atoms, heads, components, channels] of all paths to one output type, in one matrix product."""
        inputs = torch.cat([total.transpose(0, 1) for total in totals.values()], dim=3)
        weight = torch.cat([self.scales[name] * self.weights[name] for name in totals])
        value = torch.bmm(inputs.flatten(1, 2), weight.unflatten(1, (self.heads, -1)).transpose(0, 1))
        return value.unflatten(1, inputs.shape[1:3])


def weighted_sum(values: Features, attention: Tensor, edges: Edges) -> Features:
    """Turn values out of their edges' frames, and sum each head's channels under `attention` [atoms, heads, width]."""
    y = {}
    for kind, value in values.items():
        table = edges.to_table(edges.wigner[degree(kind)].mT @ value if degree(kind) else value)
        per_head = table.unflatten(3, (attention.shape[1], -1)) * attention.mT[:, :, None, :, None]
        y[kind] = per_head.sum(dim=1).flatten(2)
    return y
