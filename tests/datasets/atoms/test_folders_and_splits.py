"""Bad files among good ones, loops of links, and held-out frames after the files have changed."""

import hashlib
import json
import shutil
from pathlib import Path

import ase.io
import pytest
import torch
from harness import last_checkpoint
from structures import labelled_slabs

import nnet
from nnet.datasets import Calculations, Structures
from nnet.datasets.atoms.cache import write_store
from nnet.datasets.atoms.discovery import find_files
from nnet.datasets.atoms.frame import frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.files import cache_folder

POTENTIAL = "-c", "configs/custom/potential.py", "--callback_path", "run"


def test_with_drop_a_file_that_cannot_be_read_is_named_and_stops_nothing(tmp_path, messages):
    ase.io.write(tmp_path / "good.xyz", labelled_slabs(12))
    (tmp_path / "cut.xyz").write_text((tmp_path / "good.xyz").read_text()[:300])
    (tmp_path / "empty.traj").touch()
    (tmp_path / "broken.aselmdb").write_bytes(b"not a database")
    (tmp_path / "gone.xyz").symlink_to("nowhere")
    with pytest.raises(nnet.UserError, match=r"gone\.xyz.*drop=true"):
        len(Calculations(tmp_path).training)
    calculations = Calculations(tmp_path, drop=True)
    assert len(calculations.training) + len(calculations.validation) == 12
    for name in ("cut.xyz", "empty.traj", "broken.aselmdb", "gone.xyz"):
        assert sum(name in warning for warning in messages.warnings) == 1
    (tmp_path / "good.xyz").unlink()
    with pytest.raises(nnet.UserError, match="no other structures"):
        len(Calculations(tmp_path, drop=True).training)


@pytest.mark.parametrize("pattern", ["", "**/*.xyz", "**", "*/**/a.xyz"])
def test_a_loop_of_links_lists_each_file_once(tmp_path, pattern):
    ase.io.write(tmp_path / "a.xyz", labelled_slabs(2))
    for name in ("all", "again"):
        (tmp_path / name).symlink_to(".")
    assert len(Structures(tmp_path / pattern)) == 2


def test_shuffle_reaches_the_training_set_and_an_unknown_keyword_is_named():
    assert [Calculations("a.xyz", shuffle=each).training.shuffle for each in (True, False)] == [True, False]
    assert not Calculations("a.xyz", shuffle=True).validation.shuffle
    with pytest.raises(nnet.UserError, match=r"no argument 'unit'.*units"):
        Calculations("a.xyz", unit="eV")


def test_a_bare_xyz_beside_an_output_is_its_input_except_to_a_run_of_the_first_release(tmp_path):
    shutil.copy(Path(__file__).parent / "cases/espresso_iprint/pw.out", tmp_path)
    ase.io.write(tmp_path / "labelled.xyz", labelled_slabs(2))
    ase.io.write(tmp_path / "start.xyz", ase.Atoms("Cu", cell=[3, 3, 3], pbc=True))
    ase.io.write(tmp_path / "plain.xyz", ase.Atoms("Cu"), format="xyz")
    assert ["energy" in each for each in Structures(tmp_path)] == [True] * 3
    assert len(find_files(tmp_path, as_first_release=True)) == 4
    (tmp_path / "labelled.xyz").write_text((tmp_path / "labelled.xyz").read_text(), encoding="utf-16")
    with pytest.raises(nnet.UserError, match="not UTF-8"):
        len(Structures(tmp_path))


@pytest.fixture
def trained(cli, tmp_path):
    """A run on `all.xyz`. Returns a function that scores it."""
    ase.io.write(tmp_path / "all.xyz", labelled_slabs(20))
    cli(*POTENTIAL, "data=all.xyz", "size=small", "--max_steps", 1).succeeded()

    def score(*options):
        result = cli(*POTENTIAL, "-m", "evaluation", *options).succeeded()
        return json.loads((tmp_path / "run/evaluation.json").read_text())["datasets"]["val"], result.err

    return score


