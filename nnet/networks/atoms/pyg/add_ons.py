"""Plain-torch stand-ins for the two functions for which torch-geometric's networks need compiled add-ons."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor, nn
from torch_geometric.nn.models import dimenet
from torch_geometric.utils import to_dense_batch


@torch.compiler.disable
def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return [2, edges]. Of too many neighbours it keeps the nearest, where the add-ons keep any.

    Time and memory grow with the square of the largest structure's atoms.
    """
    points, real = to_dense_batch(x.detach().reshape(len(x), -1).double(), batch)
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    distances.masked_fill_(~(real[:, :, None] & real[:, None]), torch.inf)
    if not loop:
        distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    nearest, columns = distances.topk(min(max_num_neighbors, real.shape[1]), largest=False)
    structure, row, rank = (nearest < r).nonzero(as_tuple=True)
    sizes = real.sum(dim=1)
    first = (sizes.cumsum(0) - sizes)[structure]
    source = first + columns[structure, row, rank]
    target = first + row
    return torch.stack([source, target] if flow == "source_to_target" else [target, source])


@torch.compiler.disable
def triplets(edge_index: Tensor, num_nodes: int) -> tuple[Tensor, ...]:
    """List the paths k -> j -> i with k != i, for DimeNet.

    Returns:
        Each edge's target and source; each path's atoms i, j and k; and its edges k -> j and j -> i.
    """
    source, target = edge_index
    by_target = target.argsort(stable=True)
    degrees = torch.bincount(target, minlength=num_nodes)
    counts = degrees[source]  # of the edges that lead into each edge
    second = torch.repeat_interleave(counts)
    rank = torch.arange(len(second), device=second.device) - (counts.cumsum(0) - counts)[second]
    first = by_target[(degrees.cumsum(0) - degrees)[source[second]] + rank]
    leads_on = source[first] != target[second]
    first = first[leads_on]
    second = second[leads_on]
    return target, source, target[second], source[second], source[first], first, second


_TRIALS: list[tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]] = [
    (torch_geometric.nn.radius_graph, radius_graph, (torch.eye(2), 2.0)),
    (dimenet.triplets, triplets, (torch.tensor([[0, 1], [1, 0]]), 2)),
]


def stand_in_for_missing(module: nn.Module) -> None:
    """Rebind each function that lacks its add-on, and so could only raise, wherever the module's classes look it up."""
    names = {kind.__module__ for each in module.modules() for kind in type(each).__mro__}
    names |= {"torch_geometric.nn", "torch_geometric.nn.pool"}
    for original, stand_in, arguments in _TRIALS:
        try:
            original(*arguments)
        except (ImportError, AttributeError):  # older versions call an attribute of None
            for namespace in (vars(sys.modules[name]) for name in names if name in sys.modules):
                namespace.update({name: stand_in for name, value in namespace.items() if value is original})
