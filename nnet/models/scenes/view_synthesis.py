"""Fitting a radiance field to posed photographs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nnet.datasets.scenes.scene import Bundle, RayDataset
from nnet.datasets.scenes.views import View, resized
from nnet.errors import UserError
from nnet.geometry.camera_rigs import Rig
from nnet.geometry.cameras import Camera, from_opengl, rays_through
from nnet.geometry.constants import constant
from nnet.geometry.spaces import Box
from nnet.models.model import Model
from nnet.models.scenes.metrics import scores_of
from nnet.models.scenes.pictures import Picture, depth_picture, to_bytes
from nnet.networks.scenes.base import Rays, SceneNetwork
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Collate, Dataset, SumAndCount

log = logging.getLogger(__name__)

FLY_AROUND_FRAMES = 60
MASK_MARGIN = 0.01  # a predicted mask is kept this far from 0 and 1


class RayBatch(NamedTuple):
    rays: Rays
    colour: Tensor  # [rays, 3], over black
    alpha: Tensor
    background: Tensor  # [rays, 3]


class ViewSynthesis(Model):
    """Fits a radiance field to posed photographs, by the squared error of the rendered colours.

    The main metric is `psnr`. `predict` takes views of a `Scene`, or 4 x 4 camera-to-world matrices as in
    transforms.json, and returns an `image`, a `mask` and a `depth` map for each.

    Args:
        network: `nnet.networks.RadianceGrid` or `nnet.networks.NeRF`.
        mask_weight: The weight in the loss of the cross-entropy between the rendered opacity and an object's mask.
        random_background: Put a random colour behind each ray of a masked object, so that only the right opacity
            matches the photograph.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "view_synthesis"
    _domain = "scenes"
    _scores_with_losses = False  # validation has whole views, and `losses` takes rays
    _spec_parts = ("network",)
    main_metric = "psnr"
    higher_is_better = True
    units: Mapping[str, str] = {"psnr": "dB", "psnr_masked": "dB", "psnr_fg": "dB"}
    baseline = "the training view taken nearest"

    def __init__(
        self, network: SceneNetwork, *, mask_weight: float = 0.0, random_background: bool = False, **training: Any
    ) -> None:
        super().__init__(**training)
        if not isinstance(network, SceneNetwork):
            raise UserError(
                f"the network is a {type(network).__name__}, which is not for scenes. Give a RadianceGrid or a NeRF."
            )
        self.network = network
        self.mask_weight = float(mask_weight)
        self.random_background = bool(random_background)
        self.lr_ratios = {f"network.{part}": ratio for part, ratio in network.lr_ratios.items()}
        self._scene: dict[str, Any] = {"sequences": [], "background": [1.0] * 3, "masked": True, "fly_around": []}

    def get_extra_state(self) -> dict[str, Any]:
        return self._scene

    def set_extra_state(self, state: Any) -> None:
        self._scene = state

    def take_shapes(self, weights: Mapping[str, Any]) -> None:
        for name, parameter in list(self.named_parameters()):
            if name in weights and weights[name].shape != parameter.shape:
                owner, _, own_name = name.rpartition(".")
                setattr(self.get_submodule(owner), own_name, nn.Parameter(parameter.new_zeros(weights[name].shape)))

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"mask_weight": self.mask_weight, "random_background": self.random_background}

    def hot_blocks(self) -> Sequence[nn.Module]:
        return self.network.hot_blocks()

    # Training.

    def prepare(self, dataset: Dataset) -> None:
        if not isinstance(dataset, RayDataset):
            raise UserError(f"the training set is a {type(dataset).__name__}. Give nnet.datasets.Scene(data).training.")
        known = self._scene["sequences"]
        sequences = dataset.sequences
        if known and self.network.is_set_up(len(known)):  # loaded weights only make sense in their own space
            if known != sequences and max(len(known), len(sequences)) > 1:
                raise UserError(
                    f"{dataset} has other sequences than the loaded weights were trained on. "
                    "Give the same ones, or start without those weights."
                )
            return
        if len(sequences) > 1 and not self.network.serves_sequences:
            raise UserError(
                f"{dataset} has {len(sequences)} sequences, and this network learns one. "
                f"Choose it, as in sequence={sequences[0]}, or train configs/scenes/nerf.py with code_width=256."
            )
        space, background, masked, cameras = dataset.bounds()
        self.network.set_up(space, len(sequences))
        path = [camera.row().tolist() for camera in Rig(cameras).fly_around(space, FLY_AROUND_FRAMES)]
        self._scene = {"sequences": sequences, "background": list(background), "masked": masked, "fly_around": path}
        log.info("The scene is %s.", space.DESCRIPTION)

    def before_step(self) -> bool:
        return self.network.advance(self.progress)

    def preprocess(self, sample: Bundle | View) -> Any:
        if isinstance(sample, View):
            return sample
        # Drawn with the sample, a ray's random numbers are the same on whichever process it lands.
        return *sample, torch.rand(len(sample.pixels), 3 + self.network.draws).numpy()

    def collate(self, samples: list[Any], collate_fn: Collate | None) -> RayBatch | list[View]:
        if isinstance(samples[0], View):
            return samples
        cameras, pixels, colours, sequences, drawn = map(np.concatenate, zip(*samples, strict=True))
        dtype = next(self.parameters()).dtype
        origins, directions = self._centred(*rays_through(cameras, pixels)).to(dtype).chunk(2, dim=1)
        rgba = torch.tensor(colours / 255, dtype=dtype)
        draws = torch.tensor(drawn, dtype=dtype)
        is_random = self.random_background and self._scene["masked"]
        background = draws[:, :3] if is_random else rgba.new_tensor([self._scene["background"]])
        rays = Rays(origins, directions, torch.from_numpy(sequences), draws[:, 3:])
        return RayBatch(rays, rgba[:, :3] * rgba[:, 3:], rgba[:, 3], background)

    def _centred(self, origins: np.ndarray, directions: np.ndarray) -> Tensor:
        """In float64, as float32 cannot hold the coordinates of a map."""
        return torch.from_numpy(np.hstack([origins - self.network.space.origin, directions]))

    def counts(self, batch: RayBatch | list[View]) -> dict[str, float]:
        if not isinstance(batch, RayBatch):
            return {}
        rays = len(batch.alpha)
        inside = int((batch.alpha >= 0.5).sum())
        return {"colour": rays, "penalties": rays, "inside": inside, "outside": rays - inside}

    def losses(self, batch: RayBatch) -> dict[str, Tensor]:
        renders = self.network(batch.rays)
        truth = batch.colour + (1 - batch.alpha[:, None]) * batch.background
        images = torch.stack([each.colour + (1 - each.mask[:, None]) * batch.background for each in renders])
        losses = {"colour": (images - truth).square().sum() / 3}
        if self.mask_weight and self._scene["masked"]:
            terms = mask_losses(torch.stack([each.mask for each in renders]), batch.alpha >= 0.5)
            losses |= {name: self.mask_weight * term for name, term in terms.items()}
        if penalties := self.network.penalties():
            losses["penalties"] = len(truth) * torch.stack(list(penalties.values())).sum()
        return losses

    # Whole images.

    def _render(self, view: View) -> Picture:
        sequences = self._scene["sequences"]
        like = next(self.parameters())
        if view.sequence and view.sequence not in sequences:
            raise UserError(
                f"{view.name} is of the sequence {view.sequence}, which the model does not know. Train on it."
            )
        origins, directions = view.camera.rays()
        place = sequences.index(view.sequence) if view.sequence else 0
        parts = []
        for chunk in constant(self._centred(origins, directions), like).split(self.network.rays_at_once):
            rays = Rays(chunk[:, :3], chunk[:, 3:], torch.full([len(chunk)], place, device=like.device))
            parts.append(torch.column_stack(self.network(rays)[-1]))
        planes = torch.cat(parts).numpy(force=True).reshape(*view.camera.size[::-1], 5)
        depth = planes[:, :, 4] * (directions @ view.camera.forward).reshape(planes.shape[:2]).astype(planes.dtype)
        ours = Picture(planes[:, :, :3], planes[:, :, 3].clip(0, 1), depth)
        if isinstance(self.network.space, Box):
            return ours
        return Picture(ours.over(self._scene["background"]), np.ones_like(depth), depth / np.maximum(ours.mask, 1e-6))

    def metrics(self, batch: list[View]) -> dict[str, SumAndCount]:
        if isinstance(batch, RayBatch):
            raise UserError("whole views are scored, and these are rays. Give the scene's validation or test.")
        scores: dict[str, list[float]] = {}
        for view in batch:
            against = Picture.of(view), self._scene["background"], self._scene["masked"]
            own = scores_of(self._render(view), *against)
            own["loss_colour"] = 10 ** (-(own["psnr"] or 0) / 10)
            if view.nearest is not None:
                baseline = scores_of(Picture.of(resized(view.nearest, view.camera.size)), *against)
                own |= {BASELINE + name: value for name, value in baseline.items()}
            for name, value in own.items():
                scores.setdefault(name, []).extend([] if value is None else [value])
        return {name: (sum(values), len(values)) for name, values in scores.items()}

    def pictures(self, dataset: Dataset) -> dict[str, np.ndarray]:
        sample = dataset[0]
        ours = self._render(sample)
        background = self._scene["background"]
        assert ours.depth is not None
        panels = [to_bytes(each.over(background)) for each in (ours, Picture.of(sample))]
        return {"render_truth_depth": np.hstack([*panels, depth_picture(ours.depth, ours.mask)])}

    # Predicting.

    def fly_around(self) -> list[View]:
        if not self._scene["fly_around"]:
            raise UserError("this model has not seen a scene. Train it first, or load a checkpoint.")
        return [View(f"camera {n}", Camera.of_row(np.array(row))) for n, row in enumerate(self._scene["fly_around"])]

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        """An input is a view of a `Scene`, or a camera-to-world matrix as in transforms.json, for the scene's lens."""
        rows = []
        for given in inputs:
            if not isinstance(given, View):
                if np.shape(given) not in ((3, 4), (4, 4)):
                    raise UserError("give a list of views of a Scene, or of 4 x 4 camera-to-world matrices.")
                rotation, position = from_opengl(np.asarray(given, dtype=float))
                given = View("", replace(self.fly_around()[0].camera, rotation=rotation, position=position))
            picture = self._render(given)
            image = picture.over(self._scene["background"]).clip(0, 1)
            rows.append({"image": image, "mask": picture.mask, "depth": picture.depth})
        return rows


def mask_losses(masks: Tensor, inside: Tensor) -> dict[str, Tensor]:
    """Each has a count of its own, so the object weighs as much as its surroundings."""
    masks = masks.clamp(MASK_MARGIN, 1 - MASK_MARGIN)
    return {"inside": -(masks.log() * inside).sum() / 2, "outside": -((1 - masks).log() * ~inside).sum() / 2}
