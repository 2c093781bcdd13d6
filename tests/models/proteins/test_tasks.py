"""Regression, labels of residues, ESM-GearNet and the report, through their configs."""

import csv
import json
import shutil

import gemmi
import numpy as np
import pytest
import scipy.stats
import torch
from harness import assert_same_run, last_checkpoint, metrics
from proteins import labelled_folder, write_protein

import nnet
from nnet.models.proteins.metrics import auroc, confusion, mcc, spearman
from nnet.models.proteins.tables import as_text
from nnet.networks.proteins import esm

CLASSIFY, REGRESS, RESIDUES = (("-c", f"configs/proteins/{name}.py") for name in ("classify", "regress", "residues"))
ESM_8M = "facebook/esm2_t6_8M_UR50D"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """`tm` is 1,000 plus 10 for a sheet, and `size` the length, with gaps. A protein's ends are its site."""
    folder = labelled_folder(tmp_path_factory.mktemp("proteins"), count=48)
    rows = list(csv.DictReader((folder / "labels.csv").open()))
    for number, row in enumerate(rows):
        length, is_sheet = 16 + number % 9, row["label"] == "sheet"
        row |= {"tm": 1000 + 10 * is_sheet, "size": length if number % 5 else "", "=sheet": int(is_sheet)}
        row |= {"long": int(length > 20) if number % 7 else "", "site": "1" + "0" * (length - 3) + "?1"}
    with (folder / "labels.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return folder


@pytest.fixture(scope="module")
def tiny_esm(tmp_path_factory):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    folder = tmp_path_factory.mktemp("esm")
    transformers.EsmForMaskedLM(transformers.EsmConfig(**sizes, **esm.ESM_2)).save_pretrained(folder)
    return folder


def scores_on_test(folder):
    return json.loads((folder / "evaluation.json").read_text())["datasets"]["test"]


def predicted(folder):
    return list(csv.DictReader((folder / "results/predictions.csv").open()))


def reported(folder):
    return json.loads((folder / "results/report.json").read_text())["checks"]


def whole_and_resumed(cli, tmp_path, *words):
    cli(*words, "--callback_path", "run").succeeded()
    cli(*words, "--callback_path", "cut", "--max_steps", 5).succeeded()
    cli(*words[:2], "--callback_path", "cut", "--load_last").succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "cut")
    return tmp_path / "run"


def test_regression_learns_columns_with_gaps_in_their_own_units_and_resumes_exactly(cli, data, tmp_path):
    run = whole_and_resumed(cli, tmp_path, *REGRESS, f"data={data}", "column=tm,size", "batch_size=8", "epochs=20")
    scores = scores_on_test(run)
    assert scores["mae_tm"] < 2 < scores["baseline_mae_tm"] and scores["spearman_size"] > 0.5
    cli(*REGRESS, "--callback_path", run, "--mode", "prediction", "-i", "best").succeeded()
    rows = predicted(run)
    errors = [abs(float(row["size"]) - float(row["true_size"])) for row in rows if row["true_size"]]
    assert len(errors) < len(rows) and np.mean(errors) == pytest.approx(scores["mae_size"], rel=1e-4)
    (row,) = nnet.load(run).predict(data / rows[0]["file"])
    assert row["values"] == pytest.approx([float(rows[0]["tm"]), float(rows[0]["size"])], rel=1e-6)
    cli(*REGRESS, "--callback_path", run, "--mode", "report", "-i", "best").succeeded()
    assert f"{scores['mae_size']:.4g}" in (run / "results/report.html").read_text()
    cli(*REGRESS, "--callback_path", run, "--mode", "evaluation", "column=size,tm").refused(
        "the model predicts tm, size"
    )


