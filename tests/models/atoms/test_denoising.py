import numpy as np
import pytest
import torch

import nnet


def model_with(**denoising):
    network = nnet.networks.EquiformerV3(
        blocks=1, max_degree=1, max_order=1, channels=4, heads=1, cutoff=4.0, force_head=True, denoising_head=True
    )
    return nnet.models.ForceField(network, forces="direct", force_weight=3, denoising=nnet.models.DeNS(**denoising))


def test_moved_atoms_learn_their_displacement_and_the_other_free_atoms_their_force(slabs):
    np.random.seed(1)  # noqa: NPY002
    model, sample = model_with(probability=1, spread=0.1, weight=7), nnet.datasets.Structures(slabs / "train")[2]
    batch = model.collate([model.preprocess(sample)], None)
    moved, free = batch.graph.noised.atoms, ~sample.fixed
    assert moved.any() and (free & ~moved).any() and not (moved & sample.fixed).any()

    displaced = sample.clone()
    displaced.pos = sample.pos.double() + 0.1 * batch.noise
    plain = model.eval().collate([model.preprocess(displaced)], None)
    assert plain.graph.noised is None
    torch.testing.assert_close(batch.graph.vectors, plain.graph.vectors)

    vectors, losses = model(batch).forces, model.losses(batch)
    assert losses["denoising"].item() == pytest.approx(7 * (vectors - batch.noise)[moved].norm(dim=1).sum().item())
    expected = 3 * (vectors - sample.forces)[free & ~moved].norm(dim=1).sum()
    assert losses["forces"].item() == pytest.approx(expected.item())


def test_the_share_of_structures_and_atoms_that_move():
    np.random.seed(0)  # noqa: NPY002
    free, forces = np.ones(200, dtype=bool), np.ones((200, 3))
    draws = np.array([nnet.models.DeNS(probability=0.3, share=0.4).draw(free, forces) for _ in range(500)])
    moved = draws.any(axis=2)
    assert moved.any(axis=1).mean() == pytest.approx(0.3, abs=0.06)
    assert moved[moved.any(axis=1)].mean() == pytest.approx(0.4, abs=0.01)
    assert draws[moved].std() == pytest.approx(1, abs=0.02)
    assert not nnet.models.DeNS(probability=1, max_force=1.7).draw(free, forces).any()
    assert not nnet.models.DeNS(probability=1, share=0.9).draw(free, forces).any()


def test_denoising_needs_its_head():
    with pytest.raises(nnet.UserError, match="denoising_head=True"):
        nnet.models.ForceField(nnet.networks.EquiformerV2(blocks=1, channels=4), denoising=nnet.models.DeNS())
