"""The calculator's own route through a GauntNet, per-atom values, compiling, and committees."""

import pickle

import ase.build
import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.calculator import PropertyNotImplementedError
from force_fields import BUILDERS, GAUNT, GAUNT_V2, force_field, perturbed
from generated_labels import charged_clusters, polar_molecules
from structures import labelled_slabs, rattled_crystals

import nnet

POTENTIAL = "-c", "configs/custom/potential.py"


def gaunt(blocks=3, version=2, **sizes):
    kind, tiny = (nnet.networks.GauntNetV2, GAUNT_V2) if version == 2 else (nnet.networks.GauntNet, GAUNT)
    network = perturbed(kind(**tiny, blocks=blocks, **sizes))
    model = nnet.models.ForceField(network, physical_limits=True).double()
    model.limits.lone_offsets.normal_()
    model.normaliser.references.normal_()
    model.normaliser.energy_shift += 0.3
    return model


def of_every_shape():
    yield ase.Atoms("H")
    yield ase.Atoms("HO", [[0, 0, 0], [9, 0, 0]])
    yield ase.build.bulk("Fe")
    random = np.random.default_rng(0)
    for atoms in (2, 7, 40):
        cell = np.eye(3) * 2.5 * atoms ** (1 / 3) + random.uniform(-0.5, 0.5, (3, 3))
        positions = random.uniform(-1, 2, (atoms, 3))
        yield ase.Atoms(random.integers(1, 30, atoms), scaled_positions=positions, cell=cell, pbc=True)
        yield ase.Atoms(random.integers(1, 30, atoms), scaled_positions=positions, cell=cell, pbc=[True, False, False])


