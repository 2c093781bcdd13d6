"""The validation split of a user's data, and the check before training."""

import ase.build
import ase.io
import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms
from structures import rattled_crystals, trajectory, with_labels

from nnet import UserError
from nnet.datasets import Calculations


def origins(dataset):
    return [sample.origin.rsplit("/", 1)[1] for sample in dataset]


@pytest.mark.parametrize("seed", range(4))
def test_short_trajectories_are_held_out_whole(tmp_path, seed):
    lengths = np.random.default_rng(seed).integers(1, 8, 20)
    for number, length in enumerate(lengths):
        ase.io.write(tmp_path / f"{number}.traj", trajectory(length, number))
    data = Calculations(tmp_path, split_seed=seed, validation_share=0.2)
    training, validation = origins(data.training), origins(data.validation)
    assert len({*training, *validation}) == len(training + validation) == lengths.sum()
    assert not {each.split(",")[0] for each in training} & {each.split(",")[0] for each in validation}
    assert abs(len(validation) - 0.2 * lengths.sum()) <= 4
    assert validation == origins(Calculations(tmp_path, split_seed=seed, validation_share=0.2).validation)
    assert validation != origins(Calculations(tmp_path, split_seed=seed + 9, validation_share=0.2).validation)


@pytest.mark.parametrize("per_file", [40, 1])
def test_one_long_trajectory_gives_its_end_also_if_each_frame_is_a_file(tmp_path, per_file):
    frames = trajectory(40)
    for start in range(0, 40, per_file):
        ase.io.write(tmp_path / f"{start}.xyz", frames[start : start + per_file])
    assert [each.energy for each in Calculations(tmp_path).validation] == [
        x.get_potential_energy() for x in frames[36:]
    ]


def test_rattled_copies_of_a_crystal_are_no_trajectory(tmp_path):
    ase.io.write(tmp_path / "a.xyz", rattled_crystals(80, spread=0.05)[::2])
    assert len({tuple(origins(Calculations(tmp_path, split_seed=seed).validation)) for seed in range(3)}) == 3


@pytest.mark.parametrize("seed", range(5))
def test_copies_stay_together_and_training_keeps_isolated_atoms_and_every_element(tmp_path, messages, seed):
    rare = [*rattled_crystals(1, symbols="Cu3Ag"), with_labels(ase.Atoms("Cu")), with_labels(ase.Atoms("Pt"))]
    ase.io.write(tmp_path / "a.xyz", [*rare, *rattled_crystals(8, seed=1)])
    ase.io.write(tmp_path / "b.xyz", rattled_crystals(8, seed=1))
    data = Calculations(tmp_path, validation_share=0.5, split_seed=seed)
    assert origins(data.training)[:3] == [f"a.xyz, frame {number}" for number in range(3)] and len(data.validation) > 6
    data.check(["energy", "forces"])
    assert "no findings" in messages.text


