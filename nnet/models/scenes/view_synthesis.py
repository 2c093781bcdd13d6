"""Fitting a radiance field to posed photographs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.datasets.scenes.scene import Bundle, RayDataset
from nnet.datasets.scenes.views import View, resized
from nnet.errors import UserError, one_of
from nnet.geometry.camera_rigs import Rig, turned_upright, upright_among
from nnet.geometry.cameras import Camera, from_opengl, rays_through
from nnet.geometry.spaces import Box
from nnet.models.model import Model
from nnet.models.scenes.lpips import LPIPS, VGG, lpips_on
from nnet.models.scenes.metrics import scores_of
from nnet.models.scenes.pictures import Picture, depth_picture, to_bytes
from nnet.models.scenes.rendering import Placement, Subject
from nnet.models.scenes.view_files import ScoredViews
from nnet.networks.scenes.base import Rays, Render, SceneNetwork, Sources
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Collate, Dataset, SumAndCount, device_of

log = logging.getLogger(__name__)

FLY_AROUND_FRAMES = 60
BY_GROUP = ("psnr", "psnr_fg", "iou", "lpips")  # the scores that are also averaged in a view's groups
MASK_MARGIN = 0.01  # a predicted mask is kept this far from 0 and 1


class RayBatch(NamedTuple):
    rays: Rays
    colour: Tensor  # [rays, 3], over black
    alpha: Tensor
    background: Tensor  # [rays, 3]
    sources: Sources | None = None


class ViewSynthesis(Model):
    """Fits a radiance field to posed photographs, by the squared error of the rendered colours.

    The main metric is `psnr`. `predict` takes views of a `Scene`, or 4 x 4 camera-to-world matrices as in
    transforms.json, and returns an `image`, a `mask`, a `depth` and a `surface_depth` for each.

    Args:
        network: `nnet.networks.RadianceGrid`, `nnet.networks.NeRF` or `nnet.networks.ImplicitScene`.
        mask_weight: The weight in the loss of the cross-entropy between the rendered opacity and an object's mask.
        random_background: Put a random colour behind each ray of a masked object, so that only the right opacity
            matches the photograph.
        lpips: Also score LPIPS. True downloads VGG-16 from Hugging Face; a text is another name there, or a folder.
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
    _takes_sources = False
    _shown_sequence = 0  # by a camera that names none
    _scored_views: ScoredViews | None = None  # while an evaluation saves them

    def __init__(
        self,
        network: SceneNetwork,
        *,
        mask_weight: float = 0.0,
        random_background: bool = False,
        lpips: bool | str = False,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        if not isinstance(network, SceneNetwork):
            raise UserError(
                f"the network is a {type(network).__name__}, which is not for scenes. "
                "Give a RadianceGrid, a NeRF or an ImplicitScene."
            )
        if network.takes_sources != self._takes_sources:
            raise UserError(
                "a network with ImageFeatures goes with FewViewSynthesis, and any other with ViewSynthesis."
            )
        self.network = network
        self.mask_weight = float(mask_weight)
        self.random_background = bool(random_background)
        self.lpips = lpips if isinstance(lpips, bool) else str(lpips)
        self.differentiates_twice |= network.differentiates_twice
        self.lr_ratios = {f"network.{part}": ratio for part, ratio in network.lr_ratios.items()}
        self._scene: dict[str, Any] = {"sequences": [], "background": [1.0] * 3, "masked": True, "fly_around": []}

    def get_extra_state(self) -> dict[str, Any]:
        return self._scene

    def set_extra_state(self, state: Any) -> None:
        self._scene = state

    def take_shapes(self, weights: Mapping[str, Any]) -> None:
        for name, parameter in list(self.named_parameters()):
            if name in weights and weights[name].shape != parameter.shape and self.network.may_resize(parameter):
                owner, _, own_name = name.rpartition(".")
                setattr(self.get_submodule(owner), own_name, nn.Parameter(parameter.new_zeros(weights[name].shape)))

    def _arguments_and_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings: dict[str, Any] = {"mask_weight": self.mask_weight, "random_background": self.random_background}
        return {}, settings | ({"lpips": self.lpips} if self.lpips else {})

    def _likely_faults(self) -> str:
        faults = ["too short a run", "wrong camera poses", "something that moves between the photographs"]
        if not self._scene["masked"]:
            faults.append("an object on a turntable, which needs its masks and masks=object")
        return "; ".join(faults)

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
                f"Choose it, as in sequence={sequences[0]}, or train nerf.py or srn.py with code_width=256."
            )
        space, background, masked, cameras = dataset.bounds()
        if self.network.needs_masks and not masked:
            raise UserError(
                f"this network's renderer needs the object's masks, and {dataset} has none. Put them into the images' "
                "alpha, or give mask files with masks=object. configs/scenes/grid.py needs none."
            )
        self.network.set_up(space, len(sequences))
        self._scene = {"sequences": sequences, "background": list(background), "masked": masked}
        self._keep_cameras(dataset, cameras)
        log.info("The scene is %s.", space.DESCRIPTION)

    def _keep_cameras(self, dataset: RayDataset, cameras: Sequence[Camera]) -> None:
        """Keep what renders and exports need, so that they can do without the photographs."""
        path = Rig(turned_upright(cameras)).fly_around(self.network.space, FLY_AROUND_FRAMES)
        self._scene = self._scene | {
            "fly_around": [camera.row().tolist() for camera in path],
            "cameras": [camera.row().tolist() for camera in cameras],
            "quarter_turns": dataset.quarter_turns,
            "to_file": dataset.capture.to_file.tolist(),
            "from_original": dataset.capture.from_original.tolist(),
        }

    def _follow_training_set(self, dataset: object) -> None:
        """Of several sequences, show the one that `sequence=` names."""
        known = self._scene["sequences"]
        if isinstance(dataset, RayDataset) and dataset.chosen_sequence and len(known) > 1:
            one_of("sequence", dataset.chosen_sequence, known)
            self._keep_cameras(dataset, dataset.bounds().cameras)
            self._shown_sequence = known.index(dataset.chosen_sequence)

    def check(self, dataset: Dataset) -> None:
        self._lpips()  # a download that fails should do so before any training

    def _lpips(self) -> LPIPS | None:
        return lpips_on(device_of(self), VGG if self.lpips is True else self.lpips) if self.lpips else None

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
        rays = Placement(np.array(self.network.space.origin)).rays(*rays_through(cameras, pixels))
        return self._ray_batch(rays, colours, sequences, drawn)

    def _ray_batch(self, rays: Tensor, colours: np.ndarray, sequences: np.ndarray, drawn: np.ndarray) -> RayBatch:
        dtype = next(self.parameters()).dtype
        origins, directions = rays.to(dtype).chunk(2, dim=1)
        rgba = torch.tensor(colours / 255, dtype=dtype)
        draws = torch.tensor(drawn, dtype=dtype)
        is_random = self.random_background and self._scene["masked"]
        background = draws[:, :3] if is_random else rgba.new_tensor([self._scene["background"]])
        inside = rgba[:, 3] >= 0.5 if self.network.needs_masks else None
        own = Rays(origins, directions, torch.from_numpy(sequences), draws[:, 3:], inside)
        return RayBatch(own, rgba[:, :3] * rgba[:, 3:], rgba[:, 3], background)

    def counts(self, batch: RayBatch | list[View]) -> dict[str, float]:
        if not isinstance(batch, RayBatch):
            return {}
        rays = len(batch.alpha)
        inside = int((batch.alpha >= 0.5).sum())
        per_ray = dict.fromkeys(("colour", "penalties", *self.network.ray_losses), rays)
        return per_ray | {"inside": inside, "outside": rays - inside}

    def losses(self, batch: RayBatch) -> dict[str, Tensor]:
        shared = None if batch.sources is None else self.network.shared_by_rays(batch.sources)
        renders = self.network(batch.rays._replace(shared=shared))
        truth = batch.colour + (1 - batch.alpha[:, None]) * batch.background
        images = torch.stack([each.colour + (1 - each.mask[:, None]) * batch.background for each in renders])
        losses = {"colour": (images - truth).square().sum() / 3}
        if self.mask_weight and self._scene["masked"]:
            terms = _mask_losses_of(renders, batch.alpha >= 0.5)
            losses |= {name: self.mask_weight * term for name, term in terms.items()}
        losses |= {name: each.sum() for name, each in renders[-1].losses.items()}
        if penalties := self.network.penalties():
            losses["penalties"] = len(truth) * torch.stack(list(penalties.values())).sum()
        return losses

    # Whole images.

    def _subject(self, view: View) -> Subject:
        sequences = self._scene["sequences"]
        if view.sequence and view.sequence not in sequences:
            raise UserError(
                f"{view.name} is of the sequence {view.sequence}, which the model does not know. Train on it."
            )
        network = self.network
        place = sequences.index(view.sequence) if view.sequence else self._shown_sequence
        placement = Placement(np.array(network.space.origin))
        return Subject(network, placement, place, network.shared_by_rays(None), network.rays_at_once)

    def _render(self, view: View) -> Picture:
        ours = self._subject(replace(view, rgba=None, depth=None, ignored=None, nearest=None)).render(view.camera)
        if isinstance(self.network.space, Box):
            return ours
        assert ours.depth is not None
        depth = ours.depth / np.maximum(ours.mask, 1e-6)
        return Picture(ours.over(self._scene["background"]), np.ones_like(depth), depth)

    def metrics(self, batch: list[View]) -> dict[str, SumAndCount]:
        if isinstance(batch, RayBatch) or not isinstance(batch[0], View):
            raise UserError("whole views are scored, and these are rays. Give the scene's validation or test.")
        scores: dict[str, list[float]] = {}
        for view in batch:
            for name, value in self._scores_of(view).items():
                scores.setdefault(name, []).extend([] if value is None else [value])
        return {name: (sum(values), len(values)) for name, values in scores.items()}

    def _scores_of(self, view: View) -> dict[str, float | None]:
        background = self._scene["background"]
        against = view, background, self._scene["masked"], self._lpips()
        ours = self._render(view)
        scores = scores_of(ours, *against)
        if view.nearest is not None:
            baseline = scores_of(Picture.of(resized(view.nearest, view.camera.size)), *against)
            scores |= {BASELINE + name: value for name, value in baseline.items()}
        if self._scored_views:
            known = {name: value for name, value in scores.items() if value is not None}
            self._scored_views.add(view.name, ours.over(background), known)
        for name in filter(scores.__contains__, (*BY_GROUP, *(BASELINE + name for name in BY_GROUP))):
            scores |= {f"{name}_{group}": scores[name] for group in view.groups}
        psnr = scores.get("psnr")
        return scores | {"loss_colour": None if psnr is None else 10 ** (-psnr / 10)}

    @contextmanager
    def _saving_samples(self, results: Path, name: str) -> Iterator[None]:
        with ScoredViews.in_folder(results / "views" / name) as self._scored_views:
            try:
                yield
            finally:
                self._scored_views = None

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

    def _upright(self, camera: Camera) -> Camera:
        """Turn a camera that is posed as the training images are stored, where EXIF has those turned."""
        if not (quarters := self._scene.get("quarter_turns")):
            return camera
        return upright_among([camera, camera.turned(quarters)], Rig([x.camera for x in self.fly_around()]).up)

    def _as_view(self, given: Any) -> View:
        if isinstance(given, View):
            return given
        lens = self.fly_around()[0].camera
        camera = posed(lens, given)
        return View("", replace(camera, rotation=self._upright(camera).rotation))

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        """An input is a view of a `Scene`, or a camera-to-world matrix as in transforms.json, for the scene's lens."""
        rows = []
        for given in inputs:
            picture = self._render(self._as_view(given))
            row = {"image": picture.over(self._scene["background"]).clip(0, 1), "mask": picture.mask}
            row |= {"depth": np.asarray(picture.depth), "surface_depth": picture.surface_depth}
            rows.append(row | ({} if picture.normal is None else {"normal": picture.normal}))
        return rows


