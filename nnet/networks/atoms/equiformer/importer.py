"""Reading the checkpoints that the authors' OC20, MD17 and QM9 code writes."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from nnet.errors import UserError, suggestion
from nnet.networks.atoms.base import ImportedNetwork
from nnet.networks.atoms.equiformer.authors_weights import Translation
from nnet.networks.atoms.equiformer.irreps import degree, parse_irreps
from nnet.networks.atoms.equiformer.network import Equiformer
from nnet.safe_load import read_weights_file

log = logging.getLogger(__name__)

KCAL_PER_MOL = 0.04336410390059322  # eV

_OUR_NAMES = {
    "num_layers": "blocks",
    "irreps_node_embedding": "features",
    "irreps_pre_attn": "message_features",
    "irreps_head": "head_features",
    "num_heads": "heads",
    "irreps_mlp_mid": "hidden_features",
    "irreps_feature": "output_features",
    "irreps_sh": "harmonics",
    "nonlinear_message": "nonlinear_messages",
    "max_radius": "cutoff",
    "radius": "cutoff",
    "max_neighbors": "max_neighbors",
    "basis_type": "basis",
    "number_of_basis": "basis_size",
    "num_basis": "basis_size",
    "fc_neurons": "radial_widths",
    "use_auxiliary_task": "force_head",
    "alpha_drop": "attention_dropout",
    "drop_path_rate": "drop_path",
}
# Options that no published configuration changes, and that we have only at these values.
_FIXED = {
    "irreps_node_attr": "1x0e",
    "use_node_attr": False,
    "use_atom_edge_attr": False,
    "rescale_degree": False,
    "norm_layer": "layer",
    "proj_drop": 0.0,
    "use_attention_head": False,
    "use_attn_head": False,
    "auxiliary_head_dropout": True,
    "scale": None,
    "atomref": None,
}
_WITHOUT_EFFECT = {
    "irreps_in",
    "irreps_atom_edge_attr",
    "otf_graph",
    "use_pbc",
    "num_atoms",
    "bond_feat_dim",
    "num_targets",
}
_NORMALISERS = {"task_mean", "task_std", "mean", "std"}
# The tensors in their files that are not weights, and that we rebuild.
_CONSTANT = re.compile(r"output_mask$|_w3j_|^rbf\.(means|betas)$")


@dataclass(frozen=True)
class Family:
    """What the authors' class for one data set has built in."""

    defaults: dict[str, Any]
    mean_degree: float
    mean_atoms: float


OC20 = Family(
    {"cutoff": 6.0, "max_neighbors": 50, "nonlinear_messages": False},
    mean_degree=23.395238876342773,
    mean_atoms=77.81317,
)
_MOLECULES = {
    "features": "128x0e+64x1e+32x2e",
    "harmonics": "1x0e+1x1e+1x2e",
    "head_features": "32x0e+16x1e+8x2e",
    "heads": 4,
    "hidden_features": "128x0e+64x1e+32x2e",
    "nonlinear_messages": False,
    "max_neighbors": None,
    "tags": False,
}
MD17 = Family(_MOLECULES | {"elements": range(64)}, mean_degree=15.57930850982666, mean_atoms=18.03065905448718)
QM9 = Family(_MOLECULES | {"elements": (1, 6, 7, 8, 9)}, MD17.mean_degree, MD17.mean_atoms)


def build_network(family: Family, arguments: Mapping[str, Any]) -> Equiformer:
    """Build the network that the authors' constructor would, from arguments under their names."""
    ours = {"attention_dropout": 0.2, **family.defaults}
    for name, value in arguments.items():
        if name in _OUR_NAMES:
            ours[_OUR_NAMES[name]] = value
        elif name in _FIXED:
            if value != _FIXED[name]:
                raise UserError(f"{name}={value!r} is not supported; only {name}={_FIXED[name]!r} is.")
        elif name == "out_drop":
            if value:
                log.warning(
                    "out_drop=%s is left out. Predictions are the same, and training lacks that dropout.", value
                )
        elif name not in _WITHOUT_EFFECT | _NORMALISERS:
            known = [*_OUR_NAMES, *_FIXED, *_NORMALISERS, "out_drop"]
            raise UserError(f"'{name}' is not one of the authors' arguments.{suggestion(name, known)}")
    if "harmonics" in ours and ours["harmonics"] is None:
        l_max = max(map(degree, parse_irreps(ours.get("features", "1x0e+1x1e"))))
        ours["harmonics"] = "+".join(f"1x{n}{'eo'[n % 2]}" for n in range(l_max + 1))
    network = Equiformer(**ours)
    if network.wigner.l_max > 4:
        raise UserError("weights of degree above 4 cannot be imported: the signs of their couplings are unchecked.")
    network.calibrate(family.mean_degree, family.mean_atoms)
    return network


