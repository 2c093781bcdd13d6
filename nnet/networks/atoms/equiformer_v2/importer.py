"""Reading the authors' checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnet.errors import UserError
from nnet.networks.atoms.base import ImportedNetwork
from nnet.networks.atoms.equiformer_v2.network import EquiformerV2
from nnet.networks.atoms.so2 import authors_files
from nnet.safe_load import read_weights_file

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
    ),
)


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
    if "blocks.0.ga.so2_conv_1.fc_m0.weight" not in authors_files.stored_weights(content):
        raise UserError(
            f"{path} is not a checkpoint of the authors' EquiformerV2. "
            "Name its architecture, or open nnet's own checkpoints with nnet.load."
        )
    arguments = authors_files.merged_arguments((content.get("config") or {}).get("model_attributes"), arguments, path)
    try:
        network = build_network(arguments)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    authors_files.load_weights(network, content, RENAMES, path)
    shift, scale = authors_files.mean_and_std(content, "target", path)
    references = arguments.get("element_references")  # the published models learned adsorption energies, with none
    imported = ImportedNetwork(network, forces=None, energy_shift=shift, energy_scale=scale, vector_scale=1.0)
    if references is not None:
        imported = imported._replace(references=authors_files.checked_references(references))
    if not network.has_force_head:
        return imported
    return imported._replace(forces="direct", vector_scale=authors_files.mean_and_std(content, "grad_target", path)[1])
