import os
import pickle

import ase.db
import ase.io
import lmdb
import numpy as np
import pytest
import torch
from ase.constraints import FixCartesian
from structures import labelled_slabs
from torch_geometric.data import Data

from nnet import UserError
from nnet.datasets import Structures
from nnet.models import ForceField
from nnet.models.atoms.output_atoms import to_atoms
from nnet.networks import GauntNet

SLABS = labelled_slabs(6)


def assert_holds(dataset, expected):
    assert len(dataset) == len(expected)
    for sample, atoms in zip(dataset, expected, strict=True):
        assert sample.atomic_numbers.tolist() == atoms.numbers.tolist()
        assert sample.tags.tolist() == atoms.get_tags().tolist()
        assert sample.fixed.tolist() == (atoms.get_tags() == 0).tolist()
        assert sample.energy.dtype == torch.float64 and sample.pbc.all()
        assert sample.energy.item() == pytest.approx(atoms.get_potential_energy(), abs=1e-12)
        np.testing.assert_allclose(sample.pos, atoms.positions, atol=1e-6)
        np.testing.assert_allclose(sample.cell[0], atoms.cell, atol=1e-6)
        np.testing.assert_allclose(sample.forces, atoms.get_forces(apply_constraint=False), atol=1e-6)


def write_lmdb(path, records, protocol=4):
    with lmdb.open(str(path), subdir=False) as database, database.begin(write=True) as transaction:
        for key, record in enumerate(records):
            transaction.put(str(key).encode(), pickle.dumps(record, protocol))


def oc20_record(atoms):
    return Data(
        pos=torch.tensor(atoms.positions.T.copy()).T,  # not contiguous
        cell=torch.tensor(atoms.cell.array)[None],
        atomic_numbers=torch.tensor(atoms.numbers).float(),
        tags=atoms.get_tags(),
        fixed=torch.tensor(atoms.get_tags() == 0).float(),
        force=torch.tensor(atoms.get_forces(apply_constraint=False)),
        y=np.float64(atoms.get_potential_energy()),
    )


def write(path, structures=SLABS):
    if path.suffix == ".lmdb":
        write_lmdb(path, map(oc20_record, structures))
    elif path.suffix in (".db", ".aselmdb"):
        with ase.db.connect(path) as database:
            for atoms in structures:
                database.write(atoms)
    else:
        ase.io.write(path, structures)
    return path


FILES = ["a.extxyz", "a.xyz.gz", "a.extxyz.xz", "a.traj", "a.db", "a.aselmdb", "a.lmdb"]


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_samples_with_true_forces_on_fixed_atoms(tmp_path, name):
    write(tmp_path / name)
    assert_holds(Structures(tmp_path / name), SLABS)
    assert_holds(Structures(tmp_path), SLABS)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kept", [0, 0.3, 0.55, 0.9])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = write(tmp_path / name)
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(UserError, match=name):
        list(Structures(path))


def test_a_file_cut_inside_its_last_number_is_refused_but_a_missing_newline_is_not(tmp_path):
    path = write(tmp_path / "a.extxyz")
    os.truncate(path, path.stat().st_size - 1)
    assert_holds(Structures(path), SLABS)
    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(UserError, match=r"frame 5: .* truncated"):
        len(Structures(path))


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n5\n", "\n\n\n5\n") + "\n\n",
        lambda text: text.replace("energy=", "Energy=").replace(":forces:", ":Forces:"),
        lambda text: text.replace(":forces:", ":force:"),
        lambda text: text.replace("Lattice=", "lattice=").replace("Properties=", "properties=").replace("pbc", "PBC"),
    ],
)
def test_extxyz_as_people_save_it_reads_the_same(tmp_path, retype):
    path = write(tmp_path / "a.extxyz")
    path.write_bytes(retype(path.read_text()).encode())
    assert_holds(Structures(path), SLABS)


def test_labels_under_other_keys_are_read_on_request(tmp_path):
    path = write(tmp_path / "a.extxyz")
    path.write_text(path.read_text().replace("energy=", "REF_energy=").replace(":forces:", ":REF_forces:"))
    assert "energy" not in Structures(path, energy_key="energy")[0]
    assert_holds(Structures(path, energy_key="REF_energy", forces_key="REF_forces"), SLABS)


def test_folders_and_globs_go_in_numeric_order_and_skip_what_is_not_data(tmp_path):
    for number, atoms in zip((2, 10, 100), SLABS, strict=False):
        write(tmp_path / f"part{number}.traj", [atoms])
    for stray in ("README.md", "metadata.npz", ".DS_Store", "index.json", "data.lmdb-lock", "notes"):
        (tmp_path / stray).write_text("not a structure")
    assert_holds(Structures(tmp_path), SLABS[:3])
    assert_holds(Structures(tmp_path / "part1*.traj"), SLABS[1:3])


def test_nothing_is_opened_before_the_first_use(tmp_path):
    dataset = Structures(tmp_path / "absent.traj")
    with pytest.raises(UserError, match=r"absent\.traj: no such file"):
        len(dataset)


def test_loader_workers_read_an_lmdb_under_two_names_after_their_parent_has(tmp_path):
    (tmp_path / "b.lmdb").symlink_to(write(tmp_path / "a.lmdb"))
    dataset = Structures(tmp_path)
    assert_holds(dataset, SLABS * 2)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, collate_fn=lambda sample: sample, num_workers=1)
    assert_holds(list(loader), SLABS * 2)


