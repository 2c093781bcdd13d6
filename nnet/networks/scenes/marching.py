"""Ray marching for training, which skips empty space.

A ray is cut into segments. Those in empty blocks of an occupancy grid are skipped, then the samples that are nearly
transparent or hidden, and of the rest only a few get a colour. Each of these three choices waits for the device, which
alone knows how many are left.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nnet.geometry.constants import constant
from nnet.geometry.spaces import Space
from nnet.networks.precision import full_precision
from nnet.networks.scenes.base import Rays, Render
from nnet.networks.scenes.compositing import per_ray, sums_before
from nnet.networks.scenes.grid_field import Density, GridField

SAMPLES_PER_SEGMENT = 4  # each is about a cell long or less
BLOCK = 2  # cells along the side of a block of the occupancy grid
MAX_THICKNESS = -math.log(2e-3)  # samples behind this optical thickness are hidden
MAX_COLOURS = 8  # the most samples of a ray that get a colour
# In an occupied block, samples count down to this fraction of the minimum density, so that a surface can move.
FAINT_FRACTION = 0.3
THIN_OPACITY = 0.25  # a ray with less opacity gets fewer colours


class Samples(NamedTuple):
    """The samples of all rays, packed into one list in the order of the rays."""

    rays: Tensor
    points: Tensor  # [3, samples], in the cube
    lengths: Tensor  # in the cube
    distances: Tensor  # in the world

    def only(self, places: Tensor) -> "Samples":
        return Samples(*(each[..., places] if each.ndim > 1 else each.index_select(0, places) for each in self))


def occupancy(density: Density, min_density: Tensor) -> Tensor:
    """Return the blocks with at least that density, and their neighbours."""
    occupied = density.above(min_density)
    for axis in range(3):
        size = occupied.shape[axis]
        last = occupied.narrow(axis, size - 1, 1)
        padded = torch.cat([occupied, last], dim=axis) if size % BLOCK else occupied
        first, second = padded.unflatten(axis, (-1, BLOCK)).unbind(axis + 1)
        blocks = first | second
        occupied = blocks.clone()
        inner = blocks.shape[axis] - 1
        occupied.narrow(axis, 1, inner).bitwise_or_(blocks.narrow(axis, 0, inner))
        occupied.narrow(axis, 0, inner).bitwise_or_(blocks.narrow(axis, 1, inner))
    return occupied


def is_occupied(occupied: Tensor, resolution: list[int], points: Tensor) -> Tensor:
    """Look up points, [3, a, b], which are overwritten. `resolution` is that of the cells."""
    found = points.abs().amax(dim=0) < 1
    half = (constant(resolution, points)[:, None, None] - 1) / 2 / BLOCK
    x, y, z = points.clamp_(-1, 1).mul_(half).add_(half + 0.5 / BLOCK).int()
    blocks = z.add(y, alpha=occupied.shape[2]).add_(x, alpha=occupied[0].numel())
    return found & occupied.flatten().index_select(0, blocks.flatten()).view(blocks.shape)


def threshold_of(density: Density, min_density: float) -> Tensor:
    """What is skipped gets no gradient, so a faint field needs a lower threshold, or it would stay blank."""
    mean = density.mean().double()
    return torch.where(mean < min_density, mean, min_density)


def _candidates(space: Space, rays: Rays, density: Density, min_density: Tensor) -> Samples:
    """Return evenly spaced samples in those segments of the rays whose middle is in an occupied block."""
    resolution = list(density.cells.shape)
    like = rays.origins
    segments = math.ceil(space.samples_across(resolution) / SAMPLES_PER_SEGMENT)
    distances = space.distances(like, rays.directions, constant(torch.linspace(0, 1, segments + 1), like))
    knots = space.points(like, rays.directions, distances)
    middles = knots[:, :, 1:].lerp(knots[:, :, :-1], 0.5)
    ray, segment = is_occupied(occupancy(density, min_density), resolution, middles).nonzero().T
    knots = torch.cat([knots, distances[None]]).flatten(1)
    first = ray * (segments + 1) + segment
    start = knots.gather(1, first.expand(4, -1))
    step = (knots.gather(1, (first + 1).expand(4, -1)) - start) / SAMPLES_PER_SEGMENT
    assert rays.draws is not None
    jitter = rays.draws[:, 0].index_select(0, ray)
    steps = [torch.addcmul(start, step, jitter + number) for number in range(SAMPLES_PER_SEGMENT)]
    places = torch.stack(steps, dim=2).flatten(1)
    lengths = step[:3].square().sum(dim=0).sqrt()
    ray, lengths = (each[:, None].expand(-1, SAMPLES_PER_SEGMENT).flatten() for each in (ray, lengths))
    return Samples(ray, places[:3], lengths, places[3])


def march(field: GridField, space: Space, rays: Rays, min_density: float) -> Render:
    """Render rays, skipping the space whose density is below `min_density`."""
    assert rays.draws is not None
    count = len(rays.origins)
    with full_precision(rays.origins):
        density = field.baked_density()
        threshold = threshold_of(density, min_density)
        with torch.no_grad():
            samples = _candidates(space, rays, density, threshold)
            values = density.at(samples.points, SAMPLES_PER_SEGMENT)
            visible = sums_before(values * samples.lengths, samples.rays, count) < MAX_THICKNESS
            samples = samples.only((visible & (values > threshold * FAINT_FRACTION)).nonzero()[:, 0])
        thickness = density.at(samples.points) * samples.lengths
        weights = -torch.expm1(-thickness) * torch.exp(-sums_before(thickness, samples.rays, count))
        mask = per_ray(weights, samples.rays, count)
        with torch.no_grad():
            # Systematic sampling: a sample is taken if one of evenly spaced marks falls within its weight.
            offset = rays.draws[:, 1].index_select(0, samples.rays)
            scaled = weights * (MAX_COLOURS / mask.clamp(min=THIN_OPACITY)).index_select(0, samples.rays)
            passed = sums_before(scaled, samples.rays, count) + offset
            taken = ((passed + scaled).floor() > passed.floor()).nonzero()[:, 0]
            chances = scaled.index_select(0, taken).clamp(max=1)
            coloured = samples.only(taken)
        shares = weights.index_select(0, taken) / chances
    colours = functional.pad(field.colours(coloured.points, rays.directions, coloured.rays), (0, 1), value=1)
    sums = per_ray(colours * shares[:, None], coloured.rays, count)
    # Their weighted mean, or grey if none was taken, at the opacity of all the samples.
    colour = (sums[:, :3] + 0.5e-6) * (mask / (sums[:, 3] + 1e-6))[:, None]
    return Render(colour, mask, per_ray(weights * samples.distances, samples.rays, count))
