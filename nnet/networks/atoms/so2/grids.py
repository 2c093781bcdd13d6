"""Transforms between the components of spherical harmonics and values at the points of a grid on the sphere."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from nnet.geometry.sphere import SphereGrid
from nnet.networks.atoms.so2.shape import Orders, Shape


class Grid(nn.Module):
    forth: Tensor  # [points, components]
    back: Tensor  # [components, points]

    def __init__(self, shape: Shape, points: SphereGrid, on_edges: bool, keeps_scalars: bool = True) -> None:
        """Without `keeps_scalars`, degree 0 comes back from the grid as zero."""
        super().__init__()
        components = shape.edge_components if on_edges else shape.atom_components
        degrees = np.array([degree for degree, _ in components])
        values = np.stack([points.harmonic(degree, order) for degree, order in components], axis=1)
        values *= [shape.truncation_gain(degree) if on_edges else 1 for degree in degrees]
        sizes = np.sqrt((2 * degrees + 1) * (shape.l_max + 1))
        back = values * sizes * points.point_weights()[:, None] * (keeps_scalars | (degrees > 0))
        # In float64, and cast at each use, so that `double()` finds them exact.
        self.register_buffer("forth", torch.tensor(values / sizes), persistent=False)
        self.register_buffer("back", torch.tensor(back.T.copy()), persistent=False)

    def values(self, x: Tensor) -> Tensor:
        """Map [components, n, channels] to [points, n, channels]."""
        return _along_first(self.forth, x)

    def components(self, values: Tensor) -> Tensor:
        return _along_first(self.back, values)


def _along_first(matrix: Tensor, x: Tensor) -> Tensor:
    return (matrix.to(x.dtype) @ x.flatten(1)).unflatten(1, x.shape[1:])


def stack_orders(x: Orders) -> Tensor:
    """Return [components, edges, channels]."""
    return torch.cat([order.transpose(0, 1) for order in x])


def split_orders(x: Tensor, sizes: Sequence[int]) -> Orders:
    return [order.transpose(0, 1) for order in x.split(list(sizes))]
