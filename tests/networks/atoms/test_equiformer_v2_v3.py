"""EquiformerV2 and V3 against the outputs of the authors' code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from reference import assert_matches

import nnet
from nnet.datasets.atoms.sample import as_sample
from nnet.geometry.graph import Noised
from nnet.networks.atoms.equiformer_v2 import importer as v2
from nnet.networks.atoms.equiformer_v3 import importer as v3
from nnet.networks.atoms.so2.authors_files import authors_name

CASES = ["v2_oc20", "v2_oc20_l6m3", "v3_oc20", "v3_gradient_stress", "v3_dens_direct_stress"]
PRECISIONS = [(torch.float64, 1e-9), (torch.float32, 1e-4)]


def use_the_authors_frames(network, graph, arrays):
    """V2 depends slightly on the turn about each edge, which they drew at random."""
    ours = torch.cat([graph.target[:, None], graph.vectors], dim=1)
    theirs = torch.tensor(np.column_stack([arrays["edge_index"][1], arrays["edge_vectors"]]))
    frames = torch.tensor(arrays["edge_frames"])[torch.cdist(ours, theirs).argmin(dim=1)]
    network.geometry.frames = lambda directions: frames.to(directions.dtype)


def raw_outputs(network, graph, cells):
    energy, forces, stress = network(graph)
    if forces is None:
        (gradient,) = torch.autograd.grad(energy.sum(), graph.vectors, create_graph=True)
        forces = gradient.new_zeros(graph.atoms, 3).index_add(0, graph.target, gradient)
        forces = forces.index_add(0, graph.source, -gradient)
        virials = graph.vectors[:, :, None] * gradient[:, None]
        stress = virials.new_zeros(graph.structures, 3, 3).index_add(0, graph.structure[graph.target], virials)
        stress = (stress + stress.mT) / 2 / torch.tensor(cells).det().abs()[:, None, None]
    return {"energy": energy, "forces": forces, "stress": None if stress is None else stress.flatten(1)}


def assert_outputs_and_gradients(case, network, outputs, tolerance, prefix=""):
    loss = 0
    for output, weight in case.config["loss_weights"].items():
        assert_matches(outputs[output], case.arrays[f"{prefix}{output}_f64"], tolerance)
        loss = loss + weight * (outputs[output] - torch.tensor(case.arrays[f"target_{output}"])).square().mean()
    renames = (v2 if case.architecture.endswith("v2") else v3).RENAMES
    ours = {authors_name(name, renames): parameter for name, parameter in network.named_parameters()}
    gradients = torch.autograd.grad(loss, [ours[name] for name in case.arrays["param_names"]], materialize_grads=True)
    assert_matches(torch.stack([each.norm() for each in gradients]), case.arrays[f"{prefix}grad_norm_f64"], tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradient_norms_are_the_authors(recorded, name, dtype, tolerance):
    case = recorded(name)
    network = case.model().network.to(dtype)
    graph = case.graph(network)
    assert len(graph.source) == case.config["edges"]
    if name.startswith("v2"):
        use_the_authors_frames(network, graph, case.arrays)
    graph = replace(graph, vectors=graph.vectors.to(dtype).requires_grad_())
    assert_outputs_and_gradients(case, network, raw_outputs(network, graph, case.arrays["cell"]), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_a_denoising_pass_is_the_authors(recorded, dtype, tolerance):
    case = recorded("v3_dens_direct_stress")
    network = case.model().network.to(dtype)
    graph = case.graph(network)
    noised = Noised(torch.tensor(case.arrays["dens_noise_mask"]), torch.tensor(case.arrays["dens_forces"]))
    outputs = raw_outputs(network, replace(graph, vectors=graph.vectors.to(dtype), noised=noised), None)
    outputs["stress"] = outputs["stress"] * ~torch.tensor(case.arrays["dens_batch_mask"])[:, None]
    assert_outputs_and_gradients(case, network, outputs, tolerance, "dens_out_")


def test_every_paper_size_has_the_authors_parameters(outside):
    sizes = json.loads((outside / "reference/equiformer/paper_sizes.json").read_text())
    sizes = {name: size for name, size in sizes.items() if not name.startswith("v1")}
    assert len(sizes) == 11
    for size in sizes.values():
        with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
            patch.setattr(v2.authors_files, "calibrate", lambda *_: None)
            if size["model"] == "v2":
                network = v2.build_network(size["arguments"])
            else:
                network = v3.build_network(size["arguments"], denoising=size["model"] == "v3_dens")
        assert sum(parameter.numel() for parameter in network.parameters()) == size["total"]


@pytest.mark.parametrize("name", CASES)
def test_a_file_needs_no_arguments_predicts_in_ev_and_survives_our_checkpoint(recorded, tmp_path, name):
    case = recorded(name)
    nnet.import_checkpoint(case.checkpoint, case.architecture).save(tmp_path / "ours.ckpt")
    results = nnet.load(tmp_path / "ours.ckpt").predict(case.structures)
    content = torch.load(case.checkpoint)
    names = ("target", "grad_target") if name.startswith("v2") else ("energy", "forces")
    (shift, scale), (_, force_scale) = ([*map(float, content["normalizers"][each].values())] for each in names)
    references = content.get("elementrefs", {}).get("energy", {}).get("element_references", torch.zeros(119)).numpy()
    offsets = [shift + references[atoms.numbers].astype(float).sum() for atoms in case.structures]
    energies = np.array([result["energy"] for result in results])
    assert_matches(energies - offsets, case.arrays["energy_f64"] * scale, 1e-4)
    forces = np.concatenate([result["forces"] for result in results])
    assert_matches(forces, case.arrays["forces_f64"] * force_scale, 1e-3)
    if "stress_f64" in case.arrays:
        stress = case.arrays["stress_f64"][:, [0, 4, 8, 5, 2, 1]] * float(content["normalizers"]["stress"]["rmsd"])
        assert_matches([result["stress"] for result in results], stress, 1e-4)


@pytest.mark.parametrize("name", ["v2_oc20", "v3_dens_direct_stress"])
def test_averaged_weights_are_preferred_under_any_prefix(recorded, tmp_path, name):
    case = recorded(name)
    content = torch.load(case.checkpoint)
    weights = {key.split("module.")[-1]: value for key, value in content["state_dict"].items()}
    content["ema"] = {"shadow_params": [weights[name] for name in case.arrays["param_names"]]}
    content["state_dict"] = {f"module._orig_mod.{key}": torch.zeros_like(value) for key, value in weights.items()}
    torch.save(content, tmp_path / "with_ema.pt")
    results = nnet.import_checkpoint(tmp_path / "with_ema.pt", case.architecture).predict(case.structures)
    np.testing.assert_equal(results, case.model().predict(case.structures))


@pytest.mark.parametrize("name", ["v2_oc20", "v3_oc20"])
def test_missing_element_references_are_warned_of_and_can_be_given(recorded, messages, name):
    case = recorded(name)
    without = case.model().predict(case.structures)
    assert ("no element references" in messages.text) == (name == "v3_oc20")
    with pytest.raises(nnet.UserError, match="was not seen"):
        case.model(element_references=[0.0, 2.0]).predict(case.structures)
    given = case.model(element_references=np.arange(100.0)).predict(case.structures)
    for atoms, bare, full in zip(case.structures, without, given, strict=True):
        assert full["energy"] - bare["energy"] == pytest.approx(atoms.numbers.sum())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("v2_oc20", {"num_layers": 2}, "'blocks.2.norm_1.affine_weight', which has no place"),
        ("v2_oc20", {"num_layers": 4}, "has no 'blocks.3"),
        ("v2_oc20", {"edge_channels": 11}, "where the network has 990"),
        ("v2_oc20", {"use_gate_act": True}, "use_gate_act=True is not supported"),
        ("v2_oc20", {"mmax_list": [5]}, "cannot exceed max_degree"),
        ("v2_oc20", {"drop_path_rate": 1.5}, "below 1"),
        ("v2_oc20", {"num_heads": 2.0}, "whole number"),
        ("v2_oc20", {"grid_resolution": 1}, "cannot hold degree 4"),
        ("v3_oc20", {"num_layer": 2}, "Did you mean 'num_layers'"),
        ("v3_oc20", {"ffn_grid_resolution_list": [14, 14]}, r"from \[19, 19\] up"),
        ("v3_oc20", {"element_references": {"H": 1.0}}, "indexed by atomic number"),
    ],
)
def test_wrong_import_arguments_are_named(recorded, name, arguments, message):
    with pytest.raises(nnet.UserError, match=message):
        recorded(name).model(**arguments)


def test_a_direct_model_imports_for_gradient_forces_and_can_then_learn_stress(recorded):
    case = recorded("v3_dens_direct_stress")
    model, (direct, *_) = case.model(direct_prediction=False), case.model().predict(case.structures)
    (result, *_) = model.predict(case.structures)
    assert model.forces == "gradient" and result["energy"] == pytest.approx(direct["energy"], abs=1e-6)
    sample = as_sample(case.structures[0], "a crystal")
    sample.energy, sample.forces, sample.stress = result["energy"], result["forces"], result["stress"] + 0.5
    model.stress_weight = 5
    assert model.evaluate([sample])["stress_mae"] == pytest.approx(0.5, abs=1e-4)


def test_what_is_assumed_for_a_file_without_a_config_is_named(recorded, tmp_path, messages):
    case = recorded("v3_gradient_stress")
    content = torch.load(case.checkpoint)
    arguments = {name: value for name, value in content.pop("config")["model"].items() if name != "max_radius"}
    torch.save(content, tmp_path / "bare.pt")
    nnet.import_checkpoint(tmp_path / "bare.pt", case.architecture, **arguments)
    assert "has no config, so max_radius" in messages.text


def as_fairchem_saves(case, hydra):
    """Lay a recorded V2 file out as fairchem 1.10 does, with a normaliser's `rmsd` and with element references."""
    content = torch.load(case.checkpoint)
    arguments = content["config"]["model_attributes"] | {"use_pbc_single": False}
    weights = {name.split("module.")[-1]: value for name, value in content["state_dict"].items()}
    model = {"name": "equiformer_v2", **arguments}
    if hydra:
        heads = {"energy": {"module": "equiformer_v2_energy_head"}, "forces": {"module": "equiformer_v2_force_head"}}
        model = {"name": "hydra", "backbone": {"model": "equiformer_v2_backbone", **arguments}, "heads": heads}
        parts = {"energy_block": "output_heads.energy", "force_block": "output_heads.forces"}
        weights = {f"{parts.get(name.split('.')[0], 'backbone')}.{name}": value for name, value in weights.items()}
    scales = {"energy": content["normalizers"]["target"], "forces": content["normalizers"]["grad_target"]}
    return {
        "state_dict": {f"module.{name}": value for name, value in weights.items()},
        "normalizers": {name: {"mean": each["mean"], "rmsd": each["std"]} for name, each in scales.items()},
        "elementrefs": {"energy": {"element_references": torch.arange(119.0)}},
        "config": {"model": model},
    }