def test_held_out_frames_are_found_by_content_in_a_rewritten_or_renamed_file(trained, tmp_path):
    before, _ = trained()
    frames = ase.io.read(tmp_path / "all.xyz", ":")
    ase.io.write(tmp_path / "all.xyz", [*labelled_slabs(5, seed=7), *frames])
    assert trained() == (before, "")
    ase.io.write(tmp_path / "other.xyz", frames[::-1])
    assert trained("data=other.xyz")[0] == pytest.approx(before)
    assert "may be ones that the model was trained on" in trained("data=other.xyz", "split_seed=1")[1]


def test_a_run_that_knows_its_frames_only_by_place_is_warned_of_a_rewritten_file(trained, tmp_path):
    for path in (tmp_path / "run").glob("*.ckpt"):
        checkpoint = torch.load(path)
        del checkpoint["remembered"]["split"]["geometries"]
        torch.save(checkpoint, path)
    assert trained()[1] == ""
    ase.io.write(tmp_path / "all.xyz", [*labelled_slabs(5, seed=7), *ase.io.read(tmp_path / "all.xyz", ":")])
    assert "has changed since the run" in trained()[1]


def test_an_oc20_config_warns_when_the_frames_that_it_holds_out_have_changed(cli, tmp_path):
    frames = labelled_slabs(20)
    ase.io.write(tmp_path / "all.xyz", frames)
    command = "-c", "configs/oc20/schnet.py", "--callback_path", "run"
    cli(*command, "data=all.xyz", "size=small", "--max_steps", 1).succeeded()
    assert "has changed" not in cli(*command, "-m", "evaluation").succeeded().err
    ase.io.write(tmp_path / "all.xyz", frames[::-1])
    assert "may have been trained on" in cli(*command, "-m", "evaluation").succeeded().err


def test_a_run_of_the_first_release_whose_labels_are_now_read_differently_is_told_so(cli, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "models/formats/1", tmp_path, dirs_exist_ok=True)
    frames = ase.io.read(tmp_path / "slabs.extxyz", ":")
    for atoms in frames:
        atoms.calc.results["energy"] += 1  # as a corrected reader would
    ase.io.write(tmp_path / "slabs.extxyz", frames)
    cli("-c", "run/config.py", "--callback_path", "run", "--load_last").refused("nnet now reads them differently")


@pytest.mark.parametrize("error", [0.0, 0.3])
def test_a_wrong_copy_in_an_old_cache_is_not_used_and_is_reported(tmp_path, messages, error):
    path, keys = tmp_path / "a.xyz", LabelKeys()
    ase.io.write(path, labelled_slabs(3))
    frames = [frame_from_atoms(atoms, keys) for atoms in ase.io.read(path, ":")]
    right = frames[2].energy
    frames[2].energy += error
    # The first release's name for its copy.
    identity = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)]
    digest = hashlib.sha256(repr((4, identity, keys)).encode()).hexdigest()
    old = cache_folder() / "converted" / digest[:2] / f"{digest[2:32]}.frames"
    old.parent.mkdir(parents=True, exist_ok=True)
    write_store(old, frames)
    assert Structures(path)[2].energy.item() == right
    assert ("was trained on wrong values" in messages.text) == bool(error)


def test_a_run_of_the_first_release_goes_on_without_the_files_that_it_passed_over(cli, tmp_path):
    (tmp_path / "data").mkdir()
    ase.io.write(tmp_path / "data/a.xyz", labelled_slabs(20))
    start = *POTENTIAL[:2], "data=data", "size=small", "--max_steps"
    cli(*start, 3, "--callback_path", "whole").succeeded()
    cli(*start, 1, "--callback_path", "run").succeeded()
    for path in (tmp_path / "run").glob("*.ckpt"):
        checkpoint = torch.load(path)
        del checkpoint["remembered"]["of_first_release"]
        torch.save(checkpoint | {"nnet": "0.1.0"}, path)
    shutil.copy(Path(__file__).parent / "cases/gaussian_standard_orientation/water.log", tmp_path / "data")
    for step in (2, 3):
        assert "passed over 1 files" in cli(*POTENTIAL, "--load_last", "--max_steps", step).succeeded().err
    torch.testing.assert_close(
        *(last_checkpoint(tmp_path / name)["weights"] for name in ("run", "whole")), rtol=0, atol=0
    )
    cli(*start, 4, "--callback_path", "whole", "--load_last").refused("other training data")
