"""Spellings and units of labels, and the layouts that ASE has no reader for, on generated files."""

import ase.db
import ase.io
import h5py
import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms
from structures import rattled_crystals, trajectory
from vasp_runs import outcar, vasprun, write_run

from nnet import UserError
from nnet.datasets import Calculations, Structures

CRYSTALS = rattled_crystals(3, symbols="Cu3Au")
KCAL = units.kcal / units.mol


def assert_holds(dataset, expected, stress=True):
    assert len(dataset) == len(expected)
    for sample, atoms in zip(dataset, expected, strict=True):
        assert sample.atomic_numbers.tolist() == atoms.numbers.tolist()
        np.testing.assert_allclose(sample.pos, atoms.positions, atol=1e-5)
        np.testing.assert_allclose(sample.energy.item(), atoms.get_potential_energy(), atol=1e-7)
        np.testing.assert_allclose(sample.forces, atoms.get_forces(), atol=1e-5)
        if stress:
            np.testing.assert_allclose(sample.stress[0], atoms.get_stress(), atol=1e-6)


def write(path, labels, length=1.0):
    """Write the crystals with what `labels` makes of their energy, forces, stress [3, 3] and volume."""
    copies = []
    for atoms in CRYSTALS:
        copies.append(copy := atoms.copy())
        copy.set_cell(atoms.cell / length, scale_atoms=True)
        values = atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress(voigt=False), atoms.get_volume()
        for name, value in labels(*values).items():
            (copy.arrays if np.shape(value) == (4, 3) else copy.info)[name] = (
                np.ravel(value) if np.shape(value) == (3, 3) and name != "virial" else value
            )
    ase.io.write(path, copies)
    return path


@pytest.mark.parametrize(
    "labels",
    [
        lambda e, f, s, v: {"REF_energy": e, "REF_forces": f, "REF_stress": s},
        lambda e, f, s, v: {"dft_energy": e, "dft_force": f, "virial": -s * v, "fermi_energy": 3.0, "force_ewald": -f},
        lambda e, f, s, v: {"energy_r2scan": e, "forces_r2scan": f, "virial_r2scan": -s * v},
        lambda e, f, s, v: {"TotEnergy": e, "REF_energy": e, "force": f, "REF_stress": s, "REF_virial": -s * v},
    ],
)
def test_common_spellings_are_found_and_announced(tmp_path, messages, labels):
    path = write(tmp_path / "a.xyz", labels)
    for _ in ("converting", "from the cache"):
        messages.text = ""
        assert_holds(Structures(path), CRYSTALS)
        assert f"reading energy from '{next(iter(labels(0, 0, 0, 0)))}'" in messages.text


def test_a_stress_and_a_virial_that_disagree_are_put_to_the_user(tmp_path):
    path = write(tmp_path / "a.xyz", lambda e, f, s, v: {"REF_energy": e, "force": f, "REF_stress": s, "virial": s * v})
    with pytest.raises(UserError, match=r"a\.xyz, frame 0: .* stress_key=REF_stress or virial_key=virial"):
        len(Structures(path))
    assert_holds(Structures(path, stress_key="REF_stress"), CRYSTALS)
    assert "stress" not in Structures(path).inputs_at(path)["input"][0]


def test_a_stress_of_six_numbers_is_read(tmp_path):
    path = write(tmp_path / "a.xyz", lambda e, f, s, v: {"energy": e, "force": f, "six": s.ravel()[[0, 4, 8, 5, 2, 1]]})
    path.write_text(path.read_text().replace("six=", "stress="))
    assert_holds(Structures(path), CRYSTALS)


