"""Equiformer against the outputs of the authors' code."""

import json

import ase
import numpy as np
import pytest
import torch
from reference import assert_matches
from structures import tiny_equiformer

import nnet
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.equiformer import importer
from nnet.networks.atoms.equiformer.authors_weights import Translation

CASES = ["oc20", "oc20_aux", "oc20_linear", "oc20_e3", "md17", "md17_l3", "qm9", "qm9_bessel"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradient_norms_are_the_authors(recorded, name, dtype, tolerance):
    case = recorded(f"v1_{name}")
    network = case.model().network.to(dtype)
    graph = case.graph(network)
    assert len(graph.source) == case.config["edges"]
    assert sum(parameter.numel() for parameter in network.parameters()) == case.config["parameters"]

    # Gradients reach the authors' own tensors through the translation, so their norms compare name by name.
    stored = {key.replace("module.", ""): value for key, value in torch.load(case.checkpoint)["state_dict"].items()}
    theirs = {key: stored[key].to(dtype).requires_grad_() for key in case.arrays["param_names"]}
    vectors = graph.vectors.to(dtype).requires_grad_()
    graph = AtomGraph(**vars(graph) | {"vectors": vectors})
    energy, aux, _ = torch.func.functional_call(network, Translation(network, theirs).parameters, graph)
    (gradient,) = torch.autograd.grad(energy.sum(), vectors, create_graph=True)
    forces = (
        vectors.new_zeros(graph.atoms, 3).index_add(0, graph.target, gradient).index_add(0, graph.source, -gradient)
    )

    outputs, loss = {"energy": energy, "aux": aux, "forces": forces}, 0
    for output, weight in case.config["loss_weights"].items():
        assert_matches(outputs[output], case.arrays[f"{output}_f64"], tolerance)
        loss = loss + weight * (outputs[output] - torch.tensor(case.arrays[f"target_{output}"])).square().mean()
    gradients = torch.autograd.grad(loss, list(theirs.values()), materialize_grads=True)
    assert_matches(torch.stack([each.norm() for each in gradients]), case.arrays["grad_norm_f64"], tolerance)


def test_every_paper_size_has_the_authors_parameter_count(outside):
    sizes = json.loads((outside / "reference/equiformer/paper_sizes.json").read_text())
    families = {"v1_oc20": importer.OC20, "v1_md17": importer.MD17, "v1_qm9": importer.QM9}
    counts = {
        name: sum(p.numel() for p in importer.build_network(families[size["model"]], size["arguments"]).parameters())
        for name, size in sizes.items()
        if name.startswith("v1")
    }
    assert len(counts) == 9 and counts == {name: sizes[name]["total"] for name in counts}


def test_the_paper_config_is_the_authors_oc20_network_with_its_vector_head():
    from functions import load_model

    model = load_model("configs/oc20/equiformer.py", size="paper")
    assert sum(parameter.numel() for parameter in model.parameters()) == 10_130_819


def test_an_oc20_file_needs_no_arguments_and_predicts_in_ev(recorded):
    case = recorded("v1_oc20_aux")
    results = nnet.import_checkpoint(case.checkpoint, "equiformer").predict(case.structures)
    energies = case.arrays["energy_f64"] * 2.279365062713623 - 1.525913953781128
    assert_matches([result["energy"] for result in results], energies, 1e-5)
    displacements = np.concatenate([result["displacement"] for result in results])
    assert_matches(displacements, case.arrays["aux_f64"] * 0.8771552443504333, 1e-4)


def test_an_md17_file_converts_kcal_per_mol_and_survives_our_checkpoint(recorded, tmp_path):
    case, unit = recorded("v1_md17"), ase.units.kcal / ase.units.mol
    case.model(task_mean=-406737.3, task_std=6.0).save(tmp_path / "ours.ckpt")
    results = nnet.load(tmp_path / "ours.ckpt").predict(case.structures)
    energies = (case.arrays["energy_f64"] * 6.0 - 406737.3) * unit
    np.testing.assert_allclose([result["energy"] for result in results], energies, rtol=0, atol=1e-5)
    assert_matches(np.concatenate([r["forces"] for r in results]), case.arrays["forces_f64"] * 6.0 * unit, 1e-4)


def test_averaged_weights_are_preferred_under_any_prefix(recorded, tmp_path):
    case = recorded("v1_oc20")
    content = torch.load(case.checkpoint)
    weights = {key.replace("module.", ""): value for key, value in content["state_dict"].items()}
    content["ema"] = {"shadow_params": [weights[name] for name in case.arrays["param_names"]]}
    content["state_dict"] = {f"_orig_mod.module.{key}": torch.zeros_like(value) for key, value in weights.items()}
    content["val_metrics"] = {"energy_mae": np.float64(0.5)}
    torch.save(content, tmp_path / "with_ema.pt")
    results = nnet.import_checkpoint(tmp_path / "with_ema.pt", "equiformer").predict(case.structures)
    assert results == case.model().predict(case.structures)


def test_dropout_of_the_output_is_left_out_with_a_warning(recorded, messages):
    case = recorded("v1_oc20")
    assert case.model(out_drop=0.1).predict(case.structures) == case.model().predict(case.structures)
    assert messages.text.count("out_drop=0.1 is left out") == 1


def test_an_imported_model_trains_with_its_own_normalisers(recorded, slabs):
    model = recorded("v1_oc20").model()
    normalisers = {name: value.clone() for name, value in model.named_buffers()}
    dataset = nnet.datasets.Structures(slabs / "train")
    before = model.evaluate(dataset)["energy_mae"]
    assert model.fit(dataset, dataset, epochs=2)["val"]["energy_mae"] < before
    torch.testing.assert_close(dict(model.named_buffers()), normalisers, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_layers": 2}, "does not fit the constructor arguments"),
        ({"number_of_basis": 13}, "has 192 values, not 208"),
        ({"rescale_degree": True}, "rescale_degree=True is not supported"),
        ({"num_layer": 3}, "Did you mean 'num_layers'"),
        ({"task_mean": 1.0}, "both task_mean and task_std"),
    ],
)
def test_wrong_import_arguments_are_named(recorded, arguments, message):
    with pytest.raises(nnet.UserError, match=message):
        recorded("v1_md17").model(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": "4x1e+8x0e"}, "0e first"),
        ({"basis": "cosine"}, "gaussian, exp, bessel"),
        ({"force_head": True, "output_features": "8x0e"}, "needs vectors"),
        ({"head_features": "4x0e+1x3e"}, "3e"),
    ],
)
def test_impossible_shapes_are_explained(arguments, message):
    with pytest.raises(nnet.UserError, match=message):
        tiny_equiformer(**arguments)
