"""What must hold for any network on atoms. A new one adds its variants to `force_fields.NETWORKS`."""

import ase
import ase.build
import numpy as np
import pytest
import torch
from device_reads import reads_of_a_training_step
from force_fields import (
    BUILDERS,
    DISTANCES,
    NETWORKS,
    assert_compiles_once_and_equals_eager,
    batches_of_mixed_sizes,
    force_field,
    perturbed,
)
from structures import labelled_slabs

import nnet
from nnet.datasets.atoms.frame import frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.sample import to_sample
from nnet.testing import check_force_field


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


@pytest.fixture(params=["direct", "gradient"])
def model(request, build):
    return force_field(build, request.param)


def crystal():
    """A skewed cell, smaller than the cutoff, so that atoms meet their own images."""
    cell = [[3.1, 0.2, 0.0], [1.3, 2.9, 0.1], [0.4, -0.9, 3.4]]
    return ase.Atoms("CuOH", [(0.1, 0, 0), (1.5, 1.1, 0.4), (0.6, 0.9, 1.9)], cell=cell, pbc=True)


def molecule():
    atoms = ase.build.molecule("CH3OH")
    atoms.rattle(0.05, seed=1)
    return atoms


def slab():
    atoms = labelled_slabs(2)[1].copy()
    atoms.set_constraint()
    atoms.pbc[2], atoms.cell[2] = False, 0
    return atoms


def test_every_public_network_is_in_this_suite():
    public = {name: getattr(nnet.networks, name) for name in nnet.networks.__all__}
    networks = {name for name, each in public.items() if nnet.networks.AtomisticNetwork in each.__mro__[1:]}
    assert networks == {*NETWORKS, "DOGSS", "PyGAdapter"}  # test_pyg.py checks the adapter


SYMMETRIES = ["rotation", "translation", "permutation", "batching", "periodic_images", "extensivity"]


def test_dogss_has_the_symmetries_of_a_force_field():
    model = nnet.models.RelaxedPositions(perturbed(nnet.networks.DOGSS(**DISTANCES, steps=20))).double()
    check_force_field(model, [crystal(), molecule(), slab()], checks=SYMMETRIES, tolerance=1e-9)
    (result,) = model.predict([ase.build.bulk("Cu", a=3.6, cubic=True)])
    np.testing.assert_allclose(result["displacement"], 0, atol=1e-5)


def test_the_symmetries_hold_and_a_batch_gives_what_each_structure_gives_alone(model):
    structures = [crystal(), molecule(), slab()]
    check_force_field(model, structures, checks=["rotation"], tolerance=1e-10)
    check_force_field(model, structures, checks=SYMMETRIES[1:], tolerance=1e-9)


def test_atoms_far_outside_the_cell_are_not_moved(model):
    far = crystal()
    far.positions += np.array([[7, 0, -3], [0, 0, 0], [-20, 5, 1]]) @ far.cell.array
    positions = far.positions.copy()
    model.predict([far])
    assert (far.positions == positions).all()


def test_a_perfect_crystal_has_no_forces_even_with_a_neighbour_limit(model):
    (result,) = model.predict([ase.build.bulk("Cu", a=3.6, cubic=True)])
    np.testing.assert_allclose(result["forces"], 0, atol=1e-5)  # norms magnify rounding in vectors that should be zero


def test_a_lone_atom_has_a_finite_energy_no_force_and_finite_gradients(model):
    (result,) = model.predict([ase.Atoms("O")])
    assert np.isfinite(result["energy"]) and not result["forces"].any()
    sample = to_sample(frame_from_atoms(ase.Atoms("O"), LabelKeys()), "a lone atom")
    sample.energy, sample.forces = torch.ones(1), torch.zeros(1, 3)
    sum(model.losses(model.collate([model.preprocess(sample)], None)).values()).backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])
    assert gradients.isfinite().all()
    # A GauntNet's lone atoms have no energy.
    assert gradients.any() != isinstance(model.network, nnet.networks.GauntNet | nnet.networks.GauntNetV2)


def test_forces_and_stress_match_finite_differences_also_along_the_axes_and_a_molecule_has_no_stress(build):
    model = force_field(build, "gradient")
    along_axes = ase.Atoms("CHHO", np.vstack([np.zeros(3), np.diag([1.1, 1.2, 1.3])]))
    check_force_field(model, [crystal()], checks=["forces", "stress"])
    check_force_field(model, [along_axes], checks=["forces"])
    assert "stress" not in model.predict([molecule()])[0]


@pytest.mark.slow
@pytest.mark.parametrize("forces", ["direct", "gradient"])
@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_losses_and_gradients_are_the_eager_ones_for_batches_of_any_size(name, forces, request):
    if (name, forces) != ("Equiformer", "direct") and not request.config.getoption("--all-kernels"):
        pytest.skip("generating its kernels takes minutes; `make kernels` does")
    model = force_field(next(iter(NETWORKS[name].values())), forces).float()
    assert_compiles_once_and_equals_eager(model, batches_of_mixed_sizes(model))


# V2 and V3 take minutes to trace. `make kernels` covers them.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "Equiformer" else ())
        for name in NETWORKS
        if not name.startswith("EquiformerV")
    ],
)
def test_traced_training_on_gradient_forces_is_the_eager_one_for_batches_of_any_size(name, without_kernels):
    model = force_field(next(iter(NETWORKS[name].values())), "gradient")
    assert_compiles_once_and_equals_eager(model, batches_of_mixed_sizes(model), tolerance=1e-10)


def test_a_step_never_waits_to_read_a_value_except_once_for_its_loss_and_gradient_norm(model):
    samples = [to_sample(frame_from_atoms(atoms, LabelKeys()), "a slab") for atoms in labelled_slabs(2)]
    assert reads_of_a_training_step(model, samples) == [("tolist", (2,))]


def test_a_hook_on_an_equiformer_blocks_attention_is_called_and_changes_nothing():
    model = force_field(BUILDERS["Equiformer-degree_two"], "direct")
    slabs, calls = labelled_slabs(1), []
    before = model.predict(slabs)
    model.network.blocks[0].attention.register_forward_hook(lambda *_: calls.append(1))
    np.testing.assert_equal(model.predict(slabs), before)
    assert calls == [1]