@pytest.mark.parametrize(
    ("text", "energy", "length", "force", "stress"),
    [
        ("kcal/mol", KCAL, 1, KCAL, KCAL),
        ("Hartree, Bohr", units.Ha, units.Bohr, units.Ha / units.Bohr, units.Ha / units.Bohr**3),
        ("ry Ry/bohr -kbar", units.Ry, 1, units.Ry / units.Bohr, -0.1 * units.GPa),
        ("-eV/Å,GPa", 1, 1, -1, units.GPa),
    ],
)
def test_declared_units_are_converted(tmp_path, text, energy, length, force, stress):
    def labels(e, f, s, v):
        return {"REF_energy": e / energy, "REF_forces": f / force, "REF_stress": s / stress}

    assert_holds(Structures(write(tmp_path / "a.xyz", labels, length), units=text), CRYSTALS)


@pytest.mark.parametrize("text", ["furlong", "eV,Ry", "-eV", "Hartree/Bohr"])
def test_units_that_are_unknown_or_ambiguous_are_refused(text):
    with pytest.raises(UserError, match=text.lstrip("-")):
        Structures("a.xyz", units=text)


def test_schnetpack_states_its_units_and_wins_over_the_argument(tmp_path):
    with ase.db.connect(tmp_path / "a.db") as database:
        for atoms in CRYSTALS:
            in_bohr = ase.Atoms(atoms.numbers, atoms.positions / units.Bohr, cell=atoms.cell / units.Bohr, pbc=True)
            labels = {
                "dft_energy": [atoms.get_potential_energy() / KCAL],
                "dft_forces": atoms.get_forces() / units.Ha * units.Bohr,
            }
            database.write(in_bohr, data=labels | {"gap": [2.5]})
    stated = {"dft_energy": "kcal/mol", "dft_forces": "Ha/Bohr", "gap": "Ha"}
    ase.db.connect(tmp_path / "a.db").metadata = {"_property_unit_dict": stated, "_distance_unit": "Bohr"}
    for arguments in ({}, {"units": "kJ/mol"}):
        assert_holds(Structures(tmp_path / "a.db", **arguments), CRYSTALS, stress=False)
    sample = Structures(tmp_path / "a.db", target="gap")[0]
    assert sample.energy == 2.5 and np.allclose(sample.pos, CRYSTALS[0].positions, atol=1e-5)


@pytest.mark.parametrize("as_text", [False, True])
def test_deepmd_systems_are_found_in_folders(tmp_path, as_text):
    (system := tmp_path / "deep/system").mkdir(parents=True)
    (system / "type.raw").write_text("1 1 1 0")
    (system / "type_map.raw").write_text("Au\nCu\n")
    arrays = {
        "coord": [atoms.positions.ravel() for atoms in CRYSTALS],
        "box": [atoms.cell.array.ravel() for atoms in CRYSTALS],
        "energy": [atoms.get_potential_energy() for atoms in CRYSTALS],
        "force": [atoms.get_forces().ravel() for atoms in CRYSTALS],
        "virial": [-atoms.get_stress(voigt=False).ravel() * atoms.get_volume() for atoms in CRYSTALS],
    }
    for name, rows in arrays.items():
        for folder, part in [] if as_text else [("set.000", rows[:2]), ("set.001", rows[2:])]:
            (system / folder).mkdir(exist_ok=True)
            np.save(system / folder / name, part)
        np.savetxt(system / f"{name}.raw", rows if as_text else rows[:1])
    assert_holds(Structures(tmp_path), CRYSTALS)
    (system / "type_map.raw").write_text("Au\n")
    with pytest.raises(UserError, match=r"type 1 is beyond the 1 of type_map.raw"):
        len(Structures(tmp_path))


