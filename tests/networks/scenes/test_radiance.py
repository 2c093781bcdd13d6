"""The parts of a radiance field against Implicitron's outputs, and the grid's short cuts against plain rendering."""

import numpy as np
import pytest
import torch
from harness import close

import nnet
from nnet.geometry.spaces import Box, Contracted, Frustum
from nnet.models.scenes import metrics as image_metrics
from nnet.models.scenes.view_synthesis import mask_losses
from nnet.networks.scenes.base import Rays
from nnet.networks.scenes.compositing import composited, weights_of
from nnet.networks.scenes.harmonics import embedded
from nnet.networks.scenes.sampling import by_importance, stratified
from nnet.networks.scenes.voxels import VoxelGrid


def test_the_harmonic_embedding_is_implicitrons(theirs):
    z = theirs("harmonic")
    close(embedded(z["x"], 10), z["n10"], 1e-4)
    close(embedded(z["x"], 4)[:, :-3], z["n4_no_input"], 1e-4)


def test_both_passes_sample_as_implicitron_does(theirs):
    z = theirs("sampling")
    close(stratified(z["t"], z["u"]), z["t_stratified"], 1e-4)
    close(by_importance(z["t_stratified"], z["weights"], torch.linspace(0, 1, 12).expand(16, -1)), z["t_fine"], 1e-4)


@pytest.mark.parametrize(
    ("name", "background"), [("default", 0), ("white_open", 1), ("replicate_last", [0.2, 0.4, 0.6])]
)
def test_compositing_is_implicitrons(theirs, name, background):
    z = theirs("compositing")
    raw, lengths = z["raw_density"].requires_grad_(), z["t"].diff(dim=1)
    last = {"default": 1e10, "white_open": 0, "replicate_last": 1}[name] * lengths[:, -1:]
    weights = weights_of(raw.relu() * torch.cat([lengths, last], dim=1))
    colour, mask, depth, *_ = composited(weights, z["color"], z["t"])
    rgb = colour + (1 - mask[:, None]) * torch.tensor(background)
    close([weights, rgb, mask, depth], [z[f"{name}/{key}"] for key in ("weights", "rgb", "mask", "depth")], 1e-5)
    if name == "white_open":
        close(torch.autograd.grad(rgb.sum(), raw)[0], z["white_open/grad_raw_density"], 1e-5)


def test_nerf_gives_implicitrons_colours_with_its_weights(theirs):
    z, network = (
        theirs("nerf"),
        nnet.networks.NeRF(width=32, octaves=4, direction_octaves=2, samples=16, fine_samples=12),
    )
    names = {f"layers.{n}": f"xyz_encoder.mlp.{n}.0" for n in range(8)}
    names |= {
        "density": "density_layer",
        "features": "intermediate_linear",
        "hidden": "color_layer.0",
        "colour": "color_layer.2",
    }
    for part in ("coarse", "fine"):
        weights = {f"{own}.{x}": z[f"{part}_w/{name}.{x}"] for own, name in names.items() for x in ("weight", "bias")}
        getattr(network, part).load_state_dict(weights)
    points = z["origins"][:, None] + z["t"][:, :, None] * z["directions"][:, None]
    close(network.coarse(embedded(points, 4), z["directions"]), (z["raw_density"], z["color"]), 1e-4)
    coarse, fine = network.passes(Rays(z["origins"], z["directions"], torch.zeros(16)), z["t"])
    close([coarse.colour, *fine[:3]], [z[key] for key in ("rgb_coarse", "rgb_fine", "mask_fine", "depth_fine")], 1e-4)
    assert sum(parameter.numel() for parameter in nnet.networks.NeRF().fine.parameters()) == 595_844


@pytest.mark.parametrize("kind", ["full", "cp", "vm"])
def test_voxel_grids_are_implicitrons_before_and_after_upsampling(theirs, kind):
    z, grid = theirs("voxel_grids"), VoxelGrid(kind, 1)
    for name in grid.factors:
        key = ("vector_components_" + name, "matrix_components_" + name, "voxel_grid")[len(name) - 1]
        grid.factors[name] = z[f"{kind}/{key}"].movedim(0, -1).contiguous()
    points, basis = (
        ((z["points"] - z["translation"]) / z["extents"] * 2).T.float(),
        z.get(f"{kind}/basis_matrix", torch.eye(3)),
    )
    close(grid(points) @ basis, z[f"{kind}/out"], 5e-5)
    grid.resize([8, 9, 11])
    close(grid(points) @ basis, z[f"{kind}/out_upsampled"], 5e-5)


@pytest.mark.parametrize("kind", ["full", "cp", "vm"])
def test_a_grids_lookup_has_the_values_and_gradients_of_its_volume(kind):
    grid, points = VoxelGrid(kind, 3).double(), 2.4 * torch.rand(3, 200, dtype=torch.float64) - 1.2
    grid.initialise([4, 7, 5])
    volume = torch.nn.functional.grid_sample(
        grid.summed()[None, None], points.flip(0).T[None, None, None], align_corners=True
    )
    results = [
        (x, torch.autograd.grad(x.square().sum(), [*grid.parameters()]))
        for x in (grid(points).sum(dim=1), volume.flatten())
    ]
    close(*results, 1e-12)


