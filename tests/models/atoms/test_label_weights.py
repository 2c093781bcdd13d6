"""Per-frame weights: in the loss, in what counts as a label, and in runs that began without them."""

import copy
import json
import re
import runpy
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from force_fields import SO2, losses_and_gradient
from harness import last_checkpoint, metrics
from structures import rattled_crystals, tiny_equiformer

import nnet
from nnet import UserError
from nnet.datasets import Structures
from nnet.datasets.atoms.frame import frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.sample import to_sample
from nnet.models import DeNS, ForceField, NoisyNodes, Property, RelaxedEnergy, RelaxedPositions
from nnet.models.atoms import statistics_report
from nnet.simulation.report.build import write_report

RELEASED_RUN = Path(__file__).parent / "weighted_run"
COLUMNS = {"energy": 0, "property": 0, "forces": 1, "denoising": 1, "positions": 1, "stress": 2}


def schnet():
    return nnet.networks.SchNet(channels=4, filters=4, blocks=1, basis_size=4, cutoff=4.0)


TASKS = {
    "potential": lambda: ForceField(schnet(), stress_weight=10, per_atom=True, optimizer=nnet.SGD(lr=1e-3)),
    "denoising": lambda: ForceField(
        nnet.networks.EquiformerV2(**SO2 | {"blocks": 1, "attention_dropout": 0.0}, drop_path=0, denoising_head=True),
        forces="direct",
        denoising=DeNS(probability=1),
    ),
    "property": lambda: Property(schnet(), target="gap"),
    "relaxed_energy": lambda: RelaxedEnergy(tiny_equiformer(blocks=1, force_head=True), noisy_nodes=NoisyNodes()),
    "relaxed_positions": lambda: RelaxedPositions(tiny_equiformer(blocks=1, force_head=True)),
}


def samples_for(task, weights):
    """Return a sample for each row of weights. A row of None gives one without the field, as users' own may be."""
    samples = [to_sample(frame_from_atoms(x, LabelKeys()), "a crystal") for x in rattled_crystals(len(weights))]
    for sample, row in zip(samples, weights, strict=True):
        sample.label_weights = None if row is None else torch.tensor([row], dtype=torch.float64)
        if task.startswith("relaxed"):
            sample.pos_relaxed = sample.pos + 0.1 * sample.forces
    return samples


def spoil(sample, names):
    for name in names:
        if name in sample:
            sample[name] = sample[name] * np.nan


def batch_of(model, samples):
    np.random.seed(0)  # noqa: NPY002 (the auxiliary tasks draw their noise from it)
    return model.collate([model.preprocess(each) for each in samples], None)


@pytest.mark.parametrize("task", TASKS)
def test_each_term_of_the_loss_is_multiplied_by_its_weight(task):
    model = TASKS[task]().double()
    weights = [(2.0, 3.0, 5.0), (0.5, 7.0, 0.25)]
    np.random.seed(0)  # noqa: NPY002
    alone = [model.losses(model.collate([model.preprocess(each)], None)) for each in samples_for(task, [None, None])]
    losses = model.losses(batch_of(model, samples_for(task, weights)))
    for name, loss in losses.items():
        expected = sum(row[COLUMNS[name]] * each[name] for row, each in zip(weights, alone, strict=True))
        assert loss.item() == pytest.approx(expected.item(), rel=1e-6) and loss > 0


@pytest.mark.parametrize("task", TASKS)
def test_a_frame_of_weight_zero_changes_no_gradient_count_or_metric(task):
    model = TASKS[task]().double()
    *kept, placeholder, absent = samples_for(task, [(1, 1, 1), (1, 1, 1), (0, 0, 0), (0, 0, 0)])
    spoil(placeholder, ["energy", "forces", "stress", "pos_relaxed"])
    absent.energy = absent.forces = absent.stress = absent.pos_relaxed = None
    batches = batch_of(model, kept), batch_of(model, [*kept, placeholder, absent])
    assert model.counts(batches[0]) == model.counts(batches[1])
    torch.testing.assert_close(*(losses_and_gradient(model, batch) for batch in batches))
    assert model.evaluate([*kept, placeholder, absent]) == pytest.approx(model.evaluate(kept) | {"samples": 4})


def test_other_weights_change_the_loss_and_no_error_metric():
    model = TASKS["potential"]()
    plain, weighted = (model.evaluate(samples_for("", [row] * 3)) for row in [(1, 1, 1), (4, 4, 4)])
    assert weighted == pytest.approx({name: x * (4 if name.startswith("loss") else 1) for name, x in plain.items()})


