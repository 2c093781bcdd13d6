"""NeRF (Mildenhall et al. 2020) in two passes, as Implicitron has it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import UserError
from nnet.geometry.constants import constant
from nnet.geometry.spaces import Box, Space
from nnet.networks.precision import full_precision
from nnet.networks.scenes.base import SPAN, Rays, Render, SceneNetwork
from nnet.networks.scenes.compositing import composited, weights_of
from nnet.networks.scenes.harmonics import embedded, embedded_width
from nnet.networks.scenes.sampling import by_importance, stratified

ENDLESS = 1e10  # the length of the last sample, where a ray must end on something


class MLPField(nn.Module):
    def __init__(self, layers: int, width: int, octaves: int, direction_octaves: int, code_width: int) -> None:
        super().__init__()
        self.octaves = octaves
        self.direction_octaves = direction_octaves
        self.skip = layers // 2 + 1
        inputs = embedded_width(octaves) + code_width
        widths = [inputs] + [width + inputs if number == self.skip else width for number in range(1, layers)]
        self.layers = nn.ModuleList(nn.Linear(each, width) for each in widths)
        self.density = nn.Linear(width, 1)
        self.features = nn.Linear(width, width)
        self.hidden = nn.Linear(width + embedded_width(direction_octaves), width // 2)
        self.colour = nn.Linear(width // 2, 3)
        for name, parameter in self.named_parameters():
            if name.endswith("weight") and not name.startswith(("hidden", "colour")):
                nn.init.xavier_uniform_(parameter)
        nn.init.zeros_(self.density.bias)

    def forward(self, points: Tensor, directions: Tensor, codes: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the density before its ReLU, and the colour. `points` are [rays, samples, 3], the rest per ray."""
        inputs = embedded(points, self.octaves)
        if codes is not None:
            inputs = torch.cat([inputs, codes[:, None].expand(-1, points.shape[1], -1)], dim=2)
        x = inputs = inputs.flatten(0, 1)  # on more axes a layer gives a view, which is slow to change in place
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, nn.Linear)
            if number == self.skip:
                of_x, of_inputs = layer.weight.tensor_split([x.shape[1]], dim=1)
                x = functional.linear(inputs, of_inputs, layer.bias).addmm(x, of_x.T).relu_()
            else:
                x = layer(x).relu_()
        # No activation lies between `features` and `hidden`, so their product is one layer.
        # The direction's part of it is computed once per ray.
        of_features, of_direction = self.hidden.weight.tensor_split([x.shape[1]], dim=1)
        bias = torch.addmv(self.hidden.bias, of_features, self.features.bias)
        per_ray = functional.linear(embedded(directions, self.direction_octaves), of_direction, bias)
        hidden = functional.linear(x, of_features @ self.features.weight).unflatten(0, points.shape[:2])
        colours = self.colour((hidden + per_ray[:, None]).relu_())
        return self.density(x).view(points.shape[:2]).to(points.dtype), colours.to(points.dtype).sigmoid()


