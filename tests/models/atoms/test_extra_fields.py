"""Extra targets and extra inputs, from the file to the calculator. All data here are generated."""

import json

import ase.db
import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.emt import EMT
from force_fields import NETWORKS
from generated_labels import charged_clusters, polar_molecules
from harness import assert_close_logs, assert_same_run, metrics, run_ranks
from scipy.spatial.transform import Rotation
from torch_geometric.data import Batch

import nnet
from nnet.datasets import Structures
from nnet.models import ForceField
from nnet.networks import AtomisticNetwork, AtomOutputs, GauntNet

POTENTIAL = "-c", "configs/custom/potential.py", "size=small"


def tiny(**arguments):
    network = GauntNet(blocks=1, max_degree=1, channels=8, edge_channels=8, product_channels=8, cutoff=3.5)
    return ForceField(network, optimizer=nnet.AdamW(lr=1e-2), **arguments)


def written(path, structures):
    ase.io.write(path, structures)
    return path


def with_everything(count):
    molecules = polar_molecules(count)
    for number, atoms in enumerate(molecules):
        atoms.info |= {"total_charge": number % 3 - 1, "my_id": f"m{number}"}
        atoms.arrays["push"] = 2 * atoms.get_forces()
    return molecules


@pytest.mark.parametrize("suffix", ["xyz", "traj", "db"])
def test_fields_reach_the_sample_and_the_batch_under_their_own_names(tmp_path, suffix):
    molecules = polar_molecules(3)
    path = tmp_path / f"data.{suffix}"
    if suffix == "db":
        with ase.db.connect(path) as database:
            for atoms in molecules:
                database.write(atoms, gap=atoms.info["gap"])
    else:
        ase.io.write(path, molecules)
    samples = list(Structures(path, fields=["charges", "dipole", "gap"]))
    assert (samples[0].charges.shape, samples[0].dipole.shape, samples[0].gap.shape) == ((3,), (1, 3), (1,))
    model = tiny()
    fields = model.collate(list(map(model.preprocess, samples)), None).fields
    np.testing.assert_allclose(fields["charges"], np.concatenate([x.get_charges() for x in molecules]), atol=1e-7)
    np.testing.assert_allclose(fields["dipole"], [each.get_dipole_moment() for each in molecules])
    np.testing.assert_allclose(fields["gap"], [each.info["gap"] for each in molecules])


def test_whatever_a_dataset_puts_on_a_sample_reaches_the_batch_with_nan_where_it_is_missing(tmp_path):
    samples = list(Structures(written(tmp_path / "data.xyz", with_everything(2)), fields=["my_id"]))
    assert samples[1].my_id == "m1"
    samples[0].sites = torch.arange(3)
    for number, sample in enumerate(samples):
        sample.kind = number
        sample.edge_index = torch.zeros(2, 5 + number)
    model = tiny()
    fields = model.collate(list(map(model.preprocess, samples)), None).fields
    assert fields.keys() == {"sites", "kind"} and fields["kind"].dtype == torch.int64
    np.testing.assert_equal(fields["sites"].numpy(), [0, 1, 2, *[np.nan] * 4])


def test_molecules_of_one_formula_keep_their_own_fields_through_a_collate_fn_that_reorders_them():
    molecules = with_everything(9)[::4]
    model = tiny(extra_targets=["dipole"], extra_inputs=["charge"])
    model.prepare(molecules)
    batch = model.collate(list(map(model.preprocess, molecules)), lambda samples: Batch.from_data_list(samples[::-1]))
    np.testing.assert_allclose(batch.fields["dipole"], [each.get_dipole_moment() for each in molecules[::-1]])
    assert batch.graph.fields["charge"].tolist() == [each.info["total_charge"] for each in molecules[::-1]]


