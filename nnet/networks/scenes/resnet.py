"""The stages of ResNet-18 and ResNet-34 (He et al. 2016), under torchvision's names."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import UserError
from nnet.hub import pretrained_weights

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}  # of each stage, by the number of layers
WIDTHS = (64, 128, 256, 512)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class FrozenBatchNorm(nn.BatchNorm2d):
    """Keeps its statistics, so that a source's features do not depend on the other images, or on the processes."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.bn1 = FrozenBatchNorm(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = FrozenBatchNorm(width)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), FrozenBatchNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        return (self.downsample(x) + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


class ResNet(nn.Module):
    def __init__(self, layers: int, stages: int, max_pool: bool) -> None:
        super().__init__()
        self.layers = layers
        self.stages = [f"layer{number + 1}" for number in range(stages)]
        self.max_pool = max_pool
        self.conv1 = nn.Conv2d(3, WIDTHS[0], 7, 2, padding=3, bias=False)
        self.bn1 = FrozenBatchNorm(WIDTHS[0])
        for name, count, inputs, width in zip(self.stages, BLOCKS[layers], (WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
            self.add_module(name, nn.Sequential(*(BasicBlock(width if n else inputs, width) for n in range(count))))

    def load_pretrained(self, source: str) -> None:
        own = self.state_dict()
        theirs = pretrained_weights(source)
        weights = {name: x for name, x in theirs.items() if name.startswith(("conv1.", "bn1.", *self.stages))}
        shapes = [{name: x.shape for name, x in each.items() if x.ndim} for each in (own, weights)]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"{source} is not a ResNet-{self.layers} with torchvision's names. "
                "Give such weights, as in timm/resnet18.a1_in1k or timm/resnet34.tv_in1k, and their depth."
            )
        self.load_state_dict(own | weights)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map [images, 3, height, width], from 0 to 1, to the output of each stage."""
        x = self.bn1(self.conv1(imagenet_normalised(images))).relu()
        x = functional.max_pool2d(x, 3, 2, padding=1) if self.max_pool else x
        outputs = []
        for name in self.stages:
            x = self.get_submodule(name)(x)
            outputs.append(x)
        return outputs


def imagenet_normalised(images: Tensor) -> Tensor:
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD]).to(images, non_blocking=True)[:, :, None, None]
    return (images - mean) / std
