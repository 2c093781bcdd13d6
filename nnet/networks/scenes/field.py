"""Implicit functions: what one is asked, and what it answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnet.architecture import HasArchitectureSpec
from nnet.errors import UserError
from nnet.networks.scenes.harmonics import embedded


class Query(NamedTuple):
    """The points at which a `Field` is evaluated, with all else that it may depend on.

    Attributes:
        points: [rays, samples, 3]. The scene is centred, and the longest side of its box spans ±1.5.
        directions: [rays, 3], of length 1.
        image_features: [rays, samples, width], from the source views. Without pooling, an axis of views comes first.
            None if the network has no `ImageFeatures`.
        code: [code_width], the latent code of the rays' sequence. None if the network has no codes.
    """

    points: Tensor
    directions: Tensor
    image_features: Tensor | None = None
    code: Tensor | None = None

    def encoded(self, octaves: int) -> Tensor:
        """Return the points' positional encoding, which is 3 + 6 * octaves wide, then the image features and the code.

        Args:
            octaves: The number of frequencies.
        """
        parts = [embedded(self.points, octaves), *(x for x in (self.image_features, self.code) if x is not None)]
        shape = max((each.shape[:-1] for each in parts), key=len)
        return torch.cat([each.expand(*shape, -1) for each in parts], dim=-1) if len(parts) > 1 else parts[0]


class Field(HasArchitectureSpec, nn.Module):
    """The base class of implicit functions, for `ImplicitScene`. A subclass writes `forward`, and suits every renderer.

    Attributes:
        feature_width: The width of what `features` returns.
        takes_each_view: Set it if the field pools the image features over the source views itself.

    Example:
        ```python
        class Tiny(nnet.networks.Field):
            def build(self, image_width, code_width):
                inputs = 3 + 6 * 4 + image_width + code_width
                self.mlp = torch.nn.Sequential(torch.nn.Linear(inputs, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))

            def forward(self, query):
                output = self.mlp(query.encoded(4))
                return output[..., 0], output[..., 1:].sigmoid()
        ```
    """

    feature_width = 4
    takes_each_view = False

    def build(self, image_width: int, code_width: int) -> None:
        """Make the layers whose sizes depend on the other parts. The constructor of `ImplicitScene` calls it.

        Args:
            image_width: The width of a query's image features, or 0.
            code_width: The width of a query's code, or 0.
        """

    def forward(self, query: Query) -> tuple[Tensor, Tensor]:
        """Return a value, [rays, samples], and a colour, [rays, samples, 3].

        The renderer gives the value its meaning: a density before its ReLU, a signed distance, or a mask's logit.

        Args:
            query: The points.
        """
        raise NotImplementedError(f"{type(self).__name__} has no method forward(self, query).")

    def value(self, query: Query) -> Tensor:
        """Return the value alone. Override it where that is quicker than `forward`.

        Args:
            query: The points.
        """
        return self(query)[0]

    def features(self, query: Query) -> Tensor:
        """Return what `LSTMMarcher` steps by, [rays, samples, feature_width]. The default is the value and the colour.

        Args:
            query: The points.
        """
        value, colour = self(query)
        return torch.cat([value.reshape(*query.points.shape[:2], -1), colour], dim=-1)

    def expand_codes(self, codes: Tensor) -> Tensor:
        """Turn the codes of a batch's sequences into those that its queries carry, as a hypernetwork does.

        Args:
            codes: [sequences, code_width].
        """
        return codes

    def hot_blocks(self) -> Sequence[nn.Module]:
        """Return the modules for `torch.compile` and activation checkpointing. The default is the whole field."""
        return [self]


class ConditionedField(NamedTuple):
    """A field with the code and the source views of one sequence, as a renderer gets it."""

    field: Field
    code: Tensor | None = None
    image_features_at: Callable[[Tensor, Tensor], Tensor] | None = None

    def query(self, points: Tensor, directions: Tensor) -> Query:
        features = None if self.image_features_at is None else self.image_features_at(points, directions)
        return Query(points, directions, features, self.code)

    def shade(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        value, colour = self.field(self.query(points, directions))
        return self._checked("value", value, points[..., 0]), self._checked("colour", colour, points)

    def value(self, points: Tensor, directions: Tensor) -> Tensor:
        return self._checked("value", self.field.value(self.query(points, directions)), points[..., 0])

    def _checked(self, name: str, output: Tensor, like: Tensor) -> Tensor:
        if output.shape != like.shape:
            raise UserError(
                f"{type(self.field).__name__} gives a {name} of shape {list(output.shape)}, and it must be "
                f"{list(like.shape)}. Return a value, [rays, samples], and a colour, [rays, samples, 3]."
            )
        return output.to(like.dtype)


def with_gradient(function: Callable[[Tensor], Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
    """Return a function's outputs, [..., channels], and the gradient of its first channel by the points.

    Both can be differentiated in turn, unless gradients are off.
    """
    is_training = torch.is_grad_enabled()
    with torch.enable_grad():
        points = points if points.requires_grad else points.detach().requires_grad_()
        outputs = function(points)
        (gradient,) = torch.autograd.grad(outputs[..., 0].sum(), points, create_graph=is_training)
    return (outputs if is_training else outputs.detach()), gradient
