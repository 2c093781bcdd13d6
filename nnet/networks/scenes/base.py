"""What goes into a network for scenes, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnet.architecture import HasArchitectureSpec
from nnet.geometry.spaces import Box, Space

# Half the longest side of a space, in a field's coordinates. It is that of the box around NeRF's synthetic objects.
SPAN = 1.5


class Rays(NamedTuple):
    origins: Tensor  # [rays, 3], measured from the space's origin
    directions: Tensor  # [rays, 3], of length 1
    sequences: Tensor  # [rays]: the index of each ray's sequence (one capture of one scene)
    draws: Tensor | None = None  # in training [rays, `draws`], uniform in [0, 1): all of a ray's randomness
    inside: Tensor | None = None  # [rays]: the true mask, in training, for a network that `needs_masks`
    shared: Any = None  # what `SceneNetwork.shared_by_rays` returned

    def only(self, places: Tensor) -> "Rays":
        *per_ray, shared = self
        return Rays._make([*(None if each is None else each.index_select(0, places) for each in per_ray), shared])


class Sources(NamedTuple):
    """The photographs from which a few-view network sees an object."""

    images: Tensor  # [views, 4, height, width]: the colour over black and the mask, padded on the right and below
    cameras: Tensor  # [views, a camera's row], with the padded size


class Render(NamedTuple):
    colour: Tensor  # [rays, 3], over black
    mask: Tensor  # [rays]: the opacity
    distance: Tensor  # [rays], weighted as the colour is
    normal: Tensor | None = None  # [rays, 3], of a surface, outside training
    logit: Tensor | None = None  # [rays]: of the mask, where the renderer has one
    losses: Mapping[str, Tensor] = {}  # the renderer's own weighted terms, each [rays]

    @staticmethod
    def joined(parts: Sequence["Render"], order: Tensor) -> "Render":
        """Put renders end to end, and take their rays in this order."""

        def join(values: Sequence[Any]) -> Any:
            if isinstance(values[0], Mapping):
                return {name: join([each[name] for each in values]) for name in values[0]}
            return None if values[0] is None else torch.cat(list(values)).index_select(0, order)

        return Render._make(map(join, zip(*parts, strict=True)))


class SceneNetwork(HasArchitectureSpec, nn.Module):
    """A field with its renderer. `forward(rays)` returns a `Render` per pass, the finest last."""

    draws: int  # random numbers per ray in training
    rays_at_once: int  # how many rays of an image are rendered in one chunk
    lr_ratios: Mapping[str, float] = {}  # factors on the learning rate, by the name of a submodule
    serves_sequences = False  # whether one network can learn several sequences
    takes_sources = False  # whether it renders from source photographs
    ray_losses: Sequence[str] = ()  # the names in `Render.losses`
    needs_masks = False
    differentiates_twice = False

    def __init__(self, arguments: dict[str, Any], settings: dict[str, Any]) -> None:
        super().__init__()
        self._spec_arguments = arguments
        self._spec_settings = settings
        self.space: Space = Box([0.0] * 3, (torch.eye(3) / SPAN).tolist(), [1.0] * 3)

    def set_up(self, space: Space, sequences: int) -> None:
        """Size the network for a new scene, with this space and this number of sequences."""
        self.space = space

    def is_set_up(self, sequences: int) -> bool:
        """Return whether the parameters whose sizes depend on the scene already have them, as after a checkpoint."""
        return True

    def may_resize(self, parameter: Tensor) -> bool:
        """Return whether a parameter of the model takes its shape from a checkpoint, as one that follows the scene."""
        return True

    def advance(self, progress: float) -> bool:
        """Take the finished fraction of the run, before each step. Return whether parameters were replaced."""
        return False

    def shared_by_rays(self, sources: Sources | None) -> Any:
        """Do once what all the rays of an image need, such as encoding its sources. The result is `Rays.shared`."""
        return None

    def signed_distances(self, points: Tensor, shared: Any) -> Tensor | None:
        """Map [points, 3], measured from the space's origin, to their distances from the surface, if there is one."""
        return None

    def penalties(self) -> dict[str, Tensor]:
        """Return the weighted terms of the loss that depend on no ray."""
        return {}

    def hot_blocks(self) -> list[nn.Module]:
        raise NotImplementedError

    def get_extra_state(self) -> dict[str, Any]:
        return {"space": self.space.state()}

    def set_extra_state(self, state: Any) -> None:
        self.space = Space.of_state(state["space"])