def test_entries_named_for_a_set_belong_to_it(tmp_path):
    for seed, name in enumerate(["train_300K.xyz", "extra.xyz", "my-valid.xyz", "test/a.xyz", "latest.xyz"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        ase.io.write(tmp_path / name, rattled_crystals(2**seed, seed))
    data = Calculations(tmp_path)
    assert (len(data.training), len(data.validation), len(data.test)) == (1 + 2 + 16, 4, 8)
    assert len(Calculations(tmp_path, val=tmp_path / "extra.xyz").training) == 1 + 16
    (tmp_path / "train_300K.xyz").unlink()
    assert len(Calculations(tmp_path).test) == 8


def test_a_stress_key_that_no_frame_has_is_refused(tmp_path):
    ase.io.write(tmp_path / "a.xyz", rattled_crystals(4))
    with pytest.raises(UserError, match=r"no frame of .* has 'REF_stres'"):
        Calculations(tmp_path, stress_key="REF_stres").check([])


@pytest.mark.parametrize(("atoms", "axes", "count"), [(slice(2), slice(2), 2), (slice(4), slice(3), 4)])
def test_forces_zeroed_along_some_axes_or_on_all_atoms_are_named(tmp_path, messages, atoms, axes, count):
    structures = [*rattled_crystals(4), with_labels(ase.build.bulk("Cu", cubic=True), forces=np.zeros((4, 3)))]
    structures[1].calc.results["forces"][atoms, axes] = 0
    ase.io.write(tmp_path / "a.xyz", structures)
    Calculations(tmp_path).check([])
    assert f"frame 1: on {count} of 4 atoms" in messages.text and "frame 4: on" not in messages.text


def test_a_run_keeps_its_split_when_more_calculations_arrive(cli, tmp_path):
    (tmp_path / "data").mkdir()
    ase.io.write(tmp_path / "data/b.xyz", rattled_crystals(30))
    words = "-c", "configs/custom/potential.py"
    cli(*words, "data=data", "size=small", "--max_steps", 1).succeeded()
    scores = []
    for _ in range(2):
        cli(*words, "--mode", "evaluation").succeeded()
        scores.append((tmp_path / "callbacks/custom/potential/evaluation.json").read_text())
        ase.io.write(tmp_path / "data/a.xyz", rattled_crystals(17, seed=1))
    assert scores[0] == scores[1]
    cli(*words, "--load_last").refused("other training data")


def test_faults_that_stop_a_run_are_named_together_and_can_be_dropped(cli, tmp_path):
    training, validation = rattled_crystals(12), [*rattled_crystals(3, seed=1), *rattled_crystals(1, symbols="Cu3Au")]
    training[2].positions[3] = training[2].positions[1]
    training[2].calc.atoms = training[2].copy()
    training[5].calc.results["forces"][1, 1] = np.nan
    validation[0].calc.results["energy"] = np.inf
    del training[7].calc.results["forces"]
    ase.io.write(tmp_path / "train.xyz", training)
    ase.io.write(tmp_path / "val.xyz", validation)
    words = "-c", "configs/custom/potential.py", "data=.", "size=small", "epochs=1"
    cli(*words).refused(
        "train.xyz, frame 2: atoms 1 and 3 are at one point",
        *("train.xyz, frame 5: forces", "val.xyz, frame 0: energy", "val.xyz, frame 3: Au", "drop=true"),
        *("train.xyz, frame 7: no forces", "missing=mask"),
    )
    result = cli(*words, "drop=true", "missing=mask").succeeded()
    assert (
        "train: 10 samples" in result.out
        and "val: 2 samples" in result.out
        and "9 of 10 structures have forces" in result.out
    )
    cli(*words[:2]).refused("no data", "data=PATH")


REAL = {
    "ethanol": "md/rmd17_ethanol/train.xyz",
    "3bpa": "md/3bpa/train_300K.xyz",
    "silicon": "periodic/mlearn_si/train.xyz",
}


@pytest.fixture(scope="module")
def real(outside):
    return {name: ase.io.read(outside / "data/atoms" / path, ":220") for name, path in REAL.items()}


@pytest.fixture
def findings(real, tmp_path, messages):
    """Put every second real frame into a file of its own, let `plant` change each of those, and check both files."""

    def findings(name, plant):
        copies = [with_same_labels(atoms) for atoms in real[name]]
        for number, atoms in enumerate(copies[1::2]):
            plant(number, atoms, atoms.calc.results)
            atoms.calc.atoms = atoms.copy()
        ase.io.write(tmp_path / "good.xyz", copies[:-2:2])
        ase.io.write(tmp_path / "planted.xyz", copies[1:-2:2])
        ase.io.write(tmp_path / "held.traj", copies[-2:-1])
        Calculations(train=tmp_path / "*.xyz", val=tmp_path / "held.traj").check(["energy", "forces"])
        return messages.text.replace(f"{tmp_path}/", "").partition("Checked")[2]

    return findings


def with_same_labels(atoms):
    copy = atoms.copy()
    copy.calc = type(atoms.calc)(copy, **atoms.calc.results)
    return copy


def scaled(label, factor):
    return lambda number, atoms, labels: labels.update({label: labels[label] * factor})


@pytest.mark.parametrize("name", REAL)
def test_true_frames_in_two_files_have_no_findings(findings, name):
    assert "no findings" in findings(name, scaled("energy", 1))


@pytest.mark.parametrize("name", REAL)
def test_faults_of_single_frames_are_named(findings, name):
    def plant(number, atoms, labels):
        if number == 3:
            atoms.positions[1] = atoms.positions[0] + 0.2
        labels["energy"] += 5.0 * len(atoms) * (number == 5)
        labels["forces"][0] += 200.0 * (number == 7)
        if number == 2:
            atoms.set_constraint(FixAtoms([0, 1]))
            labels["forces"][:2] = 0

    blocks = findings(name, plant).replace("\n  ", " ").splitlines()
    for words, frame in {"overlap": 3, "energies are outliers": 5, "forces are outliers": 7, "zeroed": 2}.items():
        (block,) = [block for block in blocks if words in block]
        assert f"planted.xyz, frame {frame}:" in block and "good.xyz" not in block


@pytest.mark.parametrize(("name", "offset"), [("ethanol", 0.1), ("3bpa", -0.05), ("silicon", 0.1), ("silicon", -30)])
def test_an_energy_offset_between_files_is_measured(findings, name, offset):
    text = findings(name, lambda _, atoms, labels: labels.update(energy=labels["energy"] + offset * len(atoms)))
    line = text.partition("energy offset")[2].splitlines()[1].split()
    assert "1 finding" in text and {line[0].rstrip(":"), line[6].rstrip(",")} == {"good.xyz", "planted.xyz"}
    assert float(line[1]) * (1 if line[0] == "planted.xyz:" else -1) == pytest.approx(offset, rel=0.15)


@pytest.mark.parametrize(
    ("name", "label", "factor", "words"),
    [
        *((name, "forces", -1, "the sign is opposite") for name in REAL),
        ("ethanol", "forces", units.mol / units.kcal, "too large"),
        ("3bpa", "forces", units.Bohr / units.Hartree, "too small"),
        ("silicon", "forces", units.Bohr / units.Hartree, "too small"),
        ("silicon", "stress", -1, "the sign is opposite"),
        ("silicon", "stress", -10 / units.GPa, "the sign is opposite and the unit differs"),
    ],
)
def test_a_wrong_sign_or_unit_is_named_by_its_file(findings, name, label, factor, words):
    text = findings(name, scaled(label, factor))
    _, first, *rest = text.partition(f"{label.replace('stress', 'stresses')} disagree with the energies")[2].split("\n")
    assert first.startswith("  planted.xyz: ") and words in first and not rest[0].startswith(" "), text


def test_generated_trajectories_show_a_wrong_sign_between_two_frames(tmp_path, messages):
    ase.io.write(tmp_path / "train.xyz", [with_labels(each, forces=-each.get_forces()) for each in trajectory(12)])
    ase.io.write(tmp_path / "val.xyz", trajectory(12)[4:5])
    Calculations(tmp_path).check(["energy"])
    text = messages.text.replace(f"{tmp_path}/", "")
    assert "train.xyz: the sign is opposite, as between train.xyz, frame" in text
    assert "val.xyz, frame 0 is train.xyz, frame 4" in text
    messages.text = ""
    Calculations(tmp_path, units="-eV/Ang").check(["energy"])
    assert "train.xyz: the sign" not in messages.text


@pytest.mark.parametrize(
    "folder", ["md/rmd17_ethanol", "md/3bpa", "md/aspirin_ccsd", "md/md17_ethanol", "periodic/mlearn_si"]
)
def test_unaltered_real_sets_have_no_findings(outside, messages, folder):
    Calculations(outside / "data/atoms" / folder).check(["energy", "forces"])
    assert "no findings" in messages.text


def test_too_few_frames_ask_for_a_validation_set(tmp_path):
    ase.io.write(tmp_path / "a.xyz", rattled_crystals(1))
    with pytest.raises(UserError, match=r"too few to hold any out. Give val="):
        len(Calculations(tmp_path).training)