def test_residues_are_learned_and_written_as_a_table_and_as_b_factors(cli, data, tmp_path):
    run = whole_and_resumed(cli, tmp_path, *RESIDUES, f"data={data}", "column=site", "batch_size=8")
    assert scores_on_test(run)["aupr"] > 0.9 > 0.2 > scores_on_test(run)["baseline_aupr"]
    path = write_protein(tmp_path / "new/a.pdb", residues=12, seed=99)
    path.write_text("".join(f"{x[:22]}{int(x[22:26]) + 100:4d}{x[26:]}\n" for x in path.read_text().splitlines()))
    cli(*RESIDUES, "--callback_path", run, "--mode", "prediction", "--input", "new").succeeded()
    rows = predicted(run)
    assert [(row["chain"], row["residue"]) for row in rows] == [("A", str(number)) for number in range(101, 113)]
    assert max(rows, key=lambda row: float(row["p(1)"])) in (rows[0], rows[-1]) and "true_label" not in rows[0]
    structure = gemmi.read_structure(str(run / "results/structures/a.pdb"))
    b_factors = [site.atom.b_iso for site in structure[0].all()]
    assert b_factors == pytest.approx([100 * float(row["p(1)"]) for row in rows], abs=0.01)
    cli(*RESIDUES, "--callback_path", run, "--mode", "prediction").succeeded()
    assert [row["true_label"] for row in predicted(run)[-3:]] == ["0", "", "1"]
    cli(*RESIDUES, "--callback_path", run, "--mode", "report").succeeded()
    assert reported(run)["scores_test"]["verdict"] == "pass"
    (tmp_path / "moved.csv").write_text((data / "labels.csv").read_text().replace("?1", "1?"))
    (tmp_path / "structures").symlink_to(data / "structures")
    cli(*RESIDUES, "--callback_path", run, "--load_last", "data=moved.csv").refused("other")


def test_yes_or_no_columns_train_without_their_gaps_and_stay_text(cli, data, tmp_path):
    words = *CLASSIFY, "--callback_path", "run"
    cli(*words, f"data={data}", "column==sheet,long", "epochs=3", "batch_size=8").succeeded()
    model = nnet.load(tmp_path / "run")
    assert model.labels == ["=sheet", "long"] and model.main_metric == "auroc"
    assert {"auroc_long", "mcc_=sheet"} < scores_on_test(tmp_path / "run").keys()
    sample = nnet.datasets.Proteins(data, column="=sheet,long").training[0]
    assert sample.unknown_labels == ["long"]
    model.requires_grad_().losses(model.collate([model.preprocess(sample)], None))["labels"].backward()
    assert (model.head.layers[-1].bias.grad != 0).tolist() == [True, False]
    cli(*words, "--mode", "prediction").succeeded()
    assert {row["true_label"] for row in predicted(tmp_path / "run")} <= {"", "long", "'=sheet", "'=sheet;long"}
    cli(*words, "--mode", "report").succeeded()
    assert "mean MCC" in reported(tmp_path / "run")["scores_test"]["finding"]


def test_the_cases_of_copies_and_chains_give_their_pairs_and_their_rows(cli, outside, tmp_path):
    folder, words = outside / "cases/proteins-scenes/helices", (*CLASSIFY, "--callback_path", "run")
    warnings = cli(*words, f"data={folder}/copies.csv", "epochs=2").succeeded().err
    assert all(f"copy{n}.pdb and h0{n}.pdb: 100% identical" in warnings for n in range(4))
    assert warnings.count("identical") == 4
    embeddings = []
    for name in ("chains.csv", "dimer.pdb"):
        cli(*words, "--mode", "prediction", "--input", folder / name).succeeded()
        assert [row["file"] for row in predicted(tmp_path / "run")] == ["dimer.pdb:A", "dimer.pdb:B"]
        embeddings.append(dict(np.load(tmp_path / "run/results/embeddings.npz")))
    np.testing.assert_equal(*embeddings)
    cli(*words, "--mode", "report").succeeded()
    assert reported(tmp_path / "run")["split"]["verdict"] == "caution"


def test_a_classifiers_batch_is_still_a_pair_and_small_numbers_stay_numbers(data):
    proteins = nnet.datasets.Proteins(data)
    model = nnet.models.ProteinClassifier(nnet.networks.GearNet(blocks=1, channels=2), proteins)
    _, truth = model.collate([model.preprocess(proteins.training[0])], None)
    assert truth.tolist() == [[True, False]]
    assert [as_text(cell) for cell in ("-2.5e-05", "-", "-2+A1")] == ["-2.5e-05", "-", "'-2+A1"]


def test_of_equal_accuracies_the_best_checkpoint_has_the_lowest_loss(cli, data, tmp_path):
    cli(*CLASSIFY, f"data={data}", "epochs=8", "batch_size=8", "--callback_path", "run").succeeded()
    lines = metrics(tmp_path / "run", "val")
    tied = [line for line in lines if line["accuracy"] == max(each["accuracy"] for each in lines)]
    best = min(tied, key=lambda line: line["loss"])
    assert best != tied[0] and last_checkpoint(tmp_path / "run")["training"]["best"]["step"] == best["step"]


