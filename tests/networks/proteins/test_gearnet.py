"""GearNet's graphs and encoders against the outputs of the authors' code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from reference import assert_matches
from torch_geometric.data import Data

import nnet
from nnet.networks.proteins.gearnet.ieconv import kernel_inputs
from nnet.networks.proteins.gearnet.layers import edge_features

PROTEINS = ["1orc", "1A8O", "2BEG"]
VARIANTS = {
    "gearnet": lambda: nnet.networks.GearNet(),
    "gearnet_edge": lambda: nnet.networks.GearNet(edge_messages=True),
    "gearnet_edge_ieconv": lambda: nnet.networks.GearNetIEConv(),
}


@pytest.fixture
def reference(outside):
    return outside / "reference/gearnet"


@pytest.fixture
def paths(outside):
    return [outside / f"data/proteins/awkward/{name}.pdb" for name in PROTEINS]


def graph_of(model, inputs):
    return model.collate(list(map(model.preprocess, inputs)), None)


def in_the_authors_order(graph):
    return np.lexsort((graph.source, graph.target, graph.relation))


@pytest.mark.parametrize("number", range(3))
def test_edges_their_features_and_the_line_graph_are_the_authors(reference, paths, number):
    graph = graph_of(nnet.import_checkpoint(reference / "gearnet_edge.pth", "gearnet"), paths[number : number + 1])
    theirs, order = np.load(reference / f"{PROTEINS[number]}.npz"), in_the_authors_order(graph)
    np.testing.assert_equal(np.stack([graph.source, graph.target])[:, order], theirs["edge_index"])
    np.testing.assert_equal(graph.relation.numpy()[order], theirs["edge_type"])
    assert_matches(edge_features(graph, graph.positions)[order], theirs["edge_feature"], 1e-5)
    assert_matches(kernel_inputs(graph, graph.positions)[order], theirs["ieconv_edge_feature"], 1e-5)
    senders, receivers = order[theirs["line_edge_index"]]
    expected = set(zip(8 * graph.lines.pair.numpy()[receivers] + theirs["line_edge_type"], senders, strict=True))
    sums = graph.lines.sums
    rows = np.searchsorted(sums.starts.numpy(), np.arange(len(sums.columns)), side="right") - 1
    assert set(zip(rows, sums.columns.numpy(), strict=True)) == expected and len(rows) == len(expected)


def test_the_cap_on_neighbours_is_that_of_the_authors_gpus(reference, outside):
    model = nnet.import_checkpoint(reference / "gearnet.pth", "gearnet")
    graph = graph_of(model, [outside / "data/proteins/cath/structures/1u7gA00.pdb.gz"])
    ours = np.stack([graph.source, graph.target])[:, in_the_authors_order(graph)]
    np.testing.assert_equal(ours, np.load(reference / "radius_cap.npz")["edge_index"])


@pytest.mark.parametrize("name", VARIANTS)
def test_a_batch_gives_the_authors_embeddings_of_each_protein_alone_also_after_saving(reference, paths, tmp_path, name):
    nnet.import_checkpoint(reference / f"{name}.pth", "gearnet").save(tmp_path / "a.ckpt")
    for protein, row in zip(PROTEINS, nnet.load(tmp_path / "a.ckpt").predict(paths), strict=True):
        theirs = np.load(reference / f"{protein}.npz")
        assert_matches(row["residue_embeddings"], theirs[f"{name}_node_feature"], 1e-5)
        assert_matches(row["embedding"], theirs[f"{name}_graph_feature"][0], 1e-5)


@pytest.mark.parametrize("name", VARIANTS)
def test_training_outputs_and_gradients_are_the_authors(reference, paths, name, monkeypatch):
    theirs = np.load(reference / "batch.npz")
    model = nnet.import_checkpoint(reference / f"{name}.pth", "gearnet", **{"dropout": 0} if "ieconv" in name else {})

    def frames_across_proteins(graph, like):  # the authors' fault, which their batch has
        return kernel_inputs(replace(graph, protein=0 * graph.protein), like)

    monkeypatch.setattr("nnet.networks.proteins.gearnet.network.kernel_inputs", frames_across_proteins)
    embeddings = model.train().network(graph_of(model, paths))
    embeddings.proteins.square().mean().backward()
    assert_matches(embeddings.residues, theirs[f"{name}_train_node_feature"], 1e-4)
    assert_matches(model.network.layers[0].linear.weight.grad, theirs[f"{name}_train_grad"], 1e-4)


def test_a_whole_task_brings_its_head(reference, paths):
    rows = nnet.import_checkpoint(reference / "task_multilabel_gearnet_edge.pth", "gearnet").predict(paths)
    logits = np.load(reference / "batch.npz")["task_multilabel_gearnet_edge_logits"]
    assert_matches([row["logits"] for row in rows], logits, 1e-5)
    assert_matches([row["probabilities"] for row in rows], 1 / (1 + np.exp(-logits.astype(float))), 1e-4)
    (row,) = nnet.import_checkpoint(reference / "task_fold_gearnet_edge_ieconv.pth", "gearnet").predict(paths[0])
    assert row["probabilities"].shape == (5,) and row["probabilities"].sum() == pytest.approx(1)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_defaults_have_the_published_weights(reference, name):
    with torch.device("meta"):
        shapes = {key: list(value.shape) for key, value in VARIANTS[name]().state_dict().items()}
    assert shapes == json.loads((reference / "paper_size_keys.json").read_text())[name]


@pytest.mark.parametrize("residues", [1, 2, 40])
def test_embeddings_of_a_generated_chain_do_not_change_with_a_reflection_or_its_batch(tmp_path, residues):
    torch.save(nnet.networks.GearNet(blocks=2, channels=8, edge_messages=True).state_dict(), tmp_path / "a.pth")
    model, pos = nnet.import_checkpoint(tmp_path / "a.pth", "gearnet"), 2 * torch.randn(residues, 3).cumsum(dim=0)
    fields = {"residue_type": torch.randint(21, (residues,)), "chain": torch.zeros(residues, dtype=torch.long)}
    (alone,) = model.predict([Data(pos=pos, **fields)])
    _, mirrored = model.predict([Data(pos=pos, **fields), Data(pos=-pos[:, [1, 2, 0]], **fields)])
    assert_matches(mirrored["residue_embeddings"], alone["residue_embeddings"], 1e-5)


def test_another_file_is_refused_by_name(tmp_path):
    weights = nnet.networks.GearNet(blocks=2, channels=8).state_dict()
    torch.save({name: value for name, value in weights.items() if "batch_norms" not in name}, tmp_path / "a.pth")
    with pytest.raises(nnet.UserError, match=r"a\.pth is not one of the published variants: 'batch_norms\.0"):
        nnet.import_checkpoint(tmp_path / "a.pth", "gearnet")
