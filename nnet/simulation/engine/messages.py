"""messages.cpp as operators, which compiled spans call on a CPU for sums over edges, Gaunt products and `bmm`."""

import ctypes
import os
import platform
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from nnet.networks.atoms.gaunt.block import FusedSums
from nnet.networks.atoms.gaunt.edges import EdgeRows, EdgeTable

SOURCE = Path(__file__).with_suffix(".cpp")
FEWEST_COMPONENTS = 9


class Sizes(NamedTuple):
    dtype: torch.dtype
    harmonics: int
    radial_channels: int
    edge_channels: int
    filter_channels: int
    product_channels: int


# The libraries that are loaded, by those of their sizes that an operator depends on.
_for_messages: dict[tuple[torch.dtype, int, int, int], ctypes.CDLL] = {}
_for_filter: dict[tuple[torch.dtype, int, int], ctypes.CDLL] = {}
_for_gaunt: dict[tuple[torch.dtype, int, int], ctypes.CDLL] = {}
_of_type: dict[torch.dtype, ctypes.CDLL] = {}


def build(path: Path, sizes: Sizes) -> None:
    command = [os.environ.get("CXX", "g++"), str(SOURCE), "-o", str(path), "-std=c++17", "-shared", "-fPIC", "-fopenmp"]
    command += ["-O3", "-march=native", "-ffp-contract=fast"]
    command += ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    command += [f"-DREAL={'double' if sizes.dtype == torch.float64 else 'float'}"]
    command += [f"-DM={sizes.harmonics}", f"-DR={sizes.radial_channels}"]
    command += [f"-DC={sizes.edge_channels}", f"-DF={sizes.filter_channels}", f"-DP={sizes.product_channels}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed: {result.stderr}")


def load(path: Path, sizes: Sizes) -> None:
    library = _of_type[sizes.dtype] = ctypes.CDLL(str(path))
    _for_messages[sizes.dtype, sizes.harmonics, sizes.radial_channels, sizes.edge_channels] = library
    _for_filter[sizes.dtype, sizes.harmonics, sizes.filter_channels] = library
    _for_gaunt[sizes.dtype, sizes.harmonics, sizes.product_channels] = library


def _struct(*fields: Tensor | int) -> Any:
    """All fields of its structs take 64 bits."""
    return (ctypes.c_int64 * len(fields))(*(each if isinstance(each, int) else each.data_ptr() for each in fields))


def _prepared(*tensors: Tensor) -> tuple[ctypes.CDLL, Any]:
    harmonics, _, weight, _, at_source, source, _ = tensors
    inputs = _struct(*tensors, *source.shape, *at_source.shape[:2], torch.get_num_threads())
    return _for_messages[weight.dtype, harmonics.shape[1], weight.shape[0], weight.shape[1]], inputs


def _new_sums(harmonics: Tensor, radial: Tensor, weight: Tensor, at_target: Tensor, *_: Tensor) -> Tensor:
    return weight.new_empty(harmonics.shape[1], *at_target.shape[1:])


def _new_gradients(
    harmonics: Tensor, radial: Tensor, _: Tensor, at_target: Tensor, at_source: Tensor, *__: Tensor
) -> Any:
    by_source = at_source.shape[1], at_source.shape[0], at_source.shape[2]
    return tuple(radial.new_empty(shape) for shape in (harmonics.shape, radial.shape, at_target.shape, by_source))


def _forward(*given: Tensor) -> Tensor:
    tensors = [each.contiguous() for each in given]
    library, inputs = _prepared(*tensors)
    sums = _new_sums(*tensors)
    library.forward(inputs, ctypes.c_void_p(sums.data_ptr()))
    return sums


