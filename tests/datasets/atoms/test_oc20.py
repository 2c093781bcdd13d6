import dataclasses
import hashlib
import http.server
import lzma
import pickle
import shutil
import tarfile
import threading

import ase.io
import pytest
from ase.calculators.emt import EMT
from harness import PARTS
from structures import labelled_slabs

from nnet import UserError
from nnet.datasets import OC20
from nnet.datasets.atoms.oc20 import download as oc20_download
from nnet.datasets.atoms.oc20 import generated
from nnet.datasets.download import download, wrong_md5

SLABS = labelled_slabs(12)
TOTALS = [atoms.get_potential_energy() for atoms in SLABS]
ADSORPTION = [total + 100 + number for number, total in enumerate(TOTALS)]


def energies(dataset):
    return pytest.approx([sample.energy.item() for sample in dataset])


def write_shards(folder):
    folder.mkdir(parents=True)
    for shard, numbers in {"2": range(5), "10": range(5, 12)}.items():
        ase.io.write(folder / f"{shard}.extxyz.xz", [SLABS[number] for number in numbers])
        lines = "".join(f"random{number},frame3,{-100.0 - number}\n" for number in numbers)
        (folder / f"{shard}.txt.xz").write_bytes(lzma.compress(lines.encode()))
    return folder


@pytest.fixture
def raw(tmp_path):
    return write_shards(tmp_path / "data/train"), write_shards(tmp_path / "data/val_id")


def test_raw_shards_give_adsorption_or_total_energies(tmp_path, raw):
    assert energies(OC20(tmp_path / "data", "train")) == ADSORPTION
    assert energies(OC20(tmp_path / "data", "val", energy="adsorption")) == ADSORPTION
    assert energies(OC20(tmp_path / "data", "val", energy="total")) == TOTALS
    assert (OC20(tmp_path / "data", "train")[6].sid, OC20(tmp_path / "data", "train")[6].fid) == (6, 3)


def test_the_official_folder_layout_finds_its_validation_set(tmp_path):
    write_shards(tmp_path / "s2ef/2M/train")
    write_shards(tmp_path / "s2ef/all/val_id")
    assert len(OC20(tmp_path / "s2ef/2M", "train")) == len(OC20(tmp_path / "s2ef/2M", "val")) == 12


def test_files_named_for_their_part_are_never_mixed(tmp_path):
    parts = {"train_a.xyz": SLABS[:4], "train_b.traj": SLABS[4:7], "valid.xyz": SLABS[7:9], "test.xyz": SLABS[9:]}
    for name, structures in parts.items():
        ase.io.write(tmp_path / name, structures)
    assert energies(OC20(tmp_path, "train")) == TOTALS[:7] and energies(OC20(tmp_path, "val")) == TOTALS[7:9]
    for name in ("train_a.xyz", "train_b.traj"):
        (tmp_path / name).rename(tmp_path / name[6:])
    with pytest.raises(UserError, match=r"has test\.xyz, which is not for training"):
        len(OC20(tmp_path, "train"))


@pytest.mark.parametrize("as_train", [False, True])
def test_data_without_a_validation_set_holds_out_every_fifth_frame(raw, as_train):
    data, source = ("sample", {"train": raw[0]}) if as_train else (raw[0], {})
    assert [sample.sid for sample in OC20(data, "val", **source)] == [4, 9]
    assert [sample.sid for sample in OC20(data, "train", **source)] == [0, 1, 2, 3, 5, 6, 7, 8, 10, 11]
    assert not OC20(data, "val", **source).generated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, r"2\.txt\.xz, are missing"),
        ("random0,frame3,-1.0\n", r"has 5 frames but 2\.txt\.xz has 1 lines"),
        ("random0,frame3,-1.0\n" * 6, r"has 5 frames but 2\.txt\.xz has 6 lines"),
        ("random0,frame3,-1.0\nrandom0,frame4\n", r"2\.txt\.xz, entry 2"),
    ],
)
def test_a_shard_whose_references_do_not_fit_is_refused(tmp_path, raw, text, message):
    (raw[0] / "2.txt.xz").unlink()
    if text:
        (raw[0] / "2.txt.xz").write_bytes(lzma.compress(text.encode()))
    with pytest.raises(UserError, match=message):
        len(OC20(tmp_path / "data", "train"))


