"""NeRFormer (Reizenstein et al. 2021): attention across the source views, and along each ray."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnet.errors import UserError, whole_number
from nnet.networks.scenes.field import Field, Query
from nnet.networks.scenes.harmonics import embedded_width
from nnet.networks.scenes.nerf_field import RadianceHeads

HEADS = 4


class EncoderLayer(nn.Module):
    """A transformer layer whose output may be narrower than its input."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(inputs, HEADS, batch_first=True)
        self.linear1 = nn.Linear(inputs, hidden)
        self.linear2 = nn.Linear(hidden, outputs)
        self.norm1 = nn.LayerNorm(inputs)
        self.norm2 = nn.LayerNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Attend along the third axis of four."""
        tokens = x.flatten(0, 1)
        tokens = self.norm1(tokens + self.self_attn(tokens, tokens, tokens, need_weights=False)[0])
        update = self.linear2(self.linear1(tokens).relu())
        return self.norm2(tokens[:, :, : update.shape[2]] + update).unflatten(0, x.shape[:2])


class RayTransformer(RadianceHeads):
    def __init__(self, inputs: int, width: int, direction_octaves: int) -> None:
        super().__init__()
        widths = [width, width // 2]
        self.first = nn.Linear(inputs, width)
        self.skip = nn.Linear(inputs, width // 2)
        self.across_views = nn.ModuleList(EncoderLayer(each, width, each // 2) for each in widths)
        self.along_ray = nn.ModuleList(EncoderLayer(each // 2, width, each // 2) for each in widths)
        self.last = nn.Linear(width // 4, width)
        self.add_heads(width, direction_octaves)

    def forward(self, inputs: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """`inputs` are [views, rays, samples, width]."""
        inputs = inputs.movedim(0, 2)
        x = self.first(inputs)
        for number, (across_views, along_ray) in enumerate(zip(self.across_views, self.along_ray, strict=True)):
            x = x + self.skip(inputs) if number else x
            x = along_ray(across_views(x).transpose(1, 2)).transpose(1, 2)
        merged = (x * torch.softmax(x[..., :1], dim=2)).sum(dim=2)
        return self.heads(self.last(merged.flatten(0, 1)), directions, inputs)


class NeRFormerField(Field):
    """NeRFormer (Reizenstein et al. 2021), for `ImplicitScene` with `ImageFeatures(pooling="none")`.

    A transformer attends across the source views and along each ray in turn, and ends in NeRF's heads.

    Args:
        width: The width of the transformer, a multiple of 16. Each of its two blocks halves that.
        octaves: The number of frequencies in the positional encoding of a point.
        direction_octaves: The number of frequencies in the encoding of the viewing direction.
    """

    NAME = "nerformer_field"
    takes_each_view = True

    def __init__(self, *, width: int = 80, octaves: int = 10, direction_octaves: int = 4) -> None:
        super().__init__()
        self.width = whole_number("width", width, 4 * HEADS)
        if width % (4 * HEADS):
            raise UserError(f"NeRFormerField has width={width}. Give a multiple of {4 * HEADS}.")
        self.octaves = whole_number("octaves", octaves, 0)
        self.direction_octaves = whole_number("direction_octaves", direction_octaves, 0)
        self._spec_arguments = {name: getattr(self, name) for name in ("width", "octaves", "direction_octaves")}

    def build(self, image_width: int, code_width: int) -> None:
        inputs = embedded_width(self.octaves) + image_width + code_width
        self.transformer = RayTransformer(inputs, self.width, self.direction_octaves)

    def forward(self, query: Query) -> tuple[Tensor, Tensor]:
        return self.transformer(query.encoded(self.octaves), query.directions)

    def hot_blocks(self) -> Sequence[nn.Module]:
        return [self.transformer]
