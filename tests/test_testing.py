"""Each of `nnet.testing`'s checks fails on a network that is broken in its way."""

import re

import ase
import pytest
import torch
from generated_labels import polar_molecules
from structures import rattled_crystals
from torch import nn

import nnet
from nnet import UserError
from nnet.networks import AtomisticNetwork, AtomOutputs
from nnet.testing import check_force_field


class Pairs(AtomisticNetwork):
    """A sound pair potential, with a `fault` added to each atom's energy."""

    cutoff = 4.0

    def __init__(self, fault=lambda graph, energies: 0):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1))
        self.fault = fault

    def forward(self, graph):
        lengths = graph.lengths()
        energies = graph.sum_at_targets(self.pair(lengths[:, None])[:, 0] * (1 - lengths / self.cutoff) ** 3)
        return AtomOutputs(graph.sum_per_structure(energies + self.fault(graph, energies)))


def index_in_structure(graph):
    return torch.arange(graph.atoms) - (graph.sizes().cumsum(0) - graph.sizes())[graph.structure]


def without_images(graph, _):
    return graph.sum_at_targets((-(graph.pos[graph.source] - graph.pos[graph.target]).square().sum(dim=1)).exp())


def density(graph):
    volumes = torch.linalg.det(graph.cell.detach())
    return torch.where(volumes > 0, graph.sizes() / volumes, 0)[graph.structure]


# A fault, with all the checks that it must fail.
FAULTS = [
    (lambda graph, _: graph.sum_at_targets(graph.vectors[:, 0] ** 2 * (4 - graph.lengths()) ** 3) / 100, {"rotation"}),
    (lambda graph, _: graph.pos.square().sum(dim=1) * ~graph.pbc.any(dim=1)[graph.structure], {"translation"}),
    (lambda graph, energies: energies * (index_in_structure(graph) == 0), {"permutation", "extensivity"}),
    (lambda _, energies: energies.mean(), {"batching"}),
    (without_images, {"periodic_images", "extensivity"}),
    (lambda graph, _: 1 / graph.sizes()[graph.structure], {"extensivity"}),
    (lambda _, energies: 1e-3 * energies.detach(), {"forces", "stress"}),
    (lambda graph, _: density(graph), {"stress"}),
]


def failed(*arguments, **named):
    with pytest.raises(AssertionError) as raised:
        check_force_field(*arguments, **named)
    return set(re.findall(r"(?m)^(\w+): ", str(raised.value)))


def test_a_sound_network_passes_all_checks_and_is_left_as_it_was():
    network = Pairs()
    nn.init.zeros_(network.pair[2].weight)
    state = torch.get_rng_state()
    errors = check_force_field(network)
    assert len(errors) == 8 and max(errors.values()) < 1e-7
    assert network.pair[2].weight.dtype == torch.get_default_dtype() == torch.float32
    assert not network.pair[2].weight.any() and network.training and torch.get_rng_state().equal(state)


@pytest.mark.parametrize(("fault", "checks"), FAULTS)
def test_a_fault_fails_its_checks_and_no_other(fault, checks):
    assert failed(Pairs(fault)) == checks


def test_a_last_layer_of_zeros_hides_no_fault():
    network = Pairs(FAULTS[6][0])
    nn.init.zeros_(network.pair[2].weight)
    assert "forces" in failed(network)


def test_a_trained_model_is_checked_on_its_elements_and_large_references_hide_no_fault(tmp_path):
    ase.io.write(tmp_path / "copper.extxyz", rattled_crystals(4))
    for network in (Pairs(), Pairs(FAULTS[5][0])):
        model = nnet.models.ForceField(network).set_ema(0.9)
        model.fit(nnet.datasets.Structures(tmp_path / "copper.extxyz"), epochs=1)
        model.normaliser.references[29] = -1e9
        if network.fault is FAULTS[5][0]:
            assert failed(model) == {"extensivity"}
        else:
            check_force_field(model)


def test_batch_norm_must_be_declared():
    network = Pairs()
    network.pair.insert(1, nn.BatchNorm1d(8))
    assert failed(network) == {"batching"}
    network.samples_interact = True
    check_force_field(network)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _, energies: -energies, "gives only zeros"),
        (lambda _, energies: (energies - energies).sqrt(), "forces that is not finite"),
        (lambda _, energies: energies.float() @ energies, "does not run in float64"),
    ],
)
def test_a_network_that_cannot_be_checked_does_not_pass(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_force_field(Pairs(fault))


def test_a_check_that_is_asked_for_runs_or_is_refused():
    water = [ase.Atoms("OH2", [(0, 0, 0), (0.9, 0.1, 0), (-0.3, 0.9, 0.1)])]
    assert "stress" not in check_force_field(Pairs(), water)
    with pytest.raises(UserError, match="'stress' does not apply"):
        check_force_field(Pairs(), water, checks=["stress"])
    with pytest.raises(UserError, match="not 'rotations'"):
        check_force_field(Pairs(), checks=["rotations"])
    with pytest.raises(UserError, match="PyGAdapter"):
        check_force_field(nn.Linear(1, 1))


def test_every_head_is_checked():
    first, second = rattled_crystals(3), rattled_crystals(3, seed=1)
    model = nnet.models.ForceField(Pairs(lambda graph, energies: energies.detach() * graph.head[graph.structure]))
    model.fit({"sound": first, "broken": second}, epochs=1)
    assert failed(model) == {"forces", "stress"}
    check_force_field(model, [ase.Atoms(first[0], info={"head": "sound"})])


@pytest.mark.parametrize("turns", [True, False])
def test_a_vector_target_must_turn_with_the_structure_and_its_vector_input(turns):
    class InField(Pairs):
        def forward(self, graph):
            energy = super().forward(graph).energy
            field = graph.fields["field"]
            energy = energy + graph.sum_per_structure(
                graph.sum_at_targets((graph.vectors * field[graph.structure[graph.target]]).sum(1) ** 2)
            )
            return AtomOutputs(energy, fields={"dipole": energy[:, None] * (field if turns else field.abs())})

    molecules = polar_molecules(4)
    for atoms in molecules:
        atoms.info["field"] = atoms.positions[0] / 10
    model = nnet.models.ForceField(InField(), extra_targets=["dipole"], extra_inputs=["field"])
    model.fit(molecules, epochs=1)
    if turns:
        check_force_field(model, molecules[:2])
    else:
        assert failed(model, molecules[:2]) == {"rotation"}
