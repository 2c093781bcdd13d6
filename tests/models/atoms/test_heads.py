"""Several levels of theory on one network, and replay. All data here are generated."""

import ase.io
import numpy as np
import pytest
import torch
from device_reads import reads_of_a_validation
from harness import assert_same_run, last_checkpoint, metrics, run_ranks
from structures import rattled_crystals, trajectory, with_labels

import nnet
from nnet.datasets import Calculations, Structures

POTENTIAL = "-c", "configs/custom/potential.py"


def other_theory(structures, **info):
    """Return copies with half of EMT's labels, and 100 eV less per atom."""
    copies = []
    for atoms in structures:
        results = {name: value / 2 for name, value in atoms.calc.results.items()}
        copies.append(with_labels(atoms, **results | {"energy": results["energy"] - 100 * len(atoms)}))
        copies[-1].info |= info
    return copies


def named(structures, head):
    for atoms in structures:
        atoms.info["head"] = head
    return structures


def tiny(forces="gradient", **arguments):
    sizes = {"channels": 8, "edge_channels": 8, "product_channels": 8, "cutoff": 3.5}
    network = nnet.networks.GauntNet(blocks=1, max_degree=1, **sizes, force_head=forces == "direct")
    return nnet.models.ForceField(network, forces=forces, optimizer=nnet.AdamW(lr=2e-2), **arguments)


@pytest.mark.parametrize("forces", ["gradient", "direct"])
def test_each_head_learns_its_own_labels_of_the_same_structures(forces, tmp_path):
    sets = {"full": rattled_crystals(12), "half": other_theory(rattled_crystals(12))}
    model = tiny(forces)
    scores = model.fit(sets, sets, epochs=40, eval_period_epoch=0, callback_path=tmp_path)
    difference = np.mean([np.abs(atoms.get_forces()).mean() for atoms in sets["half"]])
    assert model.head_names == ("full", "half")
    # One readout would be off by half the difference on average, and by 200 eV.
    assert scores["full"]["forces_mae"] + scores["half"]["forces_mae"] < 0.7 * difference
    assert scores["half"]["energy_mae"] == scores["half"]["energy_mae_half"] < 1

    (atoms,) = rattled_crystals(1)
    atoms.calc = nnet.Calculator(tmp_path, head="half")
    half = atoms.get_potential_energy()
    atoms.calc = nnet.Calculator(tmp_path)
    with pytest.raises(nnet.UserError, match="Cu4 names no head, and this model's heads are full, half"):
        atoms.get_forces()
    atoms.info["head"] = "half"
    assert atoms.get_potential_energy() == half == pytest.approx(-400, abs=2)
    atoms.info["head"] = "full"
    assert atoms.get_potential_energy() == pytest.approx(0, abs=3)
    with pytest.raises(nnet.UserError, match="head is 'hlaf', which the model does not have: its heads are full, half"):
        nnet.Calculator(tmp_path, head="hlaf")
    nnet.testing.check_force_field(model)


