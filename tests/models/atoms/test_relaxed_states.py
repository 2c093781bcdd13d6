"""IS2RE and IS2RS: the official metrics, noisy nodes, DOGSS, and their configs."""

import json

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from force_fields import DISTANCES
from harness import PARTS, assert_same_run, metrics
from structures import relaxations, tiny_equiformer

import nnet
from functions import load_model
from nnet.models.atoms.base import Prediction
from nnet.models.atoms.batch import make_batch

IS2RE = "-c", "configs/oc20/equiformer_is2re.py", "size=small"


def test_the_metrics_are_the_official_evaluators(oc20):
    path = oc20 / "is2re_val_20"
    initial = {each.sid: each.energy for each in nnet.datasets.Structures(path, energy_key="y_init")}
    dataset = nnet.datasets.OC20(path, "val", task="is2re", val=path, batch_size=7)
    by_origin = {each.origin: initial[each.sid] for each in dataset}

    class Unmoved(nnet.models.RelaxedEnergy):
        def forward(self, batch):
            return Prediction(torch.cat([by_origin[each] for each in batch.origins]), torch.zeros(batch.graph.atoms, 3))

    scores = Unmoved(tiny_equiformer(force_head=True), noisy_nodes=nnet.models.NoisyNodes()).evaluate(dataset)
    assert (scores["energy_mae"], scores["ewt"], scores["adwt"]) == pytest.approx((6.949176, 0, 0.227041), abs=1e-6)


def test_ewt_counts_errors_below_20_mev(is2re):
    model, dataset = nnet.models.RelaxedEnergy(tiny_equiformer()), list(nnet.datasets.Structures(is2re / "all/val_id"))
    for sample, row, error in zip(dataset, model.predict(dataset), (0.019, -0.019, 0.021), strict=True):
        sample.energy = torch.tensor([row["energy"] + error])
    assert model.evaluate(dataset)["ewt"] == pytest.approx(2 / 3)


def test_noisy_nodes_move_free_atoms_and_teach_the_way_that_is_left(is2re):
    sample = nnet.datasets.Structures(is2re / "10k/train")[2]
    sample.pos_relaxed += sample.cell[0, 0]  # as the official files wrap them
    noisy = nnet.models.NoisyNodes(probability=1, spread=0.0)
    model = nnet.models.RelaxedEnergy(tiny_equiformer(force_head=True), noisy_nodes=noisy)
    whole, moved = model.eval().preprocess(sample), model.train().preprocess(sample)
    shares = moved.to_relaxed[whole.free] / whole.to_relaxed[whole.free]
    assert np.abs(whole.to_relaxed).max() < 1 and ((shares > 0) & (shares < 1)).all()
    assert np.ptp(shares, axis=1).max() < 1e-9 < np.ptp(shares)
    assert (moved.to_relaxed[~whole.free] == whole.to_relaxed[~whole.free]).all()
    first = model.losses(make_batch([moved]))["positions"]
    model.progress = 1.0
    assert first.item() == pytest.approx(15 * model.losses(make_batch([moved]))["positions"].item())


def test_is2re_scores_each_part_and_their_mean_resumes_exactly_and_submits(cli, is2re, tmp_path):
    words = *IS2RE, f"data={is2re / '10k'}", "noisy_nodes=true", "epochs=2", "--callback_path"
    assert "mean of the val parts" in cli(*words, "whole").succeeded().out
    cli(*words, "cut", "--max_steps", 1).succeeded()
    cli(*words, "cut", "--load_last").succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    cli(*words, "whole", "-m", "evaluation").succeeded()
    report = json.loads((tmp_path / "whole/evaluation.json").read_text())
    assert list(report["datasets"]) == [f"val_{part}" for part in PARTS]
    for name in ("energy_mae", "ewt"):
        assert report["means"]["val"][name] == pytest.approx(np.mean([x[name] for x in report["datasets"].values()]))

    cli(*words, "whole", "-m", "prediction", "-i", "best").succeeded()
    arrays = np.load(tmp_path / "whole/results/is2re_predictions.npz")
    assert list(arrays) == [f"{part}_{name}" for part in PARTS for name in ("ids", "energy")]
    rows = nnet.load(tmp_path / "whole").predict(nnet.datasets.Structures(is2re / "all/test_id"))
    assert arrays["id_ids"].tolist() == ["10", "20", "9"]
    assert arrays["id_energy"] == pytest.approx([rows[place]["energy"] for place in (1, 2, 0)], abs=1e-4)


def test_the_relaxed_energy_wins_over_the_frames_own(tmp_path):
    (atoms,) = relaxations(1)
    atoms.calc = SinglePointCalculator(atoms, energy=99.0)
    ase.io.write(tmp_path / "both.extxyz", atoms)
    assert nnet.datasets.Structures(tmp_path / "both.extxyz")[0].energy.item() == pytest.approx(atoms.info["y_relaxed"])