def test_adsorption_energies_are_refused_where_there_are_no_references(slabs):
    with pytest.raises(UserError, match="no reference energies"):
        OC20(slabs, "train", energy="adsorption")[0]


def test_total_energies_of_an_official_lmdb_add_its_systems_reference(oc20, tmp_path):
    shutil.copy(oc20 / "s2ef_val_20/data.lmdb", tmp_path)
    (tmp_path / "oc20_ref.pkl").write_bytes(pickle.dumps({"random1981709": -200.5}))
    assert OC20(tmp_path, "train", energy="total")[0].energy.item() == pytest.approx(3.431437 - 200.5, abs=1e-6)
    (tmp_path / "oc20_ref.pkl").write_bytes(pickle.dumps({"random1": 0.0}))
    with pytest.raises(UserError, match="system 1981709 has no reference"):
        OC20(tmp_path, "train", energy="total")[0]


@pytest.fixture
def server(tmp_path, monkeypatch, mirror):
    """Serve small archives in the official layout, and return the list of requests."""
    served = mirror.folder
    for table, name in ((oc20_download.TRAINING, "200k"), (oc20_download.VALIDATION, "val_id")):
        path = served / table[name].file
        with tarfile.open(path, "w") as tar:
            tar.add(write_shards(tmp_path / path.stem), f"{path.stem}/{path.stem}")
        monkeypatch.setitem(
            table, name, dataclasses.replace(table[name], md5=hashlib.md5(path.read_bytes()).hexdigest())
        )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**10))
    return mirror.requests


def test_the_is2re_archive_gives_every_part_from_one_download(server, is2re, tmp_path, monkeypatch):
    path = tmp_path / "served" / oc20_download.IS2RE.file
    with tarfile.open(path, "w:gz") as tar:
        tar.add(is2re, "is2res_train_val_test_lmdbs/data/is2re")
    small = {"md5": hashlib.md5(path.read_bytes()).hexdigest(), "gigabytes": 1, "unpacked_gigabytes": 1}
    monkeypatch.setattr(oc20_download, "IS2RE", dataclasses.replace(oc20_download.IS2RE, **small))
    validation, tests = (OC20.parts("10k", split, task="is2re") for split in ("val", "test"))
    assert [each.labelled for each in (*validation.values(), *tests.values())] == [True] * 4 + [False] * 4
    assert not server and len(OC20("10k", "train", task="is2re")) == 12
    assert [(each.part, each[2].sid) for each in tests.values()] == list(zip(PARTS, range(20, 24), strict=True))
    assert len(server) == 1


def test_the_is2re_sample_holds_minima_of_emt(monkeypatch, tmp_path):
    monkeypatch.setenv("NNET_CACHE", str(tmp_path))
    monkeypatch.setitem(generated.STRUCTURES["is2re"], "val", 2)
    dataset = OC20("sample", "val", task="is2re")
    assert dataset.generated and len(dataset) == 2
    for sample in dataset:
        atoms = ase.Atoms(sample.atomic_numbers, sample.pos_relaxed, cell=sample.cell[0], pbc=True, calculator=EMT())
        assert abs(atoms.get_forces()[~sample.fixed]).max() < 0.051 < (sample.pos - sample.pos_relaxed).abs().max()


def test_an_official_size_downloads_once_after_saying_what_it_needs(server, tmp_path, messages):
    assert energies(OC20("200K", "train")) == ADSORPTION
    assert messages.text.index("needs about 0.9 GB of disk") < messages.text.index("Downloading")
    assert len(OC20("200k", "train")) == 12 and server == ["/s2ef_train_200K.tar"]
    assert not list((tmp_path / "cache").rglob("*.tar"))


