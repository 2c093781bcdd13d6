"""The tasks on proteins: their metrics, what pre-training asks, and runs of the shipped configs."""

import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from harness import ROOT, last_checkpoint, metrics, run_ranks
from proteins import labelled_folder, write_protein
from reference import assert_matches

import nnet
from nnet.geometry.residue_graph import MASKED
from nnet.models.proteins.masking import TARGETS
from nnet.models.proteins.metrics import aupr, f1_max
from nnet.models.proteins.multiview import ball
from nnet.networks.proteins.gearnet.layers import edge_features

CLASSIFY, PRETRAIN = (("-c", f"configs/proteins/{name}.py") for name in ("classify", "pretrain"))


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return labelled_folder(tmp_path_factory.mktemp("shapes"))


def tiny():
    return nnet.networks.GearNet(blocks=2, channels=8, edge_messages=True)


def scored(folder):
    return json.loads((folder / "evaluation.json").read_text())


def predicted(folder):
    with (folder / "results/predictions.csv").open() as file:
        return {row["file"]: row for row in csv.DictReader(file)}


def test_f1_max_and_aupr_are_the_authors(outside):
    theirs = np.load(outside / "reference/gearnet/metrics.npz")
    arguments = theirs["logits"], theirs["target"] > 0
    assert [f1_max(*arguments), aupr(*arguments)] == pytest.approx(
        [float(theirs[name]) for name in ("f1_max", "auprc_micro")], rel=1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_with_tied_scores_they_equal_their_definitions_threshold_by_threshold(seed):
    generator = np.random.default_rng(seed)
    scores, truth = generator.integers(4, size=(9, 5)), generator.random((9, 5)) < 0.3

    def f1(chosen):
        right, some = (chosen & truth).sum(axis=1), chosen.any(axis=1)
        precision, recall = (right[some] / chosen[some].sum(axis=1)).mean(), (right / truth.sum(axis=1).clip(1)).mean()
        return 2 * precision * recall / (precision + recall)

    assert f1_max(scores, truth) == pytest.approx(max(f1(scores >= level) for level in np.unique(scores)))
    assert aupr(scores, truth) == pytest.approx(np.mean([truth[scores >= level].mean() for level in scores[truth]]))


def edges_of(protein):
    return set(zip(*protein.edges, strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_a_question_has_the_true_answer_and_the_graph_does_not_show_it(tmp_path, target):
    whole = nnet.models.MultiviewContrast(tiny()).preprocess(write_protein(tmp_path / "a.pdb", "sheet", 90))
    protein, residues, answers = TARGETS[target].ask(whole)
    points = whole.positions.astype(float)[residues.T]
    assert len(answers) == {"residue_type": 13, "distance": 256}.get(target, 512)
    if target == "residue_type":
        assert (answers == whole.types[residues[:, 0]]).all()
        assert set(np.flatnonzero(protein.types == MASKED)) == set(residues[:, 0])
        return
    if target == "distance":
        assert answers == pytest.approx(np.linalg.norm(points[0] - points[1], axis=1), rel=1e-6)
        walks = residues
    else:
        i, j, k, t = points if target == "dihedral" else (*points, points[1])
        axis = (t - j) / np.linalg.norm(t - j, axis=1, keepdims=True).clip(1e-9)
        u, v = (x - (x * axis).sum(axis=1, keepdims=True) * axis for x in (i - j, k - t))
        lengths = np.linalg.norm(u, axis=1) * np.linalg.norm(v, axis=1)
        proper = (lengths > 1e-6) & (axis.any(axis=1) | (target == "angle"))
        bins = np.arccos(((u * v).sum(axis=1)[proper] / lengths[proper]).clip(-1, 1)) * 8 // np.pi
        assert proper.mean() > 0.6 and (answers[proper] == bins.clip(0, 7)).all() and not answers[~proper].any()
        walks = residues[:, [2, 3, 1, 0] if target == "dihedral" else [2, 1, 0]]
    removed = {(source, end) for source, end, _ in edges_of(whole) - edges_of(protein)}
    assert removed == {(walk[n], walk[n + 1]) for walk in walks for n in range(walks.shape[1] - 1)}


def test_every_path_of_three_edges_is_drawn_as_often_as_any_other(tmp_path):
    protein = nnet.models.MultiviewContrast(tiny()).preprocess(write_protein(tmp_path / "a.pdb", residues=7))
    edges, expected = list(edges_of(protein)), Counter()
    for a, b, c in product(edges, repeat=3):
        if a[1] == b[0] and b[1] == c[0] and a[0] != b[1] and b[0] != c[1] and a != c:
            expected[c[1], c[0], a[0], b[0]] += 1
    drawn = Counter(tuple(row) for _ in range(60) for row in TARGETS["dihedral"].ask(protein).residues)
    assert drawn.keys() == expected.keys()
    mean = {path: count * drawn.total() / expected.total() for path, count in expected.items()}
    assert np.mean([(drawn[path] - each) ** 2 / each for path, each in mean.items()]) < 1.25  # 1 ± 0.07 by chance


def test_a_crop_keeps_the_features_that_its_edges_had_in_the_whole(tmp_path):
    model = nnet.models.MultiviewContrast(tiny())
    whole = model.preprocess(write_protein(tmp_path / "a.pdb", "sheet", 90))
    inside = ball(whole) & (np.arange(90) % 4 > 0)
    before, after = (edge_features(model._join([each]), torch.ones(1)) for each in (whole, whole.crop(inside)))
    assert 10 < inside.sum() < 60 and torch.equal(
        before[inside[whole.edges.source] & inside[whole.edges.target]], after
    )


@pytest.mark.parametrize("target", ["multiview", *TARGETS])
def test_each_task_trains_on_the_shortest_chains_in_bf16_and_opens_again(tmp_path, target):
    paths = [write_protein(tmp_path / f"{n}.pdb", residues=n) for n in (1, 1, 2, 3, 1)]
    network = nnet.networks.GearNetIEConv(blocks=1, channels=8)
    model = nnet.models.SelfPrediction(network, target) if target in TARGETS else nnet.models.MultiviewContrast(network)
    dataset = type("Paths", (list,), {"batch_size": 2, "shuffle": False})(paths)
    scores = model.fit(dataset, {"val": dataset}, epochs=1, precision="bf16", callback_path=tmp_path / "run")["val"]
    assert np.isfinite(scores["loss"]) and not last_checkpoint(tmp_path / "run")["training"]["skipped"]
    assert_matches(
        nnet.load(tmp_path / "run").predict(paths)[3]["embedding"], model.predict(paths[3])[0]["embedding"], 1e-5
    )


def test_a_classifier_learns_is_tested_at_its_best_and_predicts_without_its_data(cli, shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "data")
    cli(*CLASSIFY, "data=data", "epochs=8", "batch_size=8").succeeded()
    folder = tmp_path / "callbacks/proteins/classify"
    best = max(metrics(folder, "val"), key=lambda line: (line["accuracy"], -line["loss"]))
    test = scored(folder)["datasets"]["test"]
    assert torch.load(folder / "best.ckpt")["step"] == scored(folder)["step"] == best["step"]
    assert (test["samples"], test["accuracy"], test["baseline_accuracy"]) == (4, 1, 0.5)

    shutil.rmtree(tmp_path / "data")
    paths = {"=new.pdb": "helix", "deep/er.ent": "sheet"}
    rows = nnet.load(folder).predict([write_protein(tmp_path / "new" / name, shape) for name, shape in paths.items()])
    (tmp_path / "new/empty.pdb").touch()
    result = cli(*CLASSIFY, "--mode", "prediction", "--input", "new", "-i", "best").succeeded()
    assert "empty.pdb has no protein residue" in result.out + result.err
    table, embeddings = predicted(folder), np.load(folder / "results/embeddings.npz")
    assert {name: row["label"] for name, row in table.items()} == {"'=new.pdb": "helix", "deep/er.ent": "sheet"}
    assert [row["label"] for row in rows] == ["helix", "sheet"] and list(embeddings) == list(paths)
    assert_matches([row["embedding"] for row in rows], np.stack(list(embeddings.values())), 1e-5)
    assert float(table["deep/er.ent"]["p(sheet)"]) == pytest.approx(rows[1]["probabilities"][1], abs=1e-5)

    other = labelled_folder(tmp_path / "other", 12, several=True)
    cli(*CLASSIFY, "--mode", "evaluation", f"data={other}").refused(
        "p8.pdb has the label '1.10', which the model lacks"
    )


def test_f1_max_is_the_same_on_one_and_three_processes(cli, tmp_path):
    words = *CLASSIFY, f"data={labelled_folder(tmp_path / 'data', 62, several=True)}", "epochs=1"
    cli(*words).succeeded()
    scores = []
    for count in (1, 3):
        for result in run_ranks(count, *words, "--mode", "evaluation", cwd=tmp_path):
            result.succeeded()
        scores.append(scored(tmp_path / "callbacks/proteins/classify")["datasets"]["val"])
    assert (
        scores[0] == pytest.approx(scores[1], rel=1e-6) and scores[0]["samples"] == 10 and 0 < scores[0]["f1_max"] < 1
    )


@pytest.mark.parametrize("task", ["multiview", "dihedral"])
def test_pre_training_resumes_bit_for_bit_and_its_encoder_alone_starts_a_classifier(cli, shapes, tmp_path, task):
    words = *PRETRAIN, f"data={shapes}", f"task={task}", "epochs=2", "batch_size=8", "--step_log_period", 1
    cli(*words, "--callback_path", "whole").succeeded()
    cli(*words, "--callback_path", "cut", "--max_steps", 4).succeeded()
    cli(*PRETRAIN, "--callback_path", "cut", "--load_last", "--step_log_period", 1, "-j", 1).succeeded()
    whole, cut = (last_checkpoint(tmp_path / name) for name in ("whole", "cut"))
    torch.testing.assert_close(*([x["weights"], x["training"]["optimizer"]] for x in (whole, cut)), rtol=0, atol=0)
    assert metrics(tmp_path / "whole") == metrics(tmp_path / "cut") and whole["step"] == 6

    cli(*CLASSIFY, f"data={shapes}", "pretrained=whole", "lr_ratio=0", "epochs=1").succeeded()
    source, tuned = (nnet.load(tmp_path / name) for name in ("whole", "callbacks/proteins/classify"))
    torch.testing.assert_close(tuned.network.state_dict(), source.network.state_dict(), rtol=0, atol=0)
    assert tuned.labels == ["helix", "sheet"]
    cli(*CLASSIFY, "--mode", "prediction", "--input", shapes, "-i", "whole/best.ckpt").succeeded()
    written = np.load(tmp_path / "callbacks/proteins/classify/results/embeddings.npz")["structures/p3.pdb"]
    assert_matches(written, source.predict(shapes / "structures/p3.pdb")[0]["embedding"], 1e-5)


def test_lr_ratio_gives_the_encoder_a_rate_of_its_own(shapes, tmp_path):
    proteins, optimizer = nnet.datasets.Proteins(shapes, batch_size=32), nnet.AdamW(lr=0.01)
    model = nnet.models.ProteinClassifier(tiny(), proteins, lr_ratio=0.1, optimizer=optimizer)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    model.fit(proteins.training, epochs=1, callback_path=tmp_path / "run")
    # Adam's first step moves a weight by the rate.
    moved = {
        name: float((parameter.detach() - before[name]).abs().max()) for name, parameter in model.named_parameters()
    }
    largest = [max(value for name, value in moved.items() if name.startswith(part)) for part in ("network", "head")]
    (line,) = metrics(tmp_path / "run")
    assert largest == pytest.approx([0.001, 0.01], rel=1e-3) and [line["lr_network"], line["lr"]] == [0.001, 0.01]


def test_the_authors_files_predict_and_start_a_run_that_resumes_without_them(cli, outside, shapes, tmp_path):
    reference, awkward = outside / "reference/gearnet", outside / "data/proteins/awkward"
    folder, encoder = tmp_path / "callbacks/proteins/classify", shutil.copy(reference / "gearnet_edge.pth", tmp_path)
    predict = *CLASSIFY, "--mode", "prediction", "--input", awkward
    cli(*predict, f"pretrained={encoder}").succeeded()
    embeddings = np.load(folder / "results/embeddings.npz")
    assert_matches(embeddings["1A8O.cif"], np.load(reference / "1A8O.npz")["gearnet_edge_graph_feature"][0], 1e-5)
    assert len(embeddings) == 16 and not (folder / "results/predictions.csv").exists()

    cli(*predict, "-i", reference / "task_multilabel_gearnet_edge.pth").succeeded()
    row, logits = (
        predicted(folder)["1orc.pdb"],
        np.load(reference / "batch.npz")["task_multilabel_gearnet_edge_logits"][0],
    )
    assert row["label"] == ";".join(str(n) for n in np.argsort(-logits) if logits[n] > 0)

    words = *CLASSIFY, f"data={shapes}", f"pretrained={encoder}", "epochs=1"
    cli(*words, "--max_steps", 1).succeeded()
    cli(*words, "--mode", "prediction", "--input", shapes).succeeded()
    assert predicted(folder)["structures/p0.pdb"].keys() == {"file", "label", "p(helix)", "p(sheet)"}
    (tmp_path / "gearnet_edge.pth").unlink()
    cli(*words, "--load_last").succeeded()
    assert metrics(folder, "train")[0]["lr_network"] == pytest.approx(0.1 * metrics(folder, "train")[0]["lr"])


@pytest.mark.parametrize(
    ("name", "folder", "tests", "hint"),
    [
        ("ec", "EnzymeCommission", ["test"], "zenodo.org/record/6622158/files/EnzymeCommission.zip"),
        ("go", "GeneOntology", ["test"], "nrPDB-GO_annot.tsv"),
        ("fold", "fold3d", ["test_fold", "test_superfamily", "test_family"], "fold3d.zip"),
    ],
)
def test_the_published_recipes_run_on_their_layouts(cli, outside, tmp_path, name, folder, tests, hint):
    words = "-c", f"configs/proteins/{name}.py", "size=small", "epochs=1"
    cli(*words).refused("no data", hint, "data=download")
    cli(*words, f"data={outside / 'data/proteins/layouts' / folder}").succeeded()
    results = scored(tmp_path / "callbacks/proteins" / name)["datasets"]
    best = tmp_path / "callbacks/proteins" / name / "best.ckpt"
    cli(*CLASSIFY, "--mode", "prediction", "--input", write_protein(tmp_path / "a.pdb"), "-i", best).succeeded()
    assert len(predicted(tmp_path / "callbacks/proteins/classify")["a.pdb"]) == 2 + len(nnet.load(best).labels)
    assert list(results) == tests and all(0 <= each["f1_max"] <= 1 for each in results.values())


def test_without_data_a_config_says_what_it_expects(cli, tmp_path):
    cli(*CLASSIFY).refused("data=FOLDER", "labels.csv")
    cli(*PRETRAIN, "species=yeast").refused("UP000002311_559292_YEAST_v2.tar", "ftp.ebi.ac.uk")
    cli(*CLASSIFY, f"data={write_protein(tmp_path / 'bare/a.pdb').parent}").refused("bare has no labels")


def test_help_downloads_nothing(cli, mirror):
    assert "test_cutoff=" in cli("-c", "configs/proteins/ec.py", "data=download", "--help").succeeded().out
    assert not mirror.requests


def test_proteins_need_no_library_of_atoms():
    code = "import nnet.cli.dispatch, sys; nnet.fine_tuning, nnet.models.ProteinClassifier; print(*sys.modules)"
    assert not {"ase", "lmdb", "vesin"} & set(
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    )


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("classifier", "logits", [0.34227, 0.13538]),
        ("multiview", "embedding", [12.85195, 4.64139, -28.15148, 10.62613]),
        ("angle", "embedding", [-1.73099, -3.72521, -4.77945, -0.4874]),
    ],
)
def test_a_saved_model_predicts_as_it_did_when_it_was_saved(tmp_path, name, output, expected):
    (row,) = nnet.load(ROOT / f"tests/models/formats/1/protein_{name}.ckpt").predict(write_protein(tmp_path / "a.pdb"))
    assert row[output] == pytest.approx(expected, abs=1e-3)