@pytest.mark.parametrize("name", ["a.extxyz", "a.traj", "a.db", "a.aselmdb"])
def test_an_atom_held_along_some_axes_is_free_and_that_is_said(tmp_path, messages, name):
    atoms = labelled_slabs(1)[0]
    atoms.set_constraint([FixCartesian(0), FixCartesian(1, [False, False, True])])
    assert Structures(write(tmp_path / name, [atoms]))[0].fixed.nonzero().tolist() == [[0]]
    (warning,) = messages.warnings
    assert name in warning and "count as free" in warning


def test_an_aselmdb_says_what_other_formats_say_and_keeps_its_keys(tmp_path, messages):
    with ase.db.connect(tmp_path / "a.aselmdb") as database:
        for number, atoms in enumerate(labelled_slabs(3)):
            atoms.set_initial_magnetic_moments([2] * len(atoms))
            atoms.calc.atoms = atoms.copy()  # or ASE takes the labels for stale
            database.write(atoms, energy_unit="meV", data={"charge": number, "config_forces_weight": 0.5})
    dataset = Structures(tmp_path / "a.aselmdb")
    dataset.check_data(["energy"])
    assert dataset[0].label_weights.tolist() == [[1, 0.5, 1]]
    assert all(text in messages.text for text in ("energy in meV", "but not of the forces", "the charge varies"))
    atoms = to_atoms(dataset[2], {}, ForceField(GauntNet()))
    assert (atoms.info["charge"], atoms.info["input_energy_unit"]) == (2, "meV")
    assert atoms.get_initial_magnetic_moments()[0] == 2


def test_predictions_keep_the_further_fields_of_an_lmdb_but_not_its_graph(tmp_path):
    record = oc20_record(SLABS[0])
    charges = np.arange(len(SLABS[0])) / 4
    record.update({"y_init": 1.5, "site": "top", "charges": charges, "edge_index": torch.zeros(2, 5)})
    write_lmdb(tmp_path / "a.lmdb", [record])
    dataset = Structures(tmp_path / "a.lmdb")
    atoms = to_atoms(dataset[0], {}, ForceField(GauntNet()))
    assert atoms.info == {"y_init": 1.5, "site": "top"} and atoms.arrays["charges"].tolist() == charges.tolist()


def test_deleted_rows_of_an_aselmdb_are_skipped(tmp_path):
    path = write(tmp_path / "a.aselmdb")
    with ase.db.connect(path) as database:
        database.delete([1, 3, 4])
    assert_holds(Structures(path), [SLABS[1], SLABS[4], SLABS[5]])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_of_every_protocol_are_read(tmp_path, protocol):
    write_lmdb(tmp_path / "a.lmdb", map(oc20_record, SLABS), protocol)
    assert_holds(Structures(tmp_path / "a.lmdb"), SLABS)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("inside_a_tensor", [False, True])
def test_a_pickle_that_names_another_class_is_refused_and_not_run(tmp_path, inside_a_tensor):
    record = Calls(os.mkdir, str(tmp_path / "ran"))
    if inside_a_tensor:
        record = Calls(torch.storage._load_from_bytes, pickle.dumps(record))
    write_lmdb(tmp_path / "a.lmdb", [record])
    with pytest.raises(UserError, match=r"a\.lmdb, frame 0: the pickle names posix\.mkdir"):
        Structures(tmp_path / "a.lmdb")[0]
    assert not (tmp_path / "ran").exists()


def test_conversion_happens_once_resumes_and_follows_edits(tmp_path, monkeypatch):
    monkeypatch.setenv("NNET_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    for number in range(3):
        write(tmp_path / f"data/{number}.traj", SLABS[2 * number : 2 * number + 2])

    def converted():
        len(Structures(tmp_path / "data"))
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.frames")}

    first = converted()
    assert len(first) == 3 and converted() == first
    lost = next(iter(first))
    lost.rename(lost.with_name(f".{lost.name}.1.partial"))  # as a kill leaves it
    assert [path for path, time in converted().items() if time != first[path]] == [lost]
    assert not list((tmp_path / "cache").rglob("*.partial"))
    write(tmp_path / "data/2.traj", SLABS[4:5])
    assert_holds(Structures(tmp_path / "data"), SLABS[:5])


@pytest.mark.parametrize(
    ("path", "frames", "energy"),
    [
        ("s2ef_val_20", 20, 3.431437),
        ("is2re_val_20/data.lmdb", 20, -0.401909),
        ("pyg2_pickle/*.lmdb", 1, 3.968356),
        ("trajectories/val", 636, -57.749083),
        ("repacked/raw/train/0.extxyz.xz", 1000, -480.321108),
        ("repacked/aselmdb/val.aselmdb", 636, -57.749083),
        ("repacked/aselmdb/val_first20_plain_json.aselmdb", 20, -57.749083),
    ],
)
def test_real_oc20_files_give_their_check_values(oc20, path, frames, energy):
    dataset = Structures(oc20 / path)
    assert len(dataset) == frames
    assert dataset[0].energy.item() == pytest.approx(energy, abs=1e-6)
    assert dataset[-1].fixed.any() and dataset[-1].forces.shape == dataset[-1].pos.shape


def test_official_records_are_what_torch_itself_unpickles(oc20):
    path = oc20 / "s2ef_val_20/data.lmdb"
    sample = Structures(path)[7]
    with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as database, database.begin() as transaction:
        record = vars(pickle.loads(transaction.get(b"7")))
    for ours, theirs in {"pos": "pos", "cell": "cell", "forces": "force", "tags": "tags", "fixed": "fixed"}.items():
        assert (sample[ours] == record[theirs]).all()
    assert (sample.sid, sample.fid) == (1981709, 7)
