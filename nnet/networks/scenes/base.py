"""What goes into a network for scenes, and what comes out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnet.architecture import HasArchitectureSpec
from nnet.geometry.spaces import Box, Space

SPAN = 1.5  # half the longest side of a space, in a field's coordinates: that of the box around NeRF's objects


class Rays(NamedTuple):
    origins: Tensor  # [rays, 3], measured from the space's origin
    directions: Tensor  # [rays, 3], of length 1
    sequences: Tensor  # [rays]
    draws: Tensor | None = None  # in training [rays, `draws`], uniform in [0, 1): all of a ray's randomness


class Render(NamedTuple):
    colour: Tensor  # [rays, 3], over black
    mask: Tensor  # [rays]
    distance: Tensor  # [rays], weighted as the colour is


class SceneNetwork(HasArchitectureSpec, nn.Module):
    """A field with its renderer. `forward(rays)` returns a `Render` per pass, the finest last."""

    draws: int  # random numbers per ray in training
    rays_at_once: int  # of an image
    lr_ratios: Mapping[str, float] = {}
    serves_sequences = False  # several at once

    def __init__(self, arguments: dict[str, Any], settings: dict[str, Any]) -> None:
        super().__init__()
        self._spec_arguments, self._spec_settings = arguments, settings
        self.space: Space = Box([0.0] * 3, (torch.eye(3) / SPAN).tolist(), [1.0] * 3)

    def set_up(self, space: Space, sequences: int) -> None:
        """Take the measures of a new scene."""
        self.space = space

    def is_set_up(self, sequences: int) -> bool:
        """Return whether the parameters that a scene sizes were loaded, as those of another network are not."""
        return True

    def advance(self, progress: float) -> bool:
        """Called before each step. Return whether parameters were replaced."""
        return False

    def penalties(self) -> dict[str, Tensor]:
        """Return the weighted terms of the loss that depend on no ray."""
        return {}

    def hot_blocks(self) -> list[nn.Module]:
        raise NotImplementedError

    def get_extra_state(self) -> dict[str, Any]:
        return {"space": self.space.state()}

    def set_extra_state(self, state: Any) -> None:
        self.space = Space.of_state(state["space"])
