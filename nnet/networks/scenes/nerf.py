"""NeRF (Mildenhall et al. 2020) in two passes, as Implicitron has it."""

from functools import partial

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.networks.scenes.base import Rays, Render
from nnet.networks.scenes.codes import NetworkWithCodes
from nnet.networks.scenes.harmonics import embedded, embedded_width
from nnet.networks.scenes.nerf_field import RadianceMLP
from nnet.networks.scenes.volume import VolumeRenderer


class NeRF(NetworkWithCodes):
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
        self.octaves = int(octaves)
        self.samples = int(samples)
        self.fine_samples = int(fine_samples)
        self.density_noise = float(density_noise)
        sampling = {name: getattr(self, name) for name in ("samples", "fine_samples", "density_noise")}
        super().__init__(sizes, sampling | {"code_weight": float(code_weight)})
        inputs = embedded_width(octaves) + code_width
        self.coarse = RadianceMLP(inputs, layers, width, direction_octaves)
        self.fine = RadianceMLP(inputs, layers, width, direction_octaves)
        self._add_codes(code_width, code_weight)
        self.rays_at_once = 2**24 // (width * (samples + fine_samples)) + 1
        self.draws = self._renderer().draws

    def _renderer(self) -> VolumeRenderer:
        """It has no weights, and follows the attributes, which a user may change."""
        return VolumeRenderer(samples=self.samples, fine_samples=self.fine_samples, density_noise=self.density_noise)

    def hot_blocks(self) -> list[nn.Module]:
        return [self.coarse, self.fine]

    def forward(self, rays: Rays) -> list[Render]:
        return self.passes(rays, self._renderer().even_distances(self.space, rays))

    def passes(self, rays: Rays, distances: Tensor) -> list[Render]:
        """Render the coarse and the fine pass, from the coarse samples' distances, [rays, samples]."""
        shades = [partial(self._shade, mlp, rays.sequences) for mlp in (self.coarse, self.fine)]
        return self._renderer().render(shades, self.space, rays, distances)

    def _shade(self, mlp: RadianceMLP, sequences: Tensor, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        inputs = embedded(points, self.octaves)
        if self.codes is not None:
            inputs = torch.cat([inputs, self.codes[sequences][:, None].expand(-1, points.shape[1], -1)], dim=2)
        return mlp(inputs, directions)
