"""SiLU of functions on a grid, without ever holding the grid values of all edges: they are 17 times the components.

    grid_silu(x, [v₁ … vₖ], [A, B, M₁ … Mₖ]) = Bᵀ (SiLU⁽ᵏ⁾(A x) · M₁v₁ · … · Mₖvₖ)

Its derivatives have the same form, so one operator serves the forward pass, forces, and training on forces.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnet.networks.precision import without_autocast

# Grid values at a time: few enough for a CPU's cache, and enough to keep a GPU busy.
CHUNK_SIZES = {"cpu": 2**18}
DEFAULT_CHUNK_SIZE = 2**24


@torch.library.custom_op("nnet::grid_silu", mutates_args=())
def grid_silu(x: Tensor, factors: list[Tensor], matrices: list[Tensor]) -> Tensor:
    """`x`, each factor and the result are [components, columns]. Each matrix is [points, components]."""
    forth, back, *others = matrices
    result = x.new_empty(x.shape)
    columns = max(CHUNK_SIZES.get(x.device.type, DEFAULT_CHUNK_SIZE) // len(forth), 1)
    with without_autocast(x):  # the caller has chosen the type
        chunks = [each.split(columns, dim=1) for each in (result, x, *factors)]
        for out, chunk, *factor_chunks in zip(*chunks, strict=True):
            out.copy_(back.T @ _derivative(forth @ chunk, *map(torch.mm, others, factor_chunks)))
    return result


def _derivative(x: Tensor, *factors: Tensor) -> Tensor:
    """Return the k-th derivative of SiLU at `x` times the k factors, for k up to 2. It may overwrite its inputs."""
    if not factors:
        return functional.silu(x, inplace=True)
    if len(factors) == 1:
        return torch.ops.aten.silu_backward(factors[0], x)
    first, second = factors
    s = x.sigmoid()
    return first.mul_(second).mul_(s * (1 - s)).mul_(2 + x * (1 - 2 * s))


def _setup_context(ctx: Any, inputs: tuple[Tensor, list[Tensor], list[Tensor]], output: Tensor) -> None:
    x, factors, ctx.matrices = inputs
    ctx.save_for_backward(x, *factors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, list[Tensor], list[None]]:
    x, *factors = ctx.saved_tensors
    forth, back, *others = ctx.matrices
    of_factors = [
        grid_silu(x, [*factors[:i], gradient, *factors[i + 1 :]], [forth, own, *others[:i], back, *others[i + 1 :]])
        for i, own in enumerate(others)
    ]
    return grid_silu(x, [*factors, gradient], [forth, forth, *others, back]), of_factors, [None] * (2 + len(others))


grid_silu.register_fake(lambda x, factors, matrices: x.new_empty(x.shape))
grid_silu.register_autograd(_backward, setup_context=_setup_context)