def test_a_name_may_have_another_case_or_a_ref_prefix_but_two_that_disagree_are_refused(tmp_path):
    (atoms,) = polar_molecules(1)
    atoms.info["REF_Gap"] = atoms.info.pop("gap")
    assert Structures(written(tmp_path / "one.xyz", atoms), fields=["gap"])[0].gap == atoms.info["REF_Gap"]
    atoms.info["gap"] = 1.0
    with pytest.raises(nnet.UserError, match=r"two.xyz, frame 0: .* disagree. Remove one, or ask for REF_Gap"):
        Structures(written(tmp_path / "two.xyz", atoms), fields=["gap"])[0]
    with pytest.raises(nnet.UserError, match=r"no frame of .* has 'dipol'. .* Did you mean 'dipole'"):
        Structures(tmp_path / "one.xyz", fields=["dipol"])[0]


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_takes_inputs_and_gives_targets_that_follow_the_symmetries(name):
    model = ForceField(
        next(iter(NETWORKS[name].values()))(),
        extra_targets=["charges", "dipole", "gap", "push"],
        extra_inputs=["charge"],
    )
    model.prepare(molecules := with_everything(4))
    nnet.testing.check_force_field(model, checks=["rotation", "translation", "permutation", "batching", "forces"])
    with torch.no_grad():
        for parameter in [*model.target_readouts.parameters(), *model.input_embeddings.parameters()]:
            parameter.normal_(std=0.3)
    other = molecules[0].copy()
    other.info["total_charge"] = 1
    first, second = model.predict([molecules[0], other])
    for output in ("energy", "forces", "charges", "dipole", "gap", "push"):
        assert not np.allclose(first[output], second[output], rtol=1e-7, atol=0), output


def test_an_untrained_readout_gives_the_baseline_and_weights_and_missing_labels_count_as_they_should():
    molecules = polar_molecules(8)
    del molecules[0].calc.results["dipole"]
    molecules[1].info["config_dipole_weight"] = 0
    molecules[2].info["config_weight"] = 3.0
    model = tiny(extra_targets=["charges", "dipole"], extra_weight={"dipole": 2})
    model.prepare(molecules)
    scores = model.evaluate(molecules)
    dipoles = np.array([each.get_dipole_moment() for each in molecules[2:]])
    assert scores["dipole_mae"] == scores["baseline_dipole_mae"] == pytest.approx(np.abs(dipoles).mean())
    weighted = np.linalg.norm(dipoles, axis=1) * [3, 1, 1, 1, 1, 1]
    scale = next(each.scale for each in model.target_readouts if each.name == "dipole")
    assert scores["loss_dipole"] == pytest.approx(2 * weighted.mean() / scale)
    numbers, charges = (np.concatenate(x) for x in zip(*((a.numbers, a.get_charges()) for a in molecules), strict=True))
    means = np.array([charges[numbers == number].mean() for number in numbers])
    assert scores["charges_mae"] == pytest.approx(np.abs(charges - means).mean())


def test_a_number_per_structure_grows_with_size_only_if_the_data_say_so():
    molecules = polar_molecules(12, names=("H2O", "H2O2", "H2", "O2"))
    for atoms in molecules:
        atoms.info["mass"] = atoms.get_masses().sum()
    model = tiny(extra_targets="gap,mass")
    model.fit(molecules, epochs=1)
    far = molecules[0].copy()
    far.translate([20, 0, 0])
    one, two = model.predict([molecules[0], molecules[0] + far])
    assert two["gap"] == pytest.approx(one["gap"]) and two["mass"] == pytest.approx(2 * one["mass"])