def posed(lens: Camera, to_world: Any) -> Camera:
    """Return the lens at a camera-to-world matrix, as in transforms.json."""
    if np.shape(to_world) not in ((3, 4), (4, 4)):
        raise UserError("give a list of views of a Scene, or of 4 x 4 camera-to-world matrices.")
    rotation, position = from_opengl(np.asarray(to_world, dtype=float))
    return replace(lens, rotation=rotation, position=position)


def _mask_losses_of(renders: Sequence[Render], inside: Tensor) -> dict[str, Tensor]:
    """A logit needs no clamp, so a surface that is far from its mask is still pulled there."""
    logit = renders[-1].logit
    if logit is None:
        return mask_losses(torch.stack([each.mask for each in renders]), inside)
    entropies = functional.softplus(torch.where(inside, -logit, logit)) / 2
    return {"inside": (entropies * inside).sum(), "outside": (entropies * ~inside).sum()}


def mask_losses(masks: Tensor, inside: Tensor) -> dict[str, Tensor]:
    """Each has a count of its own, so the object weighs as much as its surroundings."""
    masks = masks.clamp(MASK_MARGIN, 1 - MASK_MARGIN)
    return {"inside": -(masks.log() * inside).sum() / 2, "outside": -((1 - masks).log() * ~inside).sum() / 2}
