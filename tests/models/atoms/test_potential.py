"""What the two custom configs add to their tasks: limits, masks, fine-tuning and properties."""

import json
import shutil
from pathlib import Path

import ase
import ase.io
import numpy as np
import pytest
import torch
from device_reads import reads_of_a_training_step
from force_fields import GAUNT, assert_compiles_once_and_equals_eager, batches_of_mixed_sizes, perturbed
from harness import assert_close_logs, assert_same_run, run_ranks
from structures import rattled_crystals, with_labels

import nnet
from functions import load_model
from nnet.datasets import Structures

POTENTIAL = "-c", "configs/custom/potential.py"


def tiny(**arguments):
    return nnet.models.ForceField(nnet.networks.GauntNet(**GAUNT, blocks=2, max_degree=2), **arguments)


def saved(path, structures):
    ase.io.write(path, structures)
    return Structures(path)


@pytest.fixture
def default_potential(tmp_path):
    """The config's model with no option set, prepared on crystals that have energies, forces and stresses."""
    model = load_model(POTENTIAL[1])
    assert isinstance(model.network, nnet.networks.GauntNetV2) and model.forces == "gradient"
    model.prepare(saved(tmp_path / "crystals.xyz", rattled_crystals(6, symbols="CuPtOH")))
    return model


@pytest.mark.slow
def test_the_default_potentials_generated_kernels_give_the_eager_losses_and_gradients(default_potential):
    perturbed(default_potential.network)
    assert_compiles_once_and_equals_eager(default_potential, batches_of_mixed_sizes(default_potential))


def test_a_step_of_the_default_potential_reads_only_its_loss_and_gradient_norm(default_potential, tmp_path):
    crystals = saved(tmp_path / "two.xyz", rattled_crystals(2, symbols="CuPtOH"))
    assert reads_of_a_training_step(default_potential, [crystals[0], crystals[1]]) == [("tolist", (2,))]


def test_the_repulsion_is_that_of_ziegler_biersack_and_littmark_and_ends_at_the_bond_length():
    with_it, without = tiny(physical_limits=True).double(), tiny().double()
    without.network = with_it.network
    pairs = [ase.Atoms("Si2", [(0, 0, 0), (0, 0, distance)]) for distance in (0.1, 2.23)]
    close, bonded = (
        a["energy"] - b["energy"] for a, b in zip(with_it.predict(pairs), without.predict(pairs), strict=True)
    )
    x = 0.1 / (0.8854 * 0.529177 / (2 * 14**0.23))
    screening = np.dot([0.1818, 0.5099, 0.2802, 0.02817], np.exp(-x * np.array([3.2, 0.9423, 0.4029, 0.2016])))
    assert close == pytest.approx(14.3996 * 14 * 14 / 0.1 * screening, rel=0.01) and bonded == 0


def test_energy_and_forces_are_smooth_at_the_cutoff_and_even_under_a_reflection():
    model = perturbed(tiny(physical_limits=True)).double()
    model.limits.lone_offsets.fill_(3.0)
    inside, outside = model.predict([ase.Atoms("OHH", [(0, 0, 0), (-1, 0, 0), (4 + d, 0, 0)]) for d in (-1e-6, 1e-6)])
    assert inside["energy"] == pytest.approx(outside["energy"], abs=1e-10)
    np.testing.assert_allclose(inside["forces"], outside["forces"], atol=1e-4)
    (crystal,) = rattled_crystals(1, symbols="CuAuPtNi")
    before, after = model.predict(
        [crystal, ase.Atoms(crystal.numbers, -crystal.positions, cell=crystal.cell, pbc=True)]
    )
    np.testing.assert_allclose(after["forces"], -before["forces"], atol=1e-12)