def test_heads_named_in_a_file_resume_exactly_follow_on_two_processes_and_serve_every_mode(cli, tmp_path):
    lone = [with_labels(ase.Atoms("Cu"), energy=energy) for energy in (3.5, -98.0)]
    frames = named([*rattled_crystals(14), lone[0]], "pbe") + named([*other_theory(rattled_crystals(9, 1)), lone[1]], 2)
    ase.io.write(tmp_path / "data.xyz", frames)
    (tmp_path / "pbe").mkdir()
    words = *POTENTIAL, "data=data.xyz", "size=small", "cutoff=3", "epochs=2", "batch_size=5", "--step_log_period", 1
    assert "warning" not in cli(*words, "--callback_path", "whole").succeeded().err
    cli(*words, "--callback_path", "parts", "--max_steps", 3).succeeded()
    cli(*words, "--callback_path", "parts", "--load_last").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    for result in run_ranks(2, *words, "--callback_path", "two", "--max_steps", 2, cwd=tmp_path):
        result.succeeded()
    losses = [[line["loss"] for line in metrics(tmp_path / name)[:2]] for name in ("two", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert {"forces_mae_pbe", "forces_mae_2"} < metrics(tmp_path / "whole", "val")[-1].keys()
    energies = [row["energy"] for row in nnet.load(tmp_path / "whole").predict(lone)]
    assert energies == pytest.approx([3.5, -98.0])

    ase.io.write(tmp_path / "new.xyz", rattled_crystals(2, seed=5))
    predict = *POTENTIAL, "--callback_path", "whole", "--mode", "prediction", "--input", "new.xyz"
    cli(*predict).refused("new.xyz, frame 0 names no head", "pbe, 2", "head=")
    cli(*predict, "head=2").succeeded()
    assert ase.io.read(tmp_path / "whole/results/predictions.extxyz").get_potential_energy() < -390
    cli(*POTENTIAL, "--callback_path", "whole", "--mode", "report", "--md_steps", 5).succeeded()


def test_each_head_gives_up_validation_frames_and_their_copies_in_other_heads(tmp_path):
    ase.io.write(tmp_path / "data.xyz", named(trajectory(60), "a") + other_theory(trajectory(60)[:20], head="b"))
    held = list(Calculations(tmp_path / "data.xyz", fields=["head"]).validation)
    numbers = [int(each.origin.split()[-1]) for each in held]
    assert numbers == [18, 19, *range(54, 60), 78, 79]


def test_fine_tuning_adds_a_head_and_keeps_the_others(tmp_path, messages):
    first = tiny()
    first.fit({"a": rattled_crystals(6), "b": other_theory(rattled_crystals(6))}, epochs=2)
    first.save(tmp_path / "first.ckpt")
    tuned = nnet.fine_tuning(tmp_path / "first.ckpt", lambda trained: nnet.models.ForceField(trained.network))
    gold = [with_labels(each, energy=50.0) for each in rattled_crystals(4, symbols="Au2Cu2")]
    tuned.prepare(named(gold, "c"))
    assert tuned.head_names == ("a", "b", "c") and "no structure is of the head 'a'" in messages.warnings[-1]
    probe = named(rattled_crystals(1), "b")
    assert tuned.predict(probe)[0]["energy"] == pytest.approx(first.predict(probe)[0]["energy"], abs=1e-9)
    assert np.mean([row["energy"] for row in tuned.predict(gold)]) == pytest.approx(50)


def test_a_single_head_needs_no_name_and_warns_of_another(messages):
    model = tiny()
    model.fit(named(rattled_crystals(4), "pbe"), epochs=1)
    assert model.predict(rattled_crystals(1)) and not messages.warnings
    model.predict(named(rattled_crystals(1), "scan"))
    assert "is of the head 'scan', and this model has only 'pbe'" in messages.warnings[0]


def test_a_run_of_the_first_release_keeps_its_single_head_and_is_told(tmp_path, messages):
    frames = rattled_crystals(4) + other_theory(rattled_crystals(4, 1))
    ase.io.write(tmp_path / "data.xyz", frames)
    tiny().fit(Structures(tmp_path / "data.xyz"), epochs=3, max_steps=1, callback_path=tmp_path)
    checkpoint = last_checkpoint(tmp_path)
    del checkpoint["architecture"]["kept"]
    torch.save(checkpoint, tmp_path / "checkpoints_epoch_1_step_1.ckpt")
    ase.io.write(tmp_path / "data.xyz", named(frames[:4], "a") + named(frames[4:], "b"))
    model = tiny()
    model.fit(Structures(tmp_path / "data.xyz"), epochs=3, callback_path=tmp_path, load_last=True)
    assert not model.head_names and "a and b, are pooled into one" in messages.warnings[-1]


def test_replay_trains_on_the_old_data_too_and_warns_of_another_level_of_theory(cli, tmp_path):
    ase.io.write(tmp_path / "old.xyz", rattled_crystals(20))
    ase.io.write(tmp_path / "new.xyz", other_theory(rattled_crystals(10, seed=1)))
    base = tiny()
    base.fit(Structures(tmp_path / "old.xyz"), epochs=1)
    base.save(tmp_path / "base.ckpt")
    words = *POTENTIAL, "data=new.xyz", "pretrained=base.ckpt", "replay=old.xyz", "epochs=2", "batch_size=4"
    printed = cli(*words, "--mode", "pass").succeeded()
    assert "train: 18 samples" in printed.out and "replay_head=" in printed.err
    words += ("replay_head=old",)
    assert "disagree" not in cli(*words, "--callback_path", "whole").succeeded().err
    cli(*words, "--callback_path", "parts", "--max_steps", 7).succeeded()
    cli(*POTENTIAL, "--callback_path", "parts", "--load_last").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    new, old = nnet.load(tmp_path / "whole").predict([*rattled_crystals(1), *named(rattled_crystals(1), "old")])
    assert new["energy"] < -390 and abs(old["energy"]) < 10


def test_validation_with_heads_stress_and_an_extra_target_reads_the_device_once_at_its_end():
    structures = named(rattled_crystals(2), "full") + other_theory(rattled_crystals(2), head="half")
    for number, atoms in enumerate(structures):
        atoms.info["gap"] = float(number)
    model = tiny(stress_weight=1, per_atom=True, extra_targets=["gap"])
    assert reads_of_a_validation(model, structures) == ["tolist"]
