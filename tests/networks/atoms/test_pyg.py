"""Modules that take (z, pos, batch), with no compiled add-on of torch-geometric."""

import itertools

import ase.build
import ase.io
import numpy as np
import pytest
import torch
from force_fields import assert_compiles_once_and_equals_eager, batches_of_mixed_sizes, losses_and_gradient
from generated_labels import charged_clusters, polar_molecules
from structures import rattled_crystals, with_labels
from torch import nn
from torch_geometric.nn import global_add_pool, radius_graph
from torch_geometric.nn.models import DimeNetPlusPlus, SchNet, ViSNet

import nnet
from nnet import UserError
from nnet.datasets import Structures
from nnet.models import ForceField
from nnet.networks import PyGAdapter
from nnet.networks.atoms.pyg import add_ons
from nnet.testing import check_force_field
from nnet.training.compile.blocks import compiled

OF_MOLECULES = {"rotation", "translation", "permutation", "batching", "forces"}


def all_pairs(pos, batch, cutoff=4.0):
    near = (torch.cdist(pos, pos) < cutoff) & (batch[:, None] == batch) & ~torch.eye(len(pos), dtype=torch.bool)
    edges = near.nonzero().T
    return edges, (pos[edges[0]] - pos[edges[1]]).norm(dim=1)


def schnet(**changes):
    sizes = {"hidden_channels": 8, "num_filters": 8, "num_interactions": 2, "num_gaussians": 8}
    return SchNet(**sizes, cutoff=4.0, **changes)


class Pairs(nn.Module):
    cutoff = 4.0

    def __init__(self, finish=global_add_pool):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1))
        self.finish = finish

    def forward(self, z, pos, batch):
        source, target = radius_graph(pos, self.cutoff, batch)
        lengths = (pos[source] - pos[target]).norm(dim=1, keepdim=True)
        energies = self.pair(lengths) * (1 - lengths / self.cutoff) ** 2
        return self.finish(energies.new_zeros(len(z), 1).index_add(0, target, energies), batch)


def molecules(count=6):
    frames = [ase.build.molecule(["H2O", "CH3OH", "NH3"][number % 3]) for number in range(count)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed=seed)
    return list(map(with_labels, frames))


@pytest.fixture
def dataset(tmp_path):
    ase.io.write(tmp_path / "molecules.extxyz", molecules())
    return Structures(tmp_path / "molecules.extxyz", batch_size=3)


@pytest.mark.parametrize("readout", ["add", "mean"])
def test_schnet_passes_every_check_also_on_crystals(readout):
    assert len(check_force_field(PyGAdapter(schnet(readout=readout)), tolerance=1e-9)) == 8


def test_schnet_on_our_edges_gives_what_it_gives_on_its_own_and_is_left_as_it_was():
    ours, own = schnet().double(), schnet(interaction_graph=all_pairs).double()
    own.load_state_dict(ours.state_dict())
    before = ours.interaction_graph
    for atoms, row in zip(molecules(), ForceField(PyGAdapter(ours)).predict(molecules()), strict=True):
        pos = torch.tensor(atoms.positions, requires_grad=True)
        energy = own(torch.tensor(atoms.numbers), pos)
        assert row["energy"] == pytest.approx(energy.item(), abs=1e-12)
        np.testing.assert_allclose(row["forces"], -torch.autograd.grad(energy, pos)[0], atol=1e-12)
    assert ours.interaction_graph is before and not ours.embedding._forward_hooks


def dimenet():
    sizes = {"int_emb_size": 4, "basis_emb_size": 4, "out_emb_channels": 8, "num_spherical": 2, "num_radial": 3}
    return DimeNetPlusPlus(8, 1, 1, **sizes)


OF_POSITIONS = {
    "own_graph": lambda: schnet(interaction_graph=all_pairs),
    "dimenet": dimenet,
    "visnet": lambda: ViSNet(num_layers=2, hidden_channels=8, num_heads=2, num_rbf=4),
    "pairs": Pairs,
}


