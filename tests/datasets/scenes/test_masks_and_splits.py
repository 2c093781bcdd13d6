"""Mask files with their two meanings, and splits that survive missing images."""

import hashlib
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from nnet import UserError
from nnet.datasets import Category, Scene
from nnet.datasets.scenes.generated import write_scene
from nnet.geometry.camera_rigs import Rig, turned_upright
from nnet.geometry.cameras import Camera, looking_at

PATCH = np.pad(np.zeros((6, 4), dtype=np.uint8), [(2, 8), (3, 9)], constant_values=255)


@pytest.fixture
def photos(tmp_path):
    """Twelve opaque images in images/, and an empty masks/."""
    folder = tmp_path / "photos"
    write_scene(folder, {"images": 12}, 16)
    (folder / "transforms_images.json").rename(folder / "transforms.json")
    for path in folder.glob("images/*.png"):
        Image.open(path).convert("RGB").save(path)
    (folder / "masks").mkdir()
    return folder


def as_alpha(mask):
    return Image.fromarray(np.dstack([np.full_like(mask, 90), mask]))


WAYS = {
    "colmap": ("masks/{}.png.png", Image.fromarray),
    "by stem, in capitals": ("Masks/{}.PNG", lambda mask: Image.fromarray(mask).convert("RGB")),
    "labels": ("masks/{}.png", lambda mask: Image.fromarray(mask // 255)),
    "one bit": ("mask/{}.png", lambda mask: Image.fromarray(mask > 0)),
    "sixteen bits": ("masks/{}.png", lambda mask: Image.fromarray(257 * mask.astype(np.uint16))),
    "alpha": ("masks/{}.png", as_alpha),
    "larger": ("masks_2/{}.png", lambda mask: Image.fromarray(mask.repeat(3, 0).repeat(3, 1))),
    "mask_path": ("elsewhere/m{}.png", Image.fromarray),
}


def write_masks(folder, way="colmap", mask=PATCH):
    pattern, image_of = WAYS[way]
    shutil.rmtree(folder / "masks")
    content = json.loads((folder / "transforms.json").read_text())
    for number, frame in enumerate(content["frames"]):
        path = folder / pattern.format(number)
        path.parent.mkdir(exist_ok=True)
        image_of(mask).save(path, "PNG")
        frame |= {"mask_path": pattern.format(number).replace("/", "\\")} if way == "mask_path" else {}
    (folder / "transforms.json").write_text(json.dumps(content))


@pytest.mark.parametrize("way", WAYS)
def test_masks_as_programs_save_them_have_either_meaning(photos, way):
    write_masks(photos, way)
    ignoring, cut_out, plain = (Scene(photos, masks=each) for each in (None, "object", "none"))
    assert (ignoring.test[0].ignored == (PATCH == 0)).all() and (ignoring.test[0].rgba[:, :, 3] == 255).all()
    assert (cut_out.test[0].rgba[:, :, 3] == PATCH).all() and cut_out.test[0].ignored is None
    assert plain.test[0].ignored is None and (plain.test[0].rgba[:, :, 3] == 255).all()
    drawn = np.concatenate([ignoring.training[0].pixels for _ in range(40)])
    assert set(drawn) == set(np.flatnonzero(PATCH))


def test_a_shrunk_pixel_is_ignored_if_any_part_of_it_is(photos):
    write_masks(photos)
    assert (Scene(photos, downscale=2).test[0].ignored == (PATCH == 0).reshape(8, 2, 8, 2).any(axis=(1, 3))).all()


def test_a_mask_turns_with_its_photograph(photos):
    write_masks(photos)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(photos / "images/0.png").save(photos / "images/0.png", exif=exif)
    assert (Scene(photos).test[0].ignored == np.rot90(PATCH == 0, 3)).all()


def test_cut_outs_that_would_be_ignored_are_pointed_out(photos, messages):
    write_masks(photos, mask=255 - PATCH)
    len(Scene(photos, masks="ignore").test)
    assert not messages.warnings
    len(Scene(photos).test)
    assert "look like an object's cut-outs. If they are, give masks=object" in messages.warnings[0]


def test_faulty_masks_are_named(photos, messages):
    def refused(message, masks=None):
        with pytest.raises(UserError, match=message):
            Scene(photos, masks=masks).training[0]

    refused("masks=object is given, and .* has no mask files", "object")
    Image.fromarray(PATCH).save(photos / "masks/other.png")
    refused("no file in .*masks is named for an image")
    write_masks(photos, mask=0 * PATCH)
    refused("no pixels are left")
    write_masks(photos)
    (photos / "masks/3.png.png").unlink()
    refused("1 of 12 images, such as images/3, have no mask", "object")
    Scene(photos).training[0]
    assert "have no mask, so all their pixels are used" in messages.text
    Image.fromarray(PATCH[:8]).save(photos / "masks/3.png")
    refused(r"3\.png has 16 x 8 pixels, and its image 16 x 16")
    write_masks(photos, "mask_path")
    (photos / "elsewhere/m0.png").unlink()  # of a held-out view
    refused(r"the mask .*m0\.png is not there")


def test_masks_are_not_looked_for_above_the_scene(balls, tmp_path):
    (tmp_path / "masks").mkdir()
    Image.fromarray(PATCH).save(tmp_path / "masks/unrelated.png")
    assert Scene(shutil.copytree(balls, tmp_path / "images/balls")).test[0].ignored is None


def test_a_missing_image_leaves_the_split_as_it_was(photos):
    names = [view.name for view in Scene(photos).test]
    (photos / "images/1.png").unlink()
    assert [view.name for view in Scene(photos).test] == names == ["images/0", "images/6"]


def test_each_image_is_shrunk_by_its_own_size(photos):
    Image.open(photos / "images/5.png").resize((64, 64)).save(photos / "images/5.png")
    assert {camera.size for camera in Scene(photos, max_side=20).training.bounds().cameras} == {(16, 16)}


@pytest.mark.parametrize("sideways", [range(12), [0], [0, 5, 6]])
@pytest.mark.parametrize("quarters", [1, 3])
def test_photographs_stored_sideways_without_exif_get_an_upright_fly_around(sideways, quarters):
    turns = np.linspace(0, 5, 12)
    places = 4 * np.column_stack([np.cos(turns), np.sin(turns), 0.3 + 0.1 * np.sin(3 * turns)])
    lens = np.full(2, 90.0), np.array([40.0, 30]), (80, 60)
    cameras = [Camera(looking_at(np.zeros(3), x, np.eye(3)[2]), x, *lens) for x in places]
    stored = [camera.turned(quarters * (number in sideways)) for number, camera in enumerate(cameras)]
    rig = Rig(turned_upright(stored))
    for camera in rig.fly_around(rig.space_of_photographs(None), 5):
        assert camera.size == (80, 60) and camera.rotation[1, 2] < -0.8


def test_a_category_follows_the_official_batches_of_an_unseen_sequence(outside):
    folder = outside / "data/scenes/co3d_layout/toytruck"
    category = Category(folder, max_sources=4)
    batches = json.loads((folder / "eval_batches/eval_batches_fewview_dev.json").read_text())
    for view, (target, *sources) in zip(category.test, batches, strict=True):
        assert view.name.startswith(target[2].removesuffix(".jpg")) and view.groups[0].startswith(f"{len(sources)}_")
        assert [each.name for each in view.sources] == [each[2] for each in sources]
    assert len({view.name for view in category.test}) == 20
    episodes = [category.training[0].episode.frames for _ in range(60)]
    assert {len(frames) for frames in episodes} == {len({x.name for x in each}) for each in episodes} == {2, 3, 4, 5}
    assert {tuple({x.sequence for x in frames}) for frames in episodes} == {("1_100_1000",), ("2_200_2000",)}
    many_view = Category(folder, subset="manyview_dev_0")
    targets = {view.camera.position.tobytes() for view in many_view.test}
    assert not any(x.camera.position.tobytes() in targets for view in many_view.test for x in view.sources)


def test_a_category_of_co3d_is_downloaded_once_and_checked(outside, mirror):
    root = outside / "data/scenes/co3d_layout"
    files = sorted(path for path in root.glob("toytruck/**/*") if path.is_file())
    links, checksums = {}, {}
    for part, ending in {"full": "", "singlesequence": "_singlesequence"}.items():
        names = [f"toytruck_00{number}{ending}.zip" for number in (0, 1)]
        links[part] = {"toytruck": [f"https://example.invalid/co3d/{name}" for name in names], "METADATA": []}
        checksums[part] = {}
        for number, name in enumerate(names):
            with zipfile.ZipFile(mirror.folder / name, "w") as archive:
                for path in files[number::2]:
                    archive.write(path, path.relative_to(root))
            checksums[part][name.replace(ending, "")] = hashlib.sha256((mirror.folder / name).read_bytes()).hexdigest()
    checksums["singlesequence"]["toytruck_001.zip"] = "0" * 64
    (mirror.folder / "links.json").write_text(json.dumps(links))
    (mirror.folder / "co3d_sha256.json").write_text(json.dumps(checksums))
    assert len(Category("co3d:toytruck").test) == len(Category("CO3D:ToyTruck").test) == 20
    assert len(mirror.requests) == 4
    with pytest.raises(UserError, match=r"toytruck_001_singlesequence\.zip has the SHA-256 checksum"):
        len(Scene("co3d:toytruck").test)
    with pytest.raises(UserError, match=r"no category 'toytrack'\. Did you mean 'toytruck'"):
        len(Category("co3d:toytrack").test)
