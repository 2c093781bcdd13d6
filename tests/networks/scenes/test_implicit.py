"""Fields, renderers and view pooling against Implicitron's outputs and against geometry."""

import numpy as np
import pytest
import torch
from harness import close

import nnet
from nnet.datasets.scenes.co3d import camera_of
from nnet.geometry.cameras import Camera, looking_at
from nnet.geometry.spaces import Box
from nnet.networks import (
    IDRField,
    ImageFeatures,
    ImplicitScene,
    LSTMMarcher,
    NeRFField,
    NeRFormerField,
    Query,
    SphereTracer,
    SRNField,
    VolumeRenderer,
)
from nnet.networks.scenes.base import Rays, Sources
from nnet.networks.scenes.field import ConditionedField, with_gradient
from nnet.networks.scenes.image_features import FeatureMaps, angle_weights, pool, sample_views

UNIT_SPHERE = Box([0.0] * 3, (np.eye(3) * 3**0.5).tolist(), [1.0] * 3)  # the box whose corners lie on it


def load(module, arrays, prefix, **renamed):
    def their_name(name):
        own = next((own for own in renamed if name.startswith(own)), "")
        return prefix + renamed.get(own, "") + name.removeprefix(own)

    module.load_state_dict({name: arrays[their_name(name)] for name in module.state_dict()})


def rays_of(arrays):
    return Rays(arrays["origins"], arrays["directions"], torch.zeros(len(arrays["origins"]), dtype=torch.long))


def built(field, image_width=0, code_width=0):
    field.build(image_width, code_width)
    return field


def test_idr_gives_implicitrons_distances_hits_normals_and_colours(theirs):
    z = theirs("idr")
    sizes = {"layers": 4, "width": 64, "colour_layers": 2, "colour_width": 32, "direction_octaves": 2}
    harmonic, field = built(IDRField(**sizes, skip=2, octaves=2)), built(IDRField(**sizes, skip=0, octaves=0))
    load(harmonic.distance, z, "harmonic_w/linear_")
    close(harmonic.distance(Query(z["points"], None).encoded(2)), z["out_harmonic"], 1e-5)
    load(field.distance, z, "sdf_w/linear_")
    load(field.colour, z, "rgb_w/linear_layers.", **{"2": "1", "4": "2"})
    close(with_gradient(field.distance, z["points"]), (z["out"], z["gradient"]), 1e-5)
    with torch.no_grad():
        (render,) = SphereTracer(back_offs=1)([ConditionedField(field)], UNIT_SPHERE, rays_of(z))
    hit = z["hit"].bool()
    assert ((render.mask > 0) == hit).all() and hit.sum() == 18
    close([render.distance[hit], render.colour[hit]], [z["depth"][hit], z["rgb"][hit]], 1e-3)
    close(render.normal[hit], torch.nn.functional.normalize(z["normals"][hit]), 5e-3)


class Ball(nnet.networks.Field):
    """Its colour is the point. Its value is `slope` times the true distance."""

    def __init__(self, slope=1.0):
        super().__init__()
        self.radius = torch.nn.Parameter(torch.tensor(0.6))
        self.slope = slope

    def forward(self, query):
        return self.slope * (query.points.norm(dim=-1) - self.radius), query.points


@pytest.mark.parametrize("slope", [0.2, 1.0, 1.5])  # steps too short to arrive, exact ones, and ones that overshoot
def test_a_traced_hit_lies_on_a_ball_and_follows_its_radius(slope):
    offsets = torch.tensor([0, 0.2, 0.4, 0.55, 0.7, 0.9, 2.0])
    origins = torch.stack([offsets, 0 * offsets, 0 * offsets - 3], dim=1)
    rays = Rays(origins, torch.tensor([0.0, 0, 1]).expand(7, 3), torch.zeros(7), torch.rand(7, 5), torch.ones(7) > 0)
    ball = Ball(slope)
    (render,) = SphereTracer()([ConditionedField(ball)], UNIT_SPHERE, rays)
    half_chord = (0.6**2 - offsets[:4] ** 2).sqrt()
    close(render.distance[:4], 3 - half_chord, 1e-3)
    by_radius = [torch.autograd.grad(each, ball.radius, retain_graph=True)[0] for each in render.colour[:4, 2]]
    close(torch.stack(by_radius), -0.6 / half_chord, 2e-2)  # 1 / (normal . direction)
    close(render.logit[4:], -50 * slope * (offsets[4:] - 0.6), 0.02)
    assert (render.losses["eikonal"].max() < 1e-9) == (slope == 1)


