"""Networks that read positions and cell, and networks whose outputs are wrong."""

import numpy as np
import pytest
import torch
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from structures import rattled_crystals

import nnet
from nnet.networks import AtomisticNetwork, AtomOutputs


class Waves(AtomisticNetwork):
    """A term of Ewald's reciprocal sum, which needs positions and cell, beside a pair term."""

    cutoff = 3.0

    def __init__(self, change=lambda outputs: outputs):
        super().__init__()
        self.size, self.change = torch.nn.Parameter(torch.tensor(0.7)), change

    def forward(self, graph):
        assert graph.pbc.all()
        wave = 2 * torch.pi * graph.cell.inverse()[:, :, 0]
        phases = (graph.pos * wave[graph.structure]).sum(dim=1)
        amplitude = sum(graph.sum_per_structure(part(phases)) ** 2 for part in (torch.sin, torch.cos))
        pairs = graph.sum_per_structure(graph.sum_at_targets((3 - graph.lengths()) ** 3))
        return self.change(AtomOutputs(self.size * (amplitude / wave.square().sum(dim=1) + pairs)))


def test_forces_and_stress_through_positions_and_cell_match_finite_differences():
    (atoms,) = rattled_crystals(1)
    atoms.calc = nnet.Calculator(nnet.models.ForceField(Waves()).double())
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-6)


def test_a_relaxation_moves_the_positions_that_the_network_reads():
    model = nnet.models.ForceField(Waves()).double()
    (relaxed,) = nnet.relax(model, rattled_crystals(1), steps=3, fmax=0)
    assert relaxed.get_potential_energy() == pytest.approx(model.predict(relaxed)[0]["energy"], abs=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda out: out._replace(energy=out.energy[:, None]),
            r"energy of shape \[2, 1\]. .* \[structures\], here \[2\]",
        ),
        (lambda out: out._replace(vectors=torch.zeros(2, 3)), r"vectors of shape \[2, 3\]. .* here \[8, 3\]"),
        (lambda out: out.energy, "returned a Tensor. Return nnet.networks.AtomOutputs"),
        (lambda out: AtomOutputs(out.energy.detach()), "no gradient by graph.vectors or graph.pos"),
    ],
)
def test_a_wrong_output_is_named(change, message):
    with pytest.raises(nnet.UserError, match=message):
        nnet.models.ForceField(Waves(change)).predict(rattled_crystals(2))


def test_outputs_and_predictions_unpack_into_three_and_keep_their_other_fields():
    one = torch.ones(1)
    outputs = AtomOutputs(one, features=one)._replace(vectors=2 * one)
    assert tuple(outputs) == (1, 2, None) and outputs.features is one

    class Doubled(nnet.models.ForceField):
        def forward(self, batch):
            predicted = super().forward(batch)
            _, vectors, _ = predicted
            assert vectors is predicted.forces
            return predicted._replace(vectors=2 * vectors)

    crystals = rattled_crystals(1)
    doubled, plain = (task(Waves()).predict(crystals)[0]["forces"] for task in (Doubled, nnet.models.ForceField))
    np.testing.assert_allclose(doubled, 2 * plain)
