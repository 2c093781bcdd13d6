"""The JSON of mlearn, MPtrj and MatPES, and SPICE's HDF5, on look-alikes that are generated with EMT."""

import gzip
import json
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from ase.units import Bohr, GPa, Ha
from mutations import assert_no_silent_change
from structures import rattled_crystals

from nnet import UserError
from nnet.datasets import Structures
from nnet.datasets.atoms.formats.training_sets import json_stream, pymatgen_json, spice
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys

CASES = Path(__file__).parent / "cases/user_files"
CRYSTALS = rattled_crystals(3, symbols="Cu3Au")


def structure(atoms):
    sites = [
        {"species": [{"element": atom.symbol, "occu": 1}], "xyz": atom.position.tolist(), "properties": {}}
        for atom in atoms
    ]
    return {"@class": "Structure", "charge": None, "lattice": {"matrix": atoms.cell.tolist()}, "sites": sites}


def kbar(atoms):
    return atoms.get_stress(voigt=False) * -10 / GPa


def plain(atoms):
    return {
        "structure": structure(atoms),
        "energy": atoms.get_potential_energy(),
        "forces": atoms.get_forces().tolist(),
    }


def mlearn(atoms):
    outputs = plain(atoms) | {"virial_stress": kbar(atoms)[[0, 1, 2, 0, 1, 0], [0, 1, 2, 1, 2, 2]].tolist()}
    return {"group": "Elastic", "outputs": outputs, "structure": outputs.pop("structure")}


def matpes(atoms):
    stress = kbar(atoms)[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]].tolist()
    others = {"matpes_id": "a", "abs_forces": [1] * 4, "cohesive_energy_per_atom": 1, "formation_energy_per_atom": None}
    return {"builder_meta": {"license": None}, **plain(atoms), "stress": stress, **others}


def mptrj(atoms):
    energy = atoms.get_potential_energy()
    energies = {"uncorrected_total_energy": energy, "corrected_total_energy": energy - 4, "energy_per_atom": -1}
    return {
        "structure": structure(atoms),
        **energies,
        "force": atoms.get_forces().tolist(),
        "stress": kbar(atoms).tolist(),
    }


FIRST, *OTHERS = map(mptrj, CRYSTALS)
TEXTS = {
    "mlearn.json": json.dumps(list(map(mlearn, CRYSTALS))),
    "matpes.json.gz": json.dumps(list(map(matpes, CRYSTALS)), indent=1),
    "matpes.jsonl": "\n".join(json.dumps(matpes(atoms)) for atoms in CRYSTALS),
    "mptrj.json": json.dumps({"mp-1": {"mp-1-0-0": FIRST}, "mp-2": dict(enumerate(OTHERS))}),
    "chgnet.json": json.dumps({key: [each[key] for each in (FIRST, *OTHERS)] for key in FIRST}),
}


def assert_holds(dataset):
    assert len(dataset) == len(CRYSTALS)
    for sample, atoms in zip(dataset, CRYSTALS, strict=True):
        assert sample.atomic_numbers.tolist() == atoms.numbers.tolist() and sample.pbc.all()
        assert sample.energy.item() == atoms.get_potential_energy()
        np.testing.assert_allclose(sample.pos, atoms.positions, atol=1e-6)
        np.testing.assert_allclose(sample.cell[0], atoms.cell, atol=1e-6)
        np.testing.assert_allclose(sample.forces, atoms.get_forces(), atol=1e-6)
        np.testing.assert_allclose(sample.stress[0], atoms.get_stress(), atol=1e-7)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("chunk", [7, 2**20])
def test_each_layout_is_found_in_a_folder_and_read_in_ases_units(tmp_path, messages, monkeypatch, name, chunk):
    monkeypatch.setattr(json_stream, "_CHUNK", chunk)
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(TEXTS[name].encode()))
    (tmp_path / "transformations.json").write_text(json.dumps(structure(CRYSTALS[0])))
    (tmp_path / "task.json").write_text(json.dumps({"dir": "a", "output": plain(CRYSTALS[0])}))
    (tmp_path / "settings.json").write_text('{"sites": ["top", "bridge"]}')
    assert_holds(Structures(tmp_path))
    assert not messages.warnings


def test_mlearns_published_copper_has_two_shears_swapped(tmp_path, messages):
    records = [mlearn(atoms) | {"element": "Cu", "tag": "test"} for atoms in CRYSTALS]
    for record in records:
        stress = record["outputs"]["virial_stress"]
        stress[4], stress[5] = stress[5], stress[4]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert_holds(Structures(tmp_path))
    assert "xy, xz, yz" in messages.warnings[0]