@pytest.mark.parametrize("hydra", [False, True])
def test_a_v2_file_of_fairchem_has_its_cutoff_scales_and_references(recorded, tmp_path, messages, hydra):
    case = recorded("v2_oc20")
    content = as_fairchem_saves(case, hydra)
    arguments = content["config"]["model"].get("backbone", content["config"]["model"])
    arguments["max_radius"] = 6.0
    torch.save(content, tmp_path / "fairchem.pt")
    model = nnet.import_checkpoint(tmp_path / "fairchem.pt", "equiformer_v2")
    assert model.network.cutoff == 6 and not messages.warnings
    expected = case.model(max_radius=6.0, element_references=np.arange(119.0)).predict(case.structures)
    np.testing.assert_equal(model.predict(case.structures), expected)
    del arguments["max_radius"]
    torch.save(content, tmp_path / "fairchem.pt")
    assert nnet.import_checkpoint(tmp_path / "fairchem.pt", "equiformer_v2").network.cutoff == 5


def test_references_inside_fairchems_network_are_scaled_with_its_output(recorded, tmp_path):
    case = recorded("v2_oc20")
    content = as_fairchem_saves(case, hydra=False)
    content["config"]["model"] |= {"use_energy_lin_ref": True, "load_energy_lin_ref": True}
    content["state_dict"]["module.energy_lin_ref"] = torch.ones(90)
    torch.save(content, tmp_path / "fairchem.pt")
    references = nnet.import_checkpoint(tmp_path / "fairchem.pt", "equiformer_v2").normaliser.references
    assert float(references[8]) == pytest.approx(8 + float(content["normalizers"]["energy"]["rmsd"]))


@pytest.mark.parametrize("head", [{"module": "rank2_symmetric_head"}, {"module": "EqV2ScalarHead", "reduce": "mean"}])
def test_a_head_of_fairchem_that_computes_something_else_is_refused(recorded, tmp_path, head):
    content = as_fairchem_saves(recorded("v2_oc20"), hydra=True)
    content["config"]["model"]["heads"]["energy"] = head
    torch.save(content, tmp_path / "fairchem.pt")
    with pytest.raises(nnet.UserError, match=f"its head 'energy'.*{head['module']}.* is not supported"):
        nnet.import_checkpoint(tmp_path / "fairchem.pt", "equiformer_v2")


def test_a_file_of_another_version_is_refused(recorded):
    with pytest.raises(nnet.UserError, match="not a checkpoint of the authors' EquiformerV3"):
        nnet.import_checkpoint(recorded("v2_oc20").checkpoint, "equiformer_v3")
