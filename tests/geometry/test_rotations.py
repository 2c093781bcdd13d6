import itertools

import numpy as np
import torch
from e3nn import o3

from nnet.geometry.coupling import coupling
from nnet.geometry.rotations import Wigner, edge_frames


def directions():
    axes = torch.eye(3, dtype=torch.float64)
    return torch.cat([axes, -axes, torch.nn.functional.normalize(torch.randn(20, 3, dtype=torch.float64))])


def test_coupling_coefficients_are_e3nns():
    for a, b in itertools.product(range(5), repeat=2):
        for c in range(abs(a - b), min(a + b, 4) + 1):
            np.testing.assert_allclose(coupling(a, b, c), o3.wigner_3j(a, b, c, dtype=torch.float64), atol=1e-12)


def test_edge_frames_are_rotations_onto_the_polar_axis():
    edges = directions()
    frames = edge_frames(edges)
    torch.testing.assert_close(frames @ frames.mT, torch.eye(3).expand_as(frames).double())
    torch.testing.assert_close(torch.linalg.det(frames), torch.ones(len(edges)).double())
    torch.testing.assert_close(torch.einsum("eij,ej->ei", frames, edges), torch.eye(3)[1].expand_as(edges).double())


def test_wigner_matrices_rotate_e3nns_harmonics():
    rotations = edge_frames(directions())
    points = torch.randn(len(rotations), 3, dtype=torch.float64)
    for degree, matrix in enumerate(Wigner(4)(rotations)):
        before = o3.spherical_harmonics(degree, points, normalize=True)
        after = o3.spherical_harmonics(degree, torch.einsum("eij,ej->ei", rotations, points), normalize=True)
        torch.testing.assert_close(torch.einsum("eij,ej->ei", matrix, before), after)