def test_isolated_atoms_keep_their_energies_and_a_one_atom_crystal_is_not_one(tmp_path):
    lone = [
        with_labels(ase.Atoms("Cu", cell=[12] * 3, pbc=True), energy=-1e5),
        with_labels(ase.Atoms("Au"), energy=-7.0),
    ]
    del lone[1].calc.results["forces"]
    crystal = with_labels(ase.Atoms("Cu", cell=[2.5] * 3, pbc=True), energy=-1e5 - 3)
    alloys = [with_labels(x, energy=x.get_potential_energy() - 3e5 - 19) for x in rattled_crystals(6, symbols="Cu3Au")]
    model = tiny(physical_limits=True)
    model.fit(saved(tmp_path / "a.xyz", [*lone, crystal, *alloys]), epochs=2)
    model.save(tmp_path / "a.ckpt")
    energies = [row["energy"] for row in nnet.load(tmp_path / "a.ckpt").predict([*lone, alloys[0]])]
    assert energies[:2] == pytest.approx([-1e5, -7.0], abs=1e-9)
    assert energies[2] == pytest.approx(alloys[0].get_potential_energy(), abs=2)


def test_masked_labels_count_in_neither_losses_nor_metrics(tmp_path):
    structures, model = rattled_crystals(5), tiny(missing="mask", per_atom=True, force_weight=1)
    rows = model.predict(structures)
    energies = [abs(row["energy"] - atoms.get_potential_energy()) for row, atoms in zip(rows, structures, strict=True)]
    forces = np.array([row["forces"] - atoms.get_forces() for row, atoms in zip(rows, structures, strict=True)])
    del structures[0].calc.results["energy"], structures[3].calc.results["forces"], structures[4].calc.results["forces"]
    for batch_size in (1, 5):
        dataset = saved(tmp_path / "a.xyz", structures)
        dataset.batch_size = batch_size
        scores = model.evaluate(dataset)
        expected = [
            np.mean(energies[1:]),
            np.mean(energies[1:]) / 4,
            np.abs(forces[:3]).mean(),
            np.linalg.norm(forces[:3], axis=2).mean(),
        ]
        assert [scores[key] for key in ("energy_mae", "loss_energy", "forces_mae", "loss_forces")] == pytest.approx(
            expected, rel=1e-4
        )


def test_the_potential_resumes_exactly_and_two_processes_follow_one_with_masked_frames(cli, tmp_path):
    structures = rattled_crystals(14)
    for atoms in structures[::2]:
        del atoms.calc.results["forces"], atoms.calc.results["stress"]
    ase.io.write(tmp_path / "a.xyz", structures)
    words = (
        *POTENTIAL,
        "data=a.xyz",
        "size=small",
        "epochs=1",
        "batch_size=2",
        "missing=mask",
        "--step_log_period",
        1,
        "--callback_path",
    )
    cli(*words, "whole").succeeded()
    cli(*words, "resumed", "--max_steps", 3).succeeded()
    cli(*words, "resumed", "--load_last").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    for result in run_ranks(2, *words, "two", cwd=tmp_path):
        result.succeeded()
    assert_close_logs(tmp_path / "whole", tmp_path / "two", tolerance=1e-2)


@pytest.fixture
def source(tmp_path):
    """A briefly trained copper potential with averaged weights."""
    model = tiny(physical_limits=True, optimizer=nnet.AdamW(lr=0.02)).set_ema(0.9)
    model.fit(
        saved(tmp_path / "old.xyz", [with_labels(ase.Atoms("Cu")), *rattled_crystals(16)]),
        epochs=3,
        callback_path=tmp_path / "source",
    )
    return nnet.load(tmp_path / "source")


def test_with_no_refit_and_no_steps_a_fine_tuned_model_is_its_source(cli, tmp_path, source):
    structures = [with_labels(x, energy=x.get_potential_energy() + 40) for x in rattled_crystals(10, seed=1)]
    ase.io.write(tmp_path / "new.xyz", structures)
    words = *POTENTIAL, "data=new.xyz", "pretrained=source", "--max_steps", 0, "--callback_path"
    cli(*words, "kept", "refit=false").succeeded()
    cli(*words, "refitted").succeeded()
    before, kept, refitted = (
        x.predict(structures) for x in (source, nnet.load(tmp_path / "kept"), nnet.load(tmp_path / "refitted"))
    )
    np.testing.assert_equal(kept, before)
    np.testing.assert_equal([row["forces"] for row in refitted], [row["forces"] for row in before])
    assert (
        abs(np.mean([row["energy"] - x.get_potential_energy() for row, x in zip(refitted, structures, strict=True)]))
        < 0.1
    )