def test_a_run_with_targets_and_inputs_resumes_exactly_and_two_processes_follow_one(cli, tmp_path):
    data = written(tmp_path / "data.xyz", with_everything(22))
    words = *POTENTIAL, f"data={data}", "epochs=2", "batch_size=5", "--step_log_period", 1
    words += "extra_targets=charges,dipole,gap,push", "extra_inputs=charge"
    printed = cli(*words, "--callback_path", "whole").succeeded()
    assert "charge varies" not in printed.out + printed.err
    cli(*words, "--callback_path", "parts", "--max_steps", 3).succeeded()
    cli(*POTENTIAL[:2], "--callback_path", "parts", "--load_last", "--step_log_period", 1).succeeded()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    for result in run_ranks(2, *words, "--callback_path", "two", "--max_steps", 2, cwd=tmp_path):
        result.succeeded()
    losses = [[line["loss"] for line in metrics(tmp_path / name)[:2]] for name in ("two", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    cli(*POTENTIAL[:2], "--callback_path", "whole", "--mode", "prediction", "--input", data).succeeded()
    model = nnet.load(tmp_path / "whole")
    predictions = ase.io.read(tmp_path / "whole/results/predictions.extxyz", ":")
    for given, found in zip(ase.io.read(data, ":4"), predictions, strict=False):
        (row,) = model.predict(given)
        np.testing.assert_allclose(found.get_charges(), row["charges"], atol=1e-5)
        np.testing.assert_allclose(found.get_dipole_moment(), row["dipole"], atol=1e-5)
        np.testing.assert_allclose(found.arrays["push"], row["push"], atol=1e-3)
        np.testing.assert_allclose(found.arrays["REF_charges"], given.get_charges())
        np.testing.assert_allclose(found.info["REF_dipole"], given.get_dipole_moment())
        assert (found.info["gap"], found.info["REF_gap"]) == pytest.approx((row["gap"], given.info["gap"]))
        assert found.info["my_id"] == given.info["my_id"]

    cli(*POTENTIAL[:2], "--callback_path", "whole", "--mode", "report", "--md_steps", 5).succeeded()
    checks = json.loads((tmp_path / "whole/results/report.json").read_text())["checks"]
    assert "dipole has" in checks["extra_targets"]["finding"] and checks["dimers"]["verdict"] != "skipped"


def test_the_calculator_gives_the_targets_and_notices_a_changed_input(messages):
    model = tiny(extra_targets=["charges", "dipole", "gap"], extra_inputs=["charge"])
    model.fit(molecules := with_everything(8), epochs=2)
    atoms = molecules[0].copy()
    atoms.calc = nnet.Calculator(model)
    (row,) = model.predict(atoms)
    np.testing.assert_allclose(atoms.get_charges(), row["charges"])
    np.testing.assert_allclose(atoms.get_dipole_moment(), row["dipole"])
    assert atoms.calc.get_property("gap", atoms) == row["gap"]
    assert set(atoms.get_properties(["energy", "charges"])) >= {"energy", "charges"}
    atoms.info["total_charge"] = 5
    assert atoms.get_potential_energy() != row["energy"]
    assert "'charge' is 5, and training had -1 to 1" in messages.warnings[-1]
    del atoms.info["total_charge"]
    with pytest.raises(nnet.UserError, match=r"H2O has no 'charge', which this model needs .* atoms.info\['charge'\]"):
        atoms.get_forces()
    (relaxed,) = nnet.relax(model, molecules[:1], steps=2)
    np.testing.assert_allclose(relaxed.get_charges(), model.predict(relaxed)[0]["charges"], atol=1e-6)


def test_fine_tuning_adds_an_input_and_a_target_without_changing_the_forces():
    trained = tiny()
    trained.fit(molecules := with_everything(8), epochs=1)
    before = trained.predict(molecules[0])[0]["forces"]
    tuned = nnet.fine_tuning(trained, lambda x: ForceField(x.network, extra_inputs=["charge"], extra_targets=["gap"]))
    tuned.prepare(molecules)
    np.testing.assert_allclose(tuned.predict(molecules[0])[0]["forces"], before, rtol=1e-6)


class Own(AtomisticNetwork):
    cutoff = 3.0

    def __init__(self, reads=True, gives=lambda values: values):
        super().__init__()
        self.size, self.reads, self.gives = torch.nn.Parameter(torch.ones(())), reads, gives

    def forward(self, graph):
        values = self.size * graph.sum_at_targets((3 - graph.lengths()) ** 2)
        if self.reads:
            values = values * (2 + graph.fields["charge"][graph.structure])
        return AtomOutputs(graph.sum_per_structure(values), fields={"charges": self.gives(values)})


def test_a_users_network_reads_and_predicts_fields_itself():
    model = ForceField(Own(), extra_inputs=["charge"], extra_targets=["charges"])
    model.fit(molecules := with_everything(6), epochs=1)
    ion = molecules[0].copy()
    ion.info["total_charge"] = 1
    first, second = model.predict([molecules[0], ion])
    np.testing.assert_allclose(second["forces"], 3 * first["forces"], rtol=1e-4)
    assert not np.allclose(first["charges"], second["charges"])


def changed(**info):
    molecules = with_everything(4)
    molecules[2].info |= info
    return molecules


@pytest.mark.parametrize(
    ("build", "data", "message"),
    [
        (lambda: tiny(extra_targets=["dipol"]), changed, "has the label 'dipol'. It has .* Did you mean 'dipole'"),
        (lambda: tiny(extra_targets=["gap"]), lambda: changed(gap=np.nan), "structure 2 .* 'gap' is not finite"),
        (lambda: tiny(extra_targets=["gap"]), lambda: changed(gap="wide"), "structure 2 .* 'gap' is 'wide'"),
        (lambda: tiny(extra_targets=["gap"]), lambda: changed(gap=[1, 2]), r"structure 2 .* shape \[1, 2\]"),
        (lambda: tiny(extra_targets=["table"]), lambda: changed(table=np.eye(2)), r"shape \[2, 2\] per structure"),
        (lambda: tiny(extra_targets=["forces"]), changed, "'forces', which nnet reads by itself"),
        (lambda: tiny(extra_targets=["gap"], extra_inputs=["gap"]), changed, "'gap' is in both"),
        (lambda: tiny(extra_targets=["gap"], extra_weight={"gab": 1}), changed, "extra_weight names 'gab'"),
        (lambda: tiny(pooling="sum"), changed, "pooling applies to extra_targets"),
        (lambda: tiny(extra_inputs=["spin"]), changed, "structure 0 .* has no 'spin'"),
        (lambda: tiny(extra_inputs=["dipole"]), changed, "a vector per structure, and this network takes only numbers"),
        (lambda: ForceField(Own(reads=False), extra_inputs=["charge"]), changed, "Own never reads the input 'charge'"),
        (lambda: ForceField(Own(reads=False), extra_targets=["gap"]), changed, "or set its feature_size"),
        (
            lambda: ForceField(Own(False, lambda values: values[:, None]), extra_targets=["charges"]),
            changed,
            r"returned 'charges' of shape \[\d+, 1\]. It must be a number per atom",
        ),
    ],
)
def test_a_field_that_cannot_be_used_is_refused_by_name(build, data, message):
    with pytest.raises(nnet.UserError, match=message):
        build().fit(data(), epochs=1)


def test_a_list_of_atoms_trains_as_its_file_does_and_a_shared_calculator_is_refused(tmp_path):
    path = written(tmp_path / "data.traj", molecules := polar_molecules(6))
    for name, data in {"list": molecules, "file": Structures(path)}.items():
        torch.manual_seed(0)
        tiny(extra_targets=["dipole"]).fit(data, data, epochs=2, batch_size=4, callback_path=tmp_path / name)
    assert_close_logs(tmp_path / "list", tmp_path / "file", 1e-3)
    with pytest.raises(nnet.UserError, match="other training data"):
        tiny(extra_targets=["dipole"]).fit(
            polar_molecules(6, seed=1), epochs=3, batch_size=4, callback_path=tmp_path / "list", load_last=True
        )
    shared = EMT()
    for atoms in molecules:
        atoms.calc = shared
        atoms.get_forces()
    with pytest.raises(nnet.UserError, match="structure 0 of list: its calculator holds the results of another"):
        tiny().fit(molecules)


@pytest.mark.slow
def test_one_command_learns_energy_forces_charges_and_a_dipole_that_rotates(cli, tmp_path):
    data = written(tmp_path / "data.xyz", polar_molecules(300))
    cli(*POTENTIAL, f"data={data}", "epochs=15", "extra_targets=charges,dipole", "--callback_path", "run").succeeded()
    model = nnet.load(tmp_path / "run")
    scores = model.evaluate(unseen := polar_molecules(40, seed=1))
    for name in ("energy", "forces", "charges", "dipole"):
        assert scores[f"{name}_mae"] < scores[f"baseline_{name}_mae"] / 5, name
    rotation = Rotation.random(random_state=0).as_matrix()
    turned = unseen[3].copy()
    turned.positions = turned.positions @ rotation.T
    before, after = model.predict([unseen[3], turned])
    np.testing.assert_allclose(after["dipole"], rotation @ before["dipole"], atol=1e-5)


@pytest.mark.slow
def test_the_charge_as_an_input_cuts_the_force_error_of_charged_clusters_fivefold(cli, tmp_path):
    data = written(tmp_path / "data.xyz", charged_clusters(300))
    errors = []
    for words in ([], ["extra_inputs=charge"]):
        printed = cli(*POTENTIAL, f"data={data}", "epochs=15", *words, "--callback_path", "run").succeeded()
        assert ("Pass extra_inputs=charge" in printed.out + printed.err) == (not words)
        errors.append(nnet.load(tmp_path / "run").evaluate(charged_clusters(60, seed=1))["forces_mae"])
    assert errors[0] > 5 * errors[1]