@pytest.mark.parametrize("name", OF_POSITIONS)
def test_a_network_of_positions_trains_on_molecules_and_refuses_a_crystal_by_name(name, dataset, tmp_path):
    model = ForceField(PyGAdapter(OF_POSITIONS[name]()), optimizer=nnet.AdamW(lr=3e-3))
    first = model.fit(dataset, dataset, epochs=1)["val"]["loss"]
    assert model.fit(dataset, dataset, epochs=3)["val"]["loss"] < first
    assert check_force_field(model).keys() == OF_MOLECULES
    ase.io.write(tmp_path / "crystals.extxyz", rattled_crystals(2))
    with pytest.raises(UserError, match=r"crystals\.extxyz, frame 0 is periodic"):
        model.fit(Structures(tmp_path / "crystals.extxyz"), epochs=1)
    with pytest.raises(UserError, match="is periodic"):
        nnet.Calculator(model).get_forces(ase.build.molecule("H2O", vacuum=3, pbc=(True, False, False)))


def test_a_subclass_of_schnet_that_may_read_positions_is_refused_a_crystal():
    class Shifted(SchNet):
        def forward(self, z, pos, batch):
            return super().forward(z, pos, batch) + pos.std()

    for module in (Shifted(8, 8, 1, 8), schnet(dipole=True)):
        with pytest.raises(UserError, match="is periodic"):
            ForceField(PyGAdapter(module)).predict(rattled_crystals(1))


def test_a_module_that_takes_the_cell_gets_crystals_and_a_stress():
    class Volume(Pairs):
        def forward(self, z, pos, batch, cell, pbc=None):
            assert pbc.all()
            return super().forward(z, pos, batch)[:, 0] + torch.linalg.det(cell) ** 2 / 100

    check_force_field(PyGAdapter(Volume()), rattled_crystals(1), checks=["forces", "stress"])


@pytest.mark.parametrize(
    "finish",
    [
        lambda x, batch: x,
        lambda x, batch: x[:, 0].double(),
        lambda x, batch: global_add_pool(x, batch).squeeze(),
        lambda x, batch: (global_add_pool(x, batch), None),
        lambda x, batch: {"energy": x},
    ],
)
@pytest.mark.parametrize("batch_size", [1, 6])
def test_every_form_of_the_output_gives_the_same_predictions(finish, batch_size):
    module = Pairs()
    model = ForceField(PyGAdapter(module))
    expected = model.predict(molecules())
    module.finish = finish
    for row, wanted in zip(model.predict(molecules(), batch_size), expected, strict=True):
        assert row["energy"].dtype == np.float64 and row["energy"] == pytest.approx(wanted["energy"], abs=1e-5)
        np.testing.assert_allclose(row["forces"], wanted["forces"], atol=1e-5)


def test_returned_forces_serve_as_direct_ones():
    module = Pairs(lambda x, batch: (x, x.expand(-1, 3)))
    (row,) = ForceField(PyGAdapter(module, force_head=True), forces="direct").predict(molecules(1))
    assert row["forces"].sum() == pytest.approx(3 * row["energy"], rel=1e-5)


class NeedsEdges(Pairs):
    def forward(self, z, pos, batch, edge_index): ...


class NeedsPackage(Pairs):
    def forward(self, z, pos, batch):
        import a_package_that_does_not_exist  # noqa: F401


@pytest.mark.parametrize(
    ("adapt", "message"),
    [
        (lambda: PyGAdapter(Pairs(lambda x, _: x.expand(-1, 2))), r"shape \[3, 2\] for 1 structures of 3 atoms"),
        (lambda: PyGAdapter(Pairs(lambda x, _: (x, x.expand(-1, 3)))), "returned forces, and force_head is False"),
        (lambda: PyGAdapter(Pairs(lambda x, _: {"y": x})), "no energy"),
        (lambda: PyGAdapter(NeedsEdges()), "needs 'edge_index'"),
        (lambda: PyGAdapter(NeedsPackage()), "needs a package that is missing"),
        (lambda: PyGAdapter(nn.Linear(1, 1)), r"takes \(input\), not \(z, pos, batch\)"),
        (lambda: PyGAdapter(schnet(), cutoff=6.0), "cutoff is 6.0"),
        (lambda: PyGAdapter(schnet(mean=1.0, std=2.0)), "count twice"),
        (lambda: PyGAdapter(schnet(), elements=[1]), "no weights for O"),
    ],
)
def test_what_the_adapter_cannot_use_is_refused_by_name(adapt, message):
    with pytest.raises(UserError, match=message):
        ForceField(adapt()).predict(molecules(1))


