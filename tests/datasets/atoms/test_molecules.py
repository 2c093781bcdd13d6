"""QM9 and MD17: their files, units, splits and downloads."""

import io
import json
import tarfile
import zipfile

import ase.io
import numpy as np
import pytest
from harness import metrics

import nnet
from nnet import UserError
from nnet.datasets import MD17, QM9, Structures
from nnet.datasets.atoms import md17, qm9

SPLITS = ("train", "val", "test")


def original(index):
    """A generated molecule in QM9's layout, whose dipole is its index."""
    values = "\t".join(map(str, [1, 2, 3, index, 5, -0.25, 0.1, 0.35, 9, 0.04, -1.5, -1.4, -1.3, -1.2, 6]))
    atoms = "H\t2.5*^-6\t0.\t0.\t-7.*^-6\nH\t0.\t0.\t0.74\t0."
    return f"2\ngdb {index}\t{values}\t\n{atoms}\n4400.\n[HH]\t[HH]\nInChI\tInChI\n"


def trajectory(frames, keys=("z", "R", "E", "F"), **more):
    random, file = np.random.default_rng(0), io.BytesIO()
    arrays = [1, 8], random.normal(size=(frames, 2, 3)), np.arange(frames) * 1.0, np.ones((frames, 2, 3))
    np.savez(file, **dict(zip(keys, arrays, strict=True)), **more)
    return file.getvalue()


def energies(dataset):
    return [sample.energy.item() for sample in dataset]


@pytest.mark.parametrize("change", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("\t", "  ")])
def test_an_original_file_gives_each_target_in_the_papers_unit(tmp_path, change):
    (tmp_path / "one.xyz").write_text(change(original(7)), newline="")
    expected = {"mu": 7, "alpha": 5, "homo": -6802.8466, "r2": 9, "Cv": 6, "U0": -40817.0794 + 2 * 13613.1217}
    for target, value in expected.items():
        (sample,) = QM9(tmp_path / "one.xyz", "all", target=target)
        assert sample.energy.item() == pytest.approx(value) and sample.pos[0, 0] == pytest.approx(2.5e-6)
    (tmp_path / "cut.xyz").write_text(original(7).partition("\t0.74")[0])
    with pytest.raises(UserError, match=r"cut\.xyz: expected 15 properties, and 2 atoms"):
        len(Structures(tmp_path / "cut.xyz"))


def test_real_qm9_files_have_their_check_values(outside):
    folder = outside / "data/atoms"
    check = json.loads((folder / "check_values.json").read_text())["qm9/qm9_5k.xyz"]
    gaps = energies(QM9(folder / "qm9/qm9_5k.xyz", "all", target="gap"))
    assert len(gaps) == check["frames"] and np.mean(gaps) == pytest.approx(check["mean"]["gap"] * 27211.386246)
    rebuilt = QM9(folder / "qm9/original_rebuilt", "all")
    assert [sample.sid for sample in rebuilt] == [1, 212, 1460, 3574]
    assert rebuilt[1].pos[0, 0] == pytest.approx(2.1997e-6)
    assert rebuilt[0].energy.item() == pytest.approx(-17172, abs=1)  # methane
    assert energies(Structures(folder / "qm9/original", energy_key="U0"))[0] == -347.762067


def test_real_md17_files_have_their_check_values(outside):
    folder = outside / "data/atoms"
    checks = json.loads((folder / "check_values.json").read_text())
    checks = {
        name: each for name, each in checks.items() if name.startswith("md/") and ("npz" in name or "md17" in name)
    }
    checks["user_files/rmd17_ethanol_repacked.npz"] = checks["md/rmd17_ethanol/test.xyz"] | {"frames": 50}
    assert len(checks) == 7
    for name, check in checks.items():
        dataset = Structures(folder / name)
        assert len(dataset) == check["frames"]
        assert dataset[0].energy.item() == pytest.approx(check["first_energy_eV"], abs=1e-5)
        if check["first_force_eV_per_A"]:
            assert dataset[0].forces[0].tolist() == pytest.approx(check["first_force_eV_per_A"], abs=1e-6)
    sizes = {"md17_ethanol": [950, 50, 1000], "aspirin_ccsd": [950, 50, 500], "rmd17_ethanol": [950, 50, 1000]}
    for name, expected in sizes.items():
        assert [len(MD17(folder / "md" / name, split)) for split in SPLITS] == expected


