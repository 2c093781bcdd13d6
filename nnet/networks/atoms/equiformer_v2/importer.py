"""Reading the checkpoints of the authors' code, and of fairchem 1.x."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nnet.errors import UserError
from nnet.networks.atoms.base import ImportedNetwork
from nnet.networks.atoms.equiformer_v2.network import EquiformerV2
from nnet.networks.atoms.so2 import authors_files
from nnet.safe_load import read_weights_file

log = logging.getLogger(__name__)

RENAMES = (
    *authors_files.SHARED_RENAMES,
    (r"(ga|force_block)\.rad_func", r"\1.first.rad_func"),
    (r"\.first\.", ".so2_conv_1."),
    (r"\.second\.", ".so2_conv_2."),
    (r"orders\.(\d+)", r"so2_m_conv.\1.fc.weight"),
    (r"\.scalars\.", ".norm_l0."),
    (r"\.scalar\.", ".scalar_mlp.0."),
    (r"on_grid\.2", "grid_mlp.4"),
    (r"on_grid\.1", "grid_mlp.2"),
    (r"on_grid\.0", "grid_mlp.0"),
)
_ARGUMENTS = authors_files.ArgumentTable(
    ours=authors_files.SHARED_ARGUMENTS
    | {"sphere_channels": "channels", "grid_resolution": "grid_size", "alpha_drop": "attention_dropout"},
    fixed={
        "norm_type": ["layer_norm_sh"],
        "use_atom_edge_embedding": [True],
        "share_atom_edge_embedding": [False],
        "use_m_share_rad": [False],
        "distance_function": ["gaussian"],
        "use_s2_act_attn": [False],
        "use_attn_renorm": [True],
        "use_gate_act": [False],
        "use_grid_mlp": [True],
        "use_sep_s2_act": [True],
        "proj_drop": [0.0],
        "enforce_max_neighbors_strictly": [True],
    },
    handled=(
        "lmax_list",
        "mmax_list",
        "max_num_elements",
        "regress_forces",
        "avg_degree",
        "avg_num_nodes",
        "use_pbc",
        "otf_graph",
        "weight_init",
        "num_sphere_samples",
        "num_distance_basis",
        "attn_activation",
        "ffn_activation",
        "num_atoms",
        "bond_feat_dim",
        "num_targets",
        "element_references",
        "name",
        "use_pbc_single",
        "activation_checkpoint",
        "use_energy_lin_ref",
        "load_energy_lin_ref",
    ),
)
# What their constructor takes for an argument that a config leaves out. No weight's shape would show these.
_THEIR_DEFAULTS = {"max_radius": 5.0, "max_neighbors": 500}
# fairchem's "hydra" model is the same network, in a backbone and heads.
_HYDRA_PREFIX = re.compile(r"^(backbone|output_heads\.[^.]+)\.")
_ENERGY_HEADS = ("equiformer_v2_energy_head", "equiformerV2_scalar_head", "EquiformerV2EnergyHead", "EqV2ScalarHead")
_FORCE_HEADS = ("equiformer_v2_force_head", "equiformerV2_vector_head", "EquiformerV2ForceHead", "EqV2VectorHead")


def build_network(arguments: Mapping[str, Any]) -> EquiformerV2:
    """Build the network from arguments under the authors' names. Those left out are the 31M network's."""
    ours = _ARGUMENTS.translate(arguments)
    degrees, orders = arguments.get("lmax_list", [4]), arguments.get("mmax_list", [2])
    if len(degrees) != 1 or len(orders) != 1 or ours.get("grid_size", 18) is None:
        raise UserError("only one entry in lmax_list and mmax_list, and a number as grid_resolution, are supported.")
    network = EquiformerV2(
        **ours,
        max_degree=degrees[0],
        max_order=orders[0],
        elements=range(arguments.get("max_num_elements", 90)),
        force_head=arguments.get("regress_forces", True),
    )
    authors_files.calibrate(network, arguments)
    return network


def import_equiformer_v2(path: Path, arguments: Mapping[str, Any]) -> ImportedNetwork:
    content = read_weights_file(path)
    weights = {_HYDRA_PREFIX.sub("", name): x for name, x in authors_files.stored_weights(content).items()}
    if "blocks.0.ga.so2_conv_1.fc_m0.weight" not in weights:
        raise UserError(
            f"{path} is not a checkpoint of the authors' EquiformerV2. "
            "Name its architecture, or open nnet's own checkpoints with nnet.load."
        )
    try:
        stored = _stored_arguments(content.get("config") or {})
        arguments = authors_files.merged_arguments(stored and _THEIR_DEFAULTS | stored, arguments, path)
        network = build_network(arguments)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if stored and "grid_resolution" not in arguments:
        log.warning("%s states no grid_resolution, so 18 is taken. Its outputs may differ slightly.", path)
    authors_files.load_weights(network, {**content, "state_dict": weights}, RENAMES, path)
    normalisers = content.get("normalizers") or {}
    energy, forces = ("energy", "forces") if {"energy", "forces"} & {*normalisers} else ("target", "grad_target")
    shift, scale = authors_files.mean_and_std(content, energy, path)
    references = _references(content, arguments, path)
    if arguments.get("use_energy_lin_ref") and "energy_lin_ref" in weights:  # added before the output is scaled
        parts = [scale * weights["energy_lin_ref"].double(), *([] if references is None else [references])]
        references = nn.utils.rnn.pad_sequence(parts).sum(dim=1)
    imported = ImportedNetwork(
        network, forces=None, energy_shift=shift, energy_scale=scale, vector_scale=1.0, references=references
    )
    if not network.has_force_head:
        return imported
    force_shift, force_scale = authors_files.mean_and_std(content, forces, path)
    if abs(force_shift) > 1e-4 * force_scale:
        log.warning("%s adds %g eV/Å to every component of the forces, and nnet does not.", path, force_shift)
    return imported._replace(forces="direct", vector_scale=force_scale)


def _stored_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """The authors' code has the arguments under `model_attributes`, and fairchem under `model`."""
    model = config.get("model")
    if not isinstance(model, Mapping):
        return dict(config.get("model_attributes") or {})
    if model.get("name") != "hydra":
        return dict(model)
    modules = []
    for name, head in (model.get("heads") or {}).items():
        modules.append(str(head.get("module")).rpartition(".")[2])
        if modules[-1] not in _ENERGY_HEADS + _FORCE_HEADS or head.get("reduce", "sum") != "sum":
            raise UserError(f"its head '{name}', {head}, is not supported. Only a summed energy and direct forces are.")
    has_forces = any(module in _FORCE_HEADS for module in modules)
    if len(modules) > 1 + has_forces:
        raise UserError(f"it has the heads {', '.join(model['heads'])}. Only one energy and its forces are supported.")
    backbone = {name: value for name, value in (model.get("backbone") or {}).items() if name != "model"}
    return backbone | {"regress_forces": has_forces} if backbone and modules else backbone


def _references(content: Mapping[str, Any], arguments: Mapping[str, Any], path: Path) -> Tensor | None:
    """The published OC20 models learned adsorption energies, and have none."""
    references = arguments.get("element_references", authors_files.stored_references(content))
    if references is not None:
        return authors_files.checked_references(references)
    dataset = (content.get("config") or {}).get("dataset")
    if isinstance(dataset, Mapping) and dataset.get("lin_ref") and not arguments.get("use_energy_lin_ref"):
        log.warning(
            "%s was trained on energies less the references in %s, so its energies lack them. "
            "Pass them as element_references=, in eV and indexed by atomic number.",
            path,
            dataset["lin_ref"],
        )
    return None