@pytest.mark.parametrize("sizes", [{}, {"layers": 3, "width": 256, "skip": 0}])
def test_idr_starts_as_a_sphere_whatever_its_encoding(sizes):
    field = built(IDRField(**sizes, colour_layers=0), code_width=4)
    around = torch.nn.functional.normalize(torch.randn(200, 1, 3), dim=2)
    near, far = (field.value(Query(radius * around, None, code=torch.randn(4))) for radius in (0.2, 2.0))
    assert near.max() < 0 < far.min()


def test_srn_gives_implicitrons_features_depths_masks_and_colours(theirs):
    z = theirs("srn")
    field, marcher = built(SRNField(width=32)), LSTMMarcher()
    marcher.build(field)
    blocks = {"block": "raymarch_function", "generator": "pixel_generator"}
    names = {f"{own}.{n}.": f"{name}._net.net.{n}.net." for own, name in blocks.items() for n in range(4)}
    colour = "pixel_generator._color_layer."
    names |= {"mask": "pixel_generator._density_layer", "colour.0.0.": colour, "colour.1": colour + "3"}
    load(field, z, "w/", **names)
    load(marcher, z, "lstm_w/", lstm="_lstm", step="_out_layer")

    def at(distances):
        return Query((z["origins"] + distances * z["directions"])[:, None], z["directions"])

    close(field.features(at(0.05))[:, 0], z["features_at_start"], 1e-4)
    depth = marcher.march(ConditionedField(field), rays_of(z), torch.full([16], 0.05), unit=1)
    logit, rgb = field(at(depth[:, None]))
    close([depth, logit[:, 0].sigmoid(), rgb[:, 0]], [z["depth"], z["mask"], z["rgb"]], 1e-4)


def test_nerformer_gives_implicitrons_densities_and_colours(theirs):
    z = theirs("nerformer")
    field = built(NeRFormerField(width=32, octaves=2, direction_octaves=2), image_width=5)
    trunk = {"first": "first", "skip": "skip_linear.0", "last": "last"}
    trunk |= {"across_views": "layers_pool", "along_ray": "layers_ray"}
    heads = {"density": "density_layer", "features": "intermediate_linear"}
    heads |= {"hidden": "color_layer.0", "colour": "color_layer.2"}
    load(field.transformer, z, "w/", **{own: f"xyz_encoder.{name}" for own, name in trunk.items()}, **heads)
    points = z["origins"][:, None] + z["t"][:, :, None] * z["directions"][:, None]
    close(field(Query(points, z["directions"], z["view_features"])), (z["raw_density"], z["color"]), 1e-4)


@pytest.mark.parametrize("kind", ["plain", "masked"])
def test_view_pooling_is_implicitrons(theirs, kind):
    z = theirs("view_pooling")
    keys = {"R": "R", "T": "T", "focal_length": "focal_ndc", "principal_point": "pp_ndc"}
    lenses = [{name: z[key][view].numpy() for name, key in keys.items()} for view in range(4)]
    records = [{"viewpoint": x | {"intrinsics_format": "ndc_isotropic"}, "image": {"size": (10, 14)}} for x in lenses]
    cameras = torch.tensor(np.array([camera_of(each).row() for each in records])).float()
    points = z["points"][:, None]
    sampled, masks = (sample_views(FeatureMaps([z[key]], cameras), points) for key in ("feature_maps", "masks"))
    close(sampled[:, :, 0], z[f"{kind}/sampled"], 5e-5)
    weights = masks[1:, ..., 0] if kind == "masked" else torch.ones(3, 48, 1)  # view 0 is the target
    close(weights[:, :, 0], z[f"{kind}/sampled_mask"][1:], 5e-5)
    close(pool(sampled[1:], weights, True)[:, 0], z[f"{kind}/avg_std"], 5e-5)
    by_angle = angle_weights(cameras[1:], points, torch.nn.functional.normalize(z["points"] - cameras[0, 9:12]))
    close(pool(sampled[1:], weights * by_angle, True)[:, 0], z[f"{kind}/angle_avg_std"], 5e-5)