def test_metrics_and_the_mask_loss_are_implicitrons(theirs):
    z = {key: value.numpy() for key, value in theirs("metrics").items()}
    image, ours = (z[key].transpose(1, 2, 0) for key in ("image", "pred_image"))
    inside, valid, mask = z["fg"][0] >= 0.5, z["valid"][0] > 0, z["pred_mask"][0]
    scores = {
        "eval/psnr_full_image": image_metrics.psnr(ours[valid], image[valid]),
        "eval/psnr_masked": image_metrics.psnr(ours[valid], (image * inside[:, :, None])[valid]),
        "eval/psnr_fg": image_metrics.psnr(ours[inside & valid], image[inside & valid]),
        "eval/iou": image_metrics.iou(mask[valid], inside[valid]),
        "eval/depth_abs_fg": image_metrics.depth_error(z["pred_depth"][0], z["depth"][0], inside),
    }
    terms = mask_losses(torch.from_numpy(mask[valid]), torch.from_numpy(inside[valid]))
    scores["loss/mask_bce"] = float(terms["inside"] / inside[valid].sum() + terms["outside"] / (~inside[valid]).sum())
    assert scores == pytest.approx({key: float(z[key]) for key in scores}, abs=1e-4)


def test_ssim_follows_its_definition_window_by_window():
    x = (generator := np.random.default_rng(0)).random((13, 12, 3))
    y, bell = (x + 0.2 * generator.random(x.shape)) / 1.2, np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    weights, values = np.outer(bell, bell).ravel(), []
    for row, column, channel in np.ndindex(3, 2, 3):
        pair = np.stack([each[row : row + 11, column : column + 11, channel].ravel() for each in (x, y)])
        (a, b), covariance = np.average(pair, axis=1, weights=weights), np.cov(pair, aweights=weights, ddof=0)
        values.append(
            (2 * a * b + 1e-4) * (2 * covariance[0, 1] + 9e-4) / (a * a + b * b + 1e-4) / (covariance.trace() + 9e-4)
        )
    assert image_metrics.ssim(x, y, np.ones((13, 12), dtype=bool)) == pytest.approx(np.mean(values))


AXES = {"origin": [0.0, 0.0, 0.0], "axes": np.eye(3).tolist(), "pixels": [30.0, 36.0, 40.0]}


@pytest.mark.parametrize("space", [Box(**AXES), Frustum(**AXES, far=20.0), Contracted(**AXES, near=0.1)], ids=type)
def test_skipping_empty_space_and_sampling_colours_gives_the_plain_integral(space):
    network = nnet.networks.RadianceGrid(factorisation="full", density_components=1, colour_components=3)
    network.set_up(space, 1)
    network.advance(1.0)
    cells = torch.stack(
        torch.meshgrid(*(torch.linspace(-1, 1, n) for n in network.field.density.resolution), indexing="ij"), -1
    )
    balls = [6 - 20 * (cells - torch.tensor(centre)).square().sum(-1) for centre in ([0.2, 0, -0.3], [-0.3, 0.1, 0.3])]
    network.field.density.factors["xyz"] = torch.maximum(*balls).clamp(max=3)[..., None]
    network.field.colour.factors["xyz"] = 8 * cells
    origins = torch.tensor([0, 0, 0 if isinstance(space, Frustum) else -2.5]).float().expand(300, 3)
    directions = torch.nn.functional.normalize(
        torch.tensor([0, 0, 1]) + (0.4 if isinstance(space, Frustum) else 0.2) * torch.randn(300, 3)
    )
    distances = space.distances(origins, directions, torch.linspace(0, 1, 1000))
    points, rays = space.points(origins, directions, distances), torch.arange(300)
    density = network.field.baked_density().at(points.flatten(1)).view(300, -1)
    weights = weights_of(density * torch.nn.functional.pad(points.diff().norm(dim=0), (0, 1)))
    colours = network.field.colours(points.flatten(1), directions, rays.repeat_interleave(1000)).view(300, -1, 3)
    plain, (quick,) = composited(weights, colours, distances), network(Rays(origins, directions, rays))
    assert (plain.mask > 0.9).sum() > 30 and (plain.mask < 0.1).sum() > 10
    close([quick.colour, quick.mask], [plain.colour, plain.mask], 0.1)  # a faint haze is skipped
    assert (quick.colour - plain.colour).abs().mean() < 0.01
    close(quick.distance[plain.mask > 0.99], plain.distance[plain.mask > 0.99], 0.05)
    many = Rays(origins, directions, rays).only(torch.arange(2**15) % 300)
    torch.set_num_threads(2)
    try:
        close(network(many)[0].colour[-300:], quick.colour[many.sequences[-300:]], 1e-5)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    drawn = [network(Rays(origins, directions, rays, torch.rand(300, 2)))[0].colour for _ in range(30)]
    close(torch.stack(drawn).mean(dim=0), quick.colour, 0.03)