@pytest.mark.parametrize("seed", range(3))
def test_auroc_mcc_and_spearman_follow_their_definitions_with_ties(seed):
    generator = np.random.default_rng(seed)
    scores, truth = generator.integers(6, size=50), generator.random(50) < 0.4
    signs = np.sign(scores[truth][:, None] - scores[~truth])
    assert auroc(scores.astype(float), truth) == pytest.approx((signs.mean() + 1) / 2)
    assert mcc(confusion(scores > 2, truth, 2)) == pytest.approx(np.corrcoef(scores > 2, truth)[0, 1])
    other = scores + generator.integers(6, size=50)
    assert spearman(scores, other) == pytest.approx(scipy.stats.spearmanr(scores, other).statistic)


def test_frozen_esm_is_cached_resumes_exactly_and_opens_without_its_source(cli, data, tiny_esm, tmp_path, monkeypatch):
    monkeypatch.setenv("NNET_CACHE", str(tmp_path / "cache"))
    source = shutil.copytree(tiny_esm, tmp_path / "esm")
    words = *CLASSIFY, f"data={data}", "encoder=esm_gearnet", "esm=esm", "epochs=3"
    cli(*words, "--callback_path", "run").succeeded()
    assert len(list(tmp_path.glob("cache/proteins/esm/*/*/*.npy"))) == 48
    cli(*words, "--callback_path", "cut", "--max_steps", 3).succeeded()
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "cache")
    cli(*CLASSIFY, "--callback_path", "cut", "--load_last").succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "cut")
    (row,) = nnet.load(tmp_path / "run").predict(data / "structures/p0.pdb")
    assert row["residue_embeddings"].shape == (16, 3 * 32 + 16)
    cli(*REGRESS, f"data={data}", "column=tm", "pretrained=run", "epochs=1").succeeded()
    cli(*words).refused("esm cannot be had as an ESM-2")


def test_esm_is_tuned_at_its_own_rate(data, tiny_esm):
    network = nnet.networks.ESMGearNet(tiny_esm, lr_ratio=0.01, blocks=1, channels=4)
    proteins = nnet.datasets.Proteins(data, column="tm", kind="numbers")
    model = nnet.models.ProteinRegressor(network, proteins, optimizer=nnet.AdamW(lr=0.1, weight_decay=0))
    model.prepare(proteins.training)
    before = {name: each.clone() for name, each in network.named_parameters()}
    model.fit(proteins.training, max_steps=1)
    moves = {name: (each - before[name]).abs().max().item() for name, each in network.named_parameters()}
    assert max(move for name, move in moves.items() if name.startswith("esm.")) == pytest.approx(1e-3, rel=0.01)
    assert moves["layers.0.linear.weight"] == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("task", ["multiview", "residue_type"])
def test_esm_gearnet_pretrains_and_is_not_shown_what_it_is_asked(data, tiny_esm, task):
    network = nnet.networks.ESMGearNet(tiny_esm, blocks=2, channels=4, edge_messages=True)
    is_contrast = task == "multiview"
    model = nnet.models.MultiviewContrast(network) if is_contrast else nnet.models.SelfPrediction(network, task)
    proteins = nnet.datasets.Proteins(data, labelled=False)
    assert np.isfinite(model.fit(proteins.training, proteins.validation, epochs=1)["val"]["loss"])
    if not is_contrast:
        questions = model.preprocess(proteins.training[0])
        assert {questions.protein.chains[0][place] for place in questions.residues[:, 0]} == {"#"}


def test_esm_gives_its_librarys_states_for_each_chain_and_reads_a_long_one_in_windows(outside, monkeypatch):
    import transformers

    try:
        network = nnet.networks.ESMGearNet(ESM_8M, blocks=1, channels=4)
        network._load_pretrained()
    except nnet.UserError as error:
        pytest.skip(str(error))
    tokenizer, theirs = (kind.from_pretrained(ESM_8M) for kind in (transformers.AutoTokenizer, transformers.EsmModel))

    @torch.no_grad()
    def states(sequence):
        return theirs(**tokenizer(sequence, return_tensors="pt")).last_hidden_state[0, 1:-1]

    dimer = nnet.datasets.read_protein(outside / "cases/proteins-scenes/helices/dimer.pdb")
    (row,) = nnet.models.MultiviewContrast(network).predict([dimer])
    expected = torch.cat([states(dimer.sequence[:14]), states(dimer.sequence[14:])])
    np.testing.assert_allclose(row["residue_embeddings"][:, 4:], expected, atol=5e-3)
    monkeypatch.setattr(esm, "MAX_RESIDUES", 16)
    chain = "ACDEFGHIKLMNPQRSTVWYXBUZ"
    first, second = states(chain[:16]), states(chain[8:])
    expected = torch.cat([first[:8], (first[8:] + second[:8]) / 2, second[8:]])
    np.testing.assert_allclose(network.esm([chain]), expected, atol=5e-3)