def test_data_of_the_other_task_are_refused(cli, slabs, is2re):
    cli(*IS2RE, f"data={slabs}").refused("frame 0: no relaxed energy", "energy_key=")
    cli(*IS2RE, f"data={slabs}", "energy_key=energy", "noisy_nodes=true").refused("frame 0: no pos_relaxed")
    cli("-c", "configs/oc20/dogss.py", "size=small", f"data={slabs}").refused("no pos_relaxed")
    cli("-c", "configs/oc20/schnet.py", "size=small", f"data={slabs}", f"test={is2re / 'all/val_id'}").refused(
        "no forces"
    )
    cli("-c", "configs/oc20/schnet.py", "size=small", f"data={is2re / '10k'}").refused("is an IS2RE record")


def test_the_real_is2re_records_train_with_a_hold_out_of_known_elements(cli, oc20, tmp_path):
    words = "-c", "configs/oc20/cgcnn.py", "task=is2re", "size=small", "epochs=1", "--callback_path", "run"
    cli(*words, f"data={oc20 / 'is2re_val_20'}").succeeded()
    assert 1 <= metrics(tmp_path / "run", "val")[0]["samples"] <= 4


def test_dogss_beats_the_initial_positions_on_unseen_structures_and_holds_fixed_atoms(cli, tmp_path):
    for seed, (name, count) in enumerate({"train": 48, "val": 12}.items()):
        ase.io.write(tmp_path / f"{name}.extxyz", relaxations(count, seed))
    words = "-c", "configs/oc20/dogss.py", "data=.", "size=small", "epochs=16", "--callback_path", "run"
    cli(*words).succeeded()
    scores = metrics(tmp_path / "run", "val")[-1]
    assert scores["positions_error"] < 0.8 * scores["baseline_positions_error"]
    cli(*words, "-m", "prediction", "--input", "val.extxyz").succeeded()
    written = ase.io.read(tmp_path / "run/results/predictions.extxyz", ":")
    errors = [(a.arrays["pos_relaxed"] - a.arrays["REF_pos_relaxed"])[a.get_tags() > 0] for a in written]
    assert np.linalg.norm(np.concatenate(errors), axis=1).mean() == pytest.approx(scores["positions_error"], rel=1e-4)
    assert all((a.arrays["pos_relaxed"] == a.positions)[a.get_tags() == 0].all() for a in written)


def test_a_step_of_dogss_descends_the_gradient_of_its_springs():
    descent = nnet.networks.DOGSS(**DISTANCES).descent
    source, target, vectors = torch.tensor([0, 1, 2, 2]), torch.tensor([1, 2, 0, 2]), torch.randn(4, 3)
    moved, velocity, (rest, stiffness) = torch.randn(3, 3).requires_grad_(), torch.randn(3, 3), torch.rand(2, 4, 1)
    lengths = (vectors + moved[source] - moved[target]).norm(dim=1, keepdim=True)
    (gradient,) = torch.autograd.grad((stiffness * (rest - lengths) ** 2).sum(), moved)
    after, _ = descent(moved, velocity, (rest, stiffness), (vectors, source, target), torch.ones(3, 1))
    torch.testing.assert_close(after, moved - 0.3 * (0.8 * velocity + 0.2 * gradient))


@pytest.mark.parametrize(
    ("config", "options", "parameters"),
    [
        ("oc20/schnet", {}, 9_088_513),
        ("oc20/equiformer_is2re", {}, 9_123_331),
        ("oc20/equiformer_is2re", {"noisy_nodes": True}, 26_773_379),
        ("qm9/equiformer", {"target": "mu"}, 3_531_715),
        ("qm9/equiformer", {"target": "U0"}, 3_477_705),
        ("md17/equiformer", {}, 3_496_001),
        ("md17/equiformer", {"size": "paper_l3"}, 5_500_865),
    ],
)
def test_published_sizes_have_the_published_parameter_counts(config, options, parameters):
    model = load_model(f"configs/{config}.py", **{"size": "paper"} | options)
    assert sum(each.numel() for each in model.parameters()) == parameters


def test_cgcnn_trains_on_the_forces_that_it_gives_in_evaluation(slabs):
    model = nnet.models.ForceField(nnet.networks.CGCNN(**DISTANCES)).double()
    batch = make_batch([model.preprocess(each) for each in list(nnet.datasets.Structures(slabs / "val"))])
    for _ in range(200):  # until the running statistics are this batch's
        in_training = model(batch).displacements
    torch.testing.assert_close(in_training, model.eval()(batch).displacements, rtol=1e-5, atol=0)


def test_element_features_travel_in_the_checkpoint(tmp_path):
    path, structures = tmp_path / "atom_init.json", relaxations(2)
    path.write_text(json.dumps({"8": [0, 1], "29": [1, 0], "78": [1, 0]}), encoding="utf-8-sig")
    nnet.models.RelaxedEnergy(nnet.networks.CGCNN(**DISTANCES, element_features=path)).save(tmp_path / "model.ckpt")
    path.write_text('{"1": [0, 1], "2": [0]}')
    model, twin = nnet.load(tmp_path / "model.ckpt"), structures[0].copy()
    twin.numbers[twin.numbers == 29] = 78
    first, second, other = (row["energy"] for row in model.predict([structures[0], twin, structures[1]]))
    assert first == pytest.approx(second, abs=1e-7) != other
    with pytest.raises(nnet.UserError, match="no weights for H"):
        model.predict([ase.Atoms("H")])
    with pytest.raises(nnet.UserError, match=r"atom_init\.json: the entry 2"):
        nnet.networks.CGCNN(element_features=path)
