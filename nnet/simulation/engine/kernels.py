"""Spans compiled ahead of time, and kept in the user's cache.

The weights are inputs, so one file serves every model of an architecture, at any number of atoms. `make_fx` records the
backward pass, and AOTInductor compiles the record. Loading the result takes milliseconds and no compiler.
"""

import hashlib
import json
import platform
import tempfile
import threading
import warnings
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nnet
from nnet.files import atomic_write, cache_entry, cache_folder
from nnet.simulation.engine import messages
from nnet.simulation.engine.span import Blocks, Span, Tensors
from nnet.training.compile.blocks import plain_sums, torch_adjusted

# Inductor plans for these sizes whatever the first system was, so every machine of a kind gets the same kernels.
TYPICAL = {"targets": 211, "width": 37, "sources": 293, "source width": 41}
AXES: dict[str, tuple[str | None, ...]] = {
    "vectors": (None, "targets", "width"),
    "source": ("targets", "width"),
    "place_by_source": ("targets", "width"),
    "place_by_target": ("sources", "source width"),
    "numbers": ("sources",),
    "head": ("sources",),
    "conditioning": ("sources", None),
    "x": (None, "sources", None),
    "by_y": (None, "targets", None),
}
OUTPUTS = "nnet.outputs"  # their names, in the file's metadata
# The code that kernels are made from. It is read now, since its files may change while this process lives.
_TRACED = [
    "simulation/engine/*.*",
    "networks/atoms/gaunt/*.py",
    "networks/atoms/base.py",
    "networks/precision.py",
    "models/atoms/*.py",
    "geometry/graph.py",
]
_FILES = [path for pattern in _TRACED for path in sorted(Path(__file__).parents[2].glob(pattern))]
_CODE = nnet.__version__, hashlib.sha256(b"".join(map(Path.read_bytes, _FILES))).hexdigest()
_compiling = threading.Lock()  # tracing changes torch's global state, and a file's lock keeps out only other processes


def weights_of(blocks: Blocks) -> Tensors:
    return {name: each.detach() for name, each in chain(blocks.named_parameters(), blocks.named_buffers())}


def path_of(blocks: Blocks, span: Span, inputs: Iterable[str]) -> Path:
    """Name the file by all that its code depends on."""
    weights = weights_of(blocks)
    device = next(iter(weights.values())).device
    if device.type == "cuda":
        machine: Any = torch.cuda.get_device_name(device), device.index
    else:
        instructions = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
        machine = instructions, torch.get_num_threads() > 1
    layout = [(name, each.shape, each.dtype) for name, each in weights.items()]
    network = blocks.model.network.architecture_spec()["arguments"]
    parts = (
        span,
        list(inputs),
        layout,
        network,
        machine,
        platform.machine(),
        platform.libc_ver(),
        torch.__version__,
        _CODE,
    )
    key = hashlib.sha256(repr(parts).encode())
    return cache_folder() / "kernels" / f"{key.hexdigest()[:32]}.pt2"


def _fused_sizes(blocks: Blocks) -> messages.Sizes | None:
    """Return what messages.cpp is built for, or None on a GPU, where it is not used."""
    weight = next(blocks.parameters())
    sizes = blocks.model.network.architecture_spec()["arguments"]
    harmonics = (sizes["max_degree"] + 1) ** 2
    channels = (
        sizes.get("radial_channels", sizes["basis_size"]),
        sizes["edge_channels"],
        sizes.get("filter_channels", 1),
        sizes["product_channels"],
    )
    return messages.Sizes(weight.dtype, harmonics, *channels) if weight.is_cpu else None


class Kernel:
    def __init__(self, path: Path, blocks: Blocks) -> None:
        self._weights = [each.contiguous() for each in weights_of(blocks).values()]
        if sizes := _fused_sizes(blocks):
            messages.load(path.with_suffix(".so"), sizes)
        # `aoti_load_package` would first try the compiler, for seconds. One runner, on the current device.
        self._loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, -1)
        self._outputs = json.loads(self._loader.get_metadata()[OUTPUTS])

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        outputs = self._loader.run([*self._weights, *(each.contiguous() for each in inputs.values())])
        return dict(zip(self._outputs, outputs, strict=True))


def compile_kernel(path: Path, blocks: Blocks, span: Span, inputs: Mapping[str, Tensor]) -> None:
    """Write the file, unless another process does."""
    with (
        _compiling,
        cache_entry(path) as is_missing,
        tempfile.TemporaryDirectory() as scratch,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # torch's, about its own use of its own classes
        if is_missing:
            package = Path(scratch, path.name)
            _compile(package, blocks, span, inputs)
            for made in (package.with_suffix(".so"), package):  # the package comes last, and marks both as whole
                if made.exists():
                    with atomic_write(path.with_name(made.name)) as file:
                        file.write(made.read_bytes())


def _compile(package: Path, blocks: Blocks, span: Span, inputs: Mapping[str, Tensor]) -> None:
    from torch._inductor import aoti_compile_and_package
    from torch.fx.experimental.proxy_tensor import make_fx

    weights = weights_of(blocks)
    names: list[str] = []
    if sizes := _fused_sizes(blocks):
        messages.build(package.with_suffix(".so"), sizes)

    def run(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(inputs, tensors[len(weights) :], strict=True))
        outputs = torch.func.functional_call(
            blocks, dict(zip(weights, tensors, strict=False)), (span, given, bool(sizes))
        )
        names[:] = outputs
        return list(outputs.values())

    examples = [each.contiguous() for each in weights.values()]
    axes: list[Any] = [(None,) * each.ndim for each in examples]
    for name, each in inputs.items():
        shape = [TYPICAL[axis] if axis else size for axis, size in zip(AXES[name], each.shape, strict=True)]
        examples.append(each.new_zeros(shape))
        axes.append(AXES[name])
    device = examples[0].device
    options: dict[str, Any] = {
        "pattern_matcher": False,
        "cpp.dynamic_threads": torch.get_num_threads() > 1,
        "size_asserts": False,
        "assert_indirect_indexing": False,
    }
    with torch_adjusted(strict=True), plain_sums(device), torch.autograd.set_multithreading_enabled(False):
        graph = make_fx(run, tracing_mode="symbolic")(*symbolic(examples, axes))
        if sizes:
            messages.use_own_products(graph)
        dynamic = [{n: torch.export.Dim.DYNAMIC for n, axis in enumerate(each) if axis} for each in axes]
        program = torch.export.export(graph, tuple(examples), dynamic_shapes=dynamic)
        options["aot_inductor.metadata"] = {OUTPUTS: json.dumps(names)}
        aoti_compile_and_package(program, package_path=str(package), inductor_configs=options)


def symbolic(examples: list[Tensor], axes: list[tuple[str | None, ...]]) -> list[Tensor]:
    """Return fake tensors with a symbol for each named axis."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode = FakeTensorMode(shape_env=ShapeEnv())
    sizes = [[DimDynamic.DUCK if axis else DimDynamic.STATIC for axis in each] for each in axes]
    return [
        mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(dynamic_sizes=own))
        for example, own in zip(examples, sizes, strict=True)
    ]
