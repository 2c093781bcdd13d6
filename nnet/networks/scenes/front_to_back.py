"""Ray marching for whole images: the samples of marching.py, a segment at a time, until each ray is opaque.

Training takes all segments at once, which suits its few scattered rays. Most of those segments lie behind a surface.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nnet.geometry.constants import constant
from nnet.geometry.spaces import Space
from nnet.networks.precision import full_precision
from nnet.networks.scenes.base import Rays, Render
from nnet.networks.scenes.grid_field import Density, GridField
from nnet.networks.scenes.marching import (
    FAINT_FRACTION,
    MAX_COLOURS,
    MAX_THICKNESS,
    SAMPLES_PER_SEGMENT,
    THIN_OPACITY,
    is_occupied,
    occupancy,
    threshold_of,
)

SEGMENTS_AT_ONCE = 4  # after so many, the opaque rays are dropped
# A ray gets as many colours as in training. A coarse grid's differ more from sample to sample, and it gets more.
COARSE_SIDE = 64  # cells
MAX_COLOURS_IF_COARSE = 32
MIN_WEIGHT = 1e-4  # of a sample that gets a depth or a colour
MIN_RAYS_OF_THREAD = 2**14  # with fewer, threads would mostly wait for Python
COLOURS_AT_ONCE = 2**13  # their features then stay in a processor's cache


class Baked(NamedTuple):
    """What every ray of an image reads."""

    density: Density
    threshold: Tensor
    occupied: Tensor

    @classmethod
    def of(cls, field: GridField, min_density: float) -> "Baked":
        with full_precision(next(field.parameters())):
            density = field.baked_density()
        threshold = threshold_of(density, min_density)
        return cls(density, threshold, occupancy(density, threshold))


class Visible(NamedTuple):
    """The samples that add to their rays, in any order."""

    rays: Tensor
    places: Tensor  # [4, samples]: the point in the cube, and the distance in the world
    light: Tensor  # the transmittance of the ray up to the sample
    weights: Tensor


def _segments(baked: Baked, space: Space, rays: Rays, thickness: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the rays whose next segment is occupied and not hidden by `thickness`, and its two ends, [4, rays]."""
    resolution = list(baked.density.cells.shape)
    count = math.ceil(space.samples_across(resolution) / SAMPLES_PER_SEGMENT)
    fractions = constant(torch.linspace(0, 1, count + 1), thickness)
    all_distances = space.distances(rays.origins, rays.directions, fractions)
    all_lines = space.lines(rays.origins, rays.directions)
    for first in range(0, count, SEGMENTS_AT_ONCE):
        live = (thickness < MAX_THICKNESS).nonzero()[:, 0]
        if not len(live):
            return
        distances = _columns(all_distances[:, first : first + SEGMENTS_AT_ONCE + 1].T, live)
        knots = space.points_on(_columns(all_lines, live)[:, None], distances)
        found = is_occupied(baked.occupied, resolution, knots[:, 1:].lerp(knots[:, :-1], 0.5))
        knots = torch.cat([knots, distances[None]])
        for number, occupied in enumerate(found):
            chosen = occupied.nonzero()[:, 0]
            ray = live.index_select(0, chosen)
            if number:
                shown = (thickness.index_select(0, ray) < MAX_THICKNESS).nonzero()[:, 0]
                chosen, ray = chosen.index_select(0, shown), ray.index_select(0, shown)
            if len(chosen):
                yield ray, _columns(knots[:, number], chosen), _columns(knots[:, number + 1], chosen)


def _columns(table: Tensor, chosen: Tensor) -> Tensor:
    """On a CPU, `table[:, chosen]` takes several times as long."""
    return table.gather(1, chosen.expand(len(table), -1))