def test_md17_downloads_are_checked_and_split_as_the_authors_do(mirror, monkeypatch, messages):
    monkeypatch.setitem(md17.FRAMES["md17"], "benzene", 1100)
    (mirror.folder / "md17_benzene2017.npz").write_bytes(trajectory(1099))
    with pytest.raises(UserError, match="has 1,099 frames, not 1,100, and is kept as"):
        len(MD17("md17", "train", molecule="benzene"))
    (mirror.folder / "md17_benzene2017.npz").write_bytes(trajectory(1100))
    found = [energies(MD17("md17", split, molecule="benzene")) for split in SPLITS]
    assert list(map(len, found)) == [950, 50, 100] and len(mirror.requests) == 2
    assert np.concatenate(found) == pytest.approx(np.random.default_rng(1).permutation(1100) * 0.0433641039)
    assert messages.text.index("1,100 frames, goes to") < messages.text.index("Downloading")


@pytest.fixture
def rmd17(monkeypatch):
    """A generated molecule of 40 frames: its `npz`, and the archives that hold it."""
    monkeypatch.setitem(md17.FRAMES["rmd17"], "ethanol", 40)
    npz, tar = trajectory(40, ("nuclear_charges", "coords", "energies", "forces")), io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w:bz2") as archive:
        member = tarfile.TarInfo("rmd17/npz_data/rmd17_ethanol.npz")
        member.size = len(npz)
        archive.addfile(member, io.BytesIO(npz))
    files = {"npz": npz, "tar": tar.getvalue()}
    for kind, member in {"flat": ("rmd17_ethanol.npz", npz), "nested": ("rmd17.tar.bz2", files["tar"])}.items():
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr(*member)
        files[kind] = packed.getvalue()
    return files


@pytest.mark.parametrize("kind", ["npz", "nested"])
def test_rmd17_downloads_one_molecule_once_whatever_its_checksum(mirror, rmd17, messages, kind):
    (mirror.folder / "62265733").write_bytes(rmd17[kind])
    assert [len(MD17("rmd17", split, molecule="ethanol")) for split in SPLITS] == [36, 2, 2]
    assert mirror.requests == ["/62265733"] and ("MD5" in messages.text) == (kind == "npz")


@pytest.mark.parametrize(
    ("name", "kind"),
    [("rmd17_ethanol.npz", "npz"), ("rmd17.zip", "flat"), ("rmd17.zip", "nested"), ("rmd17.tar.bz2", "tar")],
)
def test_a_copy_of_rmd17_in_the_cache_is_used(mirror, rmd17, tmp_path, name, kind):
    with pytest.raises(UserError, match=f"404.* yourself to {tmp_path}/cache/md17/rmd17_ethanol.npz"):
        len(MD17("rmd17", "train", molecule="ethanol"))
    (tmp_path / "cache/md17" / name).write_bytes(rmd17[kind])
    assert len(MD17("rmd17", "train", molecule="ethanol")) == 36 and len(mirror.requests) == 1
    assert (tmp_path / "cache/md17" / name).read_bytes() == rmd17[kind]


def test_a_cut_archive_of_rmd17_gives_way_to_the_download(mirror, rmd17, tmp_path, messages):
    (tmp_path / "cache/md17").mkdir(parents=True)
    (tmp_path / "cache/md17/rmd17.zip").write_bytes(rmd17["nested"][:-40])
    (mirror.folder / "62265733").write_bytes(rmd17["npz"])
    assert len(MD17("rmd17", "train", molecule="ethanol")) == 36 and "rmd17.zip is not used" in messages.text


def test_qm9_converts_the_units_of_a_users_file_once(tmp_path):
    def read(info, **arguments):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.extxyz"
        ase.io.write(path, ase.Atoms("H2", [(0, 0, 0), (0, 0, 1)], info=info))
        dataset = QM9(path, "all", **arguments)
        assert energies(dataset.inputs_at(path)["input"]) == energies(dataset)
        return dataset[0].energy.item(), dataset[0].pos[1, 2].item()

    assert read({"gap": 0.25}, target="gap", units="Hartree") == read({"gap": 0.25}, target="gap")
    assert read({"gap": 0.25}, target="gap", units="Bohr") == pytest.approx((6802.8466, 0.529177))
    assert read({"gap": 6.5}, target="gap", units="eV") == (6500, 1)
    assert read({"mu": 2.5}, target="mu", units="kcal/mol") == (2.5, 1)
    assert read({"gap": 1.0, "dft_gap": 6.5}, target="gap", units="eV", energy_key="dft_gap") == (6500, 1)
    assert read({"gap": 6.5, "energy_unit": "eV"}, target="gap", units="eV") == (6500, 1)
    assert read({"gap": 0.25, "energy_unit": "Hartree"}, target="gap") == pytest.approx((6802.8466, 1))
    with pytest.raises(UserError, match="has energy_unit=eV, but its energies are read in Hartree"):
        read({"gap": 6.5, "energy_unit": "eV"}, target="gap")
    with pytest.raises(UserError, match="with target=gap alone"):
        QM9("qm9", "train", energy_key="gap")
    (tmp_path / "one.xyz").write_text(original(7))
    with pytest.raises(UserError, match="original files are in Hartree and Å, not eV"):
        len(QM9(tmp_path / "one.xyz", "all", units="eV"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (trajectory(3, "zREG"), "it has the arrays z, R, E, G"),
        (trajectory(3, "zEGF", R=np.zeros((2, 2, 3))), "shapes of its arrays disagree"),
        (trajectory(3, e_unit="kJ"), "its e_unit is 'kJ'"),
        (trajectory(3, "GREF", z=np.array([{}])), "NumPy cannot read it as npz"),
    ],
    ids=["keys", "shapes", "unit", "pickle"],
)
def test_a_bad_npz_is_named(tmp_path, content, message):
    (tmp_path / "bad.npz").write_bytes(content)
    with pytest.raises(UserError, match=rf"bad\.npz: .*{message}"):
        len(Structures(tmp_path / "bad.npz"))