def test_mptrj_gives_its_corrected_energy_on_request(tmp_path):
    (tmp_path / "a.json").write_text(TEXTS["mptrj.json"])
    sample = Structures(tmp_path, energy_key="corrected_total_energy")[0]
    assert sample.energy == CRYSTALS[0].get_potential_energy() - 4 and "forces" in sample and "stress" in sample


def test_a_stress_of_unknown_unit_is_left_out_until_that_is_given(tmp_path, messages):
    (tmp_path / "a.json").write_text(json.dumps([plain(each) | {"stress": kbar(each).tolist()} for each in CRYSTALS]))
    assert "stress" not in Structures(tmp_path)[0] and "units=-kbar" in messages.warnings[0]
    assert_holds(Structures(tmp_path, units="-kbar"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"occu": 1', '"occu": 0.5', "frame 0: a site is partly occupied"),
        ('"Au"', '"Zz"', "frame 0: the element 'Zz' is no chemical symbol"),
        ('"matpes_id":', "matpes_id:", r"frame 0: line \d+ is not valid JSON"),
        ("\n]", ", 3]", "frame 3: an entry has no 'structure'"),
        ("\n]", "", "frame 3: the file ends before its JSON does"),
    ],
)
def test_a_fault_in_json_is_named(tmp_path, old, new, message):
    (tmp_path / "a.json").write_text(TEXTS["matpes.json.gz"].replace(old, new))
    with pytest.raises(UserError, match=f"a.json, {message}"):
        len(Structures(tmp_path))


def test_json_is_read_in_little_memory_and_an_entry_past_the_limit_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "a.json").write_text(json.dumps([plain(CRYSTALS[0]) | {"log": ["x" * 10**5]}] * 300))
    tracemalloc.start()
    try:
        assert sum(1 for _ in pymatgen_json.read_json(path, LabelKeys())) == 300
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(json_stream, "MAX_VALUE_LENGTH", 10**4)
    with pytest.raises(UserError, match="the most that is read at once"):
        len(Structures(path))


def test_mutated_json_gives_true_frames_or_an_error(tmp_path, messages):
    (tmp_path / "a.json").write_text(TEXTS["mptrj.json"].replace("}, ", "},\n"))
    assert_no_silent_change(tmp_path / "a.json", tmp_path, messages)


def test_the_cases_give_their_right_values():
    crystal = Structures(CASES / "pymatgen.json")[0]
    assert crystal.energy.item() == pytest.approx(0.156397, abs=1e-6)
    assert crystal.forces[0].tolist() == pytest.approx([-0.044505, -0.347898, -0.552653], abs=1e-6)
    water = Structures(CASES / "spice.hdf5")[0]
    assert water.energy.item() == pytest.approx(1.977783, abs=1e-6) and not water.pbc.any()
    assert water.forces[0].tolist() == pytest.approx([-1.308787, -1.993785, 0], abs=1e-5)
    assert water.pos[1].tolist() == pytest.approx([1.15, 0.2, 0.3], abs=1e-6)


def test_spice_gives_charges_and_either_energy(tmp_path, messages):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["empty/conformations"] = np.zeros(0)
        for name, smiles in {"ions": "[Mg+2:1].[Cl-:2]", "oxide": "[O--].[H:2]"}.items():
            group = file.create_group(name)
            group.create_dataset("smiles", data=[smiles], dtype=h5py.string_dtype())
            group.create_dataset("subset", data=["Pairs"], dtype=h5py.string_dtype())
            group["atomic_numbers"] = np.array([12, 17] if name == "ions" else [8, 1], dtype=np.int16)
            group["conformations"] = np.array([[[0, 0, 0], [0, 0, 4]]] * 2, dtype=np.float32)
            group["dft_total_energy"] = [-3.0, -4.0]
            group["formation_energy"] = [-1.0, -2.0]
            group["dft_total_gradient"] = np.ones((2, 2, 3), dtype=np.float32)
        file["oxide/conformations"].attrs["units"] = "nanometers"
    frames = [each for each in spice.read_spice(tmp_path / "a.hdf5", LabelKeys()) if isinstance(each, Frame)]
    assert [each.charge for each in frames] == [1, 1, -2, -2] and frames[0].config_type == "Pairs"
    assert [each.positions[1, 2] for each in frames[1:3]] == [4 * Bohr, 40] and frames[1].energy == -4 * Ha
    sample = Structures(tmp_path, energy_key="formation_energy", units="eV")[1]
    assert sample.energy == -2 * Ha and sample.forces[0, 0].item() == pytest.approx(-Ha / Bohr)
    assert "no conformations" in messages.warnings[0] and "contradicts units=eV" in messages.warnings[1]
