"""Reading the authors' checkpoints."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from nnet.errors import UserError
from nnet.networks.atoms.base import ImportedNetwork
from nnet.networks.atoms.equiformer_v3.network import EquiformerV3
from nnet.networks.atoms.so2 import authors_files
from nnet.safe_load import read_weights_file

log = logging.getLogger(__name__)

RENAMES = (
    *authors_files.SHARED_RENAMES,
    (r"^denoising_head", "dens_block"),
    (r"\.first\.", ".so2_linear_1."),
    (r"\.second\.", ".so2_linear_2."),
    (r"orders\.(\d+)", r"so2_m_linear.\1.fc.weight"),
    (r"(^norm|norm_\d)\.bias", r"\1.affine_bias"),
    (r"\.scalar\.", ".scalar_mlp.0.linear."),
    (r"ffn\.gate", "ffn.grid_mlp.gating_linear"),
    (r"\.gate\.", ".gating_linear."),
    (r"before_grid", "grid_mlp.grid_linear_1"),
    (r"after_grid", "grid_mlp.grid_linear_2"),
    (r"energy_block\.0", "energy_block.linear_1"),
    (r"energy_block\.2", "energy_block.linear_2"),
)
_SWIGLU = ["sep-merge_gates2_swiglu", "sep-merge_gates2_swiglu_mem"]
_ARGUMENTS = authors_files.ArgumentTable(
    ours=authors_files.SHARED_ARGUMENTS
    | {"num_channels": "channels", "lmax": "max_degree", "mmax": "max_order", "num_radial_basis": "basis_size"}
    | {"attn_eps": "attention_epsilon", "attn_weights_drop": "attention_dropout"},
    fixed={
        "norm_type": ["merge_layer_norm"],
        "attn_activation": _SWIGLU,
        "ffn_activation": _SWIGLU,
        "use_atom_edge_embedding": [True],
        "use_envelope": [True],
        "use_attn_renorm": [True],
        "use_grid_mlp": [True],
        "use_rad_l_parametrization": [True],
        "enforce_max_neighbors_strictly": [True],
        "use_add_merge": [False],
        "use_head_reg": [False],
        "alpha_drop": [0.0],
        "attn_mask_rate": [0.0],
        "value_drop": [0.0],
        "proj_drop": [0.0],
        "ffn_drop": [0.0],
        "softcap": [None],
    },
    handled=(
        "name",
        "max_num_elements",
        "regress_forces",
        "regress_stress",
        "direct_prediction",
        "use_gate_force_head",
        "avg_degree",
        "avg_num_nodes",
        "attn_grid_resolution_list",
        "ffn_grid_resolution_list",
        "use_pbc",
        "use_pbc_single",
        "otf_graph",
        "gradient_checkpointing_block_list",
        "element_references",
    ),
)


def build_network(arguments: Mapping[str, Any], denoising: bool) -> EquiformerV3:
    """Build the network from arguments under the authors' names. Those left out are the OC20 network's."""
    direct = arguments.get("direct_prediction", True)
    network = EquiformerV3(
        **_ARGUMENTS.translate(arguments),
        elements=range(arguments.get("max_num_elements", 128)),
        force_head=direct and arguments.get("regress_forces", True),
        stress_head=direct and arguments.get("regress_stress", False),
        denoising_head=direct and denoising,
    )
    if network.has_force_head and not arguments.get("use_gate_force_head", True):
        raise UserError("use_gate_force_head=False is supported only with direct_prediction=False.")
    l_max, m_max = network.shape.l_max, network.shape.m_max
    for name, highest_order in {"attn_grid_resolution_list": m_max, "ffn_grid_resolution_list": l_max}.items():
        smallest = [3 * l_max + 1, 3 * highest_order + 1]
        if any(size < least for size, least in zip(arguments.get(name, smallest), smallest, strict=True)):
            raise UserError(f"{name}={arguments[name]} is not supported: only grids from {smallest} up are exact.")
    authors_files.calibrate(network, arguments)
    return network


def import_equiformer_v3(path: Path, arguments: Mapping[str, Any]) -> ImportedNetwork:
    content = read_weights_file(path)
    weights = authors_files.stored_weights(content)
    stored = (content.get("config") or {}).get("model")
    if "blocks.0.ga.so2_linear_1.fc_m0.weight" not in weights:
        raise UserError(
            f"{path} is not a checkpoint of the authors' EquiformerV3. "
            "Name its architecture, or open nnet's own checkpoints with nnet.load."
        )
    arguments = authors_files.merged_arguments(stored, arguments, path)
    denoising = "dens_block.alpha_dot" in weights
    try:
        network = as_saved = build_network(arguments, denoising)
        if "force_block.alpha_dot" in weights and not network.has_force_head:
            heads = {"regress_forces": True, "regress_stress": any(name.startswith("stress_block") for name in weights)}
            as_saved = build_network(arguments | heads | {"direct_prediction": True}, denoising)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    authors_files.load_weights(as_saved, content, RENAMES, path)
    if as_saved is not network:
        log.info("Leaving out the direct heads of %s.", path)
        network.load_state_dict(as_saved.state_dict(), strict=False)
    shift, scale = authors_files.mean_and_std(content, "energy", path)
    references = _references(content, arguments, path)
    imported = ImportedNetwork(
        network, forces=None, energy_shift=shift, energy_scale=scale, vector_scale=1.0, references=references
    )
    if not arguments.get("regress_forces", True):
        return imported
    vector_scale = authors_files.mean_and_std(content, "forces", path)[1]
    if not network.has_force_head:
        if as_saved is network and not math.isclose(vector_scale, scale, rel_tol=1e-6):
            log.warning("%s scales forces unlike energies. nnet's forces are the gradient of its energy.", path)
        return imported._replace(forces="gradient")
    stress_scale = authors_files.mean_and_std(content, "stress", path)[1] if network.stress_head else 1.0
    return imported._replace(forces="direct", vector_scale=vector_scale, stress_scale=stress_scale)


def _references(content: Mapping[str, Any], arguments: Mapping[str, Any], path: Path) -> Tensor | None:
    references = arguments.get("element_references", authors_files.stored_references(content))
    if references is None:
        log.warning(
            "%s has no element references, so its energies lack them. Forces are not affected. "
            "If it was trained with some, pass element_references=, in eV and indexed by atomic number.",
            path,
        )
        return None
    return authors_files.checked_references(references)