def test_a_folder_of_several_molecules_gives_the_one_asked_for(tmp_path):
    for name, frames in {"azobenzene": 20, "benzene": 40, "uracil-train": 60, "uracil-test": 7}.items():
        (tmp_path / f"rmd17_{name}.npz").write_bytes(trajectory(frames))
    assert [len(MD17(tmp_path, "train", molecule=each)) for each in ("benzene", "azobenzene", "uracil")] == [36, 18, 57]
    assert [sample.fid for sample in MD17(tmp_path, "test", molecule="uracil", most=3)] == [0, 1, 2]
    with pytest.raises(UserError, match="has azobenzene, benzene, uracil"):
        len(MD17(tmp_path, "train"))


def test_a_stated_unit_is_used(tmp_path):
    (tmp_path / "ev.npz").write_bytes(trajectory(3, e_unit="eV", r_unit=b"Ang"))
    assert energies(Structures(tmp_path / "ev.npz")) == [0, 1, 2]


def test_the_qm9_download_drops_the_listed_molecules_before_the_split(mirror, monkeypatch):
    for name, value in {"IN_ARCHIVE": 30, "UNCHARACTERISED": 2, "KEPT": 28, "TRAINING": 20, "VALIDATION": 3}.items():
        monkeypatch.setattr(qm9, name, value)
    with tarfile.open(mirror.folder / "3195389", "w:bz2") as archive:
        for index in range(30, 0, -1):
            member, content = tarfile.TarInfo(f"dsgdb9nsd_{index:06}.xyz"), original(index).encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    (mirror.folder / "3195404").write_text("1 header\n" * 9 + "     4  C  C  1.0\n    11  N  N  2.0\n=======\n")
    found = [energies(QM9("qm9", split, target="mu")) for split in SPLITS]
    kept = np.array([index for index in range(1, 31) if index not in (4, 11)])
    assert list(map(len, found)) == [20, 3, 5] and mirror.requests == ["/3195389", "/3195404"]
    assert np.concatenate(found).tolist() == kept[np.random.default_rng(1).permutation(28)].tolist()


@pytest.mark.parametrize("family", ["qm9", "md17"])
def test_a_default_that_cannot_download_says_what_and_where_to_put_it(mirror, cli, family):
    result = cli("-c", f"configs/{family}/equiformer.py", "size=small")
    result.refused("404", "download the file yourself to")
    assert "data= takes local files" in result.out


def test_qm9_trains_tests_and_predicts_under_the_targets_name(cli, tmp_path):
    for index in range(1, 15):
        (tmp_path / f"dsgdb9nsd_{index:06}.xyz").write_text(original(index))
    words = "-c", "configs/qm9/equiformer.py", "--callback_path", "run"
    cli(*words, "data=.", "size=small", "target=mu", "epochs=1").succeeded()
    (line,), (label,) = metrics(tmp_path / "run", "test"), energies(QM9(tmp_path, "test", target="mu"))
    ase.io.write(tmp_path / "new.xyz", ase.Atoms("H2", [(0, 0, 0), (0, 0, 0.74)]))
    cli(*words, "-m", "prediction", "--input", "new.xyz").succeeded()
    atoms = ase.io.read(tmp_path / "run/results/predictions.extxyz")
    assert abs(atoms.info["mu"] - label) == pytest.approx(line["mu_mae"], abs=1e-4)
    assert nnet.load(tmp_path / "run").predict([atoms])[0]["mu"] == pytest.approx(atoms.info["mu"], abs=1e-4)
    cli(*words, "-m", "evaluation", "data=new.xyz").refused("too few to split")
