"""Scene representation networks (Sitzmann et al. 2019): a field of features, and the LSTM that marches through it."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import UserError, whole_number
from nnet.geometry.spaces import Space
from nnet.networks.scenes.base import Rays, Render
from nnet.networks.scenes.field import ConditionedField, Field, Query
from nnet.networks.scenes.harmonics import embedded, embedded_width
from nnet.networks.scenes.renderer import Renderer, closest_approach, points_at, radius_of

START_NOISE = 5e-4  # the standard deviation of where a ray starts, in training
HYPER_GAIN = 0.1  # on the last weights of a hypernetwork's MLP


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


def _block(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(_linear(a, b), nn.LayerNorm(b), nn.ReLU()) for a, b in pairwise(widths)))


class HyperBlock(nn.Module):
    """A block whose weights come from a code, by an MLP for each layer."""

    def __init__(self, widths: Sequence[int], code_width: int, hidden: int) -> None:
        super().__init__()
        self.shapes = list(pairwise(widths))
        self.sizes = [(inputs + 1) * outputs for inputs, outputs in self.shapes]
        self.generators = nn.ModuleList()
        for size in self.sizes:
            last = _linear(hidden, size)
            last.weight.data *= HYPER_GAIN
            self.generators.append(nn.Sequential(_block([code_width, hidden, hidden]), last))

    def weights_of(self, codes: Tensor) -> Tensor:
        """Return each layer's matrix, row by row, and its bias, all end to end."""
        return torch.cat([generator(codes) for generator in self.generators], dim=1)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        for (inputs, outputs), own in zip(self.shapes, weights.split(self.sizes), strict=True):
            matrix, bias = own.split([inputs * outputs, outputs])
            x = functional.layer_norm(functional.linear(x, matrix.view(outputs, inputs), bias), [outputs]).relu()
        return x


class SRNField(Field):
    """The field of a scene representation network (Sitzmann et al. 2019), for `ImplicitScene` with an `LSTMMarcher`.

    One block of layers gives features at a point. Another, the pixel generator, turns those into a colour and a mask.

    Args:
        layers: The depth of each block.
        width: The width of each block.
        octaves: The number of frequencies in the positional encoding of a point. The paper's plain SRN has 0.
        direction_octaves: The number of frequencies in the encoding of the viewing direction.
        hypernetwork_width: If not 0, a hypernetwork of this width makes the first block's weights from the sequence's
            code. Otherwise a code is one more input.
    """

    NAME = "srn_field"

    def __init__(
        self,
        *,
        layers: int = 4,
        width: int = 256,
        octaves: int = 3,
        direction_octaves: int = 4,
        hypernetwork_width: int = 0,
    ) -> None:
        super().__init__()
        self.layers = whole_number("layers", layers, 1)
        self.width = self.feature_width = whole_number("width", width, 2)
        self.octaves = whole_number("octaves", octaves, 0)
        self.direction_octaves = whole_number("direction_octaves", direction_octaves, 0)
        self.hypernetwork_width = whole_number("hypernetwork_width", hypernetwork_width, 0)
        names = "layers", "width", "octaves", "direction_octaves", "hypernetwork_width"
        self._spec_arguments = {name: getattr(self, name) for name in names}

    def build(self, image_width: int, code_width: int) -> None:
        inputs = embedded_width(self.octaves) + image_width
        widths = [self.width] * self.layers
        self.block: nn.Module
        if not self.hypernetwork_width:
            self.block = _block([inputs + code_width, *widths])
        elif code_width:
            self.block = HyperBlock([inputs, *widths], code_width, self.hypernetwork_width)
        else:
            raise UserError("SRNField's hypernetwork takes a code. Give ImplicitScene a code_width.")
        self.generator = _block([self.width, *widths])
        self.mask = nn.Linear(self.width, 1)
        hidden = _block([self.width + embedded_width(self.direction_octaves), self.width // 2])
        self.colour = nn.Sequential(hidden, nn.Linear(self.width // 2, 3))

    def expand_codes(self, codes: Tensor) -> Tensor:
        return self.block.weights_of(codes) if isinstance(self.block, HyperBlock) else codes

    def features(self, query: Query) -> Tensor:
        if isinstance(self.block, HyperBlock):
            return self.block(query._replace(code=None).encoded(self.octaves), query.code)
        return self.block(query.encoded(self.octaves))

    def forward(self, query: Query) -> tuple[Tensor, Tensor]:
        x = self.generator(self.features(query))
        directions = embedded(query.directions, self.direction_octaves)[:, None].expand(-1, x.shape[1], -1)
        return self.mask(x)[..., 0], self.colour(torch.cat([x, directions], dim=-1))

    def hot_blocks(self) -> Sequence[nn.Module]:
        return [self.block, self.generator]


class LSTMMarcher(Renderer):
    """The renderer of SRN (Sitzmann et al. 2019), for `ImplicitScene`. The field's value is the logit of the mask.

    An LSTM reads the field's features and chooses each step. A ray starts level with the front of the sphere around the
    scene, and before training it ends level with the centre. It needs masks.

    Args:
        steps: The number of steps.
        width: The width of the LSTM's state.
        negative_depth_weight: The weight in the loss of the squared distance by which a ray ends behind its camera.
    """

    NAME = "lstm_marcher"
    draws = 1
    points_per_ray = 8  # it asks for one at a time, but its field may be wide
    ray_losses = ("negative_depth",)
    needs_masks = True

    def __init__(self, *, steps: int = 10, width: int = 16, negative_depth_weight: float = 50.0) -> None:
        self.steps = whole_number("steps", steps, 1)
        self.width = whole_number("width", width, 1)
        self.negative_depth_weight = float(negative_depth_weight)
        arguments = {"steps": self.steps, "width": self.width}
        super().__init__(arguments, {"negative_depth_weight": self.negative_depth_weight})

    def build(self, field: Field) -> None:
        self.lstm = nn.LSTMCell(field.feature_width, self.width)
        for bias in (self.lstm.bias_ih, self.lstm.bias_hh):
            nn.init.ones_(bias[self.width : 2 * self.width])  # of the forget gate
        self.step = nn.Linear(self.width, 1)
        nn.init.normal_(self.step.weight, std=1e-3)
        nn.init.constant_(self.step.bias, 1 / self.steps)

    def forward(self, fields: Sequence[ConditionedField], space: Space, rays: Rays) -> list[Render]:
        (field,) = fields
        radius = radius_of(space)
        start = (closest_approach(rays) - radius).clamp(min=0)
        if rays.draws is not None:
            start = start + START_NOISE * math.sqrt(12) * (rays.draws[:, 0] - 0.5)
        distances = self.march(field, rays, start, radius)
        logit, colour = (each[:, 0] for each in field.shade(points_at(rays, distances[:, None]), rays.directions))
        mask = logit.sigmoid()
        losses = {"negative_depth": self.negative_depth_weight * distances.clamp(max=0).square()}
        return [Render(colour, mask, distances * mask, logit=logit, losses=losses)]

    def march(self, field: ConditionedField, rays: Rays, distances: Tensor, unit: float) -> Tensor:
        """Return where the rays end that start at `distances`. The LSTM's steps are multiples of `unit`."""
        state = None
        for _ in range(self.steps):
            features = field.field.features(field.query(points_at(rays, distances[:, None]), rays.directions))
            state = self.lstm(features[:, 0], state)
            distances = distances + unit * self.step(state[0])[:, 0]
        return distances