def _backward(*given: Tensor) -> Any:
    *tensors, place_by_target, by_sums = (each.contiguous() for each in given)
    library, inputs = _prepared(*tensors)
    gradients = _new_gradients(*tensors)
    _, radial, weight, at_target, *_ = tensors
    transposed = weight.T.contiguous()
    room = radial.new_empty(len(radial) if len(at_target) > 1 else 0, weight.shape[1])
    library.backward(inputs, _struct(by_sums, transposed, place_by_target, *gradients, room, place_by_target.shape[1]))
    return gradients


def _prepared_filter(*tensors: Tensor) -> tuple[ctypes.CDLL, Any]:
    sent, _, source, _ = tensors
    inputs = _struct(*tensors, *source.shape, len(sent), torch.get_num_threads())
    return _for_filter[sent.dtype, sent.shape[1], sent.shape[2]], inputs


def _new_filtered(sent: Tensor, weights: Tensor, *_: Tensor) -> Tensor:
    return sent.new_empty(weights.shape[0], *sent.shape[1:])


def _new_filter_gradients(sent: Tensor, weights: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return sent.new_empty(sent.shape), weights.new_empty(weights.shape)


def _filter(*given: Tensor) -> Tensor:
    tensors = [each.contiguous() for each in given]
    library, inputs = _prepared_filter(*tensors)
    sums = _new_filtered(*tensors)
    library.filter_forward(inputs, ctypes.c_void_p(sums.data_ptr()))
    return sums


def _filter_backward(*given: Tensor) -> tuple[Tensor, Tensor]:
    *tensors, place_by_target, by_sums = (each.contiguous() for each in given)
    library, inputs = _prepared_filter(*tensors)
    gradients = _new_filter_gradients(*tensors)
    library.filter_backward(inputs, _struct(by_sums, place_by_target, *gradients, place_by_target.shape[1]))
    return gradients


def _prepared_gaunt(factors: Tensor, to_grid: Tensor, from_grid: Tensor) -> tuple[ctypes.CDLL, Any]:
    components, atoms, channels = factors.shape
    sizes = atoms, to_grid.shape[0], torch.get_num_threads()
    inputs = _struct(factors, to_grid, *to_grid.stride(), from_grid, *from_grid.stride(), *sizes)
    return _for_gaunt[factors.dtype, components, channels // 2], inputs


def _new_gaunt(factors: Tensor, *_: Tensor) -> Tensor:
    return factors.new_empty(*factors.shape[:2], factors.shape[2] // 2)


def _new_gaunt_gradient(factors: Tensor, *_: Tensor) -> Tensor:
    return factors.new_empty(factors.shape)


def _gaunt(factors: Tensor, to_grid: Tensor, from_grid: Tensor) -> Tensor:
    factors = factors.contiguous()
    library, inputs = _prepared_gaunt(factors, to_grid, from_grid)
    products = _new_gaunt(factors)
    library.gaunt_forward(inputs, ctypes.c_void_p(products.data_ptr()))
    return products


def _gaunt_backward(factors: Tensor, to_grid: Tensor, from_grid: Tensor, by_products: Tensor) -> Tensor:
    factors, by_products = factors.contiguous(), by_products.contiguous()
    library, inputs = _prepared_gaunt(factors, to_grid, from_grid)
    by_factors = _new_gaunt_gradient(factors)
    library.gaunt_backward(inputs, ctypes.c_void_p(by_products.data_ptr()), ctypes.c_void_p(by_factors.data_ptr()))
    return by_factors


def _new_product(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def _product(a: Tensor, b: Tensor) -> Tensor:
    out = _new_product(a, b)
    batches = (a.stride(0), b.stride(0), len(a)) if a.ndim == 3 else (0, 0, 1)
    sizes = *a.shape[-2:], b.shape[-1], torch.get_num_threads()
    _of_type[a.dtype].product(_struct(a, *a.stride()[-2:], b, *b.stride()[-2:], *batches, *sizes, out))
    return out


def use_own_products(graph: fx.GraphModule) -> None:
    """Replace a traced graph's larger matrix products: those by component, and those that make the harmonics."""
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default):
            size = node.meta["val"].shape[0]
            if isinstance(size, int) and size >= FEWEST_COMPONENTS:
                node.target = torch.ops.nnet.product.default
    graph.recompile()


def _define(name: str, schema: str, run: Callable[..., Any], new_outputs: Callable[..., Any], **options: Any) -> None:
    """`torch.library.custom_op` would add a tenth of a millisecond to each call."""
    torch.library.define(f"nnet::{name}", schema, **options)
    torch.library.impl(f"nnet::{name}", "cpu", run)
    torch.library.register_fake(f"nnet::{name}", new_outputs)


_INPUTS = ", ".join(
    f"Tensor {name}" for name in ["harmonics", "radial", "weight", "at_target", "at_source", "source", "place"]
)
_FILTER_INPUTS = "Tensor sent, Tensor weights, Tensor source, Tensor place"
_GAUNT_INPUTS = "Tensor factors, Tensor to_grid, Tensor from_grid"
_OF_BACKWARD = "Tensor place_by_target, Tensor by_sums"
_define("messages", f"({_INPUTS}) -> Tensor", _forward, _new_sums)
_define(
    "messages_backward", f"({_INPUTS}, {_OF_BACKWARD}) -> (Tensor, Tensor, Tensor, Tensor)", _backward, _new_gradients
)
_define("filter", f"({_FILTER_INPUTS}) -> Tensor", _filter, _new_filtered)
_define(
    "filter_backward",
    f"({_FILTER_INPUTS}, {_OF_BACKWARD}) -> (Tensor, Tensor)",
    _filter_backward,
    _new_filter_gradients,
)
_define("gaunt", f"({_GAUNT_INPUTS}) -> Tensor", _gaunt, _new_gaunt)
_define("gaunt_backward", f"({_GAUNT_INPUTS}, Tensor by_products) -> Tensor", _gaunt_backward, _new_gaunt_gradient)
_define("product", "(Tensor a, Tensor b) -> Tensor", _product, _new_product, tags=torch.Tag.flexible_layout)


class _Gaunt(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return torch.ops.nnet.gaunt(*tensors)

    @staticmethod
    def backward(context: Any, by_products: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.nnet.gaunt_backward(*context.saved_tensors, by_products), None, None


class _Filtered(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return torch.ops.nnet.filter(*tensors[:-1])

    @staticmethod
    def backward(context: Any, by_sums: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.nnet.filter_backward(*context.saved_tensors, by_sums), None, None, None


class _Sums(torch.autograd.Function):
    """It has no gradient by the weight, nor by the atoms' features in the first block."""

    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return torch.ops.nnet.messages(*tensors[:-1])

    @staticmethod
    def backward(context: Any, by_sums: Tensor) -> tuple[Tensor | None, ...]:
        by_harmonics, by_radial, by_target, by_source = torch.ops.nnet.messages_backward(
            *context.saved_tensors, by_sums
        )
        return by_harmonics, by_radial, None, by_target, by_source.transpose(0, 1), None, None, None


def fused_sums(rows: EdgeRows) -> FusedSums:
    return FusedSums(partial(_fused_messages, rows), partial(_fused_filter, rows), _Gaunt.apply)


def _fused_filter(rows: EdgeRows, sent: Tensor, weights: Tensor) -> Tensor:
    return _Filtered.apply(sent.contiguous(), weights, rows.source, rows.place_by_source, rows.place_by_target)


def _fused_messages(rows: EdgeRows, target: Tensor, source: Tensor, weight: Tensor, edges: EdgeTable) -> Tensor:
    harmonics = edges.harmonics.flatten(0, 1).contiguous()
    radial = (edges.radial * edges.weighted[:, 0, :, None]).flatten(0, 1)
    ends = target.transpose(0, 1), source.contiguous()
    return _Sums.apply(harmonics, radial, weight.T, *ends, rows.source, rows.place_by_source, rows.place_by_target)
