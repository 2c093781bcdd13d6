"""A block's share of a loss on a gradient, such as forces, traced once and cut into the four phases of a step.

    phase       is given                              and returns
    0 forward   the block's inputs x and weights      its outputs y
    1 gradient  g = ∂energy/∂y                        h = ∂energy/∂x
    2 tangent   ∂loss/∂h                              ∂loss/∂g
    3 backward  ∂loss/∂y                              ∂loss/∂x and ∂loss/∂weights

Autograd itself writes the trace, so the result is the eager one. Each phase is a function with no derivative left to
take, and hands on what later ones read, so nothing is computed twice.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx


class Roles(NamedTuple):
    """Places among a block's flat arguments and results."""

    inputs: list[int]  # arguments that have a gradient, except weights
    weights: list[int]
    outputs: list[int]  # results that have a gradient


class Phase(NamedTuple):
    """`graph` maps the values named in `reads` to those named in `writes`."""

    graph: fx.GraphModule
    given: list[str]
    reads: list[str]
    writes: list[str]
    returns: list[str]
    leaves: list[str]  # for later phases

    @property
    def examples(self) -> list[Any]:
        return [node.meta["example_value"] for node in self.graph.graph.find_nodes(op="placeholder")]


def trace_phases(block: fx.GraphModule, arguments: Sequence[Any], roles: Roles, outputs: Sequence[Any]) -> list[Phase]:
    """`arguments` and `outputs` are the fake tensors and symbolic sizes of one call."""

    def all_phases(*flat: Any) -> list[Any]:
        own, g, of_h, of_y = _groups(flat, list(map(len, given)))
        results = block(*own)
        x = [own[i] for i in roles.inputs]
        y = [results[i] for i in roles.outputs]
        with torch.autocast(y[0].device.type, enabled=False):  # each operation keeps its forward type
            h = _gradients(y, g, x, create_graph=True)
            last = _gradients([*h, *y], [*of_h, *of_y], [*g, *x, *(own[i] for i in roles.weights)])
        return [*results, *h, *last]

    fake_mode: Any = TracingContext.get().fake_mode
    # On a GPU's own autograd thread, a guard on a size has no Python frame to name, and torch fails on that.
    with fake_mode, enable_python_dispatcher(), torch.autograd.set_multithreading_enabled(False):
        given = [
            [_like(each, each.stride()) if isinstance(each, Tensor) else each for each in arguments],
            [_like(outputs[i]) for i in roles.outputs],
            [_like(arguments[i]).detach() for i in roles.inputs],
            [_like(outputs[i]).detach() for i in roles.outputs],
        ]
        whole = make_fx(dispatch_functionalize(all_phases, FunctionalTensorMode()))(*chain(*given))
    returned = [len(outputs), len(roles.inputs), len(roles.outputs), len(roles.inputs) + len(roles.weights)]
    return _cut(whole, list(map(len, given)), returned)


def _like(tensor: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    kind: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device, "requires_grad": tensor.requires_grad}
    return torch.empty(tensor.shape, **kind) if strides is None else torch.empty_strided(tensor.shape, strides, **kind)


def _gradients(y: Sequence[Tensor], of_y: Sequence[Tensor], x: Sequence[Tensor], **options: Any) -> list[Tensor]:
    pairs = [(each, its) for each, its in zip(y, of_y, strict=True) if each.requires_grad]
    found = torch.autograd.grad([p[0] for p in pairs], x, [p[1] for p in pairs], allow_unused=True, **options)
    return [torch.zeros_like(each) if its is None else its for each, its in zip(x, found, strict=True)]


def _cut(whole: fx.GraphModule, given: list[int], returned: list[int]) -> list[Phase]:
    """Put each operation into the first phase whose results need it."""
    placeholders = whole.graph.find_nodes(op="placeholder")
    (results,) = whole.graph.find_nodes(op="output")[0].args
    givens = _groups(placeholders, given)
    returns = _groups(results, returned)
    sizes = [node for node in placeholders if isinstance(node.meta["val"], torch.SymInt)]

    known = set(placeholders)
    members = []
    reads = []
    for wanted in returns:
        own = set[fx.Node]()
        read = set(sizes)
        pending = list(wanted)
        while pending:
            node = pending.pop()
            if node in known:
                read.add(node)
            elif node not in own:
                own.add(node)
                pending += node.all_input_nodes
                if isinstance(node.meta.get("val"), tuple | list) and not _is_free(node):
                    pending += node.users  # takes it apart, so that only tensors are handed on
        known |= {node for node in own if not _is_free(node)}
        members.append(own)
        reads.append(read)

    phases = []
    available = set[fx.Node]()
    for number, own in enumerate(members):
        available |= {*givens[number], *own}
        later = set().union(*reads[number + 1 :]) & available
        taken, written, left = (
            [node for node in whole.graph.nodes if node in nodes]
            for nodes in (reads[number], (later | set(returns[number])) & own, later)
        )
        names = ([node.name for node in nodes] for nodes in (givens[number], taken, written, returns[number], left))
        phases.append(Phase(_subgraph(whole, taken, own, written), *names))
    return phases


def _groups(nodes: Any, sizes: list[int]) -> list[list[Any]]:
    return [list(nodes[start:end]) for start, end in pairwise([0, *accumulate(sizes)])]


def _is_free(node: fx.Node) -> bool:
    """Whether a node is a constant or a view, which each phase makes for itself."""
    if isinstance(node.meta.get("val"), Tensor) and not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "get_attr" or _is_free(node.all_input_nodes[0])  # one of several results
    return getattr(node.target, "is_view", False)


def _subgraph(whole: fx.GraphModule, read: list[fx.Node], own: set[fx.Node], written: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in read}
    for node, copy in copies.items():
        copy.meta["example_value"] = node.meta["val"]
    for node in whole.graph.nodes:
        if node in own:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in written))
    return fx.GraphModule(whole, graph)