def test_a_point_on_a_pixels_ray_reads_that_pixel_through_a_distorting_lens():
    lens = np.array([9.0, 11]), np.array([4.5, 3.2]), (10, 6), np.array([0.1, 0.02, 0.01, -0.03, 0.01])
    camera = Camera(looking_at(np.zeros(3), np.ones(3), np.eye(3)[2]), np.ones(3), *lens)
    origins, directions = map(torch.tensor, camera.rays())
    image = torch.rand(1, 2, 6, 10, dtype=torch.float64)
    read = sample_views(FeatureMaps([image], torch.tensor(camera.row())[None]), (origins + 2 * directions)[:, None])
    close(read[0, :, 0], image[0].flatten(1).T, 1e-6)


@pytest.mark.parametrize(
    ("arguments", "width"),
    [({"stages": 3, "channels": 0, "pooling": "mean"}, 452), ({"channels": 16, "pooling": "none"}, 68), ({}, 264)],
)
def test_image_features_have_the_published_widths(arguments, width):
    features = ImageFeatures(layers=18, **arguments)
    maps = features(Sources(torch.rand(2, 4, 40, 30), torch.rand(2, 23)))
    assert features.width == width == features.at(maps, torch.rand(5, 7, 3), torch.rand(5, 3)).shape[-1]


FIELDS = {
    "nerf": lambda: NeRFField(layers=2, width=16),
    "idr": lambda: IDRField(layers=2, width=64, skip=1, octaves=1, colour_layers=1, colour_width=8),
    "srn": lambda: SRNField(layers=1, width=8),
    "hypernetwork": lambda: SRNField(layers=2, width=8, hypernetwork_width=8),
}
RENDERERS = {
    "volume": lambda: VolumeRenderer(samples=6, fine_samples=3, density_noise=1),
    "tracer": lambda: SphereTracer(samples=8),
    "lstm": lambda: LSTMMarcher(steps=2),
}


@pytest.mark.parametrize("renderer", RENDERERS)
@pytest.mark.parametrize("field", FIELDS)
def test_any_field_suits_any_renderer_and_a_ray_depends_on_its_own_code_alone(field, renderer):
    network = ImplicitScene(FIELDS[field](), RENDERERS[renderer](), code_width=3)
    network.set_up(Box([0.0] * 3, np.diag([1.0, 2, 4]).tolist(), [4.0, 2, 1]), 3)
    network.double()
    directions = torch.nn.functional.normalize(torch.tensor([0, 0, 1]) + 0.1 * torch.randn(30, 3)).double()
    draws = torch.rand(30, network.draws).double()
    rays = Rays(-3 * directions.roll(1, 0), directions, torch.arange(30) % 3, draws, torch.rand(30) < 0.7)
    together = network(rays)[-1]
    own = torch.arange(1, 30, 3)
    alone = network(rays.only(own))[-1]
    close(alone[:3], [each[own] for each in together[:3]], 1e-9)
    total = sum(each.sum() for each in (*alone[:3], *alone.losses.values()))
    gradient, *others = torch.autograd.grad(total, [network.codes, *network.field.parameters()], allow_unused=True)
    assert (gradient[[0, 2]] == 0).all() and any(each is not None and each.abs().sum() > 0 for each in others)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: (torch.nn.Linear(3, 4), VolumeRenderer()), "Derive it from nnet.networks.Field"),
        (lambda: (NeRFormerField(), VolumeRenderer(), ImageFeatures(stages=0)), "pooling='none'"),
        (lambda: (NeRFField(), VolumeRenderer(), ImageFeatures(stages=0, pooling="none")), "takes pooled features"),
        (lambda: (IDRField(), SphereTracer(), ImageFeatures(stages=0)), "differentiates twice"),
        (lambda: (FIELDS["hypernetwork"](), LSTMMarcher()), "Give ImplicitScene a code_width"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, message):
    with pytest.raises(nnet.UserError, match=message):
        ImplicitScene(*parts())