class NeRF(SceneNetwork):
    """NeRF (Mildenhall et al. 2020), as PyTorch3D's Implicitron has it, for `ViewSynthesis`.

    A coarse MLP is evaluated at evenly spaced points of each ray. Its weights tell where a fine MLP takes further
    samples (hierarchical sampling).

    Args:
        layers: The depth of each MLP.
        width: The width of each MLP.
        octaves: The number of frequencies in the positional encoding of a point.
        direction_octaves: The number of frequencies in the encoding of the viewing direction.
        code_width: The width of a latent code that each sequence learns, so that one network serves several
            sequences (an auto-decoder). With 0 there are no codes.
        samples: The number of coarse samples on a ray.
        fine_samples: The number of samples that the fine pass adds to those.
        density_noise: The standard deviation of the noise that training adds to the density, before its ReLU.
        code_weight: The weight in the loss of the codes' mean square.

    Example:
        ```python
        import nnet

        model = nnet.models.ViewSynthesis(nnet.networks.NeRF(layers=4, width=64, samples=32, fine_samples=32))
        ```
    """

    NAME = "nerf"

    def __init__(
        self,
        *,
        layers: int = 8,
        width: int = 256,
        octaves: int = 10,
        direction_octaves: int = 4,
        code_width: int = 0,
        samples: int = 64,
        fine_samples: int = 128,
        density_noise: float = 0.0,
        code_weight: float = 0.01,
    ) -> None:
        too_small = layers < 1 or width < 2 or samples < 3 or fine_samples < 1
        if too_small or min(octaves, direction_octaves, code_width) < 0:
            raise UserError("NeRF needs a layer of width 2, 3 samples and a fine one, and no size may be negative.")
        sizes = {
            "layers": int(layers),
            "width": int(width),
            "octaves": int(octaves),
            "direction_octaves": int(direction_octaves),
            "code_width": int(code_width),
        }
        self.samples = int(samples)
        self.fine_samples = int(fine_samples)
        self.density_noise = float(density_noise)
        self.code_weight = float(code_weight)
        names = "samples", "fine_samples", "density_noise", "code_weight"
        super().__init__(sizes, {name: getattr(self, name) for name in names})
        self.coarse = MLPField(**sizes)
        self.fine = MLPField(**sizes)
        self.codes = nn.Parameter(torch.randn(1, code_width)) if code_width else None
        self.serves_sequences = bool(code_width)
        self.rays_at_once = 2**24 // (width * (samples + fine_samples)) + 1
        # A ray's random numbers: the coarse jitter, the fine quantiles, and then the noise of each pass.
        self._draws = [samples, fine_samples]
        if density_noise:
            self._draws += [samples, samples + fine_samples]
        self.draws = sum(self._draws)

    def set_up(self, space: Space, sequences: int) -> None:
        super().set_up(space, sequences)
        if self.codes is not None:
            drawn = torch.randn(sequences, self.codes.shape[1], generator=torch.Generator().manual_seed(0))
            self.codes = nn.Parameter(drawn.to(self.codes))

    def is_set_up(self, sequences: int) -> bool:
        return sequences == (1 if self.codes is None else len(self.codes))

    def penalties(self) -> dict[str, Tensor]:
        return {} if self.codes is None else {"codes": self.code_weight * self.codes.square().mean()}

    def hot_blocks(self) -> list[nn.Module]:
        return [self.coarse, self.fine]

    def forward(self, rays: Rays) -> list[Render]:
        with full_precision(rays.origins):
            fractions = constant(torch.linspace(0, 1, self.samples), rays.origins)
            distances = self.space.distances(rays.origins, rays.directions, fractions)
        return self.passes(rays, distances)

    def passes(self, rays: Rays, distances: Tensor) -> list[Render]:
        """Render the coarse and the fine pass, from the coarse samples' distances, [rays, samples]."""
        coarse_noise = fine_noise = None
        if rays.draws is None:
            quantiles = constant(torch.linspace(0, 1, self.fine_samples), distances).expand(len(distances), -1)
        else:
            jitter, quantiles, *noises = rays.draws.split(self._draws, dim=1)
            if noises:
                coarse_noise, fine_noise = noises
            distances = stratified(distances, jitter)
        weights, coarse = self._pass(self.coarse, rays, distances, coarse_noise)
        distances = torch.cat([distances, by_importance(distances, weights, quantiles)], dim=1).sort(dim=1).values
        _, fine = self._pass(self.fine, rays, distances, fine_noise)
        return [coarse, fine]

    def _pass(self, field: MLPField, rays: Rays, distances: Tensor, noise: Tensor | None) -> tuple[Tensor, Render]:
        with full_precision(distances):
            points = self.space.points(rays.origins, rays.directions, distances).permute(1, 2, 0)
        is_object = isinstance(self.space, Box)
        sides = self.space.pixels if is_object else [1.0] * 3
        points = points * constant([SPAN * side / max(sides) for side in sides], points)
        density, colours = field(points, rays.directions, None if self.codes is None else self.codes[rays.sequences])
        if noise is not None:
            density = density + self.density_noise * math.sqrt(2) * torch.erfinv((2 * noise - 1).clamp(min=-0.999999))
        lengths = functional.pad(points.diff(dim=1).norm(dim=2), (0, 1), value=0 if is_object else ENDLESS)
        weights = weights_of(density.relu() * lengths)
        return weights, composited(weights, colours, distances)
