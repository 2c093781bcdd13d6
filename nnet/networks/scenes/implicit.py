"""A field, a renderer and image features as one network."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from nnet.errors import UserError, whole_number
from nnet.geometry.spaces import Box, Space
from nnet.networks.scenes.base import SPAN, Rays, Render, Sources
from nnet.networks.scenes.codes import NetworkWithCodes
from nnet.networks.scenes.field import ConditionedField, Field
from nnet.networks.scenes.image_features import FeatureMaps, ImageFeatures
from nnet.networks.scenes.renderer import Renderer

POINTS_AT_ONCE = 2**16  # in the rendering of an image, summed over the source views


class ImplicitScene(NetworkWithCodes):
    """Any field with any renderer, as in Implicitron, for `ViewSynthesis`. With `features`, for `FewViewSynthesis`.

    Args:
        field: `NeRFField`, `IDRField`, `SRNField`, `NeRFormerField`, or your own subclass of `Field`.
        renderer: `VolumeRenderer`, `SphereTracer` or `LSTMMarcher`.
        features: `ImageFeatures`, to condition the field on source photographs.
        code_width: The width of a latent code that each sequence learns, so that one network serves several
            sequences (an auto-decoder). With 0 there are no codes.
        code_weight: The weight in the loss of the codes' mean square.

    Example:
        ```python
        import nnet

        field = nnet.networks.IDRField(layers=3, width=64, skip=0)
        network = nnet.networks.ImplicitScene(field, nnet.networks.SphereTracer())
        model = nnet.models.ViewSynthesis(network, mask_weight=0.1)
        ```
    """

    NAME = "implicit_scene"

    def __init__(
        self,
        field: Field,
        renderer: Renderer,
        features: ImageFeatures | None = None,
        *,
        code_width: int = 0,
        code_weight: float = 0.01,
    ) -> None:
        code_width = whole_number("code_width", code_width, 0)
        _check_parts(field, renderer, features, code_width)
        super().__init__({"code_width": code_width}, {"code_weight": float(code_weight)})
        self._spec_parts = ("field", "renderer", *(["features"] if features else []))
        self.field = field
        self.renderer = renderer
        self.features = features
        self.coarse_field = deepcopy(field) if renderer.passes > 1 else None
        for each in self._fields():
            each.build(features.width if features else 0, code_width)
        if hidden := [name for name, _ in field.named_children() if hasattr(Field, name)]:
            raise UserError(
                f"{type(field).__name__} has a layer named '{hidden[0]}', as a method of Field is. Rename it."
            )
        renderer.build(field)
        self._add_codes(code_width, code_weight)
        self.draws = renderer.draws
        self.rays_at_once = POINTS_AT_ONCE // renderer.points_per_ray + 1
        self.takes_sources = features is not None
        self.ray_losses = renderer.ray_losses
        self.needs_masks = renderer.needs_masks
        self.differentiates_twice = renderer.differentiates_twice

    def _fields(self) -> list[Field]:
        return [self.field] if self.coarse_field is None else [self.coarse_field, self.field]

    def set_up(self, space: Space, sequences: int) -> None:
        super().set_up(space, sequences)
        if self.features:
            self.features.load_pretrained()

    def may_resize(self, parameter: Tensor) -> bool:
        return parameter is self.codes  # a user's field of another size is another architecture

    def hot_blocks(self) -> list[nn.Module]:
        return [block for field in self._fields() for block in field.hot_blocks()]

    def _in_field_coordinates(self) -> tuple[Space, float]:
        """Return the space in which the renderer works, and the length there of the world's unit."""
        if not isinstance(self.space, Box):
            return self.space, 1.0
        axes = np.array(self.space.axes)
        scale = SPAN * float(np.linalg.norm(axes, axis=1).min())
        return Box([0.0] * 3, (axes / scale).tolist(), self.space.pixels), scale

    def shared_by_rays(self, sources: Sources | None) -> FeatureMaps | None:
        """The sources are in the field's coordinates already."""
        return self.features(sources) if self.features else None

    def _conditioned(self, sequences: Tensor, maps: FeatureMaps | None) -> list[Sequence[ConditionedField]]:
        """Return the fields of each pass, for each of these sequences."""
        at = partial(self.features.at, maps) if self.features and maps else None
        by_pass = [
            [ConditionedField(field, code, at) for code in field.expand_codes(self.codes[sequences])]
            if self.codes is not None
            else [ConditionedField(field, None, at)]
            for field in self._fields()
        ]
        return list(zip(*by_pass, strict=True))

    def forward(self, rays: Rays) -> list[Render]:
        space, scale = self._in_field_coordinates()
        rays = rays._replace(origins=rays.origins * scale)
        if self.codes is None:
            (fields,) = self._conditioned(rays.sequences, rays.shared)
            renders = self.renderer(fields, space, rays)
        else:
            renders = self._by_sequence(space, rays)
        return [each._replace(distance=each.distance / scale) for each in renders]

    def _by_sequence(self, space: Space, rays: Rays) -> list[Render]:
        in_order, order = rays.sequences.sort(stable=True)
        sequences, counts = in_order.unique_consecutive(return_counts=True)
        groups = zip(self._conditioned(sequences, rays.shared), order.split(counts.tolist()), strict=True)
        renders = [self.renderer(fields, space, rays.only(own)) for fields, own in groups]
        return [Render.joined(parts, order.argsort()) for parts in zip(*renders, strict=True)]

    def signed_distances(self, points: Tensor, shared: FeatureMaps | None) -> Tensor | None:
        if not self.renderer.takes_signed_distances:
            return None
        _, scale = self._in_field_coordinates()
        (fields,) = self._conditioned(torch.zeros(1, dtype=torch.long, device=points.device), shared)
        return fields[-1].value(scale * points[:, None], torch.zeros_like(points))[:, 0] / scale


def _check_parts(field: Field, renderer: Renderer, features: ImageFeatures | None, code_width: int) -> None:
    for name, part, kind, cure in (
        ("field", field, Field, "Derive it from nnet.networks.Field."),
        ("renderer", renderer, Renderer, "Give a VolumeRenderer, a SphereTracer or an LSTMMarcher."),
        ("features", features, ImageFeatures | None, "Give nnet.networks.ImageFeatures, or None."),
    ):
        if not isinstance(part, kind):
            raise UserError(f"ImplicitScene cannot take a {type(part).__name__} as its {name}. {cure}")
    name = type(field).__name__
    if field.takes_each_view and not (features and features.pooling == "none"):
        raise UserError(f"{name} pools the source views itself. Give it features=ImageFeatures(pooling='none').")
    if features and features.pooling == "none" and not field.takes_each_view:
        raise UserError(f"{name} takes pooled features. Give ImageFeatures pooling='mean' or 'mean_std'.")
    if features and code_width:
        raise UserError("a code cannot serve an unseen object, as image features do. Give features or code_width.")
    if features and renderer.differentiates_twice:
        raise UserError(
            f"a {type(renderer).__name__} differentiates twice, and torch cannot do that through image features. "
            "Give another renderer, or no features."
        )