def test_ani_1x_has_a_label_per_method(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["AuCu3/atomic_numbers"] = CRYSTALS[0].numbers
        file["AuCu3/coordinates"] = [atoms.positions for atoms in CRYSTALS]
        for method, factor in {"wb97x_dz": 1, "wb97x_tz": 2}.items():
            file[f"AuCu3/{method}.energy"] = [factor * atoms.get_potential_energy() / units.Ha for atoms in CRYSTALS]
            file[f"AuCu3/{method}.forces"] = [factor * atoms.get_forces() / units.Ha for atoms in CRYSTALS]
    with pytest.raises(UserError, match=r"energy_key=wb97x_dz.energy or energy_key=wb97x_tz.energy"):
        len(Structures(tmp_path))
    assert_holds(Structures(tmp_path, energy_key="wb97x_dz.energy"), CRYSTALS, stress=False)


@pytest.fixture
def cifs(tmp_path):
    for name, atoms in zip(("007", "1.10", "mp-3"), CRYSTALS, strict=True):
        ase.io.write(tmp_path / f"{name}.cif", atoms)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "007,1.5\n1.10,-2\nmp-3,3e-1\n",
        "\ufeffid;gap\r\n007;1,5\r\n;\r\n1.10;-2\r\nmp-3;0,3\r\n\r\n",
        "Band gaps, by PBE\n\nid\tformula\tgap\n007.cif\tA\t1.5\n1.10.cif\tB\t-2\nmp-3.cif\tC\t0.3",
        ',id,Gap\n0,"007",1.5\n1,"1.10",-2\n2,"mp-3",0.3\n',
        "gap,id\n1.5,007\n-2,1.10\n0.3,mp-3\n",
        "007  1.5\n1.10 -2\nmp-3 0.3\n",
    ],
)
def test_id_prop_as_people_save_it_gives_the_same_targets(cifs, text):
    (cifs / "id_prop.csv").write_text(text)
    for target in ("target", "gap"):
        assert {each.name: each.energy.item() for each in Structures(cifs, target=target)} == {
            "007": 1.5,
            "1.10": -2,
            "mp-3": 0.3,
        }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("7,1\n1.10,2\n", "line 1: there is no 7.cif"),
        ("007,1\n1.10,high\n", "line 2: 'high' is not a number"),
        ("007;1,234\n", "line 1: the comma in '1,234' may mark thousands or decimals"),
        ("007,1,5\n1.10,2\n", "line 2 has 1 values, and line 1 has 2"),
        ("a,1\n", "no row has the name of a CIF"),
    ],
)
def test_a_faulty_id_prop_is_named_with_its_line(cifs, text, message):
    (cifs / "id_prop.csv").write_text(text)
    with pytest.raises(UserError, match=f"id_prop.csv: {message}"):
        len(Structures(cifs))


def test_a_tree_of_500_vasp_runs_reads_each_once_and_names_the_crashed(cli, tmp_path):
    frames, expected = trajectory(3), 0
    for number in range(500):
        outputs = [("OUTCAR", "vasprun.xml"), ("OUTCAR",), ("vasprun.xml",)][number % 3]
        write_run(tmp_path / f"runs/{number // 50}/{number}", frames[: 1 + number % 2], outputs)
        expected += 1 + number % 2
    write_run(crashed := tmp_path / "runs/crashed", frames)
    (crashed / "OUTCAR").write_text(outcar(frames)[:-200])
    (crashed / "vasprun.xml").write_text(vasprun(frames[:1])[:-20])  # it is written with more delay
    write_run(tmp_path / "runs/queued", frames, outputs=())
    write_run(tmp_path / "runs/killed_at_once", frames, outputs=())
    (tmp_path / "runs/killed_at_once/OUTCAR").touch()
    (tmp_path / "runs/0/again").symlink_to(tmp_path / "runs")
    result = cli(
        "-c", "configs/custom/potential.py", "train=runs", "val=runs/0/0", "size=small", "-m", "pass"
    ).succeeded()
    assert f"train: {expected + 2} samples" in result.out
    assert "runs/crashed/OUTCAR: the calculation did not finish; it has 2 complete frames" in result.err
    assert (
        "killed_at_once/OUTCAR: the calculation did not finish; it has 0" in result.err and "runs/queued" in result.err
    )


