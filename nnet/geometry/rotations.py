"""Edge frames and their Wigner matrices."""

import torch
from torch import Tensor, nn

from nnet.geometry.coupling import coupling


def edge_frames(directions: Tensor) -> Tensor:
    """Return rotations [edges, 3, 3] that turn each unit vector [edges, 3] onto the polar axis (0, 1, 0)."""
    # The axis least aligned with the edge is never parallel to it, so the frame is differentiable everywhere.
    axis = torch.zeros_like(directions).scatter_(1, directions.abs().argmin(dim=1, keepdim=True), 1.0)
    z = torch.linalg.cross(axis, directions)
    z = z * z.square().sum(dim=1, keepdim=True).rsqrt()
    return torch.stack([torch.linalg.cross(directions, z), directions, z], dim=1)


class Wigner(nn.Module):
    """The matrices D_l with Y_l(R u) = D_l(R) Y_l(u), for every degree up to `l_max`.

    For an edge frame, the middle row of D_l is Y_l(edge direction) / sqrt(2l + 1).
    """

    def __init__(self, l_max: int) -> None:
        super().__init__()
        self.l_max = l_max
        for degree in range(2, l_max + 1):
            isometry = torch.tensor(coupling(degree - 1, 1, degree)) * (2 * degree + 1) ** 0.5
            self.register_buffer(f"isometry_{degree}", isometry.flatten(0, 1), persistent=False)

    def forward(self, rotations: Tensor) -> list[Tensor]:
        """Map [edges, 3, 3] to one [edges, 2l+1, 2l+1] per degree."""
        matrices = [torch.ones_like(rotations[:, :1, :1]), rotations]
        for degree in range(2, self.l_max + 1):
            # Degree l is the highest part of the product of degrees l - 1 and 1.
            isometry = self.get_buffer(f"isometry_{degree}").to(rotations.dtype)
            product = matrices[-1][:, :, None, :, None] * rotations[:, None, :, None, :]
            matrices.append(isometry.T @ (product.flatten(3, 4).flatten(1, 2) @ isometry))
        return matrices[: self.l_max + 1]