def test_the_stand_ins_list_the_edges_and_triplets_of_a_search_by_hand():
    pos, batch = 3 * torch.rand(12, 3), torch.tensor([0] * 7 + [1] + [2] * 4)
    edges = add_ons.radius_graph(pos, 2.0, batch)
    expected = set(map(tuple, all_pairs(pos, batch, 2.0)[0].T.tolist()))
    assert sorted(map(tuple, edges.T.tolist())) == sorted(expected)
    assert add_ons.radius_graph(pos, 2.0, batch, loop=True).shape[1] == len(expected) + 12
    source, target = add_ons.radius_graph(pos[:7], 9.0, max_num_neighbors=1)
    assert source.tolist() == torch.cdist(pos[:7], pos[:7]).argsort()[target, 1].tolist() and len(source) == 7

    _, _, i, j, k, kj, ji = add_ons.triplets(edges, 12)
    paths = [(a, b, d) for (a, b), (c, d) in itertools.product(expected, expected) if b == c and a != d]
    assert paths and sorted(zip(k.tolist(), j.tolist(), i.tolist(), strict=True)) == sorted(paths)
    assert edges[:, kj].equal(torch.stack([k, j])) and edges[:, ji].equal(torch.stack([j, i]))


@pytest.mark.parametrize("build", [schnet, Pairs])
@pytest.mark.parametrize("settings", [{"micro_batch_budget": 30}, {"activation_checkpointing": True}])
def test_micro_batches_and_recomputation_leave_the_weights_as_they_are(build, settings, dataset):
    weights = []
    for each in ({}, settings):
        torch.manual_seed(0)
        model = ForceField(PyGAdapter(build()), optimizer=nnet.SGD(lr=1e-3)).double()
        model.fit(dataset, epochs=2, **each)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("build", [schnet, Pairs])
def test_mixed_precision_gives_nearly_the_same_loss(build, dataset):
    model = ForceField(PyGAdapter(build()))
    model.fit(dataset, epochs=1, precision="bf16")
    assert model.evaluate(dataset, precision="bf16")["loss"] == pytest.approx(model.evaluate(dataset)["loss"], rel=0.05)


def test_traced_schnet_is_the_eager_one_for_batches_of_any_size(without_kernels):
    model = ForceField(PyGAdapter(schnet())).double()
    assert_compiles_once_and_equals_eager(model, batches_of_mixed_sizes(model), tolerance=1e-10)


@pytest.mark.parametrize("build", [Pairs, pytest.param(dimenet, marks=pytest.mark.slow)])
def test_a_traced_network_of_positions_is_the_eager_one(build, dataset, without_kernels):
    model = ForceField(PyGAdapter(build())).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    structures = [model.preprocess(dataset[index]) for index in range(6)]
    for batch in (model.collate(part, None) for part in (structures[:2], structures[2:])):
        eager = losses_and_gradient(model, batch)
        with compiled(model):
            torch.testing.assert_close(losses_and_gradient(model, batch), eager)


def test_schnet_learns_extra_targets_and_hears_extra_inputs():
    model = ForceField(PyGAdapter(schnet()), extra_targets=["charges", "dipole"], optimizer=nnet.AdamW(lr=1e-2))
    molecules = polar_molecules(8)
    scores = [model.fit(molecules, molecules, epochs=epochs)["val"] for epochs in (1, 10)]
    assert scores[1]["loss"] < scores[0]["loss"] and "dipole_mae" in scores[1]
    check_force_field(model)

    model = ForceField(PyGAdapter(schnet()), extra_inputs=["charge"])
    model.fit(charged_clusters(8), epochs=2)
    neutral, charged = model.predict([ase.Atoms(charged_clusters(1)[0], info={"charge": q}) for q in (0, 1)])
    assert np.abs(neutral["forces"] - charged["forces"]).max() > 0


def test_a_module_gets_an_extra_input_by_name_or_is_refused_it():
    class Charged(Pairs):
        def forward(self, z, pos, batch, charge):
            return super().forward(z, pos, batch)[:, 0] * (2 + charge)

    clusters = charged_clusters(8)
    model = ForceField(PyGAdapter(Charged()), extra_inputs=["charge"])
    model.fit(clusters, epochs=1)
    neutral, charged = model.predict([ase.Atoms(clusters[0], info={"charge": q}) for q in (0, 2)])
    np.testing.assert_allclose(charged["forces"], 2 * neutral["forces"], rtol=1e-5)
    with pytest.raises(UserError, match="no argument for the extra input 'charge'"):
        ForceField(PyGAdapter(Pairs()), extra_inputs=["charge"]).fit(clusters, epochs=1)