def _visible(baked: Baked, space: Space, rays: Rays) -> tuple[list[Visible], Tensor]:
    """Return the samples, and each ray's opacity."""
    thickness = rays.origins.new_zeros(len(rays.origins))
    middles = constant(torch.arange(SAMPLES_PER_SEGMENT) + 0.5, thickness)[:, None]
    found = []
    faint = float(baked.threshold) * FAINT_FRACTION
    running_sum = constant(torch.ones(SAMPLES_PER_SEGMENT + 1, SAMPLES_PER_SEGMENT).tril(-1), thickness)
    for ray, start, end in _segments(baked, space, rays, thickness):
        step = (end - start) / SAMPLES_PER_SEGMENT
        places = torch.addcmul(start[:, None], step[:, None], middles).flatten(1)
        values = baked.density.at(places[:3], SAMPLES_PER_SEGMENT).view(SAMPLES_PER_SEGMENT, -1)
        own = functional.threshold(values, faint, 0) * step[:3].square().sum(dim=0).sqrt()
        before = torch.addmm(thickness.index_select(0, ray), running_sum, own)
        thickness.index_copy_(0, ray, before[-1])
        light = before.neg_().exp_()
        weights = (light[:-1] - light[1:]).flatten()
        kept = (weights > MIN_WEIGHT).nonzero()[:, 0]
        per_sample = ray.repeat(SAMPLES_PER_SEGMENT), light[:-1].flatten(), weights
        ray, light, weights = (each.index_select(0, kept) for each in per_sample)
        found.append(Visible(ray, _columns(places, kept), light, weights))
    return found, 1 - (-thickness).exp()


def render_image(field: GridField, baked: Baked, space: Space, rays: Rays) -> Render:
    """On a CPU, threads take a part of the rays each. Most operations here are too small for torch to divide."""
    threads = torch.get_num_threads()
    order = torch.arange(len(rays.origins), device=rays.origins.device)
    parts = min(threads, len(order) // MIN_RAYS_OF_THREAD) if order.is_cpu else 1
    if parts < 2:
        return _render(field, baked, space, rays)
    try:
        with ThreadPoolExecutor(parts, initializer=torch.set_num_threads, initargs=(threads // parts,)) as pool:
            renders = list(pool.map(partial(_render, field, baked, space), map(rays.only, order.chunk(parts))))
    finally:
        torch.set_num_threads(threads)
    return Render.joined(renders, order)


@torch.no_grad()
def _render(field: GridField, baked: Baked, space: Space, rays: Rays) -> Render:
    with full_precision(rays.origins):
        parts, mask = _visible(baked, space, rays)
    if not parts:
        return Render(torch.zeros_like(rays.origins), mask, mask)
    samples = Visible(*(torch.cat(each, dim=-1) for each in zip(*parts, strict=True)))
    distance = torch.zeros_like(mask).scatter_add_(0, samples.rays, samples.weights * samples.places[3])

    # Systematic sampling: a sample is taken if one of evenly spaced marks falls within its weight.
    most = MAX_COLOURS if max(baked.density.cells.shape) > COARSE_SIDE else MAX_COLOURS_IF_COARSE
    marks = (most / mask.clamp(min=THIN_OPACITY)).index_select(0, samples.rays)
    passed = (1 - samples.light) * marks + 0.5
    taken = ((passed + samples.weights * marks).floor() > passed.floor()).nonzero()[:, 0]
    shares = torch.maximum(samples.weights, 1 / marks)  # a weight over its chance to be taken
    sums = mask.new_zeros(4, len(mask))
    of_directions = field.decoder.of_directions(rays.directions)
    for some in taken.split(COLOURS_AT_ONCE):
        ray, share = samples.rays.index_select(0, some), shares.index_select(0, some)
        products = field.colour.products_at(_columns(samples.places[:3], some))
        colours = field.decoder.colour_rows(products, of_directions.index_select(0, ray))
        sums.scatter_add_(1, ray.expand(4, -1), torch.cat([colours * share, share[None]]))
    # Their weighted mean, or grey if none was taken, at the opacity of all the samples.
    return Render(((sums[:3] + 0.5e-6) * (mask / (sums[3] + 1e-6))).T, mask, distance)
