"""A backend for torch.compile whose blocks can be differentiated twice, which its own refuses.

Each of a block's four phases is compiled alone. Three autograd functions call them when a step gets there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from nnet.training.compile.double_backward_trace import Phase, Roles, trace_phases

FORWARD, GRADIENT, TANGENT, BACKWARD = range(4)

Values = dict[str, Any]


@dataclass(frozen=True)
class _Program:
    roles: Roles
    phases: list[Phase]
    kernels: list[Callable[..., Any]]
    device: str

    def run(self, number: int, values: Values, given: Sequence[Any]) -> tuple[list[Any], Values]:
        """Return a phase's results, and the values that it leaves for later ones."""
        phase = self.phases[number]
        given = given if number == FORWARD else [each.contiguous() for each in given]
        values = values | dict(zip(phase.given, given, strict=True))
        with torch.autocast(self.device, enabled=False):  # the trace has the casts
            written = self.kernels[number](*(values[name] for name in phase.reads))
        values |= zip(phase.writes, written, strict=True)
        # Autograd takes over what a function returns, so that must not be the object that is also left.
        return [_alias(values[name]) for name in phase.returns], {name: values[name] for name in phase.leaves}


@dataclass
class _Call:
    """What the backward passes of one call hand to each other."""

    program: _Program
    after_tangent: Values | None = None
    weight_gradients: list[Callable[[], list[Tensor]]] = field(default_factory=list)


def _alias(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _save(context: Any, values: Values, link: Tensor) -> None:
    context.sizes = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
    context.names = [name for name in values if name not in context.sizes]
    context.save_for_backward(link, *(values[name].detach() for name in context.names))


def _saved(context: Any) -> tuple[Values, Tensor]:
    link, *tensors = context.saved_tensors
    return context.sizes | dict(zip(context.names, tensors, strict=True)), link


class _Weights(Function):
    """Stands between the weights and the block. Only a pass that wants their gradient comes here."""

    @staticmethod
    def forward(context: Any, call: _Call, *weights: Tensor) -> Tensor:
        context.call = call
        return torch.zeros(())

    @staticmethod
    @once_differentiable
    def backward(context: Any, _: Tensor) -> tuple[Any, ...]:
        return None, *context.call.weight_gradients.pop()()


class _Block(Function):
    """Its first result is a link to `_Gradient`, whose backward pass therefore comes before this one's."""

    @staticmethod
    def forward(context: Any, call: _Call, arguments: Sequence[Any], _: Tensor, *inputs: Tensor) -> tuple[Any, ...]:
        results, values = call.program.run(FORWARD, {}, arguments)
        link = torch.zeros(())
        outputs = call.program.roles.outputs
        _save(context, values, link)
        context.call = call
        context.mark_non_differentiable(
            *(each for place, each in enumerate(results) if isinstance(each, Tensor) and place not in outputs)
        )
        return link, *results

    @staticmethod
    def backward(context: Any, _: Tensor, *of_results: Any) -> tuple[Any, ...]:
        call = context.call
        (values, link) = _saved(context)
        program = call.program
        inputs = len(call.program.roles.inputs)
        of_outputs = [of_results[place] for place in program.roles.outputs]

        def without_tangent() -> list[Tensor]:
            h, later = program.run(GRADIENT, values, of_outputs)
            later = program.run(TANGENT, later, list(map(torch.zeros_like, h)))[1]
            return program.run(BACKWARD, later, of_outputs)[0][inputs:]

        after_tangent = call.after_tangent
        call.after_tangent = None
        if after_tangent is None:
            call.weight_gradients = [without_tangent]
            return None, None, torch.zeros(()), *_Gradient.apply(call, values, link, *of_outputs)
        gradients = program.run(BACKWARD, after_tangent, of_outputs)[0]
        call.weight_gradients = [lambda: gradients[inputs:]]
        return None, None, torch.zeros(()), *gradients[:inputs]


class _Gradient(Function):
    @staticmethod
    def forward(context: Any, call: _Call, values: Values, link: Tensor, *of_outputs: Tensor) -> tuple[Tensor, ...]:
        h, values = call.program.run(GRADIENT, values, of_outputs)
        _save(context, values, link)
        context.call = call
        return tuple(h)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *of_h: Tensor) -> tuple[Any, ...]:
        of_g, context.call.after_tangent = context.call.program.run(TANGENT, _saved(context)[0], of_h)
        return None, None, torch.zeros(()), *of_g


def twice_differentiable(
    block: fx.GraphModule, examples: Sequence[Any], inductor: Callable[..., Any]
) -> Callable[..., Any]:
    fakes = [node.meta["example_value"] for node in block.graph.find_nodes(op="placeholder")]
    outputs = [node.meta["example_value"] for node in block.graph.find_nodes(op="output")[0].args[0]]
    learned = [place for place, each in enumerate(fakes) if getattr(each, "requires_grad", False)]
    roles = Roles(
        inputs=[place for place in learned if not isinstance(examples[place], nn.Parameter)],
        weights=[place for place in learned if isinstance(examples[place], nn.Parameter)],
        outputs=[place for place, each in enumerate(outputs) if getattr(each, "requires_grad", False)],
    )
    if not (roles.inputs and roles.outputs):
        return inductor(block, examples)
    device = outputs[roles.outputs[0]].device.type
    with saved_tensors_hooks(lambda x: x, lambda x: x):  # in place of those of activation checkpointing
        phases = trace_phases(block, fakes, roles, outputs)
    with torch.no_grad(), torch.autocast(device, enabled=False):
        kernels = [inductor(phase.graph, phase.examples) for phase in phases]
    program = _Program(roles, phases, kernels, device)

    def run(*arguments: Any) -> Sequence[Any]:
        call = _Call(program)
        weights = _Weights.apply(call, *(arguments[place] for place in roles.weights))
        return _Block.apply(call, arguments, weights, *(arguments[place] for place in roles.inputs))[1:]

    return run