def test_fine_tuning_adds_elements_keeps_the_old_and_resumes_without_its_source(cli, tmp_path, source):
    ase.io.write(
        tmp_path / "gold.xyz", [with_labels(ase.Atoms("Au"), energy=9.0), *rattled_crystals(10, symbols="Au4")]
    )
    with pytest.raises(nnet.UserError, match="the element Au was not seen"):
        source.predict(rattled_crystals(1, symbols="Au4"))
    words = *POTENTIAL, "data=gold.xyz", "pretrained=source", "epochs=3", "--callback_path"
    assert "New elements, whose weights are untrained: Au" in cli(*words, "whole").succeeded().out
    cli(*words, "resumed", "--max_steps", 1).succeeded()
    shutil.rmtree(tmp_path / "source")
    cli(*words, "resumed", "--load_last").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    atoms = [ase.Atoms("Au"), ase.Atoms("Cu")]
    energies = [row["energy"] for row in nnet.load(tmp_path / "whole").predict(atoms)]
    assert energies == pytest.approx([9.0, with_labels(atoms[1]).get_potential_energy()], abs=1e-6)
    cli(*words, "another").refused("source: no such checkpoint")


@pytest.mark.parametrize("name", ["v2_oc20", "v3_gradient_stress"])
def test_the_authors_checkpoint_is_recognised_and_predicts_as_before(recorded, tmp_path, name):
    case = recorded(name)
    model = load_model(POTENTIAL[1], pretrained=case.checkpoint, refit=False)
    model.prepare(saved(tmp_path / "a.xyz", rattled_crystals(3)))
    np.testing.assert_equal(
        model.predict(case.structures),
        nnet.import_checkpoint(case.checkpoint, case.architecture).predict(case.structures),
    )


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_a_property_is_learnt_as_a_sum_or_a_mean_from_a_potentials_weights(cli, tmp_path, source, pooling):
    structures = [x.repeat((1 + number % 3, 1, 1)) for number, x in enumerate(rattled_crystals(45, spread=0.01))]
    for atoms, scale in zip(structures, np.random.default_rng(0).uniform(0.88, 1.1, 45), strict=True):
        atoms.set_cell(scale * atoms.cell, scale_atoms=True)
        atoms.info["Size"] = atoms.get_volume() / (len(atoms) if pooling == "mean" else 1)
    ase.io.write(tmp_path / "a.xyz", structures)
    words = "-c", "configs/custom/property.py", "--callback_path", "run"
    options = (
        "data=a.xyz",
        "target=size",
        "pretrained=source",
        "epochs=12",
        "batch_size=8",
        "lr=0.02",
        "validation_share=0.2",
    )
    printed = cli(*words, *options).succeeded().out
    assert f"taken as a {pooling}" in printed and "Not loaded: normaliser.references" in printed
    cli(*words, "-m", "evaluation").succeeded()
    scores = json.loads((tmp_path / "run/evaluation.json").read_text())["datasets"]["val"]
    assert scores["size_mae"] < 0.6 * scores["baseline_size_mae"]
    one, two = nnet.load(tmp_path / "run").predict([structures[0], structures[0].repeat((1, 2, 1))])
    torch.testing.assert_close(two["size"] / one["size"], 2.0 if pooling == "sum" else 1.0, rtol=1e-5, atol=0)
    cli(*words, "data=a.xyz", "target=gap").refused("frame 0: no target. It has Size")
    cli(*words, "-m", "report").refused("--mode report needs forces")


def test_a_saved_potential_predicts_as_it_did_when_it_was_saved():
    model = nnet.load(Path(__file__).with_name("gaunt_format_1.ckpt"))
    (row,) = model.predict([ase.Atoms("Cu3", [(0, 0, 0), (1.9, 0, 0), (0.7, 2.3, 0.4)])])
    assert [row["energy"], *row["forces"][0]] == pytest.approx([2.80273, -1.64882, 0.86416, 0.15029], abs=1e-4)
