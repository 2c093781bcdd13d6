"""What source photographs say about a point: their feature maps, sampled where it projects, and pooled."""

from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.architecture import HasArchitectureSpec
from nnet.errors import UserError, one_of, whole_number
from nnet.networks.precision import full_precision
from nnet.networks.scenes.base import Sources
from nnet.networks.scenes.resnet import BLOCKS, WIDTHS, ResNet

MIN_DEPTH = 0.01  # in absolute value, of a point that is projected
MAX_SLOPE_SQUARED = 4.0  # far outside an image, a lens's polynomial is held constant
MIN_ANGLE_WEIGHT = 0.1


class FeatureMaps(NamedTuple):
    maps: list[Tensor]  # each [views, channels, height, width], and each covers the whole padded image
    cameras: Tensor  # as in `Sources`


def sample_views(features: FeatureMaps, points: Tensor) -> Tensor:
    """Map [rays, samples, 3] to [views, rays, samples, channels], which is zero outside an image."""
    rotation, position, focal, centre, size, distortion = features.cameras.split([9, 3, 2, 2, 2, 5], dim=1)
    with full_precision(points):
        local = (points.flatten(0, 1) - position[:, None]) @ rotation.view(-1, 3, 3).mT
        x, y = (local[..., :2] / local[..., 2:].abs().clamp(min=MIN_DEPTH).copysign(local[..., 2:])).unbind(dim=2)
        k1, k2, p1, p2, k3 = distortion[:, None].unbind(dim=2)
        square = (x * x + y * y).clamp(max=MAX_SLOPE_SQUARED)
        gain = 1 + square * (k1 + square * (k2 + square * k3)) + 2 * (p1 * y + p2 * x)
        pixels = torch.stack([x * gain + p2 * square, y * gain + p1 * square], dim=2) * focal[:, None] + centre[:, None]
        grid = (2 * pixels / size[:, None] - 1).unflatten(1, points.shape[:2])
        sampled = [functional.grid_sample(each.to(grid.dtype), grid, align_corners=False) for each in features.maps]
    return torch.cat(sampled, dim=1).movedim(1, -1)


def angle_weights(cameras: Tensor, points: Tensor, directions: Tensor) -> Tensor:
    """Return [views, rays, samples], which is highest for a source that sees a point as its ray does."""
    from_sources = functional.normalize(points - cameras[:, None, None, 9:12], dim=-1)
    return (from_sources * directions[:, None]).sum(dim=-1) / 2 + 0.5 + MIN_ANGLE_WEIGHT


def pool(sampled: Tensor, weights: Tensor, with_std: bool) -> Tensor:
    """Return the weighted mean over the first axis, and the standard deviation after it."""
    shares = (weights / weights.sum(dim=0).clamp(min=0.01))[..., None]
    mean = (shares * sampled).sum(dim=0)
    if not with_std:
        return mean
    std = (shares * (sampled - mean).square()).sum(dim=0).clamp(min=1e-4).sqrt()
    return torch.cat([mean, std], dim=-1) * (weights > 1e-4).any(dim=0)[..., None]


class ImageFeatures(HasArchitectureSpec, nn.Module):
    """Features of source photographs at each point (warp-conditioned embedding), for `ImplicitScene`.

    A point is projected into every source view. There it reads the stages of a ResNet, the mask and the colour. The
    ResNet trains with the rest, but its batch norms keep their statistics.

    Args:
        resnet: The ResNet's first weights: a name on Hugging Face, or a folder with `model.safetensors`. They are
            read when training starts, and a checkpoint needs them no more. With None, the ResNet starts at random.
        layers: The ResNet's depth, 18 or 34.
        stages: How many of its four stages are read. With 0 there is no ResNet, only the mask and the colour.
        channels: Each stage is projected to this many channels, and normalised. With 0 it is used as it is.
        max_pool: Whether the ResNet has its max-pool, which halves the resolution of every stage.
        image_scale: The factor on the sides of the images, before the ResNet.
        pooling: How the views are merged: by their `"mean"`, or `"mean_std"` to add their standard deviation. Views
            that see the point as the ray does weigh most. `"none"` leaves the merging to the field.
    """

    NAME = "image_features"

    def __init__(
        self,
        resnet: str | Path | None = None,
        *,
        layers: int = 34,
        stages: int = 4,
        channels: int = 32,
        max_pool: bool = True,
        image_scale: float = 0.375,
        pooling: Literal["mean", "mean_std", "none"] = "mean_std",
    ) -> None:
        super().__init__()
        one_of("layers", layers, BLOCKS)
        one_of("stages", stages, range(len(WIDTHS) + 1))
        one_of("pooling", pooling, ("mean", "mean_std", "none"))
        if resnet and not stages:
            raise UserError(f"ImageFeatures has stages=0, so {resnet} would not be used. Give 1 to 4 stages.")
        if not image_scale > 0:
            raise UserError(f"image_scale is {image_scale}. Give a positive factor.")
        channels = whole_number("channels", channels, 0)
        self.pretrained = str(resnet) if resnet else None
        self.image_scale = float(image_scale)
        self.pooling = pooling
        sizes = {"layers": int(layers), "stages": int(stages), "channels": channels, "max_pool": bool(max_pool)}
        self._spec_arguments = sizes | {"image_scale": self.image_scale, "pooling": pooling}
        self.resnet = ResNet(layers, stages, max_pool) if stages else None
        self.projections = nn.ModuleList(nn.Conv2d(each, channels, 1) for each in WIDTHS[:stages] if channels)
        per_view = (channels * stages or sum(WIDTHS[:stages])) + 4
        self.width = 2 * per_view if pooling == "mean_std" else per_view

    def load_pretrained(self) -> None:
        if self.resnet is not None and self.pretrained:
            self.resnet.load_pretrained(self.pretrained)

    def forward(self, sources: Sources) -> FeatureMaps:
        colour, mask = sources.images.split([3, 1], dim=1)
        if self.image_scale != 1:
            size = [max(round(side * self.image_scale), 1) for side in colour.shape[2:]]
            colour = functional.interpolate(colour, size, mode="bilinear")
        maps = [] if self.resnet is None else self.resnet(colour)
        if self.projections:
            projected = (projection(each) for projection, each in zip(self.projections, maps, strict=True))
            maps = [functional.normalize(each, dim=1) / len(maps) ** 0.5 for each in projected]
        plain = [torch.cat([mask, colour], dim=1)] if self.image_scale == 1 else [mask, colour]
        return FeatureMaps([*maps, *plain], sources.cameras)

    def at(self, features: FeatureMaps, points: Tensor, directions: Tensor) -> Tensor:
        """Return the `image_features` of a `Query`.

        Args:
            features: What `forward` returned.
            points: [rays, samples, 3].
            directions: [rays, 3].
        """
        sampled = sample_views(features, points)
        if self.pooling == "none":
            return sampled
        return pool(sampled, angle_weights(features.cameras, points, directions), self.pooling == "mean_std")
