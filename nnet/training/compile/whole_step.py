"""A micro-batch's losses and their gradient as one compiled function.

`make_fx` records what autograd does, a double backward included, as one graph with no derivative left to take.
Inductor then fuses across the forward and backward passes. NequIP traces energy and forces in this way.

A trace keeps no watch on Python's state, so a model offers one only if it runs nnet's own code alone. Compiling takes
time in proportion to the whole network, so deep ones compile a block instead: see blocks.py.
"""

import logging
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.training.compile.blocks import INDUCTOR_OPTIONS, cause_of, plain_sums, torch_adjusted
from nnet.training.optim.amp import autocast
from nnet.training.protocol import SAMPLES, FlatBatch, TrainableModel, device_of

log = logging.getLogger(__name__)

# On a CPU, one C++ function calls the kernels and the matrix products, without returning to Python.
OPTIONS_BY_DEVICE = {"cpu": {"cpp_wrapper": True, "cpp_wrapper_build_separate": True}}


class _Program(NamedTuple):
    run: Callable[..., Sequence[Tensor]]  # returns the terms of the loss in one tensor, then the gradients
    terms: list[str]
    parameters: list[nn.Parameter]  # those that the loss depends on
    holds_for: Callable[[Mapping[str, int]], bool]  # whether the kernels are right for these sizes


class WholeStep:
    """With `strict`, a failure to compile is an error. Otherwise the run goes on eagerly."""

    def __init__(self, model: TrainableModel, precision: str, strict: bool) -> None:
        self.model = model
        self.precision = precision
        self.strict = strict
        self._programs: dict[Hashable, _Program] = {}
        self._has_failed = False

    def backward(self, batch: Any, counts: Mapping[str, float], scale: float) -> dict[str, Tensor] | None:
        """Add the gradient to the parameters', and return the terms of the loss. None asks for an eager pass."""
        if self._has_failed:
            return None
        flat = self.model._flatten(batch)
        state = _state_of(self.model)
        if state is None:
            self._give_up("the model has gained a hook, which a compiled step would not call")
            return None
        names = sorted(counts)
        numbers = torch.tensor([scale, *(counts[name] or 1 for name in names)], dtype=torch.float64)
        inputs = [*state.values(), *flat.tensors, numbers.to(device_of(self.model), non_blocking=True)]
        layout = [(each.dtype, each.shape[bool(axis) :]) for each, axis in zip(flat.tensors, flat.axes, strict=True)]
        key = flat.key, *names, *layout, *((each.shape, each.dtype, each.requires_grad) for each in state.values())
        if key not in self._programs:
            try:
                self._programs[key] = _compile(self.model, state, flat, names, self.precision)
            except UserError:
                raise
            except Exception as error:
                self._give_up(f"compiling failed ({cause_of(error)})")
                return None
        program = self._programs[key]
        if not program.holds_for({axis: len(each) for each, axis in zip(flat.tensors, flat.axes, strict=True) if axis}):
            return None
        with torch.no_grad():
            terms, *gradients = program.run(*(each.contiguous() for each in inputs))
            _accumulate(program.parameters, gradients)
        return dict(zip(program.terms, terms.unbind(), strict=True))

    def _give_up(self, reason: str) -> None:
        if self.strict:
            raise UserError(f"cannot compile the training step: {reason}. Pass --compile off.")
        log.warning("training goes on without compilation: %s.", reason)
        self._has_failed = True


def _state_of(model: Any) -> dict[str, Tensor] | None:
    """Return the parameters and buffers by name, or None if any module or parameter has a hook."""
    state: dict[str, Tensor] = {}
    for prefix, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return None
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                state[f"{prefix}.{name}" if prefix else name] = tensor
    return None if any(each._backward_hooks for each in state.values()) else state


def has_hooks(model: TrainableModel) -> bool:
    return _state_of(model) is None


def can_trace(model: TrainableModel) -> bool:
    return model._is_traceable() and not has_hooks(model)