def assert_as_predicted(calculator, model, structures):
    for atoms in structures:
        for name, expected in model.predict(atoms)[0].items():
            np.testing.assert_allclose(calculator.get_property(name, atoms), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("memory_budget", [None, 1e-4, 1e-9], ids=["whole", "in pieces", "atom by atom"])
@pytest.mark.parametrize(("blocks", "version"), [(1, 2), (3, 2), (3, 1)])
def test_the_calculator_gives_what_the_model_predicts(blocks, version, memory_budget):
    model = gaunt(blocks, version)
    assert_as_predicted(nnet.Calculator(model, memory_budget=memory_budget), model, of_every_shape())


@pytest.mark.parametrize("memory_budget", [None, 2e-5])
def test_heads_inputs_and_targets_take_the_same_route(memory_budget):
    network = nnet.networks.GauntNet(**GAUNT, blocks=2)
    model = nnet.models.ForceField(network, extra_inputs=["charge"], extra_targets=["charges", "dipole"]).double()
    molecules = polar_molecules(4)
    for atoms in molecules:
        atoms.info["charge"] = 0
    model.fit({"a": molecules, "b": charged_clusters(5)}, max_steps=1)
    molecules[3].info |= {"head": "b", "charge": 1}
    assert_as_predicted(nnet.Calculator(perturbed(model), memory_budget=memory_budget), model, molecules[3:])


@pytest.mark.parametrize("name", [name for name in BUILDERS if not name.startswith("CGCNN")])
def test_per_atom_energies_and_stresses_add_up_and_follow_their_atoms(name):
    calculator = pickle.loads(pickle.dumps(nnet.Calculator(force_field(BUILDERS[name], "gradient"))))
    (atoms,) = rattled_crystals(1, symbols="Cu3Au")
    energies, stresses = (calculator.get_property(each, atoms) for each in ("energies", "stresses"))
    assert energies.sum() == pytest.approx(calculator.get_potential_energy(atoms), abs=1e-10)
    np.testing.assert_allclose(stresses.sum(axis=0), calculator.get_stress(atoms), atol=1e-10)
    assert np.ptp(energies) > 1e-8
    np.testing.assert_allclose(calculator.get_property("energies", atoms[::-1]), energies[::-1], atol=1e-3)


def test_per_atom_values_that_would_not_add_up_are_refused():
    class WithField(nnet.models.ForceField):
        def forward(self, batch):
            predicted = super().forward(batch)
            return predicted._replace(energy=predicted.energy + 1)

    (atoms,) = labelled_slabs(1)
    direct = force_field(BUILDERS["GauntNet-with_head"], "direct")
    assert nnet.Calculator(direct).get_property("energies", atoms).shape == (len(atoms),)
    for model, name in (
        (force_field(BUILDERS["CGCNN-capped"], "gradient"), "energies"),
        (WithField(gaunt().network), "energies"),
        (direct, "stresses"),
    ):
        with pytest.raises(PropertyNotImplementedError, match=f"{name} needs"):
            nnet.Calculator(model).get_property(name, atoms)


def test_a_hook_is_called():
    model = gaunt()
    model.network.register_forward_hook(lambda _, __, outputs: outputs._replace(energy=2 * outputs.energy))
    assert_as_predicted(nnet.Calculator(model), model, rattled_crystals(1))


@pytest.mark.parametrize(
    ("arguments", "message"), [({"compile": True}, "compile"), ({"memory_budget": "2GB"}, "positive number of GB")]
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises(nnet.UserError, match=message):
        nnet.Calculator(gaunt(), **arguments)


def test_without_a_compiler_auto_goes_on_eagerly_and_on_stops(monkeypatch, messages):
    def no_compiler(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr("nnet.simulation.engine.kernels._compile", no_compiler)
    monkeypatch.setattr("nnet.simulation.engine.compiling.SECONDS_THAT_REPAY", 1e-9)
    model = gaunt()
    assert_as_predicted(nnet.Calculator(model), model, rattled_crystals(3))
    assert sum("(no C++ compiler), so it goes on eagerly" in each for each in messages.warnings) == 1
    with pytest.raises(nnet.UserError, match="cannot compile"):
        assert_as_predicted(nnet.Calculator(model, compile="on"), model, rattled_crystals(1))


@pytest.mark.slow
def test_auto_compiles_once_for_every_size_and_all_weights(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("NNET_CACHE", str(tmp_path))
    model = gaunt(2, max_degree=2)
    with monkeypatch.context() as patch:
        patch.setattr("nnet.simulation.engine.compiling.SECONDS_THAT_REPAY", 1e-9)
        assert_as_predicted(nnet.Calculator(model, compile="off"), model, of_every_shape())
        assert not list(tmp_path.glob("kernels/*"))
        assert_as_predicted(nnet.Calculator(model), model, of_every_shape())
    (kernel,) = tmp_path.glob("kernels/*.pt2")

    other = gaunt(2, max_degree=2)
    with torch.profiler.profile() as profile:
        nnet.Calculator(other).get_forces(rattled_crystals(1)[0])
    assert "aten::silu" not in {event.name for event in profile.events()}
    assert_as_predicted(calculator := nnet.Calculator(other), other, of_every_shape())
    assert_as_predicted(pickle.loads(pickle.dumps(calculator)), other, of_every_shape())

    kernel.write_bytes(b"damaged")
    with pytest.raises(nnet.UserError, match=kernel.name):
        nnet.Calculator(other, compile="on").get_forces(rattled_crystals(1)[0])


@pytest.mark.slow
def test_compiled_pieces_on_two_threads_give_the_eager_forces_in_float32(request):
    if not request.config.getoption("--all-kernels"):
        pytest.skip("three kernels take minutes; `make kernels` runs this")
    model = gaunt(2).float()
    atoms = rattled_crystals(1)[0].repeat(3)
    torch.set_num_threads(2)
    try:
        forces = nnet.Calculator(model, compile="on", memory_budget=1e-3).get_forces(atoms)
    finally:
        torch.set_num_threads(1)
    np.testing.assert_allclose(forces, model.predict(atoms)[0]["forces"], atol=2e-5)


@pytest.mark.slow
def test_another_network_compiles_its_blocks_and_can_still_be_copied():
    model = force_field(BUILDERS["SchNet-capped"], "gradient")
    assert_as_predicted(calculator := nnet.Calculator(model, compile="on"), model, rattled_crystals(2))
    assert_as_predicted(pickle.loads(pickle.dumps(calculator)), model, rattled_crystals(1))
    torch.compiler.reset()


def test_a_sweeps_folder_is_a_committee_in_the_calculator_and_in_prediction(cli, tmp_path):
    ase.io.write(tmp_path / "data.xyz", rattled_crystals(8))
    words = *POTENTIAL, "--callback_path", "sweep"
    cli(*words, "data=data.xyz", "size=small", "epochs=1", "--sweep", "--seed", "0,1").succeeded()
    cli(*words, "--mode", "prediction", "--input", "data.xyz").succeeded()
    frame = ase.io.read(tmp_path / "sweep/results/predictions.extxyz", 3)
    rows = [nnet.load(tmp_path / f"sweep/seed={seed}").predict(frame)[0] for seed in (0, 1)]
    spreads = {name: np.std([row[name] for row in rows], axis=0, ddof=1) for name in ("energy", "forces")}
    np.testing.assert_allclose(frame.get_forces(), np.mean([row["forces"] for row in rows], axis=0), atol=1e-5)
    np.testing.assert_allclose(frame.arrays["forces_std"], spreads["forces"], atol=1e-5)
    assert frame.info["energy_std"] == pytest.approx(spreads["energy"], abs=1e-5)
    assert frame.info["max_force_std"] == pytest.approx(np.linalg.norm(spreads["forces"], axis=1).max(), abs=1e-5)
    assert frame.info["max_force_std"] > 1e-3
    committee = nnet.Calculator(tmp_path / "sweep")
    np.testing.assert_allclose(committee.get_property("forces_std", frame), spreads["forces"], atol=1e-5)

    cli(*words, "--mode", "export").refused("Choose one of its runs")
    for checkpoint in tmp_path.glob("sweep/seed=1/*.ckpt"):
        checkpoint.unlink()
    cli(*words, "--mode", "prediction", "--input", "data.xyz").refused("seed=1 of the sweep")


def test_torchsim_missing_gives_the_install_line():
    try:
        import torch_sim  # noqa: F401
    except ImportError:
        with pytest.raises(nnet.UserError, match="pip install torch-sim-atomistic"):
            nnet.TorchSimModel(gaunt())
    else:
        pytest.skip("TorchSim is installed")
