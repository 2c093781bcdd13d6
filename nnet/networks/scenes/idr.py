"""The field of IDR (Yariv et al. 2020): a signed distance, and a colour that depends on its normal."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import UserError, whole_number
from nnet.networks.scenes.field import Field, Query, with_gradient
from nnet.networks.scenes.harmonics import embedded, embedded_width

SHARPNESS = 100  # β of the softplus
# Below this the softplus is under 1e-10. Further down it gives subnormal numbers, on which a CPU is many times slower.
FLAT_BELOW = -0.2


class WeightNormLinear(nn.Module):
    """A linear layer whose rows have a learned length each (Salimans and Kingma 2016). Unlike torch's, it pickles."""

    def __init__(self, start: nn.Linear) -> None:
        super().__init__()
        self.bias = start.bias
        self.weight_g = nn.Parameter(start.weight.detach().norm(dim=1, keepdim=True))
        self.weight_v = start.weight

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight_v * (self.weight_g / self.weight_v.norm(dim=1, keepdim=True))
        return functional.linear(x, weight, self.bias)


class DistanceMLP(nn.Module):
    """Starts as about the distance to a sphere (Atzmon and Lipman 2020). The point is the input from `xyz` on."""

    def __init__(self, inputs: int, xyz: int, layers: int, width: int, outputs: int, skip: int, radius: float) -> None:
        super().__init__()
        self.skip = skip
        is_point = torch.zeros(inputs)
        is_point[xyz : xyz + 3] = 1
        plain = []
        for number in range(layers):
            layer = nn.Linear(width if number else inputs, width - inputs if number + 1 == skip else width)
            nn.init.normal_(layer.weight, std=math.sqrt(2 / layer.out_features))
            nn.init.zeros_(layer.bias)
            if number in (0, skip):
                layer.weight.data[:, -inputs:] *= is_point
            plain.append(layer)
        last = nn.Linear(width, outputs)
        nn.init.normal_(last.weight[:1], mean=math.sqrt(math.pi / width), std=1e-4)
        nn.init.constant_(last.bias[:1], -radius)
        self.layers = nn.ModuleList(map(WeightNormLinear, [*plain, last]))

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs
        *hidden, last = self.layers
        for number, layer in enumerate(hidden):
            if number and number == self.skip:
                x = torch.cat([x, inputs], dim=-1) / math.sqrt(2)
            x = functional.softplus(layer(x).clamp(min=FLAT_BELOW), beta=SHARPNESS)
        return last(x)


class IDRField(Field):
    """The field of IDR (Yariv et al. 2020), for `ImplicitScene` with a `SphereTracer`.

    One MLP gives a signed distance and some features. Another gives the colour from those, the point, the normal and
    the viewing direction.

    Args:
        layers: The number of hidden layers of the distance's MLP.
        width: Their width.
        skip: The layer, counted from 0, that takes the input again. With 0, none does.
        octaves: The number of frequencies in the positional encoding of a point.
        geometry_features: The number of features that pass from the first MLP to the second.
        colour_layers: The number of hidden layers of the colour's MLP.
        colour_width: Their width.
        direction_octaves: The number of frequencies in the encoding of the viewing direction.
        radius: The radius of the sphere that the surface starts as. The longest side of the scene's box spans ±1.5.
    """

    NAME = "idr_field"

    def __init__(
        self,
        *,
        layers: int = 8,
        width: int = 512,
        skip: int = 6,
        octaves: int = 6,
        geometry_features: int = 3,
        colour_layers: int = 4,
        colour_width: int = 512,
        direction_octaves: int = 4,
        radius: float = 0.8,
    ) -> None:
        super().__init__()
        self.layers = whole_number("layers", layers, 1)
        self.width = whole_number("width", width, 1)
        self.skip = whole_number("skip", skip, 0)
        self.octaves = whole_number("octaves", octaves, 0)
        self.geometry_features = whole_number("geometry_features", geometry_features, 0)
        self.colour_layers = whole_number("colour_layers", colour_layers, 0)
        self.colour_width = whole_number("colour_width", colour_width, 1)
        self.direction_octaves = whole_number("direction_octaves", direction_octaves, 0)
        self.radius = float(radius)
        if skip >= layers:
            raise UserError(f"IDRField has skip={skip} and {layers} layers. Give a smaller skip, or 0 for none.")
        names = "layers width skip octaves geometry_features colour_layers colour_width direction_octaves"
        self._spec_arguments = {name: getattr(self, name) for name in names.split()}
        self._spec_settings = {"radius": self.radius}

    def build(self, image_width: int, code_width: int) -> None:
        encoding = embedded_width(self.octaves)
        inputs = encoding + image_width + code_width
        if self.skip and self.width <= inputs:
            raise UserError(f"IDRField's width of {self.width} must exceed its {inputs} inputs. Or give skip=0.")
        outputs = 1 + self.geometry_features
        self.distance = DistanceMLP(inputs, encoding - 3, self.layers, self.width, outputs, self.skip, self.radius)
        colour_inputs = 6 + embedded_width(self.direction_octaves) + self.geometry_features
        colour: list[nn.Module] = []
        for sizes in pairwise([colour_inputs, *[self.colour_width] * self.colour_layers, 3]):
            colour += [WeightNormLinear(nn.Linear(*sizes)), nn.ReLU()]
        self.colour = nn.Sequential(*colour[:-1], nn.Tanh())

    def value(self, query: Query) -> Tensor:
        return self.distance(query.encoded(self.octaves))[..., 0]

    def forward(self, query: Query) -> tuple[Tensor, Tensor]:
        outputs, gradient = with_gradient(
            lambda points: self.distance(query._replace(points=points).encoded(self.octaves)), query.points
        )
        directions = embedded(query.directions, self.direction_octaves)[:, None].expand(-1, outputs.shape[1], -1)
        return outputs[..., 0], self.colour(torch.cat([query.points, directions, gradient, outputs[..., 1:]], dim=-1))

    def hot_blocks(self) -> Sequence[nn.Module]:
        return [self.colour]  # the distance is called with and without gradients, and on any number of points