def _accumulate(parameters: Sequence[nn.Parameter], gradients: Sequence[Tensor]) -> None:
    totals, parts = [], []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if parameter.grad is None:
            parameter.grad = gradient.clone()
        else:
            totals.append(parameter.grad)
            parts.append(gradient)
    if totals:
        torch._foreach_add_(totals, parts)


class _Losses(nn.Module):
    """Lets `functional_call` put the trace's tensors in place of the model's."""

    def __init__(self, model: Any, flat: FlatBatch) -> None:
        super().__init__()
        self.model = model
        self.flat = flat

    def forward(self, tensors: Sequence[Tensor]) -> Mapping[str, Tensor]:
        return self.flat.losses(tensors)


def _compile(
    model: TrainableModel, state: Mapping[str, Tensor], flat: FlatBatch, counts: Sequence[str], precision: str
) -> _Program:
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    device = device_of(model)
    losses = _Losses(model, flat)
    terms: list[str] = []
    used: list[Any] = []

    def step(*inputs: Tensor) -> list[Tensor]:
        own = dict(zip(state, inputs, strict=False))
        *tensors, numbers = inputs[len(state) :]
        with autocast(device, precision):
            sums = torch.func.functional_call(losses, {f"model.{name}": x for name, x in own.items()}, (tensors,))
        terms[:] = sums
        values = torch.stack(
            [x / numbers[1 + counts.index(name if name in counts else SAMPLES)] for name, x in sums.items()]
        )
        trained = [name for name, each in state.items() if each.requires_grad]
        found = torch.autograd.grad(values.sum() * numbers[0], [own[name] for name in trained], allow_unused=True)
        used[:] = [state[name] for name, gradient in zip(trained, found, strict=True) if gradient is not None]
        return [values.detach(), *(gradient for gradient in found if gradient is not None)]

    numbers = torch.empty(1 + len(counts), dtype=torch.float64, device=device)
    examples, holds_for = _symbolic(list(state.values()), flat, numbers)
    # On a GPU's own autograd thread, a guard on a size has no Python frame to name, and torch fails on that.
    with torch_adjusted(strict=True), plain_sums(device), torch.autograd.set_multithreading_enabled(False):
        graph = make_fx(step, tracing_mode="symbolic")(*examples)
        options = {"config_patches": INDUCTOR_OPTIONS | OPTIONS_BY_DEVICE.get(device.type, {})}
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of torch about its own use of its own classes
            run = standalone_compile(graph, [each.detach() for each in examples], options=options)
    return _Program(run, terms, used, holds_for())


def _symbolic(
    state: Sequence[Tensor], flat: FlatBatch, numbers: Tensor
) -> tuple[list[Tensor], Callable[[], Callable[[Mapping[str, int]], bool]]]:
    """Return fake inputs with a symbol for each of the batch's axes, and a maker of the test of their sizes.

    Inductor plans for the examples' sizes. Those are the same in every start, so a resume gets the same kernels.
    """
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    sizes: dict[str, Any] = {}

    def fake(tensor: Tensor, axis: str | None = None) -> Tensor:
        if axis is None:
            return mode.from_tensor(tensor.contiguous(), static_shapes=True)
        example = tensor.new_empty(flat.typical_sizes[axis], *tensor.shape[1:])
        dimensions = [DimDynamic.DUCK, *[DimDynamic.STATIC] * (tensor.ndim - 1)]  # equal sizes share a symbol
        example = mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(dynamic_sizes=dimensions))
        sizes[axis] = example.shape[0]
        return example

    def make_test() -> Callable[[Mapping[str, int]], bool]:
        """Compiling has by now recorded what it assumed, such as that an index fits in 32 bits."""
        assumed = shapes.produce_guards_expression(list(sizes.values()), guards=shapes.guards) or "True"
        code: Any = compile(assumed, "guards", "eval")
        # torch assumes sizes from 2 on only to rule out broadcasting, which a recorded graph no longer does.
        return lambda found: (
            all(found.values())
            and bool(shapes.evaluate_guards_expression(code, [max(found[axis], 2) for axis in sizes]))
        )

    return [*map(fake, state), *map(fake, flat.tensors, flat.axes), fake(numbers)], make_test
