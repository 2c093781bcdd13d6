"""NeRF's MLP, and the heads that NeRFormer shares with it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import whole_number
from nnet.networks.scenes.field import Field, Query
from nnet.networks.scenes.harmonics import embedded, embedded_width


class RadianceHeads(nn.Module):
    """A density, and a colour that depends on the direction. A subclass makes its own layers before these."""

    def add_heads(self, width: int, direction_octaves: int) -> None:
        self.direction_octaves = direction_octaves
        self.density = nn.Linear(width, 1)
        self.features = nn.Linear(width, width)
        self.hidden = nn.Linear(width + embedded_width(direction_octaves), width // 2)
        self.colour = nn.Linear(width // 2, 3)
        for name, parameter in self.named_parameters():
            if name.endswith("weight") and parameter.ndim == 2 and not name.startswith(("hidden", "colour")):
                nn.init.xavier_uniform_(parameter)
        nn.init.zeros_(self.density.bias)

    def heads(self, x: Tensor, directions: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Map [rays * samples, width] to the density before its ReLU and the colour. `like` is [rays, samples, ...]."""
        # No activation lies between `features` and `hidden`, so their product is one layer.
        # The direction's part of it is computed once per ray.
        of_features, of_direction = self.hidden.weight.tensor_split([x.shape[1]], dim=1)
        bias = torch.addmv(self.hidden.bias, of_features, self.features.bias)
        per_ray = functional.linear(embedded(directions, self.direction_octaves), of_direction, bias)
        hidden = functional.linear(x, of_features @ self.features.weight).unflatten(0, like.shape[:2])
        colours = self.colour((hidden + per_ray[:, None]).relu_())
        return self.density(x).view(like.shape[:2]).to(like.dtype), colours.to(like.dtype).sigmoid()


class RadianceMLP(RadianceHeads):
    def __init__(self, inputs: int, layers: int, width: int, direction_octaves: int) -> None:
        super().__init__()
        self.skip = layers // 2 + 1
        widths = [inputs] + [width + inputs if number == self.skip else width for number in range(1, layers)]
        self.layers = nn.ModuleList(nn.Linear(each, width) for each in widths)
        self.add_heads(width, direction_octaves)

    def forward(self, inputs: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """`inputs` are [rays, samples, width]."""
        x = flat = inputs.flatten(0, 1)  # on more axes a layer gives a view, which is slow to change in place
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Linear)
            if number == self.skip:
                of_x, of_inputs = layer.weight.tensor_split([x.shape[1]], dim=1)
                x = functional.linear(flat, of_inputs, layer.bias).addmm(x, of_x.T).relu_()
            else:
                x = layer(x).relu_()
        return self.heads(x, directions, inputs)


class NeRFField(Field):
    """NeRF's MLP (Mildenhall et al. 2020), for `ImplicitScene`. With `ImageFeatures` it is NeRF-WCE.

    Args:
        layers: The depth of the MLP.
        width: The width of the MLP.
        octaves: The number of frequencies in the positional encoding of a point.
        direction_octaves: The number of frequencies in the encoding of the viewing direction.
    """

    NAME = "nerf_field"

    def __init__(self, *, layers: int = 8, width: int = 256, octaves: int = 10, direction_octaves: int = 4) -> None:
        super().__init__()
        self.octaves = whole_number("octaves", octaves, 0)
        self._sizes = {
            "layers": whole_number("layers", layers, 1),
            "width": whole_number("width", width, 2),
            "direction_octaves": whole_number("direction_octaves", direction_octaves, 0),
        }
        self._spec_arguments = self._sizes | {"octaves": self.octaves}

    def build(self, image_width: int, code_width: int) -> None:
        self.mlp = RadianceMLP(embedded_width(self.octaves) + image_width + code_width, **self._sizes)

    def forward(self, query: Query) -> tuple[Tensor, Tensor]:
        return self.mlp(query.encoded(self.octaves), query.directions)

    def hot_blocks(self) -> Sequence[nn.Module]:
        return [self.mlp]