def test_training_with_zero_weights_is_training_without_those_labels_however_the_batch_is_divided(messages):
    weights = [(0, 2, 1), (3, 0, 1), (1, 1, 0), (1, 5, 2), (0, 1, 0), (1, 1, 1)]
    weighted = samples_for("", weights)
    removed = samples_for("", [[weight or 1 for weight in row] for row in weights])
    for row, one, other in zip(weights, weighted, removed, strict=True):
        for name in np.array(["energy", "forces", "stress"])[np.array(row) == 0].tolist():
            spoil(one, [name])
            del other[name]
    whole = TASKS["potential"]().double()
    divided, masked = copy.deepcopy(whole), copy.deepcopy(whole)
    masked.missing = "mask"
    whole.fit(weighted, epochs=2)
    assert "4 of 6 energies, 5 of 6 sets of forces, 4 of 6 stresses" in messages.text and not messages.warnings
    divided.fit(weighted, epochs=2, accumulated_steps=3)
    masked.fit(removed, epochs=2)
    torch.testing.assert_close(whole.state_dict(), masked.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(whole.state_dict(), divided.state_dict(), rtol=1e-9, atol=1e-12)


def test_forces_alone_can_be_learnt_and_fine_tuned_but_no_labels_cannot(messages):
    model = TASKS["potential"]()
    samples = samples_for("", [(0, 1, 0)] * 3)
    scores = model.fit(samples, samples, epochs=1)["val"]
    assert np.isfinite(scores["forces_mae"]) and "energy_mae" not in scores and "no energy counts" in messages.text
    tuned = nnet.fine_tuning(model, lambda trained: ForceField(trained.network))
    assert np.isfinite(tuned.fit(samples, samples, epochs=1)["val"]["loss"])
    with pytest.raises(UserError, match=r"no label of .* has a weight above 0"):
        TASKS["property"]().fit(samples, epochs=1)


@pytest.mark.parametrize("row", [(1, -1, 1), (1, np.nan, 1), (1, 1)])
def test_impossible_weights_of_a_users_own_sample_are_refused(row):
    with pytest.raises(UserError, match="a crystal: label_weights is"):
        TASKS["potential"]().fit(samples_for("", [row]), epochs=1)


def test_compute_stats_and_the_report_leave_out_labels_of_weight_zero(tmp_path):
    samples = samples_for("", [(1, 1, 1), (9, 9, 9), (0, 0, 0)])
    spoil(samples[2], ["energy", "forces", "stress"])
    model = TASKS["potential"]().eval()
    statistics_report.report({"train": samples}, model.network, "energy", "eV", tmp_path)
    found = json.loads((tmp_path / "statistics.json").read_text())["datasets"]["train"]["quantities"]
    assert [found[name]["count"] for name in ("energy", "forces", "stress", "atoms")] == [2, 24, 12, 3]

    about = {"checkpoint": str(tmp_path / "last.ckpt"), "step": 0}
    write_report(model, {"val": samples}, [], about, tmp_path, md_steps=2)
    finding = json.loads((tmp_path / "report.json").read_text())["checks"]["parity"]["finding"]
    assert f"Forces are off by {1000 * model.evaluate(samples[:2])['forces_mae']:.1f} meV/Å" in finding


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The first release's run on a weighted file. `losses.json` has the losses of all its steps in that release."""
    shutil.copytree(RELEASED_RUN, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("losses.json").read_text())


def losses_in(folder):
    return [line["loss"] for line in metrics(Path(folder), "train")]


def test_a_run_of_the_first_release_goes_on_without_the_weights_at_every_resume(released, cli):
    for steps in (4, 6):
        result = cli("-c", "config.py", "--callback_path", "run", "--load_last", "--max_steps", steps).succeeded()
        assert "weights of weighted.xyz are not used" in result.err and "start a new run" in result.err
    np.testing.assert_allclose(losses_in("run"), released, rtol=1e-5)


def test_fit_resumes_such_a_run_as_on_a_file_without_weights_and_a_new_run_uses_them(released, messages):
    def fit(model, folder, **settings):
        data = Structures("weighted.xyz", batch_size=2)
        model.fit(data, epochs=2, step_log_period=1, callback_path=folder, load_last=True, **settings)

    shutil.copytree("run", "plain")
    for steps in (4, 6):
        model = runpy.run_path("config.py")["model"]
        fit(model, "run", max_steps=steps)
    assert len(messages.warnings) == 2 and "are not used" in messages.warnings[1]
    np.testing.assert_allclose(losses_in("run"), released, rtol=1e-5)

    fit(model, "new", max_steps=1)
    fit(model, "new", max_steps=2)
    assert "3 of 6 energies" in messages.text and messages.text.count("are not used") == 2
    assert last_checkpoint(Path("new"))["architecture"]["kept"]["uses_label_weights"]

    Path("weighted.xyz").write_text(re.sub(r"config_\w*weight=\S+ ", "", Path("weighted.xyz").read_text()))
    assert not ase.io.read("weighted.xyz").info
    fit(model, "plain")
    assert messages.text.count("are not used") == 2
    torch.testing.assert_close(*(last_checkpoint(Path(each))["weights"] for each in ("run", "plain")), rtol=0, atol=0)