def import_equiformer(path: Path, arguments: Mapping[str, Any]) -> ImportedNetwork:
    """Read a checkpoint. `arguments` have the authors' names, and replace those in the file."""
    content = read_weights_file(path)
    weights = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): value
        for name, value in content.get("state_dict", content).items()
        if isinstance(value, Tensor) and value.numel()
    }
    if "atom_embed.atom_type_lin.tp.weight" not in weights:
        raise UserError(
            f"{path} is not a checkpoint of the authors' Equiformer (V1): it has no 'atom_embed'. "
            "Open nnet's own checkpoints with nnet.load."
        )
    arguments = {**((content.get("config") or {}).get("model_attributes") or {}), **arguments}
    family = _family(weights)
    try:
        network = build_network(family, arguments)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    try:
        network.load_state_dict(_translate(network, weights, content.get("ema")), strict=False)
    except UserError as error:
        raise UserError(
            f"{path} does not fit the constructor arguments: {error}. Pass those it was trained with, under the "
            "authors' names (irreps_node_embedding=, num_layers=, number_of_basis=, ...)."
        ) from None
    return _with_normalisers(network, family, content.get("normalizers") or {}, arguments, path)


def _family(weights: Mapping[str, Tensor]) -> Family:
    """Tell from the embeddings which data set's class wrote the weights."""
    if "tag_embed.atom_type_lin.tp.weight" in weights:
        return OC20
    channels = weights.get("atom_embed.atom_type_lin.bias.0", torch.ones(1)).numel()
    return QM9 if weights["atom_embed.atom_type_lin.tp.weight"].numel() == 5 * channels else MD17


def _translate(network: Equiformer, weights: dict[str, Tensor], ema: Mapping[str, Any] | None) -> dict[str, Tensor]:
    translation = Translation(network, weights)
    unused = [name for name in weights if name not in translation.used and not _CONSTANT.search(name)]
    if unused:
        raise UserError(f"its '{unused[0]}' has no place in the network")
    if not ema:
        return translation.parameters
    # The averaged weights have no names: they are listed in the order of the parameters.
    names = [name for name in weights if name in translation.used]
    if len(names) != len(ema["shadow_params"]):
        raise UserError(f"it has {len(ema['shadow_params'])} averaged weights for {len(names)} parameters")
    return Translation(network, dict(zip(names, ema["shadow_params"], strict=True))).parameters


def _with_normalisers(
    network: Equiformer, family: Family, stored: Mapping[str, Any], arguments: Mapping[str, Any], path: Path
) -> ImportedNetwork:
    target = stored.get("target", {})
    mean = arguments.get("task_mean", arguments.get("mean", target.get("mean")))
    std = arguments.get("task_std", arguments.get("std", target.get("std")))
    if (mean is None) != (std is None):
        raise UserError(f"{path}: pass both task_mean and task_std, or neither.")
    unit = KCAL_PER_MOL if family is MD17 else 1.0
    if mean is None or std is None:
        log.warning("%s has no normalisers, so predictions are raw network outputs. Pass task_mean and task_std.", path)
        mean, std, unit = 0.0, 1.0, 1.0
    displacement_std = torch.as_tensor(stored.get("positions", {}).get("std", 1.0)).flatten()[0]
    forces: Literal["gradient"] | None = "gradient" if family is MD17 else None
    return ImportedNetwork(
        network,
        forces,
        energy_shift=float(mean) * unit,
        energy_scale=float(std) * unit,
        vector_scale=float(displacement_std),
        relaxed=family is OC20,
    )
