"""Real files of many origins, also as people save them."""

import bz2
import gzip
import json
import lzma
import re
import shutil

import numpy as np
import pytest

from nnet import UserError
from nnet.datasets import Structures

EXTXYZ = ["boron_REF_keys", "silicon_gap_virial", "carbon_force_key", "solvent_isolated_atoms", "alloys_stress"]
TEXTS = [*(f"{name}.xyz" for name in EXTXYZ), "vasp_hfo2/OUTCAR", "vasp_h2/vasprun.xml", "qe_agi.pwo"]
FOLDERS = ["deepmd_water", "cgcnn_cifs"]
BINARIES = ["ethanol_schnetpack.db", "propane_on_cu_emt.traj", "rmd17_ethanol_repacked.npz"]
LARGER = ["oxides.db", "malonaldehyde_ccsd_t-train.npz", "ani_gdb_s01.h5"]
ARGUMENTS = {"silicon_gap_virial.xyz": {"energy_key": "dft_energy"}, "ethanol_schnetpack.db": {"units": "kcal/mol"}}


@pytest.fixture
def files(outside):
    return outside / "data/atoms/user_files"


def assert_expected(files, name, path):
    expected, dataset = (
        json.loads((files / "expected.json").read_text())[name],
        Structures(path, **ARGUMENTS.get(name, {})),
    )
    first = dataset[0]
    assert (len(dataset), len(first.pos)) == (expected["frames"], expected["atoms"])
    for field, key in {
        "energy": "first_energy_eV",
        "stress": "first_stress_voigt_eV_per_A3",
        "target": "first_target",
    }.items():
        if expected.get(key) is not None:
            np.testing.assert_allclose(first[field][0], expected[key], rtol=0, atol=1e-6)
    assert ("energy" in first, "forces" in first) == tuple(
        expected[key] is not None for key in ("first_energy_eV", "first_force_eV_per_A")
    )
    if "forces" in first:
        np.testing.assert_allclose(first.forces[0], expected["first_force_eV_per_A"], atol=1e-6)
    if "total_atoms" in expected:
        assert sum(len(sample.pos) for sample in dataset) == expected["total_atoms"]
    if "atoms_by_id" in expected:
        assert {sample.name: len(sample.pos) for sample in dataset} == expected["atoms_by_id"]
    if "fixed_atoms" in expected:
        assert first.fixed.sum() == expected["fixed_atoms"]
    assert "stress" in first or not expected.keys() & {"stress_key", "virial_key"}


def test_every_file_gives_its_expected_values(files):
    names = [*TEXTS, *FOLDERS, *BINARIES, *LARGER]
    assert sorted(names) == sorted(json.loads((files / "expected.json").read_text()))
    for name in names:
        assert_expected(files, name, files / name)


def copy_of(files, name, tmp_path):
    copy = tmp_path / name
    copy.parent.mkdir(exist_ok=True)
    return (
        shutil.copytree(files / name, copy, copy_function=shutil.copyfile)
        if name in FOLDERS
        else shutil.copyfile(files / name, copy)
    )


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\xef\xbb\xbf" + text + b"\n\n \n",
    ],
)
def test_line_ends_a_byte_order_mark_and_blank_lines_change_nothing(files, tmp_path, retype):
    for name in [*TEXTS, *FOLDERS]:
        copy = copy_of(files, name, tmp_path)
        for path in [each for each in copy.iterdir() if each.is_file()] if copy.is_dir() else [copy]:
            path.write_bytes(retype(path.read_bytes()))
        assert_expected(files, name, copy)


@pytest.mark.parametrize("case", [str.upper, str.lower, str.title])
def test_keys_in_any_letter_case_are_found(files, tmp_path, case):
    for name in TEXTS[: len(EXTXYZ)]:
        copy = copy_of(files, name, tmp_path)
        copy.write_text(re.sub(r"\w+(?==|:[SRI]:)", lambda key: case(key[0]), copy.read_text()))
        assert_expected(files, name, copy)


def test_compressed_files_read_the_same(files, tmp_path):
    packers = [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)]
    for number, name in enumerate([*TEXTS, *BINARIES]):
        (suffix, compress), folder = packers[number % 3], tmp_path / str(number)
        folder.mkdir()
        (folder / ((files / name).name + suffix)).write_bytes(compress((files / name).read_bytes()))
        assert_expected(files, name, folder)


def test_labels_in_doubt_and_an_unstated_unit_are_asked_for(files):
    with pytest.raises(UserError, match=r"frame 0: .* disagree. Choose energy_key=dft_energy, energy_key=gap_energy"):
        len(Structures(files / "silicon_gap_virial.xyz"))
    with pytest.raises(UserError, match=r"states no unit. .* units=kcal/mol"):
        len(Structures(files / "ethanol_schnetpack.db"))


def test_a_chosen_energy_brings_its_own_virial_and_no_stale_stress(files):
    samples = list(Structures(files / "silicon_gap_virial.xyz", energy_key="dft_energy"))
    virial = np.array([-0.0441615, 0.465113, 1.52685, -0.317976, 0.0918817, -0.114454])
    np.testing.assert_allclose(samples[0].stress[0], -virial / np.linalg.det(samples[0].cell[0]), rtol=1e-5)
    assert sum("stress" in each for each in samples) == (files / "silicon_gap_virial.xyz").read_text().lower().count(
        " dft_virial="
    )
    assert all("forces" in each for each in samples)


@pytest.mark.parametrize("name", TEXTS[-3:])
def test_an_output_cut_anywhere_gives_its_true_frame_or_none(files, tmp_path, name):
    whole, content, outcomes = Structures(files / name)[0], (files / name).read_bytes(), set()
    for kept in [0, *np.linspace(0.3, 0.995, 25)]:
        (path := tmp_path / (files / name).name).write_bytes(content[: int(kept * len(content))])
        try:
            (sample,) = Structures(path)
            assert sample.energy == whole.energy and (sample.forces == whole.forces).all()
            outcomes.add("frame")
        except UserError as error:
            assert "no complete frame" in str(error)
            outcomes.add("none")
    assert outcomes == {"frame", "none"}