@pytest.mark.parametrize(("name", "text_of"), [("OUTCAR", outcar), ("vasprun.xml", vasprun)])
def test_a_vasp_run_cut_anywhere_gives_only_true_frames(tmp_path, name, text_of):
    text, counts = text_of(CRYSTALS), set()
    for length in [*np.random.default_rng(0).integers(len(text) // 2, len(text), 60), len(text)]:
        (tmp_path / name).write_text(text[:length])
        dataset = Structures(tmp_path / name, units="Hartree")  # which the format overrules
        assert_holds(dataset, CRYSTALS[: len(dataset)])
        counts.add(len(dataset))
    assert counts == {1, 2, 3}


@pytest.mark.parametrize("name", ["OUTCAR", "vasprun.xml"])
def test_a_step_that_reached_nelm_is_named_and_can_be_dropped(tmp_path, messages, name):
    frames = trajectory(4)
    frames[0].info["electronic_steps"], frames[1].info["electronic_steps"] = 59, 60
    write_run(tmp_path / "run", frames, [name])
    Calculations(tmp_path).check([])
    assert f"pass drop=true.\n  {tmp_path}/run/{name}, frame 1\n" in messages.text and "frame 0" not in messages.text
    assert len(Calculations(tmp_path, drop=True).training) == 2


def test_what_else_lies_in_a_calculations_folder_is_not_read(tmp_path):
    write_run(tmp_path / "run", CRYSTALS[:1], ["OUTCAR"])
    fixed, foreign = CRYSTALS[0].copy(), CRYSTALS[0].repeat(2)
    for name, atoms in {"POSCAR": fixed, "CONTCAR": foreign}.items():
        atoms.set_constraint(FixAtoms([len(atoms) - 1]))
        ase.io.write(tmp_path / "run" / name, atoms)
    for name in ("OUTCAR.bak", "OUTCAR~", "tmp/pwscf.save/OUTCAR", "bands/bands.dat"):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_text("1 2" if name.endswith("dat") else outcar(CRYSTALS))
    with h5py.File(tmp_path / "run/force_constants.hdf5", "w") as file:
        file["force_constants"] = np.eye(3)
    assert_holds(Structures(tmp_path), CRYSTALS[:1])
    assert "fixed" not in Structures(tmp_path)[0]
    (tmp_path / "run/CONTCAR").write_text("")
    assert Structures(tmp_path)[0].fixed.tolist() == [False, False, False, True]


def test_labels_of_two_methods_are_not_paired_unasked(tmp_path):
    path = write(tmp_path / "a.xyz", lambda e, f, s, v: {"dft_energy": e, "forces_xtb": f})
    with pytest.raises(UserError, match="different methods"):
        len(Structures(path))
    assert "forces" not in Structures(path, energy_key="dft_energy")[0]
    path = write(tmp_path / "b.xyz", lambda e, f, s, v: {"tz_energy": e, "tz_forces": f})
    assert "forces" not in Structures(path, energy_key="dz_energy")[0]


def test_a_unit_that_is_not_named_stays_the_formats_own(tmp_path):
    np.savez(tmp_path / "a.npz", z=[1, 1], R=np.eye(3)[None, :2], E=[2.0], F=np.ones((1, 2, 3)))
    sample = Structures(tmp_path, units="Bohr")[0]
    assert [sample.energy, sample.pos[0, 0], sample.forces[0, 0]] == pytest.approx(
        [2 * KCAL, units.Bohr, KCAL / units.Bohr]
    )


def test_a_second_column_is_chosen_by_its_name_and_never_guessed(cifs):
    (cifs / "id_prop.csv").write_text("# id,gap,ef\n007,1.5,7\n")
    assert Structures(cifs, target="ef")[0].energy == 7
    (cifs / "id_prop.csv").write_text("007,1.5,7\n")
    assert "energy" not in Structures(cifs, target="ef")[0] and Structures(cifs, target="column3")[0].energy == 7