def test_the_validation_set_never_needs_the_training_archive(server):
    assert len(OC20("200k", "val")) == 12 and server == ["/s2ef_val_id.tar"]


def test_a_download_with_another_checksum_is_kept_and_used_once_it_is_renamed(server, tmp_path, messages):
    with (tmp_path / "served/s2ef_train_200K.tar").open("ab") as file:
        file.write(b"x")
    with pytest.raises(UserError, match=r"MD5 checksum.* kept as .*\.rejected.* yourself to .*200K\.tar\.$") as raised:
        len(OC20("200k", "train"))
    assert "again" not in str(raised.value)
    path = tmp_path / "cache/oc20/s2ef_train_200K.tar"
    for content, message in {b"<html>": "cannot be unpacked", bytes(10240): "has none of OC20's files"}.items():
        path.write_bytes(content)
        with pytest.raises(UserError, match=rf"200K\.tar {message}"):
            len(OC20("200k", "train"))
    path.with_suffix(".tar.rejected").replace(path)
    assert len(OC20("200k", "train")) == 12 and len(server) == 1 and "It is used as it is" in messages.text


def test_a_failed_download_says_where_to_put_the_file_and_then_uses_it(server, tmp_path):
    archive = (tmp_path / "served/s2ef_train_200K.tar").rename(tmp_path / "by_hand.tar")
    with pytest.raises(UserError, match=r"404.* yourself to .*cache/oc20/s2ef_train_200K\.tar"):
        len(OC20("200k", "train"))
    archive.rename(tmp_path / "cache/oc20/s2ef_train_200K.tar")
    assert len(OC20("200k", "train")) == 12


def test_a_download_that_breaks_off_continues_from_there(tmp_path, monkeypatch):
    content, starts = bytes(range(256)) * 1000, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            starts.append(int(self.headers["Range"].removeprefix("bytes=").rstrip("-")))
            self.send_response(206)
            self.send_header("Content-Length", len(content) - starts[-1])
            self.end_headers()
            self.wfile.write(content[starts[-1] :][:200_000])

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as loopback:
        threading.Thread(target=lambda: [loopback.handle_request() for _ in range(2)], daemon=True).start()
        check = wrong_md5(hashlib.md5(content).hexdigest())
        arguments = f"http://127.0.0.1:{loopback.server_port}/a", check, tmp_path / "a"
        with pytest.raises(UserError, match="Run again to continue"):
            download(*arguments)
        download(*arguments)
    assert (tmp_path / "a").read_bytes() == content and starts[1] > 150_000


@pytest.mark.parametrize("status", [202, 204, 403, 503])
def test_a_host_that_sends_no_file_is_quoted_and_told_who_asks(tmp_path, monkeypatch, status):
    agents = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            agents.append(self.headers["User-Agent"])
            self.send_response(status)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as loopback:
        threading.Thread(target=loopback.handle_request, daemon=True).start()
        with pytest.raises(UserError, match=f"HTTP {status}.* yourself to {tmp_path}/a"):
            download(f"http://127.0.0.1:{loopback.server_port}/a", wrong_md5(""), tmp_path / "a")
    assert agents[0].startswith("nnet/") and not list(tmp_path.iterdir())


def test_a_cache_that_moves_is_not_converted_again(server, tmp_path, monkeypatch):
    len(OC20("200k", "train"))
    moved = shutil.copytree(tmp_path / "cache", tmp_path / "moved", copy_function=shutil.copy)
    monkeypatch.setenv("NNET_CACHE", str(moved))
    assert energies(OC20("200k", "train")) == ADSORPTION
    assert len(list(moved.rglob("*.frames"))) == 2 and len(server) == 1


def test_a_disk_that_is_too_small_is_refused_before_any_download(server):
    with pytest.raises(UserError, match=r"10\.0 GB free\. Set NNET_CACHE"):
        len(OC20("all", "train"))
    assert not server
