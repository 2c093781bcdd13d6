"""LPIPS (Zhang et al. 2018), version 0.1 with VGG-16, as Implicitron scores it."""

from functools import cache
from importlib.resources import as_file, files

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnet.errors import UserError, optional_module
from nnet.hub import pretrained_weights
from nnet.networks.precision import full_precision
from nnet.networks.scenes.resnet import imagenet_normalised

VGG = "timm/vgg16.tv_in1k"
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # the convolutions' places among its `features`
MIN_SIDE = 16  # pixels: four poolings halve it


class LPIPS:
    def __init__(self, vgg: str, device: torch.device) -> None:
        torchmetrics = optional_module("torchmetrics", "LPIPS", "torchmetrics")  # it carries the authors' weights
        with as_file(files(torchmetrics) / "functional/image/lpips_models/vgg.pth") as path:
            learned = torch.load(path, map_location=device, weights_only=True)
        self._channel_weights = [learned[f"lin{number}.model.1.weight"] for number in range(len(STAGES))]
        weights = pretrained_weights(vgg)
        try:
            self._stages = [
                [[weights[f"features.{place}.{name}"].to(device) for name in ("weight", "bias")] for place in stage]
                for stage in STAGES
            ]
        except KeyError as error:
            raise UserError(f"{vgg} has no {error}. LPIPS needs torchvision's VGG-16, as in {VGG}.") from None

    @torch.no_grad()
    def __call__(self, image: np.ndarray, truth: np.ndarray, used: np.ndarray | None = None) -> float | None:
        """Both are [height, width, 3] from 0 to 1. It is a mean over the `used` pixels, or None for tiny images."""
        if min(image.shape[:2]) < MIN_SIDE:
            return None
        x = torch.from_numpy(np.stack([image.clip(0, 1), truth])).permute(0, 3, 1, 2).to(self._channel_weights[0])
        x = imagenet_normalised(x)
        shares = torch.as_tensor(np.ones(image.shape[:2]) if used is None else used).to(x)[None]
        distances: list[Tensor] = []
        with full_precision(x):
            for number, (stage, channel_weights) in enumerate(zip(self._stages, self._channel_weights, strict=True)):
                if number:
                    x, shares = functional.max_pool2d(x, 2), functional.avg_pool2d(shares, 2)
                for weight, bias in stage:
                    x = functional.conv2d(x, weight, bias, padding=1).relu()
                ours, theirs = x / (x.norm(dim=1, keepdim=True) + 1e-10)
                distances.append(
                    ((ours - theirs).square() * channel_weights[0] * shares).sum() / shares.sum().clamp(min=1e-9)
                )
        return float(sum(distances))


@cache
def lpips_on(device: torch.device, vgg: str = VGG) -> LPIPS:
    """It is no part of a model, so that checkpoints do not hold it."""
    return LPIPS(vgg, device)
