"""Equivariant layers that act on each row (an atom or an edge) alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.networks.atoms.equiformer.irreps import SCALAR, Features, Irreps, components

# The authors scale each activation to unit second moment. They estimated these by sampling, so every digit matters.
SILU_GAIN = 1.6791767923989418
SIGMOID_GAIN = 1.8467055342154763
LEAKY_GAIN = 1.531320475574866


def normal_weight(rows: int, columns: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) * fan_in**-0.5)


def add(first: Features, second: Features) -> Features:
    return {kind: value + second[kind] for kind, value in first.items()}


class Linear(nn.Module):
    """Mixes the channels of each type. Output types that the input lacks are zero."""

    def __init__(self, inputs: Irreps, outputs: Irreps, bias: bool = True) -> None:
        super().__init__()
        self.outputs = outputs
        self.weights = nn.ParameterDict(
            [(kind, normal_weight(inputs[kind], outputs[kind], inputs[kind])) for kind in inputs if kind in outputs]
        )
        self.bias = nn.Parameter(torch.zeros(outputs[SCALAR])) if bias and SCALAR in outputs else None

    def forward(self, x: Features) -> Features:
        y = {}
        for kind, channels in self.outputs.items():
            if kind in self.weights:
                y[kind] = x[kind] @ self.weights[kind]
            else:
                y[kind] = x[SCALAR].new_zeros(x[SCALAR].shape[0], components(kind), channels)
        if self.bias is not None:
            y[SCALAR] = y[SCALAR] + self.bias
        return y


class Norm(nn.Module):
    """Layer norm on scalars; every other type is divided by its root mean square."""

    def __init__(self, irreps: Irreps) -> None:
        super().__init__()
        self.weights = nn.ParameterDict([(kind, nn.Parameter(torch.ones(size))) for kind, size in irreps.items()])
        self.bias = nn.Parameter(torch.zeros(irreps[SCALAR]))

    def forward(self, x: Features) -> Features:
        y = {}
        for kind, value in x.items():
            if kind == SCALAR:
                y[kind] = functional.layer_norm(value, self.bias.shape, self.weights[kind], self.bias)
            else:
                y[kind] = value * ((value.square().mean(dim=(1, 2), keepdim=True) + 1e-5).rsqrt() * self.weights[kind])
        return y


class Gate(nn.Module):
    """SiLU on scalars; every other channel is multiplied by the sigmoid of a further scalar."""

    def __init__(self, outputs: Irreps) -> None:
        super().__init__()
        self.outputs = outputs
        self.inputs = outputs | {SCALAR: sum(outputs.values())}

    def forward(self, x: Features) -> Features:
        y = {}
        for kind, scalars in zip(self.outputs, x[SCALAR].split(list(self.outputs.values()), dim=2), strict=True):
            if kind == SCALAR:
                y[kind] = SILU_GAIN * functional.silu(scalars)
            else:
                y[kind] = x[kind] * (SIGMOID_GAIN * scalars.sigmoid())
        return y


class FeedForward(nn.Module):
    def __init__(self, inputs: Irreps, hidden: Irreps, outputs: Irreps) -> None:
        super().__init__()
        self.gate = Gate(hidden)
        self.first = Linear(inputs, self.gate.inputs)
        self.second = Linear(hidden, outputs)

    def forward(self, x: Features) -> Features:
        return self.second(self.gate(self.first(x)))


def smooth_leaky_relu(x: Tensor) -> Tensor:
    """Return 0.2 x + 0.8 x sigmoid(x)."""
    return torch.lerp(x, functional.silu(x), 0.8)
