"""Rendering an unseen object from a few photographs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnet.datasets.scenes.category import EpisodeDataset, TargetDataset, TrainingEpisode
from nnet.datasets.scenes.sources import MAX_SOURCES, as_sources
from nnet.datasets.scenes.views import Sizing, View
from nnet.errors import UserError
from nnet.geometry.camera_rigs import orbit
from nnet.geometry.cameras import rays_through
from nnet.models.scenes.framing import centre_of, distance_of, radius_seen
from nnet.models.scenes.pictures import Picture
from nnet.models.scenes.rendering import Placement, Subject
from nnet.models.scenes.view_synthesis import BY_GROUP, RayBatch, ViewSynthesis, posed
from nnet.networks.scenes.base import SPAN, Sources
from nnet.training.collate import map_tensors
from nnet.training.display import Display
from nnet.training.distributed.context import sum_by_key
from nnet.training.protocol import Collate, Dataset
from nnet.training.seeding import generators_restored, seed_host

SURVEYED = 64  # training samples, to learn how large objects are
MARGIN = 1.05  # on an object's radius


class FewViewSynthesis(ViewSynthesis):
    """Learns to render an unseen object of a `Category` from a few photographs of it.

    A target gives the network only its camera. The metrics are those of `ViewSynthesis`, and `psnr` is also given by
    the number of sources. `predict` takes views of a `Category`, or dicts of a `camera` and its `sources`.

    Args:
        network: An `ImplicitScene` with `ImageFeatures`.
        mask_weight: As for `ViewSynthesis`.
        random_background: As for `ViewSynthesis`.
        lpips: As for `ViewSynthesis`.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "few_view_synthesis"
    baseline = "the source view taken nearest"
    _takes_sources = True

    def _likely_faults(self) -> str:
        return "too short a run; too few training objects, or ones unlike these; wrong cameras or masks"

    def _metrics_lack_own_losses(self) -> bool:
        return self._losses_function is not FewViewSynthesis.losses

    # Training.

    def prepare(self, dataset: Dataset) -> None:
        if not isinstance(dataset, EpisodeDataset):
            raise UserError(f"the training set is a {type(dataset).__name__}. Give nnet.datasets.Category().training.")
        if "extent" not in self._scene:  # loaded weights stay
            self.network.set_up(self.network.space, 1)
        with generators_restored():
            seed_host(0)
            episodes = [dataset[index] for index in range(SURVEYED)]
        extents = []
        for target in map(TrainingEpisode.target, episodes):
            centre = _centre(target)
            extents.append(radius_seen([target, *target.sources], centre) / distance_of(target.sources, centre))
        extent = float(np.quantile(extents, 0.95))
        if not extent > 0:
            raise UserError(f"the masks of {dataset} are empty. Make the objects white in them.")
        learned = {"extent": extent, "background": list(dataset.background), "sizing": asdict(dataset.sizing)}
        self._scene = self._scene | learned

    def _follow_training_set(self, dataset: object) -> None:
        if isinstance(dataset, EpisodeDataset):
            self._scene = self._scene | {"sizing": asdict(dataset.sizing)}

    def _display(self) -> Display:
        """Only the PSNR is shown by group. The JSON files have the other scores too."""
        groups = [
            "1_source",
            *(f"{n}_sources" for n in range(2, MAX_SOURCES + 1)),
            "seen_sequences",
            "unseen_sequences",
        ]
        hidden = {f"{name}_{group}" for name in BY_GROUP if name != "psnr" for group in groups}
        return Display({**self.units, **{f"psnr_{group}": "dB" for group in groups}}, hidden=hidden)

    def check(self, dataset: Dataset) -> None:
        super().check(dataset)
        if not (isinstance(dataset, TargetDataset) or dataset[0].sources):
            raise UserError(f"the views of {dataset} have no sources. Give a set of nnet.datasets.Category.")

    def preprocess(self, sample: TrainingEpisode | View) -> Any:  # type: ignore[override]
        if isinstance(sample, View):
            return sample
        target = sample.target()
        assert target.rgba is not None
        placement = self._placement_of(target)
        pixels = torch.randint(target.rgba.size // 4, (sample.rays,)).numpy()
        rays = placement.rays(*rays_through(target.camera.row()[None], pixels))
        draws = torch.rand(sample.rays, 3 + self.network.draws).numpy()
        batch = self._ray_batch(rays, target.rgba.reshape(-1, 4)[pixels], np.zeros(sample.rays, dtype=int), draws)
        return batch._replace(sources=self._as_tensors(target.sources, placement))

    def collate(self, samples: list[Any], collate_fn: Collate | None) -> list[Any]:
        return samples

    def counts(self, batch: list[Any]) -> dict[str, float]:  # type: ignore[override]
        return sum_by_key(map(super().counts, batch))

    def losses(self, batch: list[RayBatch]) -> dict[str, Tensor]:  # type: ignore[override]
        return sum_by_key(map(super().losses, batch))

    # An object from its sources.

    def _trained(self, name: str) -> Any:
        if name not in self._scene:
            raise UserError("this model has not seen a category. Train it first, or load a checkpoint.")
        return self._scene[name]

    def _placement_of(self, target: View) -> Placement:
        """One view does not show how deep its object is, so it gets at least the room that training objects needed."""
        sources = target.sources
        centre = _centre(target)
        radius = max(self._trained("extent") * distance_of(sources, centre), radius_seen(sources, centre))
        return Placement(centre, MARGIN * radius / SPAN)

    def _as_tensors(self, sources: Sequence[View], placement: Placement) -> Sources:
        width, height = np.max([view.camera.size for view in sources], axis=0).tolist()
        images = np.zeros((len(sources), height, width, 4), dtype=np.float32)
        rows = []
        for image, view in zip(images, sources, strict=True):
            picture = Picture.of(view)
            image[: view.camera.size[1], : view.camera.size[0]] = np.dstack([picture.colour, picture.mask])
            position = (view.camera.position - placement.origin) / placement.unit
            rows.append(replace(view.camera, position=position, size=(width, height)).row())
        dtype = next(self.parameters()).dtype
        return Sources(
            torch.from_numpy(images).permute(0, 3, 1, 2).to(dtype), torch.tensor(np.array(rows), dtype=dtype)
        )

    def _subject(self, view: View) -> Subject:
        if not view.sources:
            raise UserError(f"{view.name} has no sources. Give a dict of a 'camera' and its 'sources'.")
        placement = self._placement_of(view)
        device = next(self.parameters()).device
        sources = map_tensors(lambda each: each.to(device), self._as_tensors(view.sources, placement))
        rays_at_once = self.network.rays_at_once // len(view.sources) + 1
        return Subject(self.network, placement, 0, self.network.shared_by_rays(sources), rays_at_once)

    @property
    def _sizing(self) -> Sizing:
        return Sizing(**self._trained("sizing"))

    def _around(self, sources: Sequence[View], frames: int, elevations: Sequence[float] = ()) -> list[View]:
        """Return views on a circle around the object, or on one at each of these angles above the horizon."""
        first, *others = (view.camera for view in sources)
        if self._sizing.crop:  # it fits the object from one side only
            first = replace(first, size=(max(first.size),) * 2)
        path = orbit([first, *others], centre_of(sources), frames, elevations)
        return [View(f"camera {number}", camera, sources=tuple(sources)) for number, camera in enumerate(path)]

    def fly_around(self) -> list[View]:
        raise UserError("a few-view model renders from source photographs. Name their folder with --input.")

    def _as_view(self, given: Any) -> View:
        if isinstance(given, View):
            return given
        if not isinstance(given, Mapping) or given.keys() != {"camera", "sources"}:
            raise UserError("give a list of views of a Category, or of dicts of a 'camera' and its 'sources'.")
        sources, lens, _ = as_sources(given["sources"], self._sizing)
        camera = given["camera"].camera if isinstance(given["camera"], View) else posed(lens, given["camera"])
        return View("", camera, sources=tuple(sources))


def _centre(target: View) -> np.ndarray:
    return centre_of(target.sources) if target.centre is None else target.centre
